//! Lets the processes and runs on a machine agree on which collection an automatic cache fills.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use feedline_core::seed::combine;
use feedline_sys::locks::Guard;

use crate::cache::Cache;
use crate::collection::Collection;
use crate::options::CacheOptions;
use crate::tier::Tier;

/// How long to wait for another process to run its trial, and to record its result.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(60);
const RECORD_TIMEOUT: Duration = Duration::from_millis(20);

/// The id of the choice that is recorded for a collection which the user has warmed explicitly.
const WARMED: u64 = 0;

/// The choice of the collection that an automatic cache fills. The result may be none of them.
pub struct Question<'a> {
    cache: &'a Cache,
    candidates: Vec<&'a Arc<Collection>>,
    /// A hash of the candidates, their approximate sizes and the budgets.
    id: u64,
    guard: Option<Guard>,
}

impl Cache {
    /// Records that samples have a timeout, so that none may wait while others are tried.
    pub fn hurry(&self) {
        self.counters.has_timeout.store(1, Relaxed);
    }

    /// The choice among `candidates`.
    pub fn question<'a>(&'a self, candidates: Vec<&'a Arc<Collection>>) -> Question<'a> {
        let CacheOptions { memory, disk, shared_size, .. } = self.options;
        let budgets = [memory, disk, shared_size].map(|budget| budget.unwrap_or(u64::MAX));
        let words = candidates.iter().flat_map(|collection| {
            [collection.salt, collection.label.entries.max(1).ilog2().into()]
        });
        Question { cache: self, id: words.chain(budgets).fold(0, combine), candidates, guard: None }
    }
}

impl Collection {
    fn record_choice(&self, id: u64) {
        self.tiers().iter().filter_map(Tier::store).for_each(|store| store.record_choice(id));
    }

    /// Records that the user has filled it explicitly, so that an automatic cache uses it.
    pub fn set_warmed(&self) {
        self.record_choice(WARMED);
    }
}

impl Question<'_> {
    /// The result, if this run or an earlier one has recorded it.
    pub fn answer(&self) -> Option<Option<usize>> {
        if self.candidates.is_empty() {
            return Some(None);
        } else if let Some(result) = self.cache.counters.choice(self.id) {
            return Some(usize::from(result).checked_sub(1));
        }
        let has_choice = |collection: &Collection, id| {
            collection.folders().any(|folder| folder.has_choice(&collection.name, id))
        };
        let candidates = || self.candidates.iter();
        // Data that has already been downloaded is worth more than a better cache point.
        let warmed = candidates().rposition(|one| one.label.is_remote && has_choice(one, WARMED));
        warmed.or_else(|| candidates().rposition(|one| has_choice(one, self.id))).map(Some)
    }

    fn lock(&self, timeout: Duration) -> Option<Guard> {
        self.candidates.last()?.locks().take(self.id, timeout)
    }

    /// Returns whether the caller may try any samples while the others wait. It may not if an
    /// earlier trial never finished, since one of its samples may kill the process that loads it.
    pub fn begin_trial(&mut self) -> bool {
        let counters = &self.cache.counters;
        if counters.has_timeout.load(Relaxed) == 0 {
            self.guard = self.lock(TRIAL_TIMEOUT);
        }
        if counters.choice(!self.id).is_some() {
            self.guard = None;
        } else if self.guard.is_some() {
            counters.record_choice(!self.id, 0);
        }
        self.guard.is_some()
    }

    /// Records `choice`, unless there is a result already, and returns the result. It calls `fill`
    /// with the chosen candidate before any waiting process goes on.
    pub fn settle(self, choice: Option<usize>, fill: impl FnOnce(usize)) -> Option<usize> {
        let _guard = self.guard.is_none().then(|| self.lock(RECORD_TIMEOUT));
        let choice = self.answer().unwrap_or(choice);
        if let Some(at) = choice {
            fill(at);
            self.candidates[at].record_choice(self.id);
        }
        if self.cache.counters.choice(self.id).is_none() {
            self.cache.counters.record_choice(self.id, choice.map_or(0, |at| at as u16 + 1));
        }
        self.answer().unwrap_or(choice)
    }
}
