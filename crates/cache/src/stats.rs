//! A snapshot of a cache's counters.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::counters::{SharedCounters, TierCounters};

/// Counts the lookups of samples, or of chunks of remote shards. Prefetched ones count too.
///
/// ```
/// # use feedline_cache::CacheStats;
/// fn hit_rate(stats: &CacheStats) -> f64 {
///     stats.hits as f64 / (stats.hits + stats.misses).max(1) as f64
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheStats {
    /// The lookups that any tier answered.
    pub hits: u64,
    /// The lookups that fell through to the source.
    pub misses: u64,
    /// Entries that were skipped because their data had changed or their `ttl` had expired.
    pub stale: u64,
    /// Entries that failed their checksum.
    pub damaged: u64,
    /// Samples with a value that cannot be stored.
    pub unstorable: u64,
    /// Misses of an automatic cache whose disk was slower than recomputing the sample.
    pub bypassed: u64,
    /// The memory tier.
    pub memory: TierStats,
    /// The local disk.
    pub disk: TierStats,
    /// The shared folder.
    pub shared: TierStats,
}

/// The statistics of one tier. All are 0 if the cache has no such tier.
///
/// ```
/// # use feedline_cache::TierStats;
/// fn free_bytes(tier: &TierStats) -> u64 {
///     tier.budget.saturating_sub(tier.bytes)
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TierStats {
    /// The lookups that it answered.
    pub hits: u64,
    /// The lookups that it could not answer.
    pub misses: u64,
    /// The entries that it had no space for. Once it is full, few are offered to it.
    pub refused: u64,
    /// The bytes that were read from it.
    pub bytes_read: u64,
    /// The bytes that were written to it.
    pub bytes_written: u64,
    /// The bytes that it holds. For a folder, those of all datasets in it.
    pub bytes: u64,
    /// The maximum for `bytes`.
    pub budget: u64,
}

type Merge = fn(u64, u64) -> u64;

impl TierStats {
    fn of(counts: &TierCounters) -> Self {
        Self {
            hits: counts.hits.load(Relaxed),
            misses: counts.misses.load(Relaxed),
            refused: counts.refused.load(Relaxed),
            bytes_read: counts.bytes_read.load(Relaxed),
            bytes_written: counts.bytes_written.load(Relaxed),
            bytes: counts.bytes.load(Relaxed),
            budget: counts.budget.load(Relaxed),
        }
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
    pub(crate) fn of(counters: &SharedCounters) -> Self {
        let [memory, disk, shared] = counters.tiers.each_ref().map(TierStats::of);
        Self {
            hits: memory.hits + disk.hits + shared.hits,
            misses: counters.misses.load(Relaxed),
            stale: counters.stale.load(Relaxed),
            damaged: counters.damaged.load(Relaxed),
            unstorable: counters.unstorable.load(Relaxed),
            bypassed: counters.bypassed.load(Relaxed),
            memory,
            disk,
            shared,
        }
    }

    /// Combines the statistics of two caches. They usually share their folders, so sizes on disk
    /// are not added.
    #[doc(hidden)]
    pub fn and(self, other: Self) -> Self {
        self.merged(other, u64::wrapping_add, [u64::saturating_add, u64::max])
    }

    /// The same counts with sizes of 0, for a cache that no longer exists.
    #[doc(hidden)]
    pub fn emptied(self) -> Self {
        self.merged(self, |count, _| count, [|_, _| 0; 2])
    }

    /// The counts since `earlier`, with the current sizes.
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
