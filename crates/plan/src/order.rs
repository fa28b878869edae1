//! Which sample is at each position of an epoch's global sequence.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::common_divisor;
use feedline_core::seed::{Purpose, Rng, combine, derive};

use crate::balance::Turn;
use crate::buckets::Batch;
use crate::lanes::Lanes;
use crate::{Classes, Dealing, Groups, Layout, LengthBuckets, Permutation, Plan, Steps};

/// Stand-ins that are tried from a bad sample's own window, whose blocks are in memory already.
const NEARBY_STAND_INS: u64 = 50;

/// How epochs are ordered.
#[derive(Clone, Debug)]
pub enum Order {
    /// As the dataset is.
    Kept,
    /// Any sample may come at any position.
    Full,
    /// Blocks are shuffled, and then the samples of a few at a time.
    Block(Arc<Layout>, Dealing),
    /// Classes come equally often.
    Balanced(Arc<Classes>, Groups),
    /// The start of a full shuffle, with each sample so many times in a row.
    Repeated(u64),
    /// Each position is a whole batch of samples of like length.
    Bucketed(Arc<LengthBuckets>, Steps),
}

/// The order of one epoch.
#[derive(Clone, Debug)]
pub struct Sequence {
    plan: Plan,
    epoch: u64,
    order: Permutation,
    lanes: Option<Arc<Lanes>>,
    /// The key of the weights' choices, and of the buckets' order.
    choice: u64,
}

impl Sequence {
    pub(crate) fn new(plan: &Plan, epoch: u64) -> Self {
        let [key, choice] =
            [Purpose::Shuffle, Purpose::Choice].map(|of| derive(of, plan.seed, epoch));
        let lanes = match &plan.order {
            Order::Block(layout, dealing) => {
                let weights = plan.weights.clone().map(|weights| (weights, choice));
                Some(Arc::new(Lanes::new(layout.clone(), *dealing, key, weights)))
            }
            _ => None,
        };
        Self {
            plan: plan.clone(),
            epoch,
            order: Permutation::new(plan.samples, key),
            lanes,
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

    /// Tells apart the repeats of a sample that weights or balancing make. It is 0 for the first.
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
    pub(crate) fn stand_ins(&self, position: u64) -> impl Iterator<Item = u64> {
        let (root, samples) =
            (derive(Purpose::StandIn, self.plan.seed, self.epoch), self.plan.samples);
        let key = Rng::new(combine(root, position)).bits();
        let nearby = self.lanes.iter().flat_map(move |lanes| {
            let (first, len) = lanes.window_of(self.unpadded(position));
            let order = Permutation::new(len, key);
            (0..len.min(NEARBY_STAND_INS))
                .map(move |at| self.index(first + order.get(at) * lanes.count()))
        });
        let order = Permutation::new(samples, key);
        let likes = self.bucketed(position / Plan::ROWS_PER_POSITION).map(|batch| batch.likes(key));
        let anywhere =
            (0..if likes.is_some() { 0 } else { samples }).map(move |attempt| {
                match &self.plan.order {
                    Order::Balanced(..) => self.index(order.get(attempt)),
                    _ => self.index_in(order.get(attempt)),
                }
            });
        nearby.chain(likes.into_iter().flatten()).chain(anywhere)
    }

    /// Under a block shuffle, [`Lanes::windows`] of all lanes that this rank draws on.
    pub(crate) fn windows(&self) -> Option<Vec<(u64, u64, u64)>> {
        let lanes = self.lanes.as_ref()?;
        let apart = common_divisor(lanes.count(), self.plan.world_size);
        let own = (self.plan.rank % apart..lanes.count()).step_by(apart as usize);
        let mut windows: Vec<_> = own.flat_map(|lane| lanes.windows(lane)).collect();
        windows.sort_unstable();
        Some(windows)
    }

    /// The indices in the window that has `position`.
    pub(crate) fn window(&self, position: u64) -> Vec<Range<u64>> {
        let slots = self.lanes.iter().flat_map(|lanes| lanes.slots(position));
        match &self.plan.order {
            Order::Block(layout, _) if layout.is_in_order() && self.plan.weights.is_none() => {
                slots.collect()
            }
            _ => slots.flatten().map(|slot| self.index_in(slot)).map(|at| at..at + 1).collect(),
        }
    }

    /// Padding starts the order again, or under a block shuffle goes back along its own lane.
    #[inline]
    fn unpadded(&self, position: u64) -> u64 {
        let Some(beyond) = position.checked_sub(self.plan.samples) else { return position };
        let back = self.lanes.as_ref().and_then(|lanes| {
            position.checked_sub((2 * (beyond / lanes.count()) + 1).checked_mul(lanes.count())?)
        });
        back.unwrap_or(position % self.plan.samples)
    }

    #[inline]
    fn slot(&self, position: u64) -> u64 {
        self.lanes.as_ref().map_or_else(|| self.order.get(position), |lanes| lanes.get(position))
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
        let turn = Turn { epoch: self.epoch, position, positions: self.plan.samples };
        classes.get(groups, self.plan.seed, turn)
    }
}
