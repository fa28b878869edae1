//! Readahead: asks the kernel to read upcoming samples' local files, so that no worker waits for
//! the disk.

use feedline_dataset::Dataset;
use feedline_scheduler::Job;

/// How many rows ahead, for each worker.
const LEAD_PER_WORKER: usize = 16;
/// After this many files that were in memory already, only one row in this many is tried.
const PROBE_EVERY: usize = 64;

/// One worker's readahead. For each row that it loads, it requests one row of a later step.
#[derive(Clone, Copy, Default)]
pub struct Readahead {
    /// The rows since one was found on the disk.
    warm: usize,
    /// How many workers there are. With 0, there is no readahead.
    pub workers: usize,
}

impl Readahead {
    /// `before` gets each sample's index ahead of its readahead, which may block as a read does.
    #[inline]
    pub fn give(
        &mut self,
        dataset: &Dataset,
        job: &Job,
        (step, row): (u64, usize),
        mut before: impl FnMut(u64),
    ) {
        if self.workers == 0 || !self.is_due() {
            return;
        }
        let rows = job.rows(step);
        let later = step + (LEAD_PER_WORKER * self.workers).div_ceil(rows) as u64;
        if later >= job.steps {
            return;
        }
        // Under buckets the later step may be longer or shorter.
        let share = |row: usize| row * job.rows(later) / rows;
        for row in share(row)..share(row + 1) {
            self.issue(dataset, job.row(later, row).index, &mut before);
        }
    }

    /// For a sample that is known to be loaded here soon.
    pub fn give_for(&mut self, dataset: &Dataset, index: u64) {
        if self.is_due() {
            self.issue(dataset, index, drop);
        }
    }

    #[inline]
    fn is_due(&mut self) -> bool {
        self.warm += 1;
        self.warm <= PROBE_EVERY || self.warm.is_multiple_of(PROBE_EVERY)
    }

    fn issue(&mut self, dataset: &Dataset, index: u64, before: impl FnOnce(u64)) {
        let at = dataset.locate(index);
        let program = &dataset.pipeline.programs[at.branch];
        if program.supports_readahead() {
            before(index);
            if program.read_ahead(at.row, self.workers) {
                self.warm = 0;
            }
        }
    }
}
