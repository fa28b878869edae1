//! The remainder of a sequence that was consumed out of order.

use serde::{Deserialize, Serialize};

/// The numbers from `position` on, preceded by `owed` and without `early`.
///
/// The two lists are sorted and equally long, so the sequence keeps its length. A *place* is an
/// offset in this sequence, counted from `position`. Beyond the last early number, each place holds
/// its own number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    /// How far the sequence would have come in order.
    pub position: u64,
    /// Numbers below `position` that were overtaken.
    pub owed: Vec<u64>,
    /// Numbers from `position` on that overtook them.
    pub early: Vec<u64>,
}

impl Backlog {
    /// The numbers from `position` on, in order.
    pub fn at(position: u64) -> Self {
        Self { position, ..Self::default() }
    }

    /// Whether nothing was overtaken.
    pub fn is_in_order(&self) -> bool {
        self.owed.is_empty()
    }

    /// Whether this is a valid remainder of `0..len`.
    pub fn fits(&self, len: u64) -> bool {
        let Self { position, owed, early } = self;
        let ascending = |list: &[u64]| list.is_sorted_by(|a, b| a < b);
        let is_ordered = owed.len() == early.len() && ascending(owed) && ascending(early);
        let is_before = owed.iter().all(|number| number < position);
        let is_after = early.iter().all(|number| (*position..len).contains(number));
        *position < len && is_ordered && is_before && is_after
    }

    /// The number at `place`, which is at least `position`. It is never above its place.
    #[inline]
    pub fn get(&self, place: u64) -> u64 {
        if self.is_in_order() {
            return place;
        }
        if let Some(&owed) = self.owed.get((place - self.position) as usize) {
            return owed;
        }
        let unskipped = place - self.owed.len() as u64;
        let mut low = 0;
        let mut high = self.early.len();
        while low < high {
            let middle = (low + high) / 2;
            if self.early[middle] - middle as u64 <= unskipped {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        unskipped + low as u64
    }

    /// The place of `number`, unless it has been consumed.
    pub fn place_of(&self, number: u64) -> Option<u64> {
        if number < self.position {
            return Some(self.position + self.owed.binary_search(&number).ok()? as u64);
        }
        let skipped = self.early.binary_search(&number).err()?;
        Some(number + (self.owed.len() - skipped) as u64)
    }

    /// Composes two remainders: returns the numbers that remain, if `places` remain of this
    /// sequence.
    pub fn then(&self, places: &Backlog) -> Backlog {
        let position = places.position;
        let pushed_back = (position..position + self.owed.len() as u64)
            .filter(|place| places.early.binary_search(place).is_err());
        let owed = places.owed.iter().copied().chain(pushed_back).map(|place| self.get(place));
        let taken = places.early.iter().map(|&place| self.get(place));
        let mut early: Vec<u64> =
            self.early.iter().copied().chain(taken).filter(|&number| number >= position).collect();
        early.sort_unstable();
        Self { position, owed: owed.filter(|&number| number < position).collect(), early }
    }
}
