//! Agreeing, among the processes and runs of a machine, on which collection to fill.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use feedline_core::seed::combine;

use crate::collection::WARMED;
use crate::disk::Site;
use crate::locks::Guard;
use crate::{Cache, CacheOptions, Collection};

/// Another's trial is awaited this long, and another's note of its result this long.
const TRIAL_PATIENCE: Duration = Duration::from_secs(60);
const NOTE_PATIENCE: Duration = Duration::from_millis(20);

/// Which of some collections an automatic cache is to fill. The answer may be none.
pub struct Question<'a> {
    cache: &'a Cache,
    candidates: Vec<&'a Arc<Collection>>,
    /// It stands for the candidates too, under these budgets and at about this size.
    name: u64,
    turn: Option<Guard>,
}

impl Cache {
    /// Notes that samples have a time limit, so that none may wait for others to be tried.
    pub fn hurry(&self) {
        self.board.is_hurried.store(1, Relaxed);
    }

    /// The choice among `candidates`.
    pub fn question<'a>(&'a self, candidates: Vec<&'a Arc<Collection>>) -> Question<'a> {
        let CacheOptions { memory, disk, shared_size, .. } = self.options;
        let budgets = [memory, disk, shared_size].map(|budget| budget.unwrap_or(u64::MAX));
        let own = candidates
            .iter()
            .flat_map(|each| [each.salt, each.label.entries.max(1).ilog2().into()]);
        Question { cache: self, name: own.chain(budgets).fold(0, combine), candidates, turn: None }
    }
}

impl Question<'_> {
    /// The answer, if this run or an earlier one has found it.
    pub fn answer(&self) -> Option<Option<usize>> {
        if self.candidates.is_empty() {
            return Some(None);
        } else if let Some(answer) = self.cache.board.answer(self.name) {
            return Some(usize::from(answer).checked_sub(1));
        }
        let latest = |is_it: &dyn Fn(&Collection, &Site) -> bool| {
            self.candidates.iter().rposition(|each| each.sites().any(|(_, site)| is_it(each, site)))
        };
        // What has been fetched from a server is worth more than a better place for the cache.
        let warmed =
            latest(&|each, site| each.label.is_remote && site.has_choice(&each.name, WARMED));
        warmed.or_else(|| latest(&|each, site| site.has_choice(&each.name, self.name))).map(Some)
    }

    fn wait_for_turn(&self, patience: Duration) -> Option<Guard> {
        self.candidates.last()?.locks().take(self.name, patience)
    }

    /// Whether the caller may try any samples while the others wait. Not if a trial has broken off,
    /// since one of its samples may kill whoever makes it.
    pub fn begin_trial(&mut self) -> bool {
        let board = &self.cache.board;
        if board.is_hurried.load(Relaxed) == 0 {
            self.turn = self.wait_for_turn(TRIAL_PATIENCE);
        }
        if board.answer(!self.name).is_some() {
            self.turn = None;
        } else if self.turn.is_some() {
            board.settle(!self.name, 0);
        }
        self.turn.is_some()
    }

    /// Makes `choice` the answer, unless there is one. `fill` is told which it is before anyone who waits.
    pub fn settle(self, choice: Option<usize>, fill: impl FnOnce(usize)) -> Option<usize> {
        let _turn = self.turn.is_none().then(|| self.wait_for_turn(NOTE_PATIENCE));
        let choice = self.answer().unwrap_or(choice);
        if let Some(at) = choice {
            fill(at);
            self.candidates[at].mark_choice(self.name);
        }
        if self.cache.board.answer(self.name).is_none() {
            self.cache.board.settle(self.name, choice.map_or(0, |at| at as u16 + 1));
        }
        self.answer().unwrap_or(choice)
    }
}
