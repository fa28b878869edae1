//! The samples that have not started: most in their order, and the predicted-slow ones apart.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use feedline_core::{CostFeatures, SampleError};

use crate::stream::{SeqNo, Stream, first_of, step_of};

/// A sample within the horizon.
pub struct Upcoming {
    pub seq: SeqNo,
    pub index: u64,
    pub features: CostFeatures,
}

#[derive(Default)]
pub struct Queue {
    /// The first sequence number that has neither started nor been set apart.
    pub next: SeqNo,
    /// The later sequence numbers that have.
    out_of_turn: BTreeSet<SeqNo>,
    /// The predicted seconds of those that are set apart.
    pub slow: BTreeMap<SeqNo, f64>,
    /// No prediction in `slow` is above this.
    pub slowest: f64,
    /// Rows whose worker was abandoned, each with the samples that have timed out in its place.
    pub again: BTreeMap<SeqNo, Vec<SampleError>>,
    /// The samples within the horizon.
    pub upcoming: VecDeque<Upcoming>,
    horizon: SeqNo,
}

impl Queue {
    /// The first sequence number that has not started.
    pub fn first(&self) -> SeqNo {
        let others = self.slow.keys().take(1).chain(self.again.keys().take(1));
        others.fold(self.next, |first, &seq| first.min(seq))
    }

    /// Starts up to `max` consecutive rows of one batch.
    pub fn take_next(&mut self, max: usize, stream: &Stream) -> Range<SeqNo> {
        let first = self.next;
        let step = step_of(self.next);
        let batch_end = first_of(step) + stream.rows_at(step) as u64;
        let end = batch_end.min(first.saturating_add(max as u64));
        let end = self.out_of_turn.first().map_or(end, |&taken| end.min(taken));
        self.next = stream.after(end - 1);
        self.skip_out_of_turn(stream);
        first..end
    }

    /// Extends the horizon to `step`, by at most `max` samples.
    pub fn look_ahead(
        &mut self,
        step: u64,
        max: usize,
        stream: &Stream,
        mut describe: impl FnMut(SeqNo) -> Upcoming,
    ) {
        while self.upcoming.pop_front_if(|sample| sample.seq < self.next).is_some() {}
        self.horizon = self.horizon.max(self.next);
        while step_of(self.horizon) < step.min(stream.end) && self.upcoming.len() < max {
            self.upcoming.push_back(describe(self.horizon));
            self.horizon = stream.after(self.horizon);
        }
    }

    /// Decides again which samples within the horizon are set apart: those that get a prediction.
    pub fn set_apart(&mut self, stream: &Stream, if_slow: impl Fn(&Upcoming) -> Option<f64>) {
        for seq in self.slow.split_off(&self.next).into_keys() {
            self.out_of_turn.remove(&seq);
        }
        for sample in &self.upcoming {
            if let Some(cost) = if_slow(sample)
                && self.out_of_turn.insert(sample.seq)
            {
                self.slow.insert(sample.seq, cost);
            }
        }
        self.slowest = self.slow.values().copied().fold(0.0, f64::max);
        self.skip_out_of_turn(stream);
    }

    fn skip_out_of_turn(&mut self, stream: &Stream) {
        while self.out_of_turn.remove(&self.next) {
            self.next = stream.after(self.next);
        }
    }
}
