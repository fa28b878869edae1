//! The `Dataset` tree, the pipelines that load its samples, and the batches that they are written to.
//!
//! It knows the traits of sources and ops, but no format or codec, and it schedules nothing.

#![forbid(unsafe_code)]

pub mod batch;
mod dataset;
pub mod pipeline;

pub use batch::{Batch, Pad, Side, Values};
pub use dataset::{
    Dataset, Exhausted, Grouping, MixOptions, SequenceOptions, SplitOptions, new_cache,
};
