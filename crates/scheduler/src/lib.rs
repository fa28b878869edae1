//! When to start which sample, and which batch a finished sample goes into.
//!
//! Everything here is plain state. It starts no thread or process and reads no clock: the caller passes
//! the time, so the tests run it under a virtual one.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "few of its items are public to users, and those have docs")]

pub mod dispatcher;
mod job;
mod scheduler;
mod stream;

pub use job::{Job, Listed, OnError, RngRoot};
pub use scheduler::{
    Assignment, Attempt, Chunks, Counts, Destination, Done, Limits, MIN_NOTABLE, Offload, Policy,
    Scheduler, Spread, Task, Work,
};
pub use stream::{MAX_ROWS, SeqNo};
