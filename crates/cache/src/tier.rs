//! One tier of one collection, whatever it is made of, and whether it takes more.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::arena::Arena;
use crate::disk::{Stakes, Store};
use crate::entry::{Draft, Found, Key};
use crate::hit::Held;
use crate::{Cache, now};

/// After so many entries in a row have not fitted, none is offered for so many milliseconds.
const MOST_REFUSALS: u64 = 8;
const FULL_PAUSE: u64 = 10_000;

/// In the order in which they are asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Memory,
    Disk,
    Shared,
}

pub enum Medium {
    Arena(Arc<Arena>),
    Files(Arc<Store>),
}

pub struct Tier {
    pub level: Level,
    pub medium: Medium,
    refusals: AtomicU64,
    refused_at: AtomicU64,
    has_failed: AtomicBool,
}

impl Tier {
    pub fn new(level: Level, medium: Medium) -> Self {
        let (refusals, refused_at, has_failed) = Default::default();
        Self { level, medium, refusals, refused_at, has_failed }
    }

    /// The bytes that it holds, and its budget.
    pub fn fill(&self) -> (u64, u64) {
        match &self.medium {
            Medium::Arena(arena) => (arena.used(), arena.budget()),
            Medium::Files(store) => (store.used.load(Relaxed), store.budget),
        }
    }

    pub fn store(&self) -> Option<&Arc<Store>> {
        if let Medium::Files(store) = &self.medium { Some(store) } else { None }
    }

    pub fn has(&self, key: Key, oldest: u64) -> bool {
        match &self.medium {
            Medium::Arena(arena) => matches!(arena.find(key, oldest), Found::Entry(_)),
            Medium::Files(store) => store.has(key, oldest),
        }
    }

    pub fn find(&self, key: Key, oldest: u64) -> Found<Held> {
        match &self.medium {
            Medium::Arena(arena) => arena.find(key, oldest).map(Held::Resident),
            Medium::Files(store) => store.find(key, oldest).map(Held::Filed),
        }
    }

    /// Whether it is worth making an entry of `id` for it.
    pub fn wants(&self, id: u64) -> bool {
        if self.has_failed.load(Relaxed) {
            return false;
        }
        let is_refusing = self.refusals.load(Relaxed) > 0;
        let has_waste = || self.store().is_some_and(|store| store.has_waste());
        if is_refusing && (now() > self.refused_at.load(Relaxed) + FULL_PAUSE || has_waste()) {
            self.refusals.store(0, Relaxed);
        }
        self.refusals.load(Relaxed) < MOST_REFUSALS
            || matches!(&self.medium, Medium::Arena(arena) if arena.has_place_for(id))
    }

    /// The bytes that it took, or `None` if there is no room. After an error it takes no more.
    pub fn put(
        &self,
        draft: Draft<'_>,
        stakes: Stakes,
        oldest: u64,
        cache: &Cache,
    ) -> io::Result<Option<u64>> {
        let result = match &self.medium {
            Medium::Arena(arena) => {
                arena.put(draft, cache.has_room_beside_others(self.level, draft.bytes()))
            }
            Medium::Files(store) => {
                store.put(draft, stakes, oldest, self.refusals.load(Relaxed) == 0)
            }
        };
        match result {
            Ok(Some(_)) => self.refusals.store(0, Relaxed),
            Ok(None) => {
                self.refused_at.store(now(), Relaxed);
                self.refusals.fetch_add(1, Relaxed);
            }
            Err(_) => self.has_failed.store(true, Relaxed),
        }
        result
    }
}
