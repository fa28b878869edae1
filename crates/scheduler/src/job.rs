//! Steps to be loaded: a pass over an epoch, or one batch that a user's sampler asked for.

use std::sync::atomic::{AtomicBool, Ordering};

use feedline_core::Result;
use feedline_core::seed::{Purpose, combine, derive};
use feedline_dataset::{Batch, Dataset};
use feedline_plan::{Epoch, Planned};
use serde::Deserialize;

/// One batch's samples, as the caller of the engine names them.
#[derive(Debug, Default)]
pub struct Listed {
    /// The first row's place in the caller's stream.
    pub position: u64,
    /// Each row's index in the dataset.
    pub indices: Vec<u64>,
    /// For each row, what a worker process needs beside its index. It may be empty.
    pub keys: Vec<Vec<u8>>,
    /// For each row, its RNG root, in place of the pass's. It may be empty.
    pub seeds: Vec<u64>,
    /// Whether only the worker that collates the rows can load them.
    pub whole: bool,
}

enum Rows {
    Planned(Epoch),
    /// The batches of an earlier run take the place of the planned ones.
    Recorded(Epoch, Vec<Vec<Planned>>),
    Listed(Listed),
}

/// What keys a sample's random parameters, beside its own key.
#[derive(Clone, Copy, Debug, Default)]
pub struct RngRoot(u64);

impl RngRoot {
    /// Those of a loader with `seed`.
    pub fn of_epoch(seed: u64, epoch: u64) -> Self {
        Self(derive(Purpose::Augmentation, seed, epoch))
    }
}

pub struct Job {
    rows: Rows,
    /// How many steps are to be loaded.
    pub steps: u64,
    rng_root: RngRoot,
    pub on_error: OnError,
    cancelled: AtomicBool,
}

impl Job {
    /// With `recorded`, those are its steps. Each must have as many rows as the planned one.
    pub fn planned(
        epoch: Epoch,
        recorded: Option<Vec<Vec<Planned>>>,
        seed: u64,
        on_error: OnError,
    ) -> Self {
        let rng_root = RngRoot::of_epoch(seed, epoch.number());
        let (steps, rows) = match recorded {
            Some(batches) => (batches.len() as u64, Rows::Recorded(epoch, batches)),
            None => (epoch.steps(), Rows::Planned(epoch)),
        };
        Self { rows, steps, rng_root, on_error, cancelled: AtomicBool::new(false) }
    }

    pub fn listed(step: Listed, rng_root: RngRoot) -> Self {
        let rows = Rows::Listed(step);
        let cancelled = AtomicBool::new(false);
        Self { rows, steps: 1, rng_root, on_error: OnError::Raise, cancelled }
    }

    /// The plan behind its steps, if there is one.
    pub fn epoch(&self) -> Option<&Epoch> {
        match &self.rows {
            Rows::Planned(epoch) | Rows::Recorded(epoch, _) => Some(epoch),
            Rows::Listed(_) => None,
        }
    }

    pub fn rows(&self, step: u64) -> usize {
        match &self.rows {
            Rows::Planned(epoch) | Rows::Recorded(epoch, _) => epoch.rows(step),
            Rows::Listed(listed) => listed.indices.len(),
        }
    }

    #[inline]
    pub fn row(&self, step: u64, row: usize) -> Planned {
        match &self.rows {
            Rows::Planned(epoch) => epoch.row(step, row),
            Rows::Recorded(_, batches) => batches[step as usize][row],
            Rows::Listed(Listed { position, indices, .. }) => {
                Planned { position: position + row as u64, index: indices[row], valid: true }
            }
        }
    }

    /// The RNG root for the row at `position`.
    #[inline]
    pub fn rng_root_at(&self, position: u64) -> u64 {
        let RngRoot(root) = self.rng_root;
        match &self.rows {
            Rows::Planned(epoch) | Rows::Recorded(epoch, _) => match epoch.occurrence(position) {
                0 => root,
                occurrence => combine(root, occurrence),
            },
            Rows::Listed(listed) => {
                listed.seeds.get((position - listed.position) as usize).copied().unwrap_or(root)
            }
        }
    }

    /// The key that was listed for the row at `position`.
    pub fn key(&self, position: u64) -> Option<&[u8]> {
        let Rows::Listed(listed) = &self.rows else { return None };
        listed.keys.get((position - listed.position) as usize).map(Vec::as_slice)
    }

    /// Pads `batch`, which is one of its steps, and runs the dataset's batch ops on it.
    #[inline]
    pub fn finish(&self, dataset: &Dataset, batch: Batch) -> Result<Batch> {
        let rng_root = self.rng_root_at(batch.position());
        dataset.batching().finish(batch, self.epoch().is_some_and(Epoch::is_bucketed), rng_root)
    }

    pub fn is_whole(&self) -> bool {
        matches!(&self.rows, Rows::Listed(listed) if listed.whole)
    }

    /// Makes workers abandon its rows after their current sample.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

/// What to do with a sample that cannot be loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnError {
    /// Fail at the sample's batch.
    #[default]
    Raise,
    /// Log it, count it, and replace it with another sample.
    Replace,
}
