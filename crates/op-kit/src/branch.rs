//! The random choice among the branches of RandomApply and RandomChoice.

use std::sync::Arc;

use feedline_core::seed::Rng;
use feedline_core::{Context, OpPosition};

/// Chooses one of several branches at random.
#[derive(Clone)]
pub struct BranchSelector {
    position: OpPosition,
    /// The cumulative weights of the branches.
    sums: Arc<[f64]>,
}

impl BranchSelector {
    /// A selector for the op at `position`, with a weight for each branch.
    pub fn new(position: OpPosition, weights: impl Iterator<Item = f64>) -> Self {
        let sums = weights.scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum)
        });
        Self { position, sums: sums.collect() }
    }

    /// A random branch.
    #[inline]
    pub fn pick(&self, rng: &mut Rng) -> usize {
        let point = rng.uniform(0.0, self.sums[self.sums.len() - 1]);
        self.sums.partition_point(|&sum| sum <= point).min(self.sums.len() - 1)
    }

    /// The branch of the current sample.
    #[inline]
    pub fn choice(&self, cx: &Context) -> usize {
        self.pick(&mut cx.rng(self.position))
    }
}
