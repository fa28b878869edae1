//! Giving each epoch its own samples of a mix that uses part of a source.
//!
//! States and records of such a mix have a fingerprint of their own. One with the dataset's plain
//! fingerprint is from a release in which every epoch had the samples of the first, and keeps those.

use std::ops::RangeInclusive;
use std::path::Path;

use feedline_core::seed::combine;
use feedline_core::{Fingerprint, Result};
use feedline_dataset::Dataset;
use feedline_plan::{Epoch, Plan, Planned, State};
use feedline_scheduler::Job;

use super::Loader;
use super::record::Replay;

/// Which epochs continue through a mix's sources. By default all.
#[derive(Clone, Default)]
pub struct Rotation {
    /// The epochs that have the samples of the first.
    fixed: Option<RangeInclusive<u64>>,
}

impl Rotation {
    /// The rotation that `state` was saved under.
    pub fn of_state(state: &State, plan: &Plan, dataset: &Dataset) -> Self {
        let is_fixed = dataset.rotation().rotates()
            && state.difference_from(plan, dataset.fingerprint()).is_none();
        Self { fixed: is_fixed.then(|| state.epoch()..=state.epoch()) }
    }

    /// Opens a record for replay, and takes on the rotation that it was made under.
    pub fn open_replay(&mut self, path: &Path, plan: &Plan, dataset: &Dataset) -> Result<Replay> {
        if dataset.rotation().rotates()
            && let Ok(replay) = Replay::open(path, plan, dataset.fingerprint())
        {
            self.fixed = Some(0..=u64::MAX);
            return Ok(replay);
        }
        Replay::open(path, plan, self.fingerprint(dataset, 0))
    }

    /// What a state in `epoch` knows `dataset` by.
    pub fn fingerprint(&self, dataset: &Dataset, epoch: u64) -> Fingerprint {
        let mut fingerprint = dataset.fingerprint();
        if dataset.rotation().rotates() && !self.is_fixed(epoch) {
            fingerprint.selection = combine(fingerprint.selection, 1);
        }
        fingerprint
    }

    fn is_fixed(&self, epoch: u64) -> bool {
        self.fixed.as_ref().is_some_and(|epochs| epochs.contains(&epoch))
    }
}

impl Loader {
    /// The job that loads `epoch`, or the `recorded` batches in its place.
    pub(super) fn job(&self, epoch: Epoch, mut recorded: Option<Vec<Vec<Planned>>>) -> Job {
        let number = if self.rotation.is_fixed(epoch.number()) { 0 } else { epoch.number() };
        let first = self.planner.dataset.rotation().first_index(number);
        for row in recorded.iter_mut().flatten().flatten() {
            row.index += first;
        }
        Job::planned(epoch.with_first_index(first), recorded, self.plan.seed, self.options.on_error)
    }
}
