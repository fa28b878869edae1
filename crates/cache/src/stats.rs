//! What a cache has done.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::board::{Notices, TierCounts};

/// Lookups of samples, or of pieces of remote shards. Prefetched ones count too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheStats {
    /// Those that any tier answered.
    pub hits: u64,
    /// Those that were left to the source.
    pub misses: u64,
    /// Entries that were passed over because their data had changed or their time was up.
    pub stale: u64,
    /// Entries that failed their checksum.
    pub damaged: u64,
    /// Samples that held something which cannot be stored.
    pub unstorable: u64,
    /// Misses of an automatic cache whose disk was slower than the work.
    pub bypassed: u64,
    /// The memory tier.
    pub memory: TierStats,
    /// The local disk.
    pub disk: TierStats,
    /// The shared folder.
    pub shared: TierStats,
}

/// One tier. All is 0 if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TierStats {
    /// The lookups that it answered.
    pub hits: u64,
    /// Those that it passed on.
    pub misses: u64,
    /// The entries that it had no room for. When it is full, few are offered.
    pub refused: u64,
    /// The bytes that were taken from it.
    pub bytes_read: u64,
    /// The bytes that were put into it.
    pub bytes_written: u64,
    /// The bytes that it holds. For a folder, those of all datasets in it.
    pub bytes: u64,
    /// The limit on that.
    pub budget: u64,
}

type Merge = fn(u64, u64) -> u64;

impl TierStats {
    fn of(counts: &TierCounts) -> Self {
        let TierCounts { hits, misses, refused, bytes_read, bytes_written, bytes, budget } = counts;
        let [hits, misses, refused, bytes_read, bytes_written, bytes, budget] =
            [hits, misses, refused, bytes_read, bytes_written, bytes, budget]
                .map(|n| n.load(Relaxed));
        Self { hits, misses, refused, bytes_read, bytes_written, bytes, budget }
    }

    fn merged(self, other: Self, counts: Merge, levels: Merge) -> Self {
        Self {
            hits: counts(self.hits, other.hits),
            misses: counts(self.misses, other.misses),
            refused: counts(self.refused, other.refused),
            bytes_read: counts(self.bytes_read, other.bytes_read),
            bytes_written: counts(self.bytes_written, other.bytes_written),
            bytes: levels(self.bytes, other.bytes),
            budget: levels(self.budget, other.budget),
        }
    }
}

impl CacheStats {
    pub(crate) fn of(board: &Notices) -> Self {
        let [memory, disk, shared] = board.tiers.each_ref().map(TierStats::of);
        let Notices { misses, stale, damaged, unstorable, bypassed, .. } = board;
        let [misses, stale, damaged, unstorable, bypassed] =
            [misses, stale, damaged, unstorable, bypassed].map(|count| count.load(Relaxed));
        let hits = memory.hits + disk.hits + shared.hits;
        Self { hits, misses, stale, damaged, unstorable, bypassed, memory, disk, shared }
    }

    /// The figures of two caches together. They mostly share their folders.
    #[doc(hidden)]
    pub fn and(self, other: Self) -> Self {
        self.merged(other, u64::wrapping_add, [u64::saturating_add, u64::max])
    }

    /// The same counts, for a cache that is gone.
    #[doc(hidden)]
    pub fn emptied(self) -> Self {
        self.merged(self, |count, _| count, [|_, _| 0; 2])
    }

    /// What has happened since `earlier`.
    #[doc(hidden)]
    pub fn since(self, earlier: Self) -> Self {
        self.merged(earlier, u64::saturating_sub, [|now, _| now; 2])
    }

    fn merged(self, other: Self, counts: Merge, [in_memory, on_disk]: [Merge; 2]) -> Self {
        Self {
            hits: counts(self.hits, other.hits),
            misses: counts(self.misses, other.misses),
            stale: counts(self.stale, other.stale),
            damaged: counts(self.damaged, other.damaged),
            unstorable: counts(self.unstorable, other.unstorable),
            bypassed: counts(self.bypassed, other.bypassed),
            memory: self.memory.merged(other.memory, counts, in_memory),
            disk: self.disk.merged(other.disk, counts, on_disk),
            shared: self.shared.merged(other.shared, counts, on_disk),
        }
    }
}
