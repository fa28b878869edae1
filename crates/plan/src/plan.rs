//! An epoch as one global sequence of positions, which is sharded across the ranks one step at a
//! time.

use std::sync::Arc;

use feedline_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Order, Weights};

/// What to do with the last step of an epoch, if too few samples remain to fill it.
///
/// With 10 samples in batches of 4, `Keep` yields 4, 4 and 2 rows, `Pad` 4, 4 and 4, and `Drop` 4
/// and 4.
///
/// ```
/// # use feedline_plan::Last;
/// # let is_training = true;
/// let last = if is_training { Last::Drop } else { Last::Keep };
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Last {
    /// Yield smaller batches. A rank whose batch would be empty gets one padding sample.
    #[default]
    Keep,
    /// Fill the batches with padding samples, which are flagged as invalid.
    Pad,
    /// Drop the step.
    Drop,
}

/// Everything that decides one rank's batches.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The number of positions in an epoch: the dataset's length, rounded up under class balancing,
    /// or the number of batches under bucketing.
    pub samples: u64,
    /// How each epoch is ordered.
    pub order: Order,
    /// How often each sample occurs, in a full or a block shuffle. By default, once.
    pub weights: Option<Arc<Weights>>,
    /// The user's seed.
    pub seed: u64,
    /// The number of positions in one rank's batch.
    pub batch_size: u64,
    /// This rank.
    pub rank: u64,
    /// The number of ranks.
    pub world_size: u64,
    /// What to do with the final, short step.
    pub last: Last,
}

impl Plan {
    /// Leaves headroom, so that a step's positions can pass the end without overflow.
    const MAX_POSITIONS: u64 = 1 << 62;

    /// Under bucketing a position is a batch, whose rows are numbered from the position times this.
    pub(crate) const ROWS_PER_POSITION: u64 = 1 << 28;

    /// Returns an error if the plan is invalid or would yield no batch.
    pub fn check(&self) -> Result<()> {
        let Self { samples, batch_size, rank, world_size, .. } = *self;
        let problem = if samples == 0 {
            "the dataset is empty".into()
        } else if batch_size == 0 {
            "batch_size must be at least 1".into()
        } else if world_size == 0 {
            "world_size must be at least 1".into()
        } else if rank >= world_size {
            format!("rank must be below world_size ({world_size}), but is {rank}")
        } else if samples.max(batch_size.saturating_mul(world_size)) > Self::MAX_POSITIONS {
            "the dataset's length and batch_size × world_size must each be at most 2^62".into()
        } else if self.steps_from(0) == 0 && matches!(self.order, Order::Bucketed(..)) {
            format!(
                "last=\"drop\" would drop all {samples} batches, since there are {world_size} ranks"
            )
        } else if self.steps_from(0) == 0 {
            format!(
                "last=\"drop\" would drop all {samples} samples, since a global batch has {}; \
                 lower batch_size, or use last=\"keep\"",
                self.stride()
            )
        } else {
            return Ok(());
        };
        Err(Error::Argument(problem))
    }

    /// Whether `other`, a plan for the same data and seed, has the same global sequence.
    pub fn has_order_of(&self, other: &Plan) -> bool {
        match (&self.order, &other.order) {
            (Order::Kept, Order::Kept) | (Order::Full, Order::Full) => true,
            (Order::Block(_, ours), Order::Block(_, theirs)) => ours == theirs,
            (Order::Balanced(_, ours), Order::Balanced(_, theirs)) => ours == theirs,
            (Order::Repeated(ours), Order::Repeated(theirs)) => ours == theirs,
            (Order::Bucketed(_, ours), Order::Bucketed(_, theirs)) => ours == theirs,
            _ => false,
        }
    }

    /// The global batch size: the positions that one step takes, over all ranks.
    pub fn stride(&self) -> u64 {
        self.batch_size * self.world_size
    }

    /// The steps left in an epoch that has reached `position`: the same on every rank.
    pub fn steps_from(&self, position: u64) -> u64 {
        let left = self.samples.saturating_sub(position);
        match self.last {
            Last::Keep | Last::Pad => left.div_ceil(self.stride()),
            Last::Drop => left / self.stride(),
        }
    }

    /// The maximum number of rows in a batch.
    pub fn largest_batch(&self) -> u64 {
        match &self.order {
            Order::Bucketed(buckets, _) => buckets.batch_sizes().1,
            _ => self.rows_from(0),
        }
    }

    /// The rows of a batch whose first position is `first`.
    pub(crate) fn rows_from(&self, first: u64) -> u64 {
        match self.last {
            Last::Keep => {
                let left = self.samples.saturating_sub(first);
                left.div_ceil(self.world_size).clamp(1, self.batch_size)
            }
            Last::Pad | Last::Drop => self.batch_size,
        }
    }

    /// This rank's first position from `start` on. Position p belongs to rank p mod world_size.
    pub(crate) fn first_from(&self, start: u64) -> u64 {
        start + (self.rank + self.world_size - start % self.world_size) % self.world_size
    }
}
