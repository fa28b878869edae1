//! Datasets, and the engine that turns them into batches. It knows traits, not codecs or formats.

mod batch;
mod dataset;
mod job;
mod loader;
mod machine;
mod pipeline;
mod scheduler;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use batch::{Batch, Values};
pub use dataset::{Dataset, Grouping, SplitOptions};
pub use loader::{
    Batches, Loader, LoaderOptions, Lookup, MemoryStats, Notice, OnError, Pass, Poll, SlowStats,
    StageStats, Stats,
};
pub use workers::{Straggler, Waiter};

/// A panic is reported as its sample's error, so a poisoned lock is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
