//! What every tier stores: some byte strings under a key.

use std::time::Duration;

/// Names an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Which record it is of. A tier has at most one entry for each.
    pub id: u64,
    /// Which version of that record.
    pub stamp: u64,
}

/// The making of an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Making {
    /// When, in milliseconds since 1970. A copy in another tier keeps it.
    pub time: u64,
    pub cost: Duration,
}

/// An entry on its way into a tier.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    pub key: Key,
    pub making: Making,
    pub parts: &'a [&'a [u8]],
}

impl Draft<'_> {
    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.len() as u64).sum()
    }
}

/// What a tier has under an id.
pub enum Found<T> {
    Entry(T),
    /// It was of another version, or too old.
    Stale,
    Damaged,
    Nothing,
}

impl<T> Found<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Found<U> {
        match self {
            Found::Entry(entry) => Found::Entry(change(entry)),
            Found::Stale => Found::Stale,
            Found::Damaged => Found::Damaged,
            Found::Nothing => Found::Nothing,
        }
    }
}

/// An entry's bytes can no longer be trusted, so its sample must be made again.
#[derive(Debug)]
pub struct Lost;

impl From<Lost> for feedline_core::Fault {
    fn from(_: Lost) -> Self {
        Self::fatal("its entry in the cache is damaged")
    }
}
