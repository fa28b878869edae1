//! Work on whole datasets, ahead of training.

mod statistics;

pub use statistics::{FieldStatistics, Sizes, Statistics, StatisticsOptions, statistics};
