//! Work on whole datasets, ahead of training.

mod dedup;
mod errand;
mod job;
mod pack;
mod samples;
mod statistics;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use dedup::{DedupMethod, DedupOptions, DedupReport, Selection, dedup};
#[doc(hidden)]
pub use errand::{Elsewhere, Executor, Helper};
pub use pack::{
    Damage, GcOptions, GcReport, PackOptions, PackReport, ReshardOptions, ReshardReport, Skew,
    VerifyOptions, VerifyReport, gc, pack, reshard, verify,
};
#[doc(hidden)]
pub use samples::Reveal;
pub use statistics::{FieldStatistics, Sizes, Statistics, StatisticsOptions, statistics};

/// A panic ends the job anyway.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
