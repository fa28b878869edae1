//! One tier of one collection, backed by a shared table or by segment files, and its admission policy.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use feedline_core::Buffer;
use feedline_sys::shared_region::{PinnedEntry, SharedTable};

use crate::cache::Cache;
use crate::clock::now;
use crate::disk::{DiskEntry, StorageCosts, Store};
use crate::entry::{Creation, Key, Level, Miss, NewEntry};

/// After this many entries in a row have not fitted, none is offered for `FULL_PAUSE` milliseconds.
const MAX_REFUSALS: u64 = 8;
const FULL_PAUSE: u64 = 10_000;

pub enum Backend {
    /// Each entry's metadata is its stamp, its time and its cost in nanoseconds. A time of 0 means
    /// that it has been invalidated.
    Table(Arc<SharedTable>),
    Files(Arc<Store>),
}

/// Where the bytes of an entry are.
pub enum EntryData {
    Pinned(Creation, PinnedEntry),
    Disk(DiskEntry),
    /// A copy that is in no tier.
    Owned(Creation, Vec<Buffer>),
}

impl EntryData {
    /// Makes later lookups miss. In a table, the space remains for the entry's successor.
    pub fn invalidate(&self) {
        match self {
            Self::Pinned(_, entry) => {
                let [_, time, _] = entry.metadata();
                time.store(0, Relaxed);
            }
            Self::Disk(entry) => entry.invalidate(),
            Self::Owned(..) => {}
        }
    }
}

pub struct Tier {
    pub level: Level,
    backend: Backend,
    refusals: AtomicU64,
    refused_at: AtomicU64,
    has_failed: AtomicBool,
}

impl Tier {
    pub fn new(level: Level, backend: Backend) -> Self {
        Self { level, backend, refusals: 0.into(), refused_at: 0.into(), has_failed: false.into() }
    }

    pub fn used(&self) -> u64 {
        match &self.backend {
            Backend::Table(table) => table.used(),
            Backend::Files(store) => store.used.load(Relaxed),
        }
    }

    pub fn budget(&self) -> u64 {
        match &self.backend {
            Backend::Table(table) => table.budget(),
            Backend::Files(store) => store.budget,
        }
    }

    pub fn store(&self) -> Option<&Arc<Store>> {
        if let Backend::Files(store) = &self.backend { Some(store) } else { None }
    }

    pub fn has(&self, key: Key, oldest: u64) -> bool {
        match &self.backend {
            Backend::Table(_) => self.find(key, oldest).is_ok(),
            Backend::Files(store) => store.has(key, oldest),
        }
    }

    /// Looks up `key`. An entry that was created before `oldest` is stale.
    pub fn find(&self, key: Key, oldest: u64) -> Result<EntryData, Miss> {
        let table = match &self.backend {
            Backend::Table(table) => table,
            Backend::Files(store) => return store.find(key, oldest).map(EntryData::Disk),
        };
        let entry = table.pin(key.id).ok_or(Miss::Absent)?;
        let [stamp, time, nanoseconds] = entry.metadata().each_ref().map(|word| word.load(Relaxed));
        let data =
            EntryData::Pinned(Creation { time, cost: Duration::from_nanos(nanoseconds) }, entry);
        if time == 0 {
            Err(Miss::Absent)
        } else if stamp != key.stamp || time < oldest {
            data.invalidate();
            Err(Miss::Stale)
        } else {
            Ok(data)
        }
    }

    /// Whether it is worth computing an entry with `id` for this tier.
    pub fn wants(&self, id: u64) -> bool {
        if self.has_failed.load(Relaxed) {
            return false;
        }
        let is_refusing = self.refusals.load(Relaxed) > 0;
        let has_garbage = || self.store().is_some_and(|store| store.has_garbage());
        if is_refusing && (now() > self.refused_at.load(Relaxed) + FULL_PAUSE || has_garbage()) {
            self.refusals.store(0, Relaxed);
        }
        self.refusals.load(Relaxed) < MAX_REFUSALS
            || matches!(&self.backend, Backend::Table(table) if table.contains(id))
    }

    /// Stores an entry, and returns its size, or `None` if it does not fit. After an error, which
    /// becomes the cache's warning, the tier accepts no more entries.
    pub fn put(
        &self,
        entry: NewEntry<'_>,
        costs: StorageCosts,
        oldest: u64,
        cache: &Cache,
    ) -> io::Result<Option<u64>> {
        let result = match &self.backend {
            Backend::Table(table) => {
                let NewEntry { key, creation, parts } = entry;
                let metadata = [key.stamp, creation.time, creation.cost.as_nanos() as u64];
                let may_grow = cache.fits_shared_budget(self.level, entry.bytes());
                table.put(key.id, metadata, parts, may_grow)
            }
            Backend::Files(store) => {
                store.put(entry, costs, oldest, self.refusals.load(Relaxed) == 0)
            }
        };
        match &result {
            Ok(Some(_)) => self.refusals.store(0, Relaxed),
            Ok(None) => {
                self.refused_at.store(now(), Relaxed);
                self.refusals.fetch_add(1, Relaxed);
            }
            Err(error) => {
                self.has_failed.store(true, Relaxed);
                cache.warn_unwritable(self.level, error);
            }
        }
        result
    }
}
