//! How far the user has come: the epoch, and the position handed over within it.

use crate::Plan;

/// A loader's place in the sequence of epochs. In order, it is the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    epoch: u64,
    position: u64,
    /// Where a new pass starts: 0, or the position that was resumed from.
    origin: u64,
}

impl Cursor {
    /// A cursor whose passes over `epoch` start at `position`.
    pub fn at(epoch: u64, position: u64) -> Self {
        Self { epoch, position, origin: position }
    }

    /// The current epoch.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The global position up to which batches were handed over.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Goes back to where the pass began, and says whether that gives anything up.
    pub fn rewind(&mut self) -> bool {
        std::mem::replace(&mut self.position, self.origin) != self.origin
    }

    /// Records that one batch was handed over.
    pub fn advance(&mut self, plan: &Plan) {
        self.position += plan.stride();
    }

    /// Moves on to the next epoch if this one has no step left, and says whether it did.
    pub fn end_epoch_if_done(&mut self, plan: &Plan) -> bool {
        let done = plan.steps_from(self.position) == 0;
        if done {
            *self = Self::at(self.epoch.wrapping_add(1), 0);
        }
        done
    }
}
