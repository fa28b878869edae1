//! The `Loader`, and the thread pool, prefetcher and autotuner that run the scheduler's decisions.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "few of its items are public to users, and those have docs")]

mod feed;
mod loader;
pub mod workers;

pub use feed::{Feed, FeedOptions};
pub use loader::{
    Batches, BlockShuffle, Buckets, Budget, Loader, LoaderOptions, Lookup, Notice, Pass, Poll,
    Relisted, Relisting, Shuffle,
};
pub use workers::{Placement, Waiter, callables_are_thread_safe};
