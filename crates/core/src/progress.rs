//! A way to watch and stop slow work, such as `open` or `pack`, from another thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use crate::{Error, Result, lock};

/// Reports the progress of slow work, and can cancel it. Clones share one state.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<State>);

#[derive(Debug, Default)]
struct State {
    files: AtomicU64,
    samples: AtomicU64,
    stage: Mutex<Option<ProgressStage>>,
    cancelled: AtomicBool,
}

/// What a job is doing, and how far it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProgressStage {
    /// Such as `writing`.
    pub name: &'static str,
    /// What is counted, such as `samples`.
    pub unit: &'static str,
    /// How many are done.
    pub done: u64,
    /// How many there are.
    pub total: u64,
}

impl Progress {
    /// The files found so far.
    pub fn files(&self) -> u64 {
        self.0.files.load(Relaxed)
    }

    /// The samples processed so far, by work that reads them all.
    pub fn samples(&self) -> u64 {
        self.0.samples.load(Relaxed)
    }

    /// Adds `samples` units to the current stage.
    pub fn count_samples(&self, samples: u64) {
        self.0.samples.fetch_add(samples, Relaxed);
    }

    /// The current stage of a job such as `pack`.
    pub fn stage(&self) -> Option<ProgressStage> {
        let stage = *lock(&self.0.stage);
        stage.map(|stage| ProgressStage { done: self.samples(), ..stage })
    }

    /// Starts a stage, whose units `count_samples` counts.
    pub fn begin(&self, name: &'static str, unit: &'static str, total: u64) {
        self.0.samples.store(0, Relaxed);
        let stage = ProgressStage { name, unit, done: 0, total };
        *lock(&self.0.stage) = Some(stage);
    }

    /// Makes the work return an error soon.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    /// Counts one more listed file.
    pub fn count_file(&self) {
        self.0.files.fetch_add(1, Relaxed);
    }

    /// Fails if the work has been cancelled.
    pub fn check(&self) -> Result<()> {
        if self.0.cancelled.load(Relaxed) {
            return Err(Error::Stopped("the work was cancelled".into()));
        }
        Ok(())
    }
}
