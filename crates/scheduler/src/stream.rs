//! The rows to be loaded, as one sequence that runs on from an epoch into the next.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::Job;

/// Names a row: its step in the stream, times `MAX_ROWS`, plus its row in that step.
pub type SeqNo = u64;

/// Bookkeeping takes memory for every row, and a larger batch can only be a mistake.
pub const MAX_ROWS: u64 = 1 << 28;

pub fn first_of(step: u64) -> SeqNo {
    step.saturating_mul(MAX_ROWS)
}

pub fn step_of(seq: SeqNo) -> u64 {
    seq / MAX_ROWS
}

pub fn row_of(seq: SeqNo) -> usize {
    (seq % MAX_ROWS) as usize
}

#[derive(Default)]
pub struct Stream {
    /// Each job, with its first step.
    jobs: VecDeque<(u64, Arc<Job>)>,
    /// The step after the last.
    pub end: u64,
}

impl Stream {
    pub fn push(&mut self, job: Arc<Job>) {
        let first = self.end;
        self.end += job.steps;
        self.jobs.push_back((first, job));
    }

    pub fn cancel(&self) {
        for (_, job) in &self.jobs {
            job.cancel();
        }
    }

    pub fn forget_before(&mut self, step: u64) {
        while self.jobs.pop_front_if(|(first, job)| *first + job.steps <= step).is_some() {}
    }

    /// The job that has `step`, and the step's number within it.
    pub fn job_at(&self, step: u64) -> (&Arc<Job>, u64) {
        let found = self.jobs.partition_point(|(first, _)| *first <= step).checked_sub(1);
        let (first, job) = &self.jobs[found.expect("only delivered steps are forgotten")];
        (job, step - first)
    }

    /// The index of the sample at `seq`, and its RNG root.
    pub fn sample_at(&self, seq: SeqNo) -> (u64, u64) {
        let (job, step) = self.job_at(step_of(seq));
        let row = job.row(step, row_of(seq));
        (row.index, job.rng_root_at(row.position))
    }

    pub fn rows_at(&self, step: u64) -> usize {
        let (job, step) = self.job_at(step);
        job.rows(step)
    }

    /// The next sequence number. Each batch leaves some numbers out.
    pub fn after(&self, seq: SeqNo) -> SeqNo {
        let step = step_of(seq);
        if row_of(seq) + 1 < self.rows_at(step) { seq + 1 } else { first_of(step + 1) }
    }

    /// The steps that may deliver `seq` out of order. They all belong to its own epoch.
    pub fn allowed_steps(&self, seq: SeqNo, slip: u64) -> RangeInclusive<u64> {
        let step = step_of(seq);
        let (job, own_step) = self.job_at(step);
        let Some(epoch) = job.epoch() else { return step..=step };
        let allowed = epoch.allowed_steps(own_step, row_of(seq), slip);
        step - own_step + allowed.start()..=step - own_step + allowed.end()
    }
}
