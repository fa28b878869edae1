//! What every tier stores: some byte strings under a key.

use std::time::Duration;

/// The tiers, in the order of a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Memory,
    Disk,
    Shared,
}

/// Identifies an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Identifies the source's record. A tier has at most one entry for each.
    pub id: u64,
    /// Identifies the version of that record.
    pub stamp: u64,
}

/// When an entry was computed, and how long that took.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Creation {
    /// In milliseconds since 1970. A copy in another tier has the same time.
    pub time: u64,
    pub cost: Duration,
}

/// An entry that is about to be stored.
#[derive(Clone, Copy)]
pub struct NewEntry<'a> {
    pub key: Key,
    pub creation: Creation,
    pub parts: &'a [&'a [u8]],
}

impl NewEntry<'_> {
    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.len() as u64).sum()
    }
}

/// Why a lookup in one tier returned no entry.
pub enum Miss {
    /// The entry was for another version, or had expired.
    Stale,
    Damaged,
    Absent,
}

/// An entry's bytes cannot be trusted, so its sample must be recomputed.
#[derive(Debug)]
pub struct Damaged;

impl From<Damaged> for feedline_core::Fault {
    fn from(_: Damaged) -> Self {
        Self::fatal("its entry in the cache is damaged")
    }
}
