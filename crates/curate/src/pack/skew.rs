//! How even shards are.

use feedline_core::units::format_bytes;
use serde::Serialize;

/// The sizes of a dataset's shards, or of its hash partitions, in bytes.
#[derive(Clone, Copy, Debug, Default, derive_more::Display, Serialize)]
#[display("{count} of {} to {}, skew {ratio:.2}", format_bytes(*smallest), format_bytes(*largest))]
#[non_exhaustive]
pub struct Skew {
    /// How many there are.
    pub count: usize,
    /// The least.
    pub smallest: u64,
    /// The mean.
    pub mean: u64,
    /// The greatest.
    pub largest: u64,
    /// The greatest over the mean, which is 1 if all are equal.
    pub ratio: f64,
}

impl Skew {
    /// The skew of shards of these `sizes`.
    pub fn of(sizes: &[u64]) -> Self {
        let count = sizes.len();
        let total = sizes.iter().sum::<u64>();
        let [smallest, largest] =
            [sizes.iter().min(), sizes.iter().max()].map(|size| size.copied().unwrap_or(0));
        let ratio = if total == 0 { 1.0 } else { largest as f64 * count as f64 / total as f64 };
        Self { count, smallest, mean: total / count.max(1) as u64, largest, ratio }
    }
}
