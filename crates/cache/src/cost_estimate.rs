//! Estimates whether reading an entry from disk is faster than recomputing it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The typical seconds to read one byte from a local disk.
pub const DISK_READ: f64 = 1e-9;
/// The typical seconds to read one byte from a shared folder.
pub const SHARED_READ: f64 = 5e-9;
/// The moving averages cover about this many of the latest hits.
const HISTORY: u64 = 16;
/// One in this many lookups probes a disk that was too slow, and one in this many samples is timed.
const PROBE_EVERY: u64 = 32;
/// A cold read is clearly worthwhile if it saves this many times its own duration.
pub const READ_MARGIN: u64 = 2;
/// The credits that a read costs if it only warms the page cache, and the most that can accumulate.
const WARMING_COST: u64 = 8;
const MAX_CREDITS: u64 = 16 * WARMING_COST;

/// Whether an entry is prefetched, which reads all of it. It is not if most of its bytes go unused.
pub fn is_read_whole(used: f64, size: f64) -> bool {
    2.0 * used >= size
}

/// A moving average. Concurrent updates may be lost.
#[derive(Default)]
struct Mean {
    value: AtomicU64,
    count: AtomicU64,
}

impl Mean {
    fn add(&self, value: u64) {
        let weight = (self.count.fetch_add(1, Relaxed) + 1).min(HISTORY);
        self.value.store((self.value.load(Relaxed) * (weight - 1) + value) / weight, Relaxed);
    }

    /// `None` until it has enough values.
    fn get(&self) -> Option<u64> {
        (self.count.load(Relaxed) >= HISTORY).then(|| self.value.load(Relaxed))
    }
}

#[derive(Default)]
pub struct CostEstimate {
    cores: u64,
    /// The number of reads in flight.
    pub readers: AtomicU64,
    /// In nanoseconds: reading an entry, computing an entry, and loading a whole sample without the
    /// cache.
    read: Mean,
    cost: Mean,
    uncached: Mean,
    /// The bytes that a hit reads, and the size of its entry.
    used: Mean,
    size: Mean,
    lookups: AtomicU64,
    samples: AtomicU64,
    credits: AtomicU64,
}

impl CostEstimate {
    pub fn new(cores: usize) -> Self {
        Self { cores: cores as u64, ..Self::default() }
    }

    /// The nanoseconds to charge for a read that took `time`. More reads than there are cores can
    /// wait concurrently.
    pub fn share_of(&self, time: Duration, readers: u64) -> u64 {
        time.as_nanos() as u64 * self.cores / readers.max(self.cores)
    }

    /// Records that a hit took `read` nanoseconds, and that computing its entry had taken `cost`.
    pub fn observe(&self, read: u64, cost: Duration) {
        let cost = cost.as_nanos() as u64;
        // One preempted thread says nothing about the disk.
        self.read.add(read.min(4 * cost));
        self.cost.add(cost);
    }

    /// Records that a hit read `used` of its `size` bytes.
    pub fn observe_use(&self, used: u64, size: u64) {
        self.used.add(used);
        self.size.add(size);
    }

    /// Whether to time this sample, which neither reads nor stores an entry. Timing all would slow
    /// them.
    pub fn wants_uncached(&self) -> bool {
        self.uncached.get().is_none()
            || self.samples.fetch_add(1, Relaxed).is_multiple_of(PROBE_EVERY)
    }

    /// Records that such a sample took `time`.
    pub fn observe_uncached(&self, time: Duration) {
        self.uncached.add(time.as_nanos() as u64);
    }

    /// The most that a hit saves. Computing only a crop may be faster than computing the whole
    /// entry was.
    fn saving(&self) -> Option<u64> {
        Some(self.cost.get()?.min(self.uncached.get().unwrap_or(u64::MAX)))
    }

    /// The wall time per sample if `workers` recompute samples in parallel. Returns `None` unless
    /// entries are worth prefetching.
    pub fn recompute_time(&self, workers: usize) -> Option<Duration> {
        let is_used = is_read_whole(self.used.get()? as f64, self.size.get()? as f64);
        let workers = self.cores.min(workers as u64).max(1);
        self.saving().filter(|_| is_used).map(|time| Duration::from_nanos(time / workers))
    }

    fn earn(&self, credits: u64) {
        self.credits.update(Relaxed, Relaxed, |had| (had + credits).min(MAX_CREDITS));
    }

    /// Records that an entry was in the page cache. The time that this saves pays for warming
    /// another.
    pub fn credit_warm_entry(&self) {
        self.earn(WARMING_COST + 1);
    }

    /// Records that a recomputed sample needs no disk, which leaves the disk free to warm entries.
    pub fn note_warm_source(&self) {
        self.earn(1);
    }

    /// Whether to read the fraction `share` of an entry into the page cache. That costs CPU time
    /// too. If it costs about as much as a hit saves, only later epochs gain, so such reads are
    /// rate-limited.
    pub fn affords(&self, share: f64) -> bool {
        let read = (share * self.size.get().unwrap_or(0) as f64 * DISK_READ * 1e9) as u64;
        // The advantage of computing only a crop is unknown until some samples have bypassed the
        // cache.
        let margin = if self.uncached.get().is_some() { READ_MARGIN } else { 4 * READ_MARGIN };
        let spend = |had: u64| had.checked_sub(WARMING_COST);
        self.saving().is_none_or(|saving| margin * read < saving)
            || self.credits.try_update(Relaxed, Relaxed, spend).is_ok()
    }

    pub fn is_disk_slower(&self) -> bool {
        self.read.get().zip(self.saving()).is_some_and(|(read, saving)| read > saving)
    }

    pub fn bypasses_disk(&self) -> bool {
        self.is_disk_slower() && !self.lookups.fetch_add(1, Relaxed).is_multiple_of(PROBE_EVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_disk_is_only_probed_until_it_recovers() {
        let costs = CostEstimate::new(2);
        let cost = Duration::from_millis(1);
        let reads = |milliseconds, readers| {
            let read = costs.share_of(Duration::from_millis(milliseconds), readers);
            (0..3200)
                .filter(|_| !costs.bypasses_disk())
                .inspect(|_| costs.observe(read, cost))
                .count()
        };
        assert_eq!(reads(3, 16), 3200, "sixteen reads of 3 ms beat two cores at 1 ms");
        assert!(reads(3, 2) < 120);
        assert!(reads(0, 2) > 2500);
    }

    #[test]
    fn reads_that_save_little_warm_a_growing_share() {
        let cold_after_each_epoch = |uncached| {
            let costs = CostEstimate::new(2);
            let mut is_warm = [false; 1000];
            for _ in 0..HISTORY {
                costs.observe(0, Duration::from_secs(1));
                costs.observe_use(400_000, 600_000);
                costs.observe_uncached(Duration::from_micros(uncached));
            }
            [(); 4].map(|()| {
                for is_warm in &mut is_warm {
                    if *is_warm {
                        costs.credit_warm_entry();
                    } else {
                        costs.note_warm_source();
                        *is_warm = costs.affords(1.0);
                    }
                }
                is_warm.iter().filter(|&&is_warm| !is_warm).count()
            })
        };
        assert_eq!(cold_after_each_epoch(5000), [0; 4]);
        let [first, second, _, last] = cold_after_each_epoch(700);
        assert!(first == 875 && second < 650 && last < 10, "{first} {second} {last}");
    }
}
