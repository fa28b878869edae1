//! The ways in which an epoch can be ordered.

use std::sync::Arc;

use crate::{BlockShuffleParams, Classes, Groups, Layout, LengthBuckets, Steps};

/// How the samples of each epoch are ordered.
#[derive(Clone, Debug)]
pub enum Order {
    /// In the dataset's own order.
    Kept,
    /// Any sample may come at any position.
    Full,
    /// Blocks are shuffled, and then the samples within a window of a few blocks.
    Block(Arc<Layout>, BlockShuffleParams),
    /// All classes occur equally often.
    Balanced(Arc<Classes>, Groups),
    /// A prefix of a full shuffle, with each sample repeated this many times in a row.
    Repeated(u64),
    /// Each position is a whole batch of samples of similar length.
    Bucketed(Arc<LengthBuckets>, Steps),
}
