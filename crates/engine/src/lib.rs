//! The `Loader`, and the thread pool, prefetcher and autotuner that run the scheduler's decisions.

#![forbid(unsafe_code)]

mod feed;
mod loader;
#[allow(missing_docs, reason = "it is internal")]
pub mod workers;

pub use feed::{Feed, FeedOptions};
pub use loader::{
    Batches, BlockShuffle, Buckets, Budget, Loader, LoaderOptions, Lookup, Notice, Pass, Poll,
    Relisted, Relisting, Shuffle,
};
pub use workers::{Placement, Waiter, callables_are_thread_safe};
