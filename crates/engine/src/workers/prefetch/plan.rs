//! Splits a job into spans of steps whose rows are requested together.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use feedline_dataset::Dataset;
use feedline_plan::{Epoch, ShuffleWindow};
use feedline_scheduler::Job;

/// Steps are requested together up to about this size, so that byte ranges can merge.
const SPAN_BYTES: u64 = 4 << 20;
const MAX_SPAN_ROWS: usize = 1 << 16;

/// How far ahead to read.
#[derive(Clone, Copy, Debug)]
pub struct PrefetchLimits {
    /// The memory for what is loaded. What the open batches need is loaded even beyond it.
    pub budget: u64,
    pub row_bytes: u64,
    /// Whether the whole dataset is kept, so that any order is cheap.
    pub keeps_all: bool,
    /// How many steps after its own a row may still be wanted.
    pub margin: u64,
    /// Whether the rows that a cache has are left out.
    pub skips_cached: bool,
}

/// What is left to ask for of one job.
pub struct Walk {
    pub job: Arc<Job>,
    /// The number of the job's first step in the stream.
    pub first: u64,
    step: u64,
    windows: Option<VecDeque<ShuffleWindow>>,
}

impl Walk {
    pub fn new(job: Arc<Job>) -> Self {
        // A single batch needs only its own rows, not its whole shuffle window.
        let windows = job.epoch().filter(|_| job.steps > 1).and_then(Epoch::windows);
        Self { job, first: 0, step: 0, windows: windows.map(Into::into) }
    }

    pub fn next_step(&self) -> u64 {
        match &self.windows {
            Some(windows) => windows.front().map_or(u64::MAX, |window| window.steps.start),
            None => self.step,
        }
    }

    /// The next stretch's end in the stream and its samples, unless they need more than `room`.
    pub fn take(
        &mut self,
        dataset: &Dataset,
        limits: PrefetchLimits,
        room: u64,
    ) -> Option<(u64, Vec<Range<u64>>)> {
        let job = &self.job;
        let fits = |rows: u64| rows.saturating_mul(limits.row_bytes) <= room;
        if limits.keeps_all && job.steps > 1 {
            self.step = job.steps;
            self.windows = None;
            let first = job.epoch().map_or(0, Epoch::first_index);
            let all = first..first + dataset.len();
            return Some((self.first + job.steps + 1, std::iter::once(all).collect()));
        }
        if let Some((windows, epoch)) = self.windows.as_mut().zip(job.epoch()) {
            let window = windows.pop_front_if(|window| fits(window.samples))?;
            return Some((self.first + window.steps.end, epoch.indices_in(&window)));
        }
        let mut indices = Vec::new();
        while self.step < job.steps
            && fits((indices.len() + job.rows(self.step)) as u64)
            && indices.len() < MAX_SPAN_ROWS
            && indices.len() as u64 * limits.row_bytes < SPAN_BYTES.min(limits.budget / 8 + 1)
        {
            let rows = (0..job.rows(self.step)).map(|row| job.row(self.step, row).index);
            indices.extend(rows.map(|index| index..index + 1));
            self.step += 1;
        }
        (!indices.is_empty()).then_some((self.first + self.step, indices))
    }
}
