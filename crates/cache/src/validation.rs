//! Deciding when the results of user code are recomputed and compared with the cache.
//!
//! User code can be random, and can change in ways that its identity does not show. So some
//! misses are computed more than once, every pass begins with an audit, and some of its hits are
//! computed again. The counts are shared by all processes of a cache.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::audit::{Audit, PassCount};
use crate::disk::manage;
use crate::{Claim, Collection, Hit, now};

/// No hit of a pass is trusted until this many entries have matched their recomputed samples.
const CHECKED_HITS: u32 = 8;
/// After those, hits are checked at this interval, or at this many times a sample's cost.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_INTERVAL_FACTOR: u32 = 100;
/// Code is deterministic once this many repeated runs have matched. A transform that fires with
/// probability 0.1 passes them all at most once in 900 times.
pub const REPEATS: u64 = 64;
/// After those, about this many later misses are repeated, and at least one in `MAX_REPEAT_GAP`.
const LATER_REPEATS: u64 = 32;
const MAX_REPEAT_GAP: u64 = 100;
/// The time for repeating one sample, without and with a timeout on samples.
const MAX_REPEAT_TIME: Duration = Duration::from_secs(1);
pub const MAX_HURRIED_REPEAT_TIME: Duration = Duration::from_millis(50);

/// What has been validated of one collection. All zeros is the initial state.
#[derive(Default)]
#[repr(C)]
pub struct Validation {
    /// The salt of the collection that uses this slot of the board.
    pub owner: AtomicU64,
    pub audit: Audit,
    matched_hits: PassCount,
    misses: AtomicU64,
    matched_repeats: AtomicU64,
    /// When the next periodic check is due, in milliseconds since 1970.
    next_check: AtomicU64,
    /// Entries from before this time are stale.
    pub valid_since: AtomicU64,
    is_random: AtomicU64,
}

impl Collection {
    /// `None` if no user code contributes to its entries.
    pub(crate) fn validation(&self) -> Option<&Validation> {
        let shared = |slot| self.board().validation(slot);
        let own = || self.validation_slot.map_or(&self.local_validation, shared);
        self.label.needs_validation.then(own)
    }

    /// Counts a hit, and says whether it must be compared with a recomputed sample.
    pub fn picks_for_check(&self) -> bool {
        let pass = self.pass();
        self.validation().is_some_and(|own| {
            own.audit.picks_hit(pass, self.label.entries)
                || own.matched_hits.get(pass) < CHECKED_HITS
                || now() >= own.next_check.load(Relaxed)
        })
    }

    /// Records that `hit` equals its recomputed sample.
    pub fn confirm(&self, hit: &Hit) {
        let Some(own) = self.validation() else { return };
        own.matched_hits.increment(self.pass());
        let interval = hit.making().cost.saturating_mul(CHECK_INTERVAL_FACTOR);
        let interval = interval.max(MIN_CHECK_INTERVAL).as_millis() as u64;
        own.next_check.store(now().saturating_add(interval), Relaxed);
    }

    /// Discards all entries, because `hit` differs from its recomputed sample.
    pub fn refute(&self, hit: &Hit) {
        hit.reject();
        // Another worker may have found the same change already.
        if !self.has_discarded(hit) {
            self.discard_entries();
        }
    }

    /// Whether `hit` is from before the latest change of the code that has been found.
    pub fn has_discarded(&self, hit: &Hit) -> bool {
        self.validation().is_some_and(|own| hit.making().time < own.valid_since.load(Relaxed))
    }

    /// Whether it is still unknown if the code is deterministic.
    pub fn wants_repeats(&self) -> bool {
        self.validation().is_some_and(|own| own.matched_repeats.load(Relaxed) < REPEATS)
    }

    /// Counts a miss, and says whether it is to be computed more than once.
    pub fn picks_for_repeat(&self) -> bool {
        let gap = (self.label.entries / LATER_REPEATS).clamp(1, MAX_REPEAT_GAP);
        let is_turn = |own: &Validation| own.misses.fetch_add(1, Relaxed) % gap == gap - 1;
        self.validation().is_some_and(is_turn) || self.wants_repeats()
    }

    /// Records that a repeated run gave the same result.
    pub fn confirm_repeat(&self) {
        if let Some(own) = self.validation() {
            own.matched_repeats.fetch_add(1, Relaxed);
        }
    }

    /// Whether two runs on one sample have differed.
    pub fn is_random(&self) -> bool {
        self.validation().is_some_and(|own| own.is_random.load(Relaxed) != 0)
    }

    /// Records that they have, and discards all entries. An automatic cache gives the `warning`.
    pub fn mark_as_random(&self, warning: &str) {
        if self.validation().is_some_and(|own| own.is_random.swap(1, Relaxed) == 0) {
            self.discard_entries();
            if self.cache.is_automatic {
                self.board().warn(warning);
            }
        }
    }

    fn discard_entries(&self) {
        let Some(own) = self.validation() else { return };
        let valid_since = now() + 1;
        own.valid_since.fetch_max(valid_since, Relaxed);
        own.matched_repeats.store(0, Relaxed);
        // A later run must not check new entries and then trust old ones.
        for (_, site) in self.sites() {
            if let Err(error) = manage::remove_collection(&site.dir, &self.name) {
                self.board().warn(&format!("outdated entries could not be deleted: {error}"));
            }
        }
        // The entry that this thread stores next must count as valid.
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Claim {
    /// How often the sample that has just been computed is to be computed again.
    pub fn repeats(&self) -> u64 {
        let is_hurried = self.collection.board().is_hurried.load(Relaxed) != 0;
        let budget = if is_hurried { MAX_HURRIED_REPEAT_TIME } else { MAX_REPEAT_TIME };
        let affordable = budget.div_duration_f64(self.started.elapsed()) as u64;
        let share = REPEATS.div_ceil(self.collection.label.entries.max(1));
        share.min(affordable.max(u64::from(!is_hurried)))
    }

    /// Runs `work` without counting its time towards the entry's cost.
    pub fn untimed<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let before = self.started.elapsed();
        let result = work();
        self.started += self.started.elapsed() - before;
        result
    }
}
