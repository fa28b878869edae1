//! The rows to be made, as one sequence that runs on from an epoch into the next.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::job::Job;

/// Names a row: its step in the stream, times the rows of a full batch, plus its row in that step.
pub type Ticket = u64;

pub struct Stream {
    rows: u64,
    /// Each job, with its first step.
    jobs: VecDeque<(u64, Arc<Job>)>,
    end: u64,
}

impl Stream {
    pub fn new(rows: usize) -> Self {
        Self { rows: rows as u64, jobs: VecDeque::new(), end: 0 }
    }

    pub fn push(&mut self, job: Job) {
        let first = self.end;
        self.end += job.steps;
        self.jobs.push_back((first, Arc::new(job)));
    }

    pub fn cancel(&self) {
        self.jobs.iter().for_each(|(_, job)| job.cancel());
    }

    pub fn forget_before(&mut self, step: u64) {
        while self.jobs.pop_front_if(|(first, job)| *first + job.steps <= step).is_some() {}
    }

    /// The step after the last.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn first_of(&self, step: u64) -> Ticket {
        step * self.rows
    }

    pub fn step_of(&self, ticket: Ticket) -> u64 {
        ticket / self.rows
    }

    pub fn row_of(&self, ticket: Ticket) -> usize {
        (ticket % self.rows) as usize
    }

    /// The job that has `step`, and the step's number within it.
    pub fn job_at(&self, step: u64) -> (&Arc<Job>, u64) {
        let found = self.jobs.iter().rfind(|(first, _)| *first <= step);
        let (first, job) = found.expect("only steps that were handed over are forgotten");
        (job, step - first)
    }

    pub fn rows_at(&self, step: u64) -> usize {
        let (job, step) = self.job_at(step);
        job.epoch.rows(step)
    }

    /// The next ticket. A short batch leaves some numbers out.
    pub fn after(&self, ticket: Ticket) -> Ticket {
        let step = self.step_of(ticket);
        if self.row_of(ticket) + 1 < self.rows_at(step) {
            ticket + 1
        } else {
            self.first_of(step + 1)
        }
    }

    /// The steps that may deliver `ticket` out of order. They all belong to its own epoch.
    pub fn allowed_steps(&self, ticket: Ticket, slip: u64) -> RangeInclusive<u64> {
        let step = self.step_of(ticket);
        let (job, own_step) = self.job_at(step);
        let allowed = job.epoch.allowed_steps(own_step, self.row_of(ticket), slip);
        step - own_step + allowed.start()..=step - own_step + allowed.end()
    }
}
