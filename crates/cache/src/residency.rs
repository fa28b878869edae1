//! Prefetching for an automatic cache, whose entries may be slower to read than to recompute.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use feedline_sys::clock::seconds_queued;
use feedline_sys::lock;
use feedline_sys::page_cache::FileRange;

use crate::collection::Collection;
use crate::entry::{Key, Level};
use crate::read_queue::ReadQueue;

/// The residency of an entry: what its next lookup will find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residency {
    /// There is no such entry.
    Absent,
    /// The entry exists, and needs no prefetching.
    Ready,
    /// The entry is being read from the disk.
    Coming,
    /// Recomputing the sample is faster, so the lookup will bypass the entry.
    PassedOver,
}

impl Collection {
    fn may_bypass(&self) -> bool {
        self.cache.is_automatic && !self.label.is_remote
    }

    fn local_range(&self, salted: Key) -> Option<FileRange> {
        self.local_disk()?.store()?.file_range(salted, self.oldest())
    }

    /// Whether this lookup should recompute its sample instead of waiting for a disk.
    pub(crate) fn bypasses_disk(&self, salted: Key) -> bool {
        let uncached = || self.local_range(salted).and_then(|range| range.uncached_bytes());
        let is_cold = || self.fastest_tier_with(salted).is_some() && uncached() != Some(0);
        self.may_bypass()
            && (self.counters().take_bypass_request(salted.id)
                || self.costs().bypasses_disk() && is_cold())
    }

    /// Starts timing a sample that neither reads nor stores an entry. Call the result when it is
    /// done.
    pub fn time_uncached(&self) -> Option<impl FnOnce()> {
        // The wait for a core grows with the number of workers, and says nothing about the sample.
        let queued = || Duration::from_secs_f64(seconds_queued("thread-self").unwrap_or(0.0));
        (self.may_bypass() && self.costs().wants_uncached()).then(|| {
            let started = Instant::now();
            let before = queued();
            move || {
                let wait = queued().saturating_sub(before);
                self.costs().observe_uncached(started.elapsed().saturating_sub(wait));
            }
        })
    }

    /// Prefetches the entry of `key` for an upcoming lookup. Up to `workers` samples could be
    /// recomputed in parallel instead.
    pub fn predict_residency(&self, key: Key, workers: usize) -> Residency {
        let key = self.salted(key);
        let fastest = self.fastest_tier_with(key).or_else(|| {
            self.catch_up();
            self.fastest_tier_with(key)
        });
        match fastest {
            None => Residency::Absent,
            Some(tier) if tier.level == Level::Memory || !self.may_bypass() => Residency::Ready,
            Some(_) => self.prefetch_from_disk(key, workers),
        }
    }

    /// Records that the source of a bypassed sample is in the page cache.
    pub fn note_warm_source(&self) {
        self.costs().note_warm_source();
    }

    fn prefetch_from_disk(&self, salted: Key, workers: usize) -> Residency {
        let found =
            self.local_range(salted).and_then(|range| Some((range.uncached_bytes()?, range)));
        match (found, self.costs().recompute_time(workers)) {
            (Some((0, _)), _) => {
                self.costs().credit_warm_entry();
                Residency::Ready
            }
            (Some((missing, range)), Some(work)) => {
                let share = missing as f64 / range.len as f64;
                if self.costs().affords(share) && self.try_readahead(range, missing, work) {
                    return Residency::Coming;
                }
                self.counters().request_bypass(salted.id);
                Residency::PassedOver
            }
            _ if self.costs().is_disk_slower() => Residency::PassedOver,
            _ => Residency::Ready,
        }
    }

    /// Starts reading `range`, unless the cores would finish `work` sooner.
    fn try_readahead(&self, range: FileRange, missing: u64, work: Duration) -> bool {
        let new = || Mutex::new(ReadQueue::new(Instant::now()));
        let mut queue = lock(self.cache.read_queue.get_or_make(new));
        let now = Instant::now();
        queue.remove_finished(now, |earlier| earlier.uncached_bytes().unwrap_or(0) == 0);
        let is_accepted = queue.try_push(range.clone(), missing, work, now);
        drop(queue);
        if is_accepted {
            range.readahead();
        }
        is_accepted
    }
}
