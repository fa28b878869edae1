//! Scheduling for a loader with actors. Every row goes to the dispatcher in its turn, and comes
//! back as work for a local thread: to finish what an actor has loaded, or to load it.

use feedline_dataset::pipeline::Arrival;

use super::choice::Choice;
use super::{Assignment, Attempt, Scheduler, Work};
use crate::dispatcher::{Dispatcher, Sample};
use crate::stream::{SeqNo, first_of, step_of};

/// Bounds the time under the lock.
const MAX_ASSIGNED_AT_ONCE: usize = 4096;
/// Finishing this many images takes a few hundred microseconds.
const MAX_FINISHED_AT_ONCE: usize = 8;

pub struct Offload {
    pub dispatcher: Dispatcher<Arrival>,
    /// The slot of the sample at an index.
    pub slot_of: Box<dyn Fn(u64) -> u16 + Send>,
    /// How many rows the local threads read ahead.
    pub prefetch_depth: usize,
}

impl Scheduler {
    /// Gives the dispatcher the next rows, as far as it has room.
    pub fn assign(&mut self) {
        let stop = self.stop();
        let Some(Offload { dispatcher, slot_of, .. }) = &mut self.offload else { return };
        for _ in 0..dispatcher.room().min(MAX_ASSIGNED_AT_ONCE) {
            if self.queue.next >= stop {
                return;
            }
            let seq = self.queue.take_next(1, &self.stream).start;
            let (index, rng_root) = self.stream.sample_at(seq);
            dispatcher.assign(seq, Sample { index, rng_root, slot: slot_of(index) });
        }
    }

    /// Whether rows should not wait for others to fill their request.
    pub fn is_urgent(&self) -> bool {
        self.window.is_low() || self.queue.next >= self.stop()
    }

    pub(super) fn choose_assigned(&self, dispatcher: &Dispatcher<Arrival>) -> Option<Choice> {
        let stream = &self.stream;
        let stop = self.stop();
        let opened = self.window.steps().end;
        let is_wanted = |seq: &SeqNo| *seq < stop;
        let has_memory = |seq: &SeqNo| match step_of(*seq) {
            step if step < opened => self.window.may_fill(step),
            _ => self.window.may_start_early(),
        };
        if dispatcher
            .first_arrived()
            .filter(is_wanted)
            .filter(has_memory)
            .is_some_and(|seq| self.offer(seq).is_some())
        {
            return Some(Choice::Arrived);
        }
        // Out of order, rows after a failure may have taken the batch slots of rows before it.
        let mut unplaced = self.parked.keys().next().copied().into_iter().chain(dispatcher.first());
        let is_needed = first_of(opened) < stop || unplaced.any(|seq| seq < stop);
        if is_needed && opened < stream.end && self.window.may_open(1, false) {
            return Some(Choice::Open);
        }
        dispatcher.first_local().filter(is_wanted).filter(has_memory).map(Choice::Local)
    }

    pub(super) fn start_arrived(&mut self, now: f64) -> Option<(Attempt, Work)> {
        let dispatcher = &mut self.offload.as_mut()?.dispatcher;
        let first = dispatcher.first_arrived()?;
        // Out of order, each row asks for its own batch slot.
        let max = if self.allocator.is_none() { MAX_FINISHED_AT_ONCE } else { 1 };
        let arrivals = dispatcher.take_arrived(max);
        let seqs = first..first + arrivals.len() as u64;
        Some(self.start_loading(seqs, Vec::new(), false, Assignment::Arrived(arrivals), now))
    }

    pub(super) fn start_local(&mut self, seq: SeqNo, now: f64) -> Option<(Attempt, Work)> {
        let Offload { dispatcher, prefetch_depth, .. } = self.offload.as_mut()?;
        let coming = dispatcher.announce_local(*prefetch_depth);
        let assigned = Assignment::Here { coming, failure: dispatcher.take_local(seq) };
        Some(self.start_loading(seq..seq + 1, Vec::new(), false, assigned, now))
    }
}
