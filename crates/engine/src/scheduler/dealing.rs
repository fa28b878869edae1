//! Scheduling for a loader with actors. Every row goes to the dealer in its turn, and comes back
//! as work for a local thread: to finish what an actor has made, or to make it.

use feedline_plan::Planned;

use super::choice::Choice;
use super::{Attempt, Dealt, Order, Scheduler, Ticket, Work};
use crate::cluster::{Dealer, Sample};
use crate::pipeline::Arrival;

/// Bounds the time under the lock.
const MOST_DEALT_AT_ONCE: usize = 4096;
/// Finishing so many images takes a few hundred microseconds.
const MOST_FINISHED_AT_ONCE: usize = 8;

pub struct Dealing {
    pub dealer: Dealer<Arrival>,
    /// The slot of the sample at an index.
    pub slot_of: Box<dyn Fn(u64) -> u16 + Send>,
    /// How many rows the local threads read ahead.
    pub reach: usize,
}

impl Scheduler {
    /// Gives the dealer the next rows, as far as it has room.
    pub fn deal(&mut self) {
        let stop = self.stop();
        let Some(Dealing { dealer, slot_of, .. }) = &mut self.dealing else { return };
        for _ in 0..dealer.room().min(MOST_DEALT_AT_ONCE) {
            if self.queue.next() >= stop {
                return;
            }
            let ticket = self.queue.take_next(1, &self.stream).start;
            let (job, step) = self.stream.job_at(self.stream.step_of(ticket));
            let Planned { index, position, .. } = job.row(step, self.stream.row_of(ticket));
            dealer.deal(
                ticket,
                Sample { index, draws: job.draws_at(position), slot: slot_of(index) },
            );
        }
    }

    /// Whether rows should not wait for others to fill their request.
    pub fn is_urgent(&self) -> bool {
        self.window.is_low() || self.queue.next() >= self.stop()
    }

    pub(super) fn choose_dealt(&self, dealer: &Dealer<Arrival>) -> Option<Choice> {
        let (stream, stop, opened) = (&self.stream, self.stop(), self.window.steps().end);
        let is_wanted = |ticket: &Ticket| *ticket < stop;
        let has_memory = |ticket: &Ticket| match stream.step_of(*ticket) {
            step if step < opened => self.window.may_fill(step),
            _ => self.window.may_start_early(),
        };
        if dealer
            .first_arrived()
            .filter(is_wanted)
            .filter(has_memory)
            .is_some_and(|ticket| self.offer(ticket).is_some())
        {
            return Some(Choice::Arrived);
        }
        // Out of order, rows after a failure may have taken the seats of rows before it.
        let mut unseated = self.parked.keys().next().copied().into_iter().chain(dealer.first());
        let is_needed = stream.first_of(opened) < stop || unseated.any(|ticket| ticket < stop);
        if is_needed && opened < stream.end() && self.window.may_open(1, false) {
            return Some(Choice::Open);
        }
        dealer.first_local().filter(is_wanted).filter(has_memory).map(Choice::Local)
    }

    pub(super) fn start_arrived(&mut self, now: f64) -> Option<(Attempt, Work)> {
        let dealer = &mut self.dealing.as_mut()?.dealer;
        let first = dealer.first_arrived()?;
        // Out of order, each row asks for its own seat.
        let most = if matches!(self.order, Order::Kept) { MOST_FINISHED_AT_ONCE } else { 1 };
        let arrivals = dealer.take_arrived(most);
        let tickets = first..first + arrivals.len() as u64;
        Some(self.start_making(tickets, Vec::new(), false, Dealt::Arrived(arrivals), now))
    }

    pub(super) fn start_local(&mut self, ticket: Ticket, now: f64) -> Option<(Attempt, Work)> {
        let Dealing { dealer, reach, .. } = self.dealing.as_mut()?;
        let dealt = Dealt::Here {
            coming: dealer.announce_local(*reach),
            failure: dealer.take_local(ticket),
        };
        Some(self.start_making(ticket..ticket + 1, Vec::new(), false, dealt, now))
    }
}
