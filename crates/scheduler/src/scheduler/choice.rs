//! What a free worker should start.
//!
//! The sample that can least afford to wait goes first: the one whose batch's due time, less its
//! predicted time, is earliest. For ordinary samples that is simply their order.

use super::cost::MIN_NOTABLE;
use super::queue::Upcoming;
use super::{Limits, Scheduler};
use crate::stream::{SeqNo, first_of, step_of};

/// Slow samples start as if they took this much longer than predicted.
const MARGIN: f64 = 1.25;
/// A sample that needs memory of its own starts this many steps before it must.
const SPARE_STEPS: f64 = 4.0;
/// The horizon lies at least this many steps beyond the window, for samples slower than any yet.
const MIN_STEPS_AHEAD: u64 = 64;
const MAX_IN_SIGHT: usize = 16_384;
/// Predictions are renewed after this share of the horizon has been loaded, which bounds their
/// cost.
const RENEWALS_PER_HORIZON: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// Copy a sample that was loaded before it had a batch slot.
    Place,
    Again,
    Slow(SeqNo),
    Next,
    /// Finish what an actor has loaded.
    Arrived,
    /// Make a row that was assigned to the local threads.
    Local(SeqNo),
    Open,
}

impl Scheduler {
    pub(super) fn choose(&self, now: f64) -> Option<Choice> {
        let stream = &self.stream;
        let stop = self.stop();
        let parked = self.parked.first_key_value().map(|(&seq, _)| seq);
        if parked.is_some_and(|seq| self.offer(seq).is_some()) {
            return Some(Choice::Place);
        }
        if self.queue.again.first_key_value().is_some_and(|(&seq, _)| seq < stop) {
            return Some(Choice::Again);
        }
        if let Some(offload) = &self.offload {
            return self.choose_assigned(&offload.dispatcher);
        }
        let step = step_of(self.queue.next);
        let opened = self.window.steps().end;
        // A user who waits for one sample, while workers are idle, needs a deeper buffer.
        let deeper = self.user_waits && !self.policy.columnar && self.window.ready() == 0;
        let in_turn = if step < opened && self.queue.next < stop {
            self.window.may_fill(step).then_some(Choice::Next)
        } else {
            // Out of order, rows after a failure may have taken the batch slots of rows before it.
            let needed = first_of(opened) < stop || parked.is_some_and(|seq| seq < stop);
            (needed && opened < stream.end && self.window.may_open(1, deeper))
                .then_some(Choice::Open)
        };
        self.most_urgent_slow(now, in_turn.is_some()).map(Choice::Slow).or(in_turn)
    }

    /// The predicted-slow sample to start, if one is more urgent than the next in turn, or if the
    /// worker would idle otherwise.
    fn most_urgent_slow(&self, now: f64, has_alternative: bool) -> Option<SeqNo> {
        let mut slow = self.queue.slow.iter().take_while(|&(&seq, _)| seq < self.stop()).peekable();
        slow.peek()?;
        let window = self.window.steps();
        let batch_interval = self.batch_interval();
        let due = |step: u64| (step as f64 - window.start as f64) * batch_interval;
        // The last worker that is free for quick samples takes only what the buffer outlasts.
        let ready = self.window.ready();
        let workers = self.window.limits.workers;
        let is_last_worker = workers > 1 && self.running_slow(now) + 1 >= workers;
        let has_better_use = is_last_worker && (has_alternative || ready > 0);
        let longest = if has_better_use { ready as f64 * batch_interval } else { f64::INFINITY };
        // A slow sample stores much work in little memory, so it is the best use of idle time.
        let is_spare = !has_alternative && self.has_spare_worker();
        let may_start_early = self.window.may_start_early();
        let mut earliest = if is_spare { f64::INFINITY } else { due(step_of(self.queue.next)) };
        let mut best = None;
        for (&seq, &cost) in slow {
            let step = step_of(seq);
            if due(step) - MARGIN * self.queue.slowest - SPARE_STEPS * batch_interval > earliest {
                break;
            }
            let latest_start = match self.policy.slip {
                None => due(step) - MARGIN * cost,
                // It may be overtaken, so it need not start before its turn unless it would slip too far.
                Some(slip) => {
                    let deadline = due(*self.stream.allowed_steps(seq, slip).end());
                    (deadline - MARGIN * cost - SPARE_STEPS * batch_interval)
                        .min(due(step) - batch_interval / 2.0)
                }
            };
            let has_memory = || match step.checked_sub(window.end) {
                None => self.window.may_fill(step),
                Some(beyond) => {
                    let is_due = latest_start <= SPARE_STEPS * batch_interval;
                    may_start_early
                        && (is_spare || is_due || self.window.may_open(beyond + 1, false))
                }
            };
            if latest_start < earliest && (cost <= longest || self.is_awaited(seq)) && has_memory()
            {
                best = Some(seq);
                earliest = latest_start;
            }
        }
        best
    }

    /// Whether the other samples would keep up with one more worker on a predicted-slow one.
    fn has_spare_worker(&self) -> bool {
        let Limits { workers, rows, .. } = self.window.limits;
        let needed = self.timing.ordinary.unwrap_or(0.0) * rows as f64 / self.batch_interval();
        let on_slow = self.running.iter().filter(|running| running.predicted_slow).count();
        on_slow as f64 + 1.0 + needed <= workers as f64
    }

    /// Whether starting other samples first could finish no batch.
    fn is_awaited(&self, seq: SeqNo) -> bool {
        match &self.allocator {
            None => seq < self.queue.next,
            Some(allocator) => allocator.is_awaited(seq),
        }
    }

    /// Predicts the samples within the horizon again, if enough has been learned since last time.
    pub(super) fn renew_predictions(&mut self) {
        let due = (self.queue.upcoming.len() / RENEWALS_PER_HORIZON).min(self.observed / 2);
        let Some(spread) = self.timing.spread.filter(|_| self.unused_observations > due) else {
            return;
        };
        self.unused_observations = 0;
        // Looking ahead costs a good part of a sample that takes a few microseconds.
        if spread.mean < MIN_NOTABLE / 100.0 && self.costs.slowest < MIN_NOTABLE {
            return;
        }
        self.costs.refit();
        let batch_interval = self.batch_interval();
        let to_hide_slowest = (MARGIN * self.costs.slowest / batch_interval) as u64;
        let horizon = (self.window.steps().end + MIN_STEPS_AHEAD).saturating_add(to_hide_slowest);
        let horizon = horizon.min(self.unread_from);
        let stream = &self.stream;
        let estimate = &mut self.estimate;
        self.queue.look_ahead(horizon, MAX_IN_SIGHT, stream, |seq| {
            let (index, rng_root) = stream.sample_at(seq);
            Upcoming { seq, index, features: estimate(index, rng_root) }
        });
        let notable = [MIN_NOTABLE, batch_interval / 2.0, spread.slow, MARGIN * spread.mean];
        let notable = notable.into_iter().fold(0.0, f64::max);
        self.queue.set_apart(stream, |sample| {
            self.costs
                .predict_if_odd(sample.index, &sample.features, MARGIN)
                .filter(|&cost| cost > notable)
        });
    }
}
