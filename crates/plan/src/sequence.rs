//! Which sample is at each position of an epoch's global sequence.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::gcd;
use feedline_core::seed::{Purpose, Rng, combine, derive};

use crate::buckets::Batch;
use crate::partitions::Partitions;
use crate::{Classes, Groups, Order, Permutation, Plan};

/// How many replacements are tried from a bad sample's own window, whose blocks are already in
/// memory.
const MAX_NEARBY_REPLACEMENTS: u64 = 50;

/// The order of one epoch.
#[derive(Clone, Debug)]
pub struct Sequence {
    plan: Plan,
    epoch: u64,
    order: Permutation,
    partitions: Option<Arc<Partitions>>,
    /// The RNG key for weighted sampling, and for the order of the buckets.
    choice: u64,
}

impl Sequence {
    pub(crate) fn new(plan: &Plan, epoch: u64) -> Self {
        let key = derive(Purpose::Shuffle, plan.seed, epoch);
        let choice = derive(Purpose::Choice, plan.seed, epoch);
        let partitions = match &plan.order {
            Order::Block(layout, params) => {
                let weights = plan.weights.clone().map(|weights| (weights, choice));
                Some(Arc::new(Partitions::new(layout.clone(), *params, key, weights)))
            }
            _ => None,
        };
        Self {
            plan: plan.clone(),
            epoch,
            order: Permutation::new(plan.samples, key),
            partitions,
            choice,
        }
    }

    /// The index at `position`, which may be padding.
    #[inline]
    pub(crate) fn index(&self, position: u64) -> u64 {
        let position = self.unpadded(position);
        match &self.plan.order {
            Order::Kept => position,
            Order::Balanced(classes, groups) => self.balanced(classes, *groups, position).0,
            Order::Repeated(times) => self.order.get(position / times),
            _ => self.index_in(self.slot(position)),
        }
    }

    /// Under buckets, the batch at `position`, which may be padding.
    #[inline]
    pub(crate) fn bucketed(&self, position: u64) -> Option<Batch<'_>> {
        let Order::Bucketed(buckets, steps) = &self.plan.order else { return None };
        Some(buckets.batch(*steps, self.choice, self.unpadded(position)))
    }

    /// Distinguishes the repeats of a sample under weights, balancing or `repeats`. It is 0 for the
    /// first.
    #[inline]
    pub(crate) fn occurrence(&self, position: u64) -> u64 {
        match (&self.plan.order, &self.plan.weights) {
            (Order::Balanced(classes, groups), _) => {
                self.balanced(classes, *groups, self.unpadded(position)).1
            }
            (Order::Repeated(times), _) => self.unpadded(position) % times,
            (_, Some(weights)) => {
                let slot = self.slot(self.unpadded(position));
                slot - weights.first_slot(weights.place(slot, self.choice), self.choice)
            }
            _ => 0,
        }
    }

    /// Indices to try in place of a bad sample at `position`: the same on every run and rank.
    pub(crate) fn replacements(&self, position: u64) -> impl Iterator<Item = u64> {
        let root = derive(Purpose::Replacement, self.plan.seed, self.epoch);
        let samples = self.plan.samples;
        let key = Rng::new(combine(root, position)).bits();
        let nearby = self.partitions.iter().flat_map(move |partitions| {
            let (first, len) = partitions.window_of(self.unpadded(position));
            let order = Permutation::new(len, key);
            (0..len.min(MAX_NEARBY_REPLACEMENTS))
                .map(move |at| self.index(first + order.get(at) * partitions.count()))
        });
        let order = Permutation::new(samples, key);
        let same_bucket =
            self.bucketed(position / Plan::ROWS_PER_POSITION).map(|batch| batch.same_bucket(key));
        let attempts = if same_bucket.is_some() { 0 } else { samples };
        let anywhere = (0..attempts).map(move |attempt| match &self.plan.order {
            Order::Balanced(..) => self.index(order.get(attempt)),
            _ => self.index_in(order.get(attempt)),
        });
        nearby.chain(same_bucket.into_iter().flatten()).chain(anywhere)
    }

    /// Under a block shuffle, [`Partitions::windows`] of all partitions that this rank reads.
    pub(crate) fn windows(&self) -> Option<Vec<(u64, u64, u64)>> {
        let partitions = self.partitions.as_ref()?;
        let apart = gcd(partitions.count(), self.plan.world_size);
        let own = (self.plan.rank % apart..partitions.count()).step_by(apart as usize);
        let mut windows: Vec<_> = own.flat_map(|partition| partitions.windows(partition)).collect();
        windows.sort_unstable();
        Some(windows)
    }

    /// The indices in the window that contains `position`.
    pub(crate) fn window(&self, position: u64) -> Vec<Range<u64>> {
        let slots = self.partitions.iter().flat_map(|partitions| partitions.slots(position));
        match &self.plan.order {
            Order::Block(layout, _) if layout.is_in_order() && self.plan.weights.is_none() => {
                slots.collect()
            }
            _ => slots.flatten().map(|slot| self.index_in(slot)).map(|at| at..at + 1).collect(),
        }
    }

    /// Maps padding to a real position. It wraps around to the start, or under a block shuffle
    /// walks back along its own partition.
    #[inline]
    fn unpadded(&self, position: u64) -> u64 {
        let Some(beyond) = position.checked_sub(self.plan.samples) else { return position };
        let count = self.partitions.as_ref().map(|partitions| partitions.count());
        let distance = count.and_then(|count| (2 * (beyond / count) + 1).checked_mul(count));
        let back = distance.and_then(|distance| position.checked_sub(distance));
        back.unwrap_or(position % self.plan.samples)
    }

    #[inline]
    fn slot(&self, position: u64) -> u64 {
        self.partitions
            .as_ref()
            .map_or_else(|| self.order.get(position), |partitions| partitions.get(position))
    }

    #[inline]
    fn index_in(&self, slot: u64) -> u64 {
        let place = self.plan.weights.as_ref().map_or(slot, |by| by.place(slot, self.choice));
        match &self.plan.order {
            Order::Block(layout, _) => layout.index(place),
            _ => place,
        }
    }

    fn balanced(&self, classes: &Classes, groups: Groups, position: u64) -> (u64, u64) {
        classes.get(groups, self.plan.seed, self.epoch, position, self.plan.samples)
    }
}
