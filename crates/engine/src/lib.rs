//! Datasets, and the engine that turns them into batches. It knows traits, not codecs or formats.

mod batch;
mod dataset;
mod feed;
mod job;
mod loader;
#[doc(hidden)]
mod machine;
mod pipeline;
#[doc(hidden)]
pub mod process;
mod report;
mod scheduler;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use batch::{Batch, Values};
pub use dataset::{Dataset, Exhausted, Grouping, MixOptions, SplitOptions, new_cache};
#[doc(hidden)]
pub use dataset::{Portions, Storage};
#[doc(hidden)]
pub use feed::{Feed, FeedOptions};
#[doc(hidden)]
pub use job::{Draws, Listed};
pub use loader::{
    Batches, BlockShuffle, Loader, LoaderOptions, Lookup, Notice, OnError, Pass, Poll, Relisted,
    Relisting, Shuffle,
};
#[doc(hidden)]
pub use machine::{default_memory, workers as worker_count};
#[doc(hidden)]
pub use report::tiers as explain_tiers;
pub use report::{IoStats, MemoryStats, ProcessStats, SlowStats, StageStats, Stats};
#[doc(hidden)]
pub use workers::Placement;
pub use workers::{Straggler, Waiter};

/// A panic is reported as its sample's error, so a poisoned lock is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
