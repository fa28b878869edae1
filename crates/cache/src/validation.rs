//! Decides when the results of user code are recomputed and compared with the cache.
//!
//! User code can be random, and can change in ways that its identity does not show. So some misses
//! are computed more than once, every pass begins with an audit, and some of its hits are
//! recomputed. All processes of a cache share the counts.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::audit::{MAX_TIME_UNDER_TIMEOUT, MIN_PROBES};
use crate::clock::now;
use crate::collection::Collection;
use crate::hit::Hit;
use crate::lookup::Claim;
use crate::manage;
use crate::validation_state::{Audit, Validation};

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
/// The time for repeating one sample, if samples have no timeout.
const MAX_REPEAT_TIME: Duration = Duration::from_secs(1);

impl Audit {
    /// Whether the next hit must be checked, because the audit is unfinished or incomplete.
    fn picks_hit(&self, pass: u32, entries: u64) -> bool {
        if self.closed.get(pass) == 0 {
            return true;
        }
        let gap = (entries / MIN_PROBES).max(1);
        self.incomplete.get(pass) > 0
            && (u64::from(self.hits.increment(pass)) + u64::from(pass)).is_multiple_of(gap)
    }
}

impl Collection {
    /// Counts a hit, and says whether it must be compared with a recomputed sample.
    pub fn picks_for_check(&self) -> bool {
        let pass = self.pass();
        self.validation().is_some_and(|state| {
            state.audit.picks_hit(pass, self.label.entries)
                || state.matched_hits.get(pass) < CHECKED_HITS
                || now() >= state.next_check.load(Relaxed)
        })
    }

    /// Records that `hit` equals its recomputed sample.
    pub fn confirm(&self, hit: &Hit) {
        let Some(state) = self.validation() else { return };
        state.matched_hits.increment(self.pass());
        let interval = hit.creation().cost.saturating_mul(CHECK_INTERVAL_FACTOR);
        let interval = interval.max(MIN_CHECK_INTERVAL).as_millis() as u64;
        state.next_check.store(now().saturating_add(interval), Relaxed);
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
        self.validation().is_some_and(|state| hit.creation().time < state.valid_since.load(Relaxed))
    }

    /// Whether it is still unknown if the code is deterministic.
    pub fn wants_repeats(&self) -> bool {
        self.validation().is_some_and(|state| state.matched_repeats.load(Relaxed) < REPEATS)
    }

    /// Counts a miss, and says whether it is to be computed more than once.
    pub fn picks_for_repeat(&self) -> bool {
        let gap = (self.label.entries / LATER_REPEATS).clamp(1, MAX_REPEAT_GAP);
        let is_due = |state: &Validation| state.misses.fetch_add(1, Relaxed) % gap == gap - 1;
        self.validation().is_some_and(is_due) || self.wants_repeats()
    }

    /// Records that a repeated run gave the same result.
    pub fn confirm_repeat(&self) {
        if let Some(state) = self.validation() {
            state.matched_repeats.fetch_add(1, Relaxed);
        }
    }

    /// Whether two runs on one sample have differed.
    pub fn is_random(&self) -> bool {
        self.validation().is_some_and(|state| state.is_random.load(Relaxed) != 0)
    }

    /// Records that two runs have differed, and discards all entries. An automatic cache reports
    /// `warning`.
    pub fn set_random(&self, warning: &str) {
        if self.validation().is_some_and(|state| state.is_random.swap(1, Relaxed) == 0) {
            self.discard_entries();
            if self.cache.is_automatic {
                self.counters().warn(warning);
            }
        }
    }

    fn discard_entries(&self) {
        let Some(state) = self.validation() else { return };
        let valid_since = now() + 1;
        state.valid_since.fetch_max(valid_since, Relaxed);
        state.matched_repeats.store(0, Relaxed);
        // A later run must not check new entries and then trust old ones.
        for config in self.folders() {
            if let Err(error) = manage::remove_collection(&config.dir, &self.name) {
                self.counters().warn(&format!("outdated entries could not be deleted: {error}"));
            }
        }
        // The entry that this thread stores next must count as valid.
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Claim {
    /// How many more times to compute the sample that has just been computed.
    pub fn repeats(&self) -> u64 {
        let has_timeout = self.collection.counters().has_timeout.load(Relaxed) != 0;
        let budget = if has_timeout { MAX_TIME_UNDER_TIMEOUT } else { MAX_REPEAT_TIME };
        let affordable = budget.div_duration_f64(self.started.elapsed()) as u64;
        let share = REPEATS.div_ceil(self.collection.label.entries.max(1));
        share.min(affordable.max(u64::from(!has_timeout)))
    }

    /// Runs `work` without counting its time towards the entry's cost.
    pub fn untimed<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let before = self.started.elapsed();
        let result = work();
        self.started += self.started.elapsed() - before;
        result
    }
}
