//! Bucketing: batches of samples of similar length.
//!
//! A position is then a whole batch. The set of batches does not depend on the world size, so any
//! world size can resume a state. Only their order does, so that the batches of one step are
//! similar.

use std::collections::BTreeMap;

use feedline_core::seed::{Rng, combine};
use serde::{Deserialize, Serialize};

use crate::Permutation;
use crate::prefix_sums::prefix_sums;

/// Lengths that agree in this many leading bits always share a bucket, which bounds the search.
const SIGNIFICANT_BITS: u32 = 7;

/// The samples in each bucket, and its number of batches.
#[derive(Debug)]
pub struct LengthBuckets {
    buckets: Vec<Bucket>,
    batches: u64,
    pub(crate) hash: u64,
    /// The fraction of padding, if each sample is padded to the longest in its bucket.
    pub padding: f64,
    /// How many samples exceed the budget on their own.
    pub oversized: u64,
}

#[derive(Debug)]
struct Bucket {
    members: Vec<u64>,
    first_batch: u64,
    batches: u64,
}

/// The parameters that determine the order of an epoch's bucketed batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps {
    /// This many consecutive batches have similar lengths.
    pub world_size: u64,
    /// If false, samples keep their order within a bucket, and the bucket of the shortest comes
    /// first.
    pub is_shuffled: bool,
}

/// The maximum length of each of at most `count` buckets, chosen by dynamic programming to
/// minimise the padding.
fn upper_bounds(lengths: &[(u64, u64)], count: usize) -> Vec<u64> {
    let mut cells = BTreeMap::<(u32, u64), (u64, u64)>::new();
    for &(_, length) in lengths {
        let shift = (u64::BITS - length.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
        let (longest, samples) = cells.entry((shift, length >> shift)).or_default();
        *longest = length.max(*longest);
        *samples += 1;
    }
    let longest: Vec<u64> = std::iter::once(0).chain(cells.values().map(|cell| cell.0)).collect();
    let before = prefix_sums(cells.values().map(|cell| cell.1));
    let cost =
        |from: usize, to: usize| u128::from(before[to] - before[from]) * u128::from(longest[to]);
    // For each number of buckets and of cells: the least cost, and where its last bucket starts.
    let mut best: Vec<Vec<(u128, usize)>> =
        vec![(0..longest.len()).map(|to| (cost(0, to), 0)).collect()];
    while best.len() < count.min(longest.len() - 1) {
        let fewer = &best[best.len() - 1];
        let least = |to| {
            (0..to).map(|from| (fewer[from].0 + cost(from, to), from)).min().unwrap_or_default()
        };
        best.push((0..longest.len()).map(least).collect());
    }
    let mut upper_bounds = Vec::new();
    let mut end = longest.len() - 1;
    for row in best.iter().rev() {
        upper_bounds.extend((end > 0).then_some(longest[end]));
        end = row[end].1;
    }
    upper_bounds.reverse();
    upper_bounds
}

impl LengthBuckets {
    /// Sorts `lengths`, which are pairs of an index and a length, into at most `count` buckets. A
    /// batch's rows times its longest length is at most `budget`, unless it has only one sample.
    pub fn new(lengths: &[(u64, u64)], count: usize, budget: u64, max_rows: u64) -> Self {
        let fitting: Vec<(u64, u64)> =
            lengths.iter().copied().filter(|&(_, length)| length <= budget).collect();
        let mut upper_bounds = upper_bounds(&fitting, count);
        let oversized = (lengths.len() - fitting.len()) as u64;
        upper_bounds.extend((oversized > 0).then_some(u64::MAX));
        let mut members = vec![Vec::new(); upper_bounds.len()];
        let mut hash = 0;
        let mut real = 0.0;
        let mut padded = 0.0;
        for &(index, length) in lengths {
            let bucket = upper_bounds.partition_point(|&bound| bound < length);
            members[bucket].push(index);
            hash = combine(combine(hash, index), bucket as u64);
            real += length as f64;
            padded += if length > budget { length } else { upper_bounds[bucket] } as f64;
        }
        let mut buckets = Vec::new();
        let mut total = 0;
        for (members, bound) in members.into_iter().zip(upper_bounds) {
            let batches =
                (members.len() as u64).div_ceil((budget / bound.max(1)).clamp(1, max_rows));
            buckets.push(Bucket { members, first_batch: total, batches });
            total += batches;
            hash = combine(hash, batches);
        }
        Self { buckets, batches: total, hash, padding: 1.0 - real / padded.max(1.0), oversized }
    }

    /// The number of buckets.
    pub fn count(&self) -> usize {
        self.buckets.len()
    }

    /// The batches of an epoch, over all ranks.
    pub fn batches(&self) -> u64 {
        self.batches
    }

    /// The samples of all buckets.
    pub fn samples(&self) -> u64 {
        self.buckets.iter().map(|bucket| bucket.members.len() as u64).sum()
    }

    /// The minimum and the maximum number of samples in a batch.
    pub fn batch_sizes(&self) -> (u64, u64) {
        let each =
            || self.buckets.iter().map(|bucket| (bucket.members.len() as u64, bucket.batches));
        let min = each().map(|(samples, batches)| samples / batches).min();
        let max = each().map(|(samples, batches)| samples.div_ceil(batches)).max();
        (min.unwrap_or(0), max.unwrap_or(0))
    }

    /// The batch at `position` of the epoch with `key`.
    pub(crate) fn batch(&self, steps: Steps, key: u64, position: u64) -> Batch<'_> {
        let Steps { world_size, is_shuffled } = steps;
        let whole = self.batches / world_size;
        let left = self.batches % world_size;
        // The batches that do not fill a step come last. They too are adjacent, at any point in the
        // order of lengths.
        let gap = world_size * if is_shuffled { Rng::new(key).below(whole + 1) } else { whole };
        let number = position.checked_sub(whole * world_size).map_or_else(
            || {
                let step = position / world_size;
                let step = if is_shuffled { Permutation::new(whole, key).get(step) } else { step };
                let slot = step * world_size + position % world_size;
                if slot < gap { slot } else { slot + left }
            },
            |beyond| gap + beyond,
        );
        let at = self.buckets.partition_point(|bucket| bucket.first_batch <= number) - 1;
        let Bucket { members, first_batch, batches } = &self.buckets[at];
        let [first, end] = [number, number + 1].map(|number| {
            (u128::from(number - first_batch) * members.len() as u128 / u128::from(*batches)) as u64
        });
        let order =
            is_shuffled.then(|| Permutation::new(members.len() as u64, combine(key, at as u64)));
        Batch { members, order, first, rows: end - first }
    }
}

/// A contiguous range of one bucket's order.
pub(crate) struct Batch<'a> {
    members: &'a [u64],
    order: Option<Permutation>,
    first: u64,
    pub rows: u64,
}

impl<'a> Batch<'a> {
    pub fn index(&self, row: u64) -> u64 {
        let place = self.first + row;
        self.members[self.order.as_ref().map_or(place, |order| order.get(place)) as usize]
    }

    /// All indices in its bucket, in the order that `key` selects.
    pub fn same_bucket(self, key: u64) -> impl Iterator<Item = u64> + 'a {
        let order = Permutation::new(self.members.len() as u64, key);
        (0..self.members.len() as u64).map(move |at| self.members[order.get(at) as usize])
    }
}
