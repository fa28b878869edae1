//! Whether reading from disk is still quicker than doing the work again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::DISK_READ;

/// The means follow about so many of the latest hits.
const MEMORY: u64 = 16;
/// One in so many lookups tries a disk that was too slow, and one in so many samples is timed.
const PROBE_EVERY: u64 = 32;
/// A cold read clearly pays if it spares so many times its own time.
pub const READ_MARGIN: u64 = 2;
/// A read that only warms the page cache costs so many credits, and at most so many are saved up.
const WARMING_COST: u64 = 8;
const MOST_CREDITS: u64 = 16 * WARMING_COST;

/// Whether an entry is read ahead, and so whole. It is not if most of it goes unused.
pub fn is_read_whole(used: f64, size: f64) -> bool {
    2.0 * used >= size
}

/// A running mean. Values that arrive at the same moment may be lost.
#[derive(Default)]
struct Mean {
    value: AtomicU64,
    count: AtomicU64,
}

impl Mean {
    fn add(&self, value: u64) {
        let weight = (self.count.fetch_add(1, Relaxed) + 1).min(MEMORY);
        self.value.store((self.value.load(Relaxed) * (weight - 1) + value) / weight, Relaxed);
    }

    /// `None` until it has enough values.
    fn get(&self) -> Option<u64> {
        (self.count.load(Relaxed) >= MEMORY).then(|| self.value.load(Relaxed))
    }
}

#[derive(Default)]
pub struct Pace {
    cores: u64,
    /// The reads that are under way.
    pub readers: AtomicU64,
    /// In nanoseconds: reading an entry, having made it, and a whole sample without it.
    read: Mean,
    cost: Mean,
    uncached: Mean,
    /// The bytes that a hit reads, and those that it has.
    used: Mean,
    size: Mean,
    lookups: AtomicU64,
    samples: AtomicU64,
    credits: AtomicU64,
}

impl Pace {
    pub fn new(cores: usize) -> Self {
        Self { cores: cores as u64, ..Self::default() }
    }

    /// What a read of `time` counts for. More reads than cores can wait side by side.
    pub fn share_of(&self, time: Duration, readers: u64) -> u64 {
        time.as_nanos() as u64 * self.cores / readers.max(self.cores)
    }

    /// A hit took `read` nanoseconds, and making it had taken `cost`.
    pub fn observe(&self, read: u64, cost: Duration) {
        let cost = cost.as_nanos() as u64;
        // One thread that was set aside says nothing of the disk.
        self.read.add(read.min(4 * cost));
        self.cost.add(cost);
    }

    /// A hit read `used` of its `size` bytes.
    pub fn observe_use(&self, used: u64, size: u64) {
        self.used.add(used);
        self.size.add(size);
    }

    /// Whether to time this sample, which has no entry read or made. Timing all would slow them.
    pub fn wants_uncached(&self) -> bool {
        self.uncached.get().is_none()
            || self.samples.fetch_add(1, Relaxed).is_multiple_of(PROBE_EVERY)
    }

    /// Such a sample took `time`.
    pub fn observe_uncached(&self, time: Duration) {
        self.uncached.add(time.as_nanos() as u64);
    }

    /// What a hit spares at most. Its crop alone may be quicker to make than all of the entry was.
    fn spared(&self) -> Option<u64> {
        Some(self.cost.get()?.min(self.uncached.get().unwrap_or(u64::MAX)))
    }

    /// The time that doing without an entry takes of all `makers` together, if entries are
    /// read ahead.
    pub fn alternative(&self, makers: usize) -> Option<Duration> {
        let is_used = is_read_whole(self.used.get()? as f64, self.size.get()? as f64);
        let makers = self.cores.min(makers as u64).max(1);
        self.spared().filter(|_| is_used).map(|time| Duration::from_nanos(time / makers))
    }

    fn earn(&self, credits: u64) {
        self.credits.update(Relaxed, Relaxed, |had| (had + credits).min(MOST_CREDITS));
    }

    /// An entry was found in the page cache. What it saves pays for bringing another there.
    pub fn note_warm(&self) {
        self.earn(WARMING_COST + 1);
    }

    /// A sample that is made again needs no disk, which is thus free to bring entries.
    pub fn note_warm_source(&self) {
        self.earn(1);
    }

    /// Whether to bring a `share` of an entry into the page cache. That takes time of the cores too,
    /// and if it is about as much as a hit spares, only later epochs gain. Such reads are rationed.
    pub fn affords(&self, share: f64) -> bool {
        let read = (share * self.size.get().unwrap_or(0) as f64 * DISK_READ * 1e9) as u64;
        // Until some samples have gone without their entries, a crop's advantage is unknown.
        let margin = if self.uncached.get().is_some() { READ_MARGIN } else { 4 * READ_MARGIN };
        self.spared().is_none_or(|spared| margin * read < spared)
            || self
                .credits
                .try_update(Relaxed, Relaxed, |had| had.checked_sub(WARMING_COST))
                .is_ok()
    }

    pub fn is_disk_slower(&self) -> bool {
        self.read.get().zip(self.spared()).is_some_and(|(read, spared)| read > spared)
    }

    pub fn avoids_disk(&self) -> bool {
        self.is_disk_slower() && !self.lookups.fetch_add(1, Relaxed).is_multiple_of(PROBE_EVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_disk_is_only_probed_until_it_recovers() {
        let (pace, cost) = (Pace::new(2), Duration::from_millis(1));
        let reads = |milliseconds, readers| {
            let read = pace.share_of(Duration::from_millis(milliseconds), readers);
            (0..3200).filter(|_| !pace.avoids_disk()).inspect(|_| pace.observe(read, cost)).count()
        };
        assert_eq!(reads(3, 16), 3200, "sixteen reads of 3 ms beat two cores at 1 ms");
        assert!(reads(3, 2) < 120);
        assert!(reads(0, 2) > 2500);
    }

    #[test]
    fn reads_that_spare_little_warm_a_growing_share() {
        let cold_after_each_epoch = |uncached| {
            let (pace, mut is_warm) = (Pace::new(2), [false; 1000]);
            for _ in 0..MEMORY {
                pace.observe(0, Duration::from_secs(1));
                pace.observe_use(400_000, 600_000);
                pace.observe_uncached(Duration::from_micros(uncached));
            }
            [(); 4].map(|()| {
                for is_warm in &mut is_warm {
                    if *is_warm {
                        pace.note_warm();
                    } else {
                        pace.note_warm_source();
                        *is_warm = pace.affords(1.0);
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
