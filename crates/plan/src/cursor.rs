//! A loader's progress: the epoch, and what has been yielded within it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Backlog, Plan};

/// A loader's progress through its epochs. If batches are yielded in order, it is the same on every
/// rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    epoch: u64,
    position: u64,
    /// Where the pass started: at 0, or at the state that it resumed. It is the same on every rank.
    origin: Arc<Backlog>,
    /// This rank's places in the origin, below `position`, that it has not yielded yet.
    owed: BTreeSet<u64>,
    /// This rank's places from `position` on that it has already yielded.
    early: BTreeSet<u64>,
}

impl Cursor {
    /// A cursor whose passes over `epoch` start at `position`.
    pub fn at(epoch: u64, position: u64) -> Self {
        Self::resuming(epoch, Backlog::at(position))
    }

    /// A cursor whose passes over `epoch` yield the positions of `origin`.
    pub fn resuming(epoch: u64, origin: Backlog) -> Self {
        Self { epoch, position: origin.position, origin: Arc::new(origin), ..Self::default() }
    }

    /// The current epoch.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The global position that the yielded steps have reached.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The positions that a whole pass yields, over all ranks.
    pub fn origin(&self) -> &Arc<Backlog> {
        &self.origin
    }

    /// The origin's places that remain for this rank.
    pub fn overtaken(&self) -> Backlog {
        let owed = self.owed.iter().copied().collect();
        let early = self.early.iter().copied().collect();
        Backlog { position: self.position, owed, early }
    }

    /// Records that the planned batch was yielded.
    pub fn advance(&mut self, plan: &Plan) {
        self.position += plan.stride();
    }

    /// Records that a batch of `positions` was yielded instead of the planned one.
    ///
    /// Returns false, and changes nothing, unless the batch has the planned size, and all its
    /// positions belong to this rank and have not been yielded yet.
    #[must_use]
    pub fn advance_with(&mut self, plan: &Plan, positions: &[u64]) -> bool {
        let first = plan.first_from(self.position);
        let end = self.position + plan.stride();
        let rows = plan.rows_from(first);
        let planned = (0..rows).map(|row| first + row * plan.world_size);
        let limit = plan.samples.max(planned.clone().next_back().map_or(0, |last| last + 1));
        let is_due = |place: &u64| match *place < self.position {
            true => self.owed.contains(place),
            false => place % plan.world_size == plan.rank && !self.early.contains(place),
        };
        let in_range = positions.iter().filter(|&&position| position < limit);
        let places = in_range.filter_map(|&position| self.origin.place_of(position));
        let places: BTreeSet<u64> = places.filter(is_due).collect();
        if places.len() as u64 != rows || positions.len() != places.len() {
            return false;
        }
        for place in planned {
            let came_early = self.early.remove(&place);
            if !came_early && !places.contains(&place) {
                self.owed.insert(place);
            }
        }
        for place in places {
            self.owed.remove(&place);
            self.early.extend((place >= end).then_some(place));
        }
        self.position = end;
        true
    }

    /// Moves on to the next epoch if this one has no step left, and returns whether it did.
    pub fn end_epoch_if_done(&mut self, plan: &Plan) -> bool {
        let done = plan.steps_from(self.position) == 0;
        if done {
            *self = Self::at(self.epoch.wrapping_add(1), 0);
        }
        done
    }
}
