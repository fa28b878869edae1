//! Looking up an entry across the tiers, and claiming a missing one so that it is computed only once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use feedline_sys::locks::Guard;

use crate::clock::now;
use crate::collection::Collection;
use crate::entry::{Creation, Key, Level, Miss, NewEntry};
use crate::hit::{Hit, Origin};
use crate::tier::EntryData;

/// A lookup waits for another worker's claim for this long, or for `WAIT_FACTOR` times the mean cost
/// of an entry if that is longer.
const MIN_WAIT: Duration = Duration::from_secs(10);
const WAIT_FACTOR: u32 = 10;

/// The result of a lookup.
pub enum Lookup {
    /// The entry.
    Hit(Arc<Hit>),
    /// There is no entry. If there is a claim, the caller should compute and store one.
    Miss(Option<Claim>),
}

/// The task of computing an entry. Other lookups of that entry wait until this is dropped.
pub struct Claim {
    pub(crate) collection: Arc<Collection>,
    key: Key,
    time: u64,
    pub(crate) started: Instant,
    _guard: Option<Guard>,
}

impl Collection {
    /// Looks up `key`. If another worker is computing its entry, this waits for the result.
    pub fn look_up(self: &Arc<Self>, key: Key) -> Lookup {
        let found = self.look_up_within(key, MIN_WAIT.max(WAIT_FACTOR * self.mean_cost()));
        found.unwrap_or_else(|| self.miss(None))
    }

    /// Returns `None` if another worker is still computing the entry after `timeout`.
    pub(crate) fn look_up_within(self: &Arc<Self>, key: Key, timeout: Duration) -> Option<Lookup> {
        let key = self.salted(key);
        let bypasses_disk = self.bypasses_disk(key);
        if let Some(hit) = self.find(key, bypasses_disk) {
            return Some(Lookup::Hit(hit));
        } else if bypasses_disk {
            self.counters().bypassed.fetch_add(1, Relaxed);
            return Some(self.miss(None));
        }
        let is_wanted = self.tiers().iter().any(|tier| tier.wants(key.id));
        let guard = if is_wanted { Some(self.locks().take(key.id, timeout)?) } else { None };
        self.catch_up();
        Some(match self.find(key, false) {
            Some(hit) => Lookup::Hit(hit),
            None => self.miss(guard.map(|guard| self.claim(key, Some(guard)))),
        })
    }

    fn claim(self: &Arc<Self>, key: Key, guard: Option<Guard>) -> Claim {
        Claim { collection: self.clone(), key, time: now(), started: Instant::now(), _guard: guard }
    }

    /// A claim for storing an entry that nobody has looked up, unless that entry exists.
    pub fn offer(self: &Arc<Self>, key: Key) -> Option<Claim> {
        (!self.has(key)).then(|| self.claim(self.salted(key), None))
    }

    /// Counts a miss in every tier. Call it for a sample that is computed without a lookup.
    pub fn miss(&self, claim: Option<Claim>) -> Lookup {
        for tier in self.tiers() {
            self.counters().tier(tier.level).misses.fetch_add(1, Relaxed);
        }
        self.counters().misses.fetch_add(1, Relaxed);
        Lookup::Miss(claim)
    }

    fn hit(&self, data: EntryData, key: Key, level: Level) -> Hit {
        let mut missed = [false; 3];
        for tier in self.tiers().iter().take_while(|tier| tier.level != level) {
            missed[tier.level as usize] = true;
        }
        let origin = Origin { accounting: self.accounting.clone(), level, missed };
        Hit::new(data, key.stamp, Some(origin))
    }

    fn find(&self, key: Key, memory_only: bool) -> Option<Arc<Hit>> {
        let tiers = self.tiers();
        let oldest = self.oldest();
        for (at, tier) in tiers.iter().enumerate() {
            let is_disk = tier.level != Level::Memory;
            if is_disk && memory_only {
                break;
            }
            let started = is_disk.then(Instant::now);
            match tier.find(key, oldest) {
                Ok(data) => {
                    let hit = self.hit(data, key, tier.level);
                    if let Some(started) = started {
                        let readers = self.costs().readers.load(Relaxed) + 1;
                        hit.add_time(self.costs().share_of(started.elapsed(), readers));
                    }
                    if self.promote(key, &hit, &tiers[..at]) {
                        return Some(Arc::new(hit));
                    }
                }
                Err(Miss::Stale) => _ = self.counters().stale.fetch_add(1, Relaxed),
                Err(Miss::Damaged) => _ = self.counters().damaged.fetch_add(1, Relaxed),
                Err(Miss::Absent) => {}
            }
        }
        None
    }

    /// Returns the entry of `key` without waiting for it, counting it or copying it to another tier.
    pub fn peek(&self, key: Key) -> Option<Arc<Hit>> {
        let key = self.salted(key);
        let tier = self.fastest_tier_with(key)?;
        let found = tier.find(key, self.oldest());
        if let Err(Miss::Damaged) = found {
            self.counters().damaged.fetch_add(1, Relaxed);
        }
        let mut hit = self.hit(found.ok()?, key, tier.level);
        hit.is_peeked = true;
        Some(Arc::new(hit))
    }
}

impl Claim {
    /// Makes the entry expire no later than `source`, from which it is computed.
    pub fn expire_with(&mut self, source: &Hit) {
        let theirs = source.origin.as_ref().and_then(|origin| origin.accounting.lifetime);
        if let Some((theirs, own)) = theirs.zip(self.collection.accounting.lifetime) {
            self.time =
                self.time.min(source.creation().time.saturating_add(theirs.saturating_sub(own)));
        }
    }

    /// Stores `parts`, which took `cost` to compute, in the tiers that have space.
    pub(crate) fn store_parts(self, parts: &[&[u8]], cost: Duration) {
        let creation = Creation { time: self.time, cost };
        self.collection.put(NewEntry { key: self.key, creation, parts });
    }

    /// Gives up the claim, because the sample cannot be stored for the reason `why`.
    pub fn refuse(self, why: &str) {
        let counters = self.collection.counters();
        counters.unstorable.fetch_add(1, Relaxed);
        counters.warn(&format!("some samples are not cached: {why}"));
    }
}
