//! Work on whole datasets, ahead of training.

mod dedup;
mod errand;
mod job;
mod pack;
mod samples;
mod statistics;

use feedline_core::lock;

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
