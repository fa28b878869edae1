//! How far the user has come: the epoch, and what was handed over within it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Backlog, Plan};

/// A loader's place in the sequence of epochs. In order, it is the same on every rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    epoch: u64,
    position: u64,
    /// Where the pass started: at 0, or at what was resumed from. All ranks have the same.
    origin: Arc<Backlog>,
    /// This rank's places in the origin, below `position`, that it has not handed over.
    owed: BTreeSet<u64>,
    /// Those from `position` on that it has.
    early: BTreeSet<u64>,
}

impl Cursor {
    /// A cursor whose passes over `epoch` start at `position`.
    pub fn at(epoch: u64, position: u64) -> Self {
        Self::resuming(epoch, Backlog::at(position))
    }

    /// A cursor whose passes over `epoch` give the positions of `origin`.
    pub fn resuming(epoch: u64, origin: Backlog) -> Self {
        Self { epoch, position: origin.position, origin: Arc::new(origin), ..Self::default() }
    }

    /// The current epoch.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The global position that the steps handed over have reached.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The positions that a whole pass gives, over all ranks.
    pub fn origin(&self) -> &Arc<Backlog> {
        &self.origin
    }

    /// What this rank has left of the origin's places.
    pub fn overtaken(&self) -> Backlog {
        let [owed, early] = [&self.owed, &self.early].map(|set| set.iter().copied().collect());
        Backlog { position: self.position, owed, early }
    }

    /// Records that the planned batch was handed over.
    pub fn advance(&mut self, plan: &Plan) {
        self.position += plan.stride();
    }

    /// Records that a batch of `positions` was handed over in the planned one's stead.
    ///
    /// Returns false, and changes nothing, unless they are as many, this rank's, and still to come.
    #[must_use]
    pub fn advance_with(&mut self, plan: &Plan, positions: &[u64]) -> bool {
        let (first, end) = (plan.first_from(self.position), self.position + plan.stride());
        let rows = plan.rows_from(first);
        let planned = (0..rows).map(|row| first + row * plan.world_size);
        let limit = plan.samples.max(planned.clone().next_back().map_or(0, |last| last + 1));
        let is_due = |place: &u64| match *place < self.position {
            true => self.owed.contains(place),
            false => place % plan.world_size == plan.rank && !self.early.contains(place),
        };
        let in_range = positions.iter().filter(|&&position| position < limit);
        let places: BTreeSet<u64> = in_range
            .filter_map(|&position| self.origin.place_of(position))
            .filter(is_due)
            .collect();
        if places.len() as u64 != rows || positions.len() != places.len() {
            return false;
        }
        for place in planned {
            if !self.early.remove(&place) && !places.contains(&place) {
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

    /// Moves on to the next epoch if this one has no step left, and says whether it did.
    pub fn end_epoch_if_done(&mut self, plan: &Plan) -> bool {
        let done = plan.steps_from(self.position) == 0;
        if done {
            *self = Self::at(self.epoch.wrapping_add(1), 0);
        }
        done
    }
}
