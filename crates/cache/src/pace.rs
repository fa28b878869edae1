//! Whether reading from disk is still quicker than doing the work again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The means follow about so many of the latest hits.
const MEMORY: u64 = 16;
/// While the disk is too slow, one lookup in so many tries it again.
const PROBE_EVERY: u64 = 32;

pub struct Pace {
    cores: u64,
    /// The reads that are under way.
    pub readers: AtomicU64,
    /// Running means, in nanoseconds.
    read: AtomicU64,
    cost: AtomicU64,
    hits: AtomicU64,
    lookups: AtomicU64,
}

impl Pace {
    pub fn new(cores: usize) -> Self {
        let (readers, read, cost, hits, lookups) = Default::default();
        Self { cores: cores as u64, readers, read, cost, hits, lookups }
    }

    /// What a read of `time` counts for. More reads than cores can wait side by side.
    pub fn share_of(&self, time: Duration, readers: u64) -> u64 {
        time.as_nanos() as u64 * self.cores / readers.max(self.cores)
    }

    /// A hit took `read` nanoseconds, and making it had taken `cost`.
    pub fn observe(&self, read: u64, cost: Duration) {
        let weight = (self.hits.fetch_add(1, Relaxed) + 1).min(MEMORY);
        let cost = cost.as_nanos() as u64;
        // One thread that was set aside says nothing of the disk.
        for (mean, value) in [(&self.read, read.min(4 * cost)), (&self.cost, cost)] {
            mean.store((mean.load(Relaxed) * (weight - 1) + value) / weight, Relaxed);
        }
    }

    pub fn avoids_disk(&self) -> bool {
        self.hits.load(Relaxed) >= MEMORY
            && self.read.load(Relaxed) > self.cost.load(Relaxed)
            && !self.lookups.fetch_add(1, Relaxed).is_multiple_of(PROBE_EVERY)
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
}
