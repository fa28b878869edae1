//! A way to watch and stop a slow `open` or `split` from another thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::{Error, Result};

/// Counts the files that `open` has found, and can stop the work. Clones share one state.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<State>);

#[derive(Debug, Default)]
struct State {
    files: AtomicU64,
    samples: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    /// The files found so far.
    pub fn files(&self) -> u64 {
        self.0.files.load(Relaxed)
    }

    /// The samples gone through so far, by work that reads them all.
    pub fn samples(&self) -> u64 {
        self.0.samples.load(Relaxed)
    }

    #[doc(hidden)]
    pub fn count_samples(&self, samples: u64) {
        self.0.samples.fetch_add(samples, Relaxed);
    }

    /// Makes the work return an error soon.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    #[doc(hidden)]
    pub fn count_file(&self) {
        self.0.files.fetch_add(1, Relaxed);
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        if self.0.cancelled.load(Relaxed) {
            return Err(Error::Stopped("the work was cancelled".into()));
        }
        Ok(())
    }
}
