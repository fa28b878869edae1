//! An epoch as one global sequence of positions, dealt to ranks a step at a time.

use feedline_core::seed::{Purpose, Rng, combine, derive};
use feedline_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Permutation;

/// What to do with an epoch's final, short step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Last {
    /// Deliver it short. A rank that would be left empty gets one stand-in.
    #[default]
    Keep,
    /// Fill it with stand-ins.
    Pad,
    /// Leave it out.
    Drop,
}

/// Everything that decides one rank's batches.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The dataset's length.
    pub samples: u64,
    /// Whether each epoch has its own random order.
    pub shuffle: bool,
    /// The user's seed.
    pub seed: u64,
    /// Samples in one rank's batch.
    pub batch_size: u64,
    /// This rank.
    pub rank: u64,
    /// The number of ranks.
    pub world_size: u64,
    /// What to do with the final, short step.
    pub last: Last,
}

impl Plan {
    /// Leaves room for a step's positions to pass the end without overflow.
    const MOST_POSITIONS: u64 = 1 << 62;

    /// Refuses a plan that could deliver nothing.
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
        } else if samples.max(batch_size.saturating_mul(world_size)) > Self::MOST_POSITIONS {
            "the dataset's length and batch_size × world_size must each be at most 2^62".into()
        } else if self.steps_from(0) == 0 {
            format!(
                "last=\"drop\" would drop all {samples} samples, since a step takes {}; \
                 lower batch_size, or use last=\"keep\"",
                self.stride()
            )
        } else {
            return Ok(());
        };
        Err(Error::Argument(problem))
    }

    /// The positions that one step takes, over all ranks.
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

    /// The most rows that any batch has.
    pub fn largest_batch(&self) -> u64 {
        self.rows_from(0)
    }

    /// The rows of a batch whose first position is `first`.
    fn rows_from(&self, first: u64) -> u64 {
        match self.last {
            Last::Keep => {
                let left = self.samples.saturating_sub(first);
                left.div_ceil(self.world_size).clamp(1, self.batch_size)
            }
            Last::Pad | Last::Drop => self.batch_size,
        }
    }

    /// The order of epoch `number`, from the global position `start` on.
    pub fn epoch(&self, number: u64, start: u64) -> Epoch {
        let order = Permutation::new(self.samples, derive(Purpose::Shuffle, self.seed, number));
        Epoch { plan: self.clone(), number, start, order: self.shuffle.then_some(order) }
    }
}

/// One row of one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planned {
    /// The row's place in the epoch's global sequence.
    pub position: u64,
    /// The sample's index in the dataset.
    pub index: u64,
    /// False for padding.
    pub valid: bool,
}

/// One rank's share of an epoch, or of the rest of one. Steps count from its start.
#[derive(Clone, Debug)]
pub struct Epoch {
    plan: Plan,
    number: u64,
    start: u64,
    order: Option<Permutation>,
}

impl Epoch {
    /// The epoch's number.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The number of steps.
    pub fn steps(&self) -> u64 {
        self.plan.steps_from(self.start)
    }

    /// The number of rows in this rank's batch at `step`.
    pub fn rows(&self, step: u64) -> usize {
        self.plan.rows_from(self.first_position(step)) as usize
    }

    /// The rows of this rank's batch at `step`, from row `from` on.
    pub fn batch(&self, step: u64, from: usize) -> impl Iterator<Item = Planned> {
        let first = self.first_position(step);
        (from..self.rows(step)).map(move |row| self.at(first + row as u64 * self.plan.world_size))
    }

    /// Indices to try in place of a bad sample at `position`: the same on every run and rank.
    pub fn stand_ins(&self, position: u64) -> impl Iterator<Item = u64> {
        let root = derive(Purpose::StandIn, self.plan.seed, self.number);
        let order = Permutation::new(self.plan.samples, Rng::new(combine(root, position)).bits());
        (0..self.plan.samples).map(move |attempt| order.get(attempt))
    }

    /// Position p belongs to rank p mod world_size, wherever the epoch was resumed.
    fn first_position(&self, step: u64) -> u64 {
        let Plan { rank, world_size, .. } = self.plan;
        let base = self.start + step * self.plan.stride();
        base + (rank + world_size - base % world_size) % world_size
    }

    #[inline]
    fn at(&self, position: u64) -> Planned {
        let valid = position < self.plan.samples;
        // Padding starts the same order again.
        let wrapped = if valid { position } else { position % self.plan.samples };
        let index = self.order.as_ref().map_or(wrapped, |order| order.get(wrapped));
        Planned { position, index, valid }
    }
}
