//! The life of a piece of work: its start, its batch slot, and its end or its timeout.

use std::ops::Range;

use feedline_core::SampleError;
use feedline_dataset::batch::Chunk;
use feedline_telemetry::Observation;

use super::{Assignment, Attempt, Destination, Done, Scheduler, Task, Work};
use crate::OnError;
use crate::stream::{SeqNo, row_of, step_of};

/// If this many samples time out in one place, it is not the samples.
const MAX_TIMEOUTS: usize = 10;

#[derive(Default)]
pub struct Running {
    attempt: Attempt,
    pub seqs: Range<SeqNo>,
    started: f64,
    /// The step of its batch slots, once it has any.
    placed_at: Option<u64>,
    /// False for copying, and for finishing what an actor has loaded.
    is_loading: bool,
    pub predicted_slow: bool,
    timed_out: Vec<SampleError>,
}

/// Totals since the scheduler was created.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub loaded: u64,
    pub slow: u64,
    pub started_early: u64,
    /// Samples that went into a later batch than their own.
    pub overtaken: u64,
    pub largest_slip: u64,
}

impl Scheduler {
    pub(super) fn start_loading(
        &mut self,
        seqs: Range<SeqNo>,
        timed_out: Vec<SampleError>,
        predicted_slow: bool,
        assigned: Assignment,
        now: f64,
    ) -> (Attempt, Work) {
        let stream_step = step_of(seqs.start);
        let count = seqs.end - seqs.start;
        if stream_step >= self.window.steps().end {
            self.window.charge_early(seqs.start, None);
        }
        let loose = self.policy.has_timeout && !self.policy.columnar;
        let at_once = !loose && self.allocator.is_none();
        let destination = match at_once.then(|| self.place_rows(seqs.clone())).flatten() {
            Some(chunk) => Destination::BatchSlots(chunk),
            None if loose || count > 1 => Destination::Loose,
            None => Destination::AskLater,
        };
        let (job, step) = self.stream.job_at(stream_step);
        let row = row_of(seqs.start);
        let job = job.clone();
        let rows = row..row + count as usize;
        let running = self.add_running(seqs, now);
        running.placed_at =
            matches!(destination, Destination::BatchSlots(_)).then_some(stream_step);
        running.is_loading = !matches!(assigned, Assignment::Arrived(_));
        running.predicted_slow = predicted_slow;
        running.timed_out = timed_out.clone();
        let task = Task { job, step, stream_step, rows, destination, timed_out, assigned };
        (running.attempt, Work::Load(task))
    }

    pub(super) fn start_placing(&mut self, now: f64) -> Option<(Attempt, Work)> {
        let (first, mut outcome) = self.parked.pop_first()?;
        let chunk = self.place_rows(first..first + outcome.rows() as u64)?;
        let placed = chunk.rows().len();
        if placed < outcome.rows() {
            self.parked.insert(first + placed as u64, outcome.split_off(placed));
        }
        let job = self.stream.job_at(chunk.assembly().step).0.clone();
        let running = self.add_running(first..first + placed as u64, now);
        running.placed_at = Some(chunk.assembly().step);
        Some((running.attempt, Work::Place(job, chunk, outcome)))
    }

    fn add_running(&mut self, seqs: Range<SeqNo>, started: f64) -> &mut Running {
        self.attempts += 1;
        let attempt = Attempt(self.attempts);
        self.running.push_mut(Running { attempt, seqs, started, ..Running::default() })
    }

    /// The step that has a batch slot for `seq` now.
    pub(super) fn offer(&self, seq: SeqNo) -> Option<u64> {
        match &self.allocator {
            None => Some(step_of(seq)).filter(|step| self.window.steps().contains(step)),
            // One that was started early waits for its turn, or slow samples would come in lumps.
            Some(allocator) => allocator
                .offer(seq, &self.stream)
                .filter(|&step| seq < self.queue.next || step_of(seq) <= step),
        }
    }

    /// Batch slots for as many of `seqs`, from the first on, as go into one batch.
    fn place_rows(&mut self, seqs: Range<SeqNo>) -> Option<Chunk> {
        let step = self.offer(seqs.start)?;
        let stream = &self.stream;
        let Some(allocator) = &mut self.allocator else {
            let row = row_of(seqs.start);
            let count = seqs.end - seqs.start;
            return self.window.batch_slot(step, Some(row), count as usize);
        };
        let slip = step.saturating_sub(step_of(seqs.start));
        let mut count = 0;
        for seq in seqs {
            if allocator.offer(seq, stream) != Some(step) {
                break;
            }
            allocator.accept(seq);
            count += 1;
        }
        allocator.advance(stream, self.window.steps().end);
        self.counts.overtaken += if slip > 0 { count as u64 } else { 0 };
        self.counts.largest_slip = self.counts.largest_slip.max(slip);
        self.window.batch_slot(step, None, count)
    }

    /// A batch slot for the sample of `attempt`, which has come to its last pass.
    pub fn batch_slot(&mut self, attempt: Attempt) -> Option<Chunk> {
        let at = self.position_of(attempt)?;
        let seqs = self.running[at].seqs.clone();
        // Opening its batch now saves a copy later.
        let unopened = (step_of(seqs.start) + 1).saturating_sub(self.window.steps().end);
        if self.offer(seqs.start).is_none() && unopened > 0 && self.window.may_open(unopened, false)
        {
            for _ in 0..unopened {
                self.open();
            }
        }
        let chunk = self.place_rows(seqs)?;
        self.running[at].placed_at = Some(chunk.assembly().step);
        Some(chunk)
    }

    /// Takes in what became of `attempt`. If that was abandoned, `done` is returned for dropping.
    #[must_use]
    pub fn finish(
        &mut self,
        attempt: Attempt,
        done: Done,
        observations: &[Observation],
        now: f64,
    ) -> Option<Done> {
        let Some(at) = self.position_of(attempt) else { return Some(done) };
        let Running { seqs, started, placed_at, is_loading, predicted_slow, .. } =
            self.running.swap_remove(at);
        let isolates = self.policy.isolates_errors;
        let (rows, error) = match done {
            Done::Placed { rows, loose_bytes, error, batch } => {
                let step = placed_at.expect("batch slots come only from the scheduler");
                self.window.learn(rows, loose_bytes);
                self.window.add_loose(step, loose_bytes);
                if let Some(batch) = batch {
                    self.window.finish(step, batch);
                }
                (rows, error.filter(|_| !isolates))
            }
            Done::Loose(mut outcome) => {
                let rows = outcome.rows();
                let bytes = outcome.loose_bytes();
                let error = outcome.error.take_if(|_| !isolates || rows == 0);
                self.window.learn(rows, bytes);
                if step_of(seqs.start) >= self.window.steps().end {
                    self.window.charge_early(seqs.start, Some(bytes));
                }
                if rows > 0 {
                    self.parked.insert(seqs.start, outcome);
                }
                (rows, error)
            }
        };
        if let Some(error) = error {
            self.fail(seqs.start + rows as u64, error);
        }
        if is_loading && rows > 0 {
            let time = (now - started) / rows as f64;
            let is_slow = self.timing.add(time);
            if !predicted_slow {
                self.timing.add_ordinary(time);
            }
            self.counts.slow += u64::from(is_slow && rows == 1 && !self.policy.columnar);
            self.counts.loaded += rows as u64;
        }
        for &Observation { index, features, time } in observations {
            self.costs.observe(index, features, time);
        }
        self.observed += observations.len();
        self.unused_observations += observations.len().max(1);
        None
    }

    /// Cancels `attempt`, which is stuck on its row at `offset`. Its other rows are loaded again.
    pub fn time_out(&mut self, attempt: Attempt, offset: usize, mut error: SampleError) {
        let Some(at) = self.position_of(attempt) else { return };
        let Running { seqs, placed_at, mut timed_out, .. } = self.running.swap_remove(at);
        let stuck = seqs.start + offset as u64;
        // The stuck thread may yet write to its batch slots, so their batch is lost.
        if placed_at.is_some() {
            return self.fail(seqs.start, error.into());
        }
        let policy = self.stream.job_at(step_of(stuck)).0.on_error;
        self.queue.again.extend(seqs.map(|seq| (seq, Vec::new())));
        if timed_out.len() + 1 == MAX_TIMEOUTS {
            error.reason += &format!(". That makes {MAX_TIMEOUTS} timeouts for one row");
        } else if policy == OnError::Replace && error.bad_data {
            timed_out.push(error);
            self.queue.again.insert(stuck, timed_out);
            return;
        }
        self.fail(stuck, error.into());
    }

    /// Cancels `attempt`, which is stuck on none of its own rows. All are loaded again.
    pub fn start_over(&mut self, attempt: Attempt) {
        let Some(at) = self.position_of(attempt) else { return };
        let Running { seqs, placed_at, timed_out, .. } = self.running.swap_remove(at);
        debug_assert!(placed_at.is_none(), "a worker that may be given up has no batch slot");
        self.queue.again.extend(seqs.map(|seq| (seq, timed_out.clone())));
    }

    /// How many workers have a sample that was predicted to be slow, or has turned out so.
    pub fn running_slow(&self, now: f64) -> usize {
        let limit = self.timing.spread.map_or(0.0, |spread| spread.slow);
        let is_slow = |running: &&Running| running.predicted_slow || now - running.started > limit;
        self.running.iter().filter(|running| running.is_loading).filter(is_slow).count()
    }

    fn position_of(&self, attempt: Attempt) -> Option<usize> {
        self.running.iter().position(|running| running.attempt == attempt)
    }
}
