//! Class-balanced batches.
//!
//! A batch consists of groups of one class each, and the groups take the classes round-robin. A
//! class goes through its own permutation before it repeats a sample, and continues from epoch to
//! epoch.

use std::collections::HashMap;

use feedline_core::seed::{Purpose, combine, derive};
use serde::{Deserialize, Serialize};

use crate::Permutation;

/// The indices of each class.
#[derive(Debug)]
pub struct Classes {
    members: Vec<Vec<u64>>,
    pub(crate) hash: u64,
}

/// The parameters that determine the order of class-balanced batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Groups {
    /// The samples in a group. It divides the batch size.
    pub per_class: u64,
    /// The samples in one rank's batch.
    pub batch_size: u64,
    /// The number of ranks.
    pub world_size: u64,
}

impl Classes {
    /// Groups `labels`, which are pairs of an index and a label. Classes are numbered by first
    /// occurrence.
    pub fn new(labels: &[(u64, u64)]) -> Self {
        let mut numbers = HashMap::new();
        let mut members = Vec::<Vec<u64>>::new();
        let mut hash = 0;
        for &(index, label) in labels {
            let class = *numbers.entry(label).or_insert(members.len());
            members.resize_with(numbers.len(), Vec::new);
            members[class].push(index);
            hash = combine(hash, class as u64);
        }
        Self { members, hash }
    }

    /// The number of classes.
    pub fn count(&self) -> u64 {
        self.members.len() as u64
    }

    /// The samples of all classes.
    pub fn samples(&self) -> u64 {
        self.members.iter().map(|class| class.len() as u64).sum()
    }

    /// The positions in an epoch: the samples, rounded up so that every batch is whole.
    pub fn positions(&self, groups: Groups) -> u64 {
        self.samples().next_multiple_of(groups.batch_size * groups.world_size)
    }

    /// The index at `position` of an `epoch` of `positions`, and how often its class has wrapped
    /// around in that epoch.
    pub(crate) fn get(
        &self,
        groups: Groups,
        seed: u64,
        epoch: u64,
        position: u64,
        positions: u64,
    ) -> (u64, u64) {
        let Groups { per_class, batch_size, world_size } = groups;
        let stride = batch_size * world_size;
        let classes = self.count();
        let step = position / stride;
        let row = position % stride / world_size;
        let slot = step * stride + position % world_size * batch_size + row;
        let group = slot / per_class;
        let member = slot % per_class;
        let round = group / classes;
        // If a batch can hold every class, one order for the whole epoch puts all classes in every
        // batch.
        let variant = if batch_size / per_class >= classes { 0 } else { round };
        let key = combine(derive(Purpose::Shuffle, seed, epoch), variant);
        let class = Permutation::new(classes, key).get(group % classes);
        let members = &self.members[class as usize];
        let len = members.len() as u64;
        let rounds = (positions / per_class).div_ceil(classes);
        let nth = epoch.wrapping_mul(rounds).wrapping_add(round).wrapping_mul(per_class);
        let nth = nth.wrapping_add(member);
        let order = Permutation::new(len, combine(derive(Purpose::Choice, seed, nth / len), class));
        let first = nth.wrapping_sub(member + round * per_class);
        (members[order.get(nth % len) as usize], (nth / len).wrapping_sub(first / len))
    }
}
