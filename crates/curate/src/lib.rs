//! Jobs on whole datasets, ahead of training: packing, verifying, deduplication and statistics.

#![forbid(unsafe_code)]

mod dedup;
mod executor;
mod job;
mod pack;
mod remote;
mod runner;
mod samples;
mod statistics;

pub use dedup::{DedupMethod, DedupOptions, DedupReport, Selection, dedup};
pub use executor::{Cluster, Executor};
pub use pack::{
    Damage, GcOptions, GcReport, PackOptions, PackReport, ReshardOptions, ReshardReport, Skew,
    VerifyOptions, VerifyReport, gc, pack, reshard, verify,
};
pub use runner::TaskRunner;
pub use samples::ObjectConverter;
pub use statistics::{FieldStatistics, Sizes, Statistics, StatisticsOptions, statistics};
