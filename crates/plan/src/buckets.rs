//! Batches of samples of like length.
//!
//! A position is then a whole batch. Which batches there are does not depend on the world size, so
//! any can go on from it; only their order does, so that the batches of a step are alike.

use std::collections::BTreeMap;

use feedline_core::seed::{Rng, combine};
use serde::{Deserialize, Serialize};

use crate::Permutation;

/// Lengths that agree in so many leading bits always share a bucket, which bounds the search.
const TELLING_BITS: u32 = 7;

/// Samples by length, and how many batches each bucket makes.
#[derive(Debug)]
pub struct LengthBuckets {
    buckets: Vec<Bucket>,
    batches: u64,
    hash: u64,
    /// What padding to its bucket's longest would add to the samples, as a share of the result.
    pub padding: f64,
    /// How many samples are over the budget by themselves.
    pub oversized: u64,
}

#[derive(Debug)]
struct Bucket {
    members: Vec<u64>,
    first_batch: u64,
    batches: u64,
}

/// What the order of an epoch's batches was laid out for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps {
    /// So many batches in a row are alike.
    pub world_size: u64,
    /// Otherwise samples keep their order within a bucket, and the shortest bucket is first.
    pub is_shuffled: bool,
}

/// The greatest length of each of at most `count` buckets, such that the least is padded.
fn ceilings(lengths: &[(u64, u64)], count: usize) -> Vec<u64> {
    let mut cells = BTreeMap::<(u32, u64), (u64, u64)>::new();
    for &(_, length) in lengths {
        let shift = (u64::BITS - length.leading_zeros()).saturating_sub(TELLING_BITS);
        let (longest, samples) = cells.entry((shift, length >> shift)).or_default();
        (*longest, *samples) = (length.max(*longest), *samples + 1);
    }
    let (mut longest, mut before) = (vec![0], vec![0]);
    for (own, samples) in cells.into_values() {
        longest.push(own);
        before.push(before[before.len() - 1] + samples);
    }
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
    let (mut ceilings, mut end) = (Vec::new(), longest.len() - 1);
    for row in best.iter().rev() {
        ceilings.extend((end > 0).then_some(longest[end]));
        end = row[end].1;
    }
    ceilings.reverse();
    ceilings
}

impl LengthBuckets {
    /// `lengths` are each after their index. No batch's rows times its longest is above `budget`,
    /// unless it is one sample.
    pub fn new(lengths: &[(u64, u64)], count: usize, budget: u64, most_rows: u64) -> Self {
        let fitting: Vec<(u64, u64)> =
            lengths.iter().copied().filter(|&(_, own)| own <= budget).collect();
        let mut ceilings = ceilings(&fitting, count);
        let oversized = (lengths.len() - fitting.len()) as u64;
        ceilings.extend((oversized > 0).then_some(u64::MAX));
        let (mut members, mut hash) = (vec![Vec::new(); ceilings.len()], 0);
        let (mut real, mut padded) = (0.0, 0.0);
        for &(index, length) in lengths {
            let bucket = ceilings.partition_point(|&ceiling| ceiling < length);
            members[bucket].push(index);
            hash = combine(combine(hash, index), bucket as u64);
            real += length as f64;
            padded += if length > budget { length } else { ceilings[bucket] } as f64;
        }
        let (mut buckets, mut total) = (Vec::new(), 0);
        for (members, ceiling) in members.into_iter().zip(ceilings) {
            let batches =
                (members.len() as u64).div_ceil((budget / ceiling.max(1)).clamp(1, most_rows));
            buckets.push(Bucket { members, first_batch: total, batches });
            (total, hash) = (total + batches, combine(hash, batches));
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

    /// The fewest and the most samples in a batch.
    pub fn batch_sizes(&self) -> (u64, u64) {
        let each =
            || self.buckets.iter().map(|bucket| (bucket.members.len() as u64, bucket.batches));
        let fewest = each().map(|(samples, batches)| samples / batches).min();
        (
            fewest.unwrap_or(0),
            each().map(|(samples, batches)| samples.div_ceil(batches)).max().unwrap_or(0),
        )
    }

    pub(crate) fn hash(&self) -> u64 {
        self.hash
    }

    /// The batch at `position` of the epoch with `key`.
    pub(crate) fn batch(&self, steps: Steps, key: u64, position: u64) -> Batch<'_> {
        let Steps { world_size, is_shuffled } = steps;
        let (whole, left) = (self.batches / world_size, self.batches % world_size);
        // The batches that fill no step come last. They are neighbours too, from any bucket.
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

/// A stretch of one bucket's order.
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

    /// All of its bucket, in the order that `key` gives.
    pub fn likes(self, key: u64) -> impl Iterator<Item = u64> + 'a {
        let order = Permutation::new(self.members.len() as u64, key);
        (0..self.members.len() as u64).map(move |at| self.members[order.get(at) as usize])
    }
}
