//! Out of order: which batch a finished sample goes into.
//!
//! Batches fill one after another with whatever is ready. When a batch's turn comes, it keeps a
//! batch slot for each sample that may go into no later one. No more than a batch's worth of
//! samples share that deadline, so there is always room for them.

use std::collections::BTreeSet;

use crate::stream::{SeqNo, Stream, step_of};

pub struct SlotAllocator {
    slip: u64,
    /// The steps whose turn has come. Only the last of them can have a free batch slot.
    reached: u64,
    /// That batch's batch slots that are neither taken nor kept.
    free: usize,
    /// Each earlier sequence number has a batch slot, or has one kept for it. This is the first
    /// that `advance` has yet to look at.
    pub provided_for: SeqNo,
    /// The later sequence numbers that have a batch slot.
    placed: BTreeSet<SeqNo>,
}

impl SlotAllocator {
    pub fn new(slip: u64) -> Self {
        Self { slip, reached: 0, free: 0, provided_for: 0, placed: BTreeSet::new() }
    }

    /// Whether a batch cannot be finished without `seq`, which has no batch slot yet.
    pub fn is_awaited(&self, seq: SeqNo) -> bool {
        seq < self.provided_for
    }

    /// The step that has a batch slot for `seq` now.
    pub fn offer(&self, seq: SeqNo, stream: &Stream) -> Option<u64> {
        let allowed = stream.allowed_steps(seq, self.slip);
        if self.is_awaited(seq) {
            return Some(*allowed.end());
        }
        (self.free > 0 && *allowed.start() < self.reached).then(|| self.reached - 1)
    }

    /// Takes the batch slot that was offered. Call `advance` afterwards.
    pub fn accept(&mut self, seq: SeqNo) {
        if !self.is_awaited(seq) {
            self.free -= 1;
            self.placed.insert(seq);
        }
    }

    /// Moves on to the first of the steps before `opened` that has a free batch slot.
    pub fn advance(&mut self, stream: &Stream, opened: u64) {
        while self.free == 0 && self.reached < opened {
            self.free = stream.rows_at(self.reached);
            while step_of(self.provided_for) < stream.end {
                let seq = self.provided_for;
                if !self.placed.remove(&seq) {
                    if *stream.allowed_steps(seq, self.slip).end() > self.reached {
                        break;
                    }
                    self.free -= 1;
                }
                self.provided_for = stream.after(seq);
            }
            self.reached += 1;
        }
    }
}
