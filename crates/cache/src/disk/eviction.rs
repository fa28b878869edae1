//! Eviction from a folder that is full.
//!
//! A collection never evicts its own live entries: over shuffled epochs, each would be evicted just
//! before its next use. It evicts other collections, and its own segments that are idle or mostly
//! dead.

use std::collections::HashMap;
use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use feedline_sys::atomic_struct;

use super::catalog::TOUCH_INTERVAL;
use super::folder::{CollectionFiles, Description, Folder, Ledger, Segment};
use crate::clock::now;

/// A period has as many lookups as this many passes over the source.
const PASSES_PER_PERIOD: u64 = 3;
/// Times of use are updated only at intervals, so a period lasts at least this many milliseconds.
const MIN_PERIOD: u64 = 4 * TOUCH_INTERVAL;

/// What a collection of JPEG seek indexes lists as its only transform.
pub const SEEK_INDEXES: &str = "JPEG indexes";

atomic_struct! {
    /// How much a collection has been used. All zeros is the initial state.
    #[derive(Default)]
    pub struct Usage {
        opened: AtomicU64,
        lookups: AtomicU64,
        /// When the current period began, and when the previous one did.
        starts: [AtomicU64; 2],
    }
}

/// A `Usage`, usually in shared memory, since a worker process may live for only one pass.
pub type SharedUsage = Box<dyn Deref<Target = Usage> + Send + Sync>;

/// Frees space on behalf of one collection. It measures idleness by this rank's own progress.
pub struct Evictor {
    name: String,
    pub description: Description,
    period: u64,
    usage: SharedUsage,
}

impl Evictor {
    pub fn new(name: &str, description: Description, rows: u64, usage: SharedUsage) -> Self {
        let now = now();
        for time in [&usage.opened, &usage.starts[0]] {
            let _ = time.compare_exchange(0, now, Relaxed, Relaxed);
        }
        let period = rows.saturating_mul(PASSES_PER_PERIOD);
        Self { name: name.into(), description, period, usage }
    }

    pub fn count_lookup(&self, now: u64) {
        let Usage { lookups, starts: [current, previous], .. } = &**self.usage;
        if lookups.fetch_add(1, Relaxed) >= self.period && now > current.load(Relaxed) + MIN_PERIOD
        {
            lookups.store(0, Relaxed);
            previous.store(current.swap(now, Relaxed), Relaxed);
        }
    }

    /// Evicts what it may until `needed` more bytes fit `budget`. Requires the lock on sizes.
    /// `live` has the live bytes in each of the collection's segments that has no writer.
    pub fn evict(
        &self,
        folder: &Folder,
        budget: u64,
        needed: u64,
        live: &HashMap<u32, u64>,
    ) -> io::Result<Ledger> {
        let mut collections = folder.collections();
        let mut ledger = folder.recounted(&collections);
        let target = budget.saturating_sub(needed);
        // Anything last used before this time has been idle for a whole period.
        let idle_since = self.usage.starts[1].load(Relaxed).saturating_sub(TOUCH_INTERVAL);
        let mut own = collections.extract_if(.., |collection| collection.name == self.name).last();
        if let Some(own) = &mut own {
            let is_garbage = |segment: &&Segment| {
                let is_mostly_dead = |&live: &u64| live < segment.bytes / 2;
                live.get(&segment.number).is_some_and(is_mostly_dead)
                    || segment.last_used < idle_since
            };
            for segment in own.segments.iter().filter(is_garbage).copied().collect::<Vec<_>>() {
                if ledger.used > target {
                    own.remove_segment(segment.number, &mut ledger)?;
                }
            }
        }
        // A collection that was used since this one was opened, such as a validation set, would
        // only be filled again.
        let unused_since = self.usage.opened.load(Relaxed).max(idle_since);
        for other in collections.iter_mut().filter(|other| other.last_used <= unused_since) {
            if ledger.used > target && !self.needs(other, budget) {
                other.shrink(target, &mut ledger)?;
            }
        }
        // Its budget was larger in an earlier run.
        while let Some(own) =
            own.as_mut().filter(|own| own.bytes > budget && !own.segments.is_empty())
        {
            own.remove_segment(own.segments[0].number, &mut ledger)?;
        }
        Ok(ledger)
    }

    /// Whether `collection` holds the seek indexes of the same source. Those look idle, because
    /// their first lookup comes only after a miss has needed space.
    fn needs(&self, collection: &CollectionFiles, budget: u64) -> bool {
        let is_own_indexes = |description: Description| {
            description.transforms == [SEEK_INDEXES]
                && (&description.source, &description.version)
                    == (&self.description.source, &self.description.version)
        };
        collection.bytes <= budget / 2 && collection.description().is_some_and(is_own_indexes)
    }
}
