//! The life of a piece of work: its start, its seat, and its end or its time-out.

use std::ops::Range;

use feedline_core::SampleError;

use super::stream::Ticket;
use super::{Attempt, Dealt, Destination, Done, Observation, Order, Scheduler, Task, Work};
use crate::OnError;
use crate::batch::Chunk;

/// If this many samples time out in one place, it is not the samples.
const MOST_TIME_OUTS: usize = 10;

/// Work that a worker has.
pub struct Running {
    attempt: Attempt,
    pub tickets: Range<Ticket>,
    started: f64,
    /// The step of its seats, once it has any.
    seated_at: Option<u64>,
    /// False for copying, and for finishing what an actor has made.
    is_making: bool,
    predicted_slow: bool,
    timed_out: Vec<SampleError>,
}

/// Totals since the scheduler was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub made: u64,
    pub slow: u64,
    pub started_early: u64,
    /// Samples that went into a later batch than their own.
    pub overtaken: u64,
    pub largest_slip: u64,
}

impl Scheduler {
    pub(super) fn start_making(
        &mut self,
        tickets: Range<Ticket>,
        timed_out: Vec<SampleError>,
        predicted_slow: bool,
        dealt: Dealt,
        now: f64,
    ) -> (Attempt, Work) {
        let (step, count) = (self.stream.step_of(tickets.start), tickets.end - tickets.start);
        if step >= self.window.steps().end {
            self.window.charge_early(tickets.start, None);
        }
        let loose = self.policy.has_timeout && !self.policy.columnar;
        let at_once = !loose && matches!(self.order, Order::Kept);
        let destination = match at_once.then(|| self.seat_rows(tickets.clone())).flatten() {
            Some(chunk) => Destination::Seats(chunk),
            None if loose || count > 1 => Destination::Loose,
            None => Destination::AskLater,
        };
        let (job, own_step) = self.stream.job_at(step);
        let row = self.stream.row_of(tickets.start);
        let (job, rows) = (job.clone(), row..row + count as usize);
        let running = self.add_running(tickets, now);
        running.seated_at = matches!(destination, Destination::Seats(_)).then_some(step);
        running.is_making = !matches!(dealt, Dealt::Arrived(_));
        (running.predicted_slow, running.timed_out) = (predicted_slow, timed_out.clone());
        (
            running.attempt,
            Work::Make(Task {
                job,
                step: own_step,
                stream_step: step,
                rows,
                destination,
                timed_out,
                dealt,
            }),
        )
    }

    pub(super) fn start_placing(&mut self, now: f64) -> Option<(Attempt, Work)> {
        let (first, mut outcome) = self.parked.pop_first()?;
        let chunk = self.seat_rows(first..first + outcome.rows() as u64)?;
        let seated = chunk.rows().len();
        if seated < outcome.rows() {
            self.parked.insert(first + seated as u64, outcome.split_off(seated));
        }
        let job = self.stream.job_at(chunk.assembly().step).0.clone();
        let running = self.add_running(first..first + seated as u64, now);
        (running.seated_at, running.is_making) = (Some(chunk.assembly().step), false);
        Some((running.attempt, Work::Place(job, chunk, outcome)))
    }

    fn add_running(&mut self, tickets: Range<Ticket>, started: f64) -> &mut Running {
        self.attempts += 1;
        self.running.push_mut(Running {
            attempt: Attempt(self.attempts),
            tickets,
            started,
            seated_at: None,
            is_making: true,
            predicted_slow: false,
            timed_out: Vec::new(),
        })
    }

    /// The step that has a seat for `ticket` now.
    pub(super) fn offer(&self, ticket: Ticket) -> Option<u64> {
        match &self.order {
            Order::Kept => {
                Some(self.stream.step_of(ticket)).filter(|step| self.window.steps().contains(step))
            }
            // One that was started early waits for its turn, or slow samples would come in lumps.
            Order::Free(seating) => seating
                .offer(ticket, &self.stream)
                .filter(|&step| ticket < self.queue.next() || self.stream.step_of(ticket) <= step),
        }
    }

    /// Seats for as many of `tickets`, from the first on, as go into one batch.
    fn seat_rows(&mut self, tickets: Range<Ticket>) -> Option<Chunk> {
        let (step, stream) = (self.offer(tickets.start)?, &self.stream);
        let Order::Free(seating) = &mut self.order else {
            let (row, count) = (stream.row_of(tickets.start), tickets.end - tickets.start);
            return self.window.seat(step, Some(row), count as usize);
        };
        let (slip, mut count) = (step.saturating_sub(stream.step_of(tickets.start)), 0);
        for ticket in tickets {
            if seating.offer(ticket, stream) != Some(step) {
                break;
            }
            seating.accept(ticket);
            count += 1;
        }
        seating.advance(stream, self.window.steps().end);
        self.counts.overtaken += if slip > 0 { count as u64 } else { 0 };
        self.counts.largest_slip = self.counts.largest_slip.max(slip);
        self.window.seat(step, None, count)
    }

    /// A seat for the sample of `attempt`, which has come to its last pass.
    pub fn seat(&mut self, attempt: Attempt) -> Option<Chunk> {
        let at = self.position_of(attempt)?;
        let tickets = self.running[at].tickets.clone();
        // Opening its batch now saves a copy later.
        let unopened =
            (self.stream.step_of(tickets.start) + 1).saturating_sub(self.window.steps().end);
        if self.offer(tickets.start).is_none()
            && unopened > 0
            && self.window.may_open(unopened, false)
        {
            (0..unopened).for_each(|_| self.open());
        }
        let chunk = self.seat_rows(tickets)?;
        self.running[at].seated_at = Some(chunk.assembly().step);
        Some(chunk)
    }

    /// Takes in what became of `attempt`. If that was given up, `done` is returned for dropping.
    #[must_use]
    pub fn finish(
        &mut self,
        attempt: Attempt,
        done: Done,
        observations: &[Observation],
        now: f64,
    ) -> Option<Done> {
        let Some(at) = self.position_of(attempt) else { return Some(done) };
        let Running { tickets, started, seated_at, is_making, predicted_slow, .. } =
            self.running.swap_remove(at);
        let isolates = self.policy.isolates_errors;
        let (rows, error) = match done {
            Done::Seated { rows, loose_bytes, error, batch } => {
                let step = seated_at.expect("seats come only from the scheduler");
                self.window.learn(rows, loose_bytes);
                self.window.add_loose(step, loose_bytes);
                batch.into_iter().for_each(|batch| self.window.finish(step, batch));
                (rows, error.filter(|_| !isolates))
            }
            Done::Loose(mut outcome) => {
                let (rows, bytes) = (outcome.rows(), outcome.loose_bytes());
                let error = outcome.error.take_if(|_| !isolates || rows == 0);
                self.window.learn(rows, bytes);
                if self.stream.step_of(tickets.start) >= self.window.steps().end {
                    self.window.charge_early(tickets.start, Some(bytes));
                }
                if rows > 0 {
                    self.parked.insert(tickets.start, outcome);
                }
                (rows, error)
            }
        };
        error.into_iter().for_each(|error| self.fail(tickets.start + rows as u64, error));
        if is_making && rows > 0 {
            let time = (now - started) / rows as f64;
            let is_slow = self.timing.add(time);
            if !predicted_slow {
                self.timing.add_ordinary(time);
            }
            self.counts.slow += u64::from(is_slow && rows == 1 && !self.policy.columnar);
            self.counts.made += rows as u64;
        }
        for &Observation { index, effort, time } in observations {
            self.costs.observe(index, effort, time);
        }
        self.observed += observations.len();
        self.unused_observations += observations.len().max(1);
        None
    }

    /// Gives up `attempt`, which is stuck on its row at `offset`. Its other rows are made again.
    pub fn time_out(&mut self, attempt: Attempt, offset: usize, mut error: SampleError) {
        let Some(at) = self.position_of(attempt) else { return };
        let Running { tickets, seated_at, mut timed_out, .. } = self.running.swap_remove(at);
        let stuck = tickets.start + offset as u64;
        // The stuck thread may yet write to its seats, so their batch is lost.
        if seated_at.is_some() {
            return self.fail(tickets.start, error.into());
        }
        let policy = self.stream.job_at(self.stream.step_of(stuck)).0.on_error;
        self.queue.again.extend(tickets.map(|ticket| (ticket, Vec::new())));
        if timed_out.len() + 1 == MOST_TIME_OUTS {
            error.reason += &format!(". That makes {MOST_TIME_OUTS} time-outs for one row");
        } else if policy == OnError::Replace && error.bad_data {
            timed_out.push(error);
            self.queue.again.insert(stuck, timed_out);
            return;
        }
        self.fail(stuck, error.into());
    }

    /// Gives up `attempt`, which is stuck on none of its own rows. All are made again.
    pub fn start_over(&mut self, attempt: Attempt) {
        let Some(at) = self.position_of(attempt) else { return };
        let Running { tickets, seated_at, timed_out, .. } = self.running.swap_remove(at);
        debug_assert!(seated_at.is_none(), "a worker that may be given up holds no seat");
        self.queue.again.extend(tickets.map(|ticket| (ticket, timed_out.clone())));
    }

    /// How many workers have a sample that was predicted to be slow, or has turned out so.
    pub fn running_slow(&self, now: f64) -> usize {
        let limit = self.timing.spread().map_or(0.0, |spread| spread.slow);
        let is_slow = |running: &&Running| running.predicted_slow || now - running.started > limit;
        self.running.iter().filter(|running| running.is_making).filter(is_slow).count()
    }

    pub(super) fn running_predicted_slow(&self) -> usize {
        self.running.iter().filter(|running| running.predicted_slow).count()
    }

    fn position_of(&self, attempt: Attempt) -> Option<usize> {
        self.running.iter().position(|running| running.attempt == attempt)
    }
}
