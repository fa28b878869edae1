//! Class-balanced batches.
//!
//! A batch is made of groups of one class each, and the groups take the classes in turn. A class
//! goes through its own permutation before it repeats a sample, and runs on from epoch to epoch.

use std::collections::HashMap;

use feedline_core::seed::{Purpose, combine, derive};
use serde::{Deserialize, Serialize};

use crate::Permutation;

/// The indices of each class.
#[derive(Debug)]
pub struct Classes {
    members: Vec<Vec<u64>>,
    hash: u64,
}

/// The shape of the steps that the groups were laid out for.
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
    /// The classes of `labels`, each after its index, numbered as they first occur.
    pub fn new(labels: &[(u64, u64)]) -> Self {
        let (mut numbers, mut members, mut hash) = (HashMap::new(), Vec::<Vec<u64>>::new(), 0);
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

    /// The index at `position` of `epoch`, and how often its class has started again in that.
    pub(crate) fn get(&self, groups: Groups, seed: u64, turn: Turn) -> (u64, u64) {
        let Groups { per_class, batch_size, world_size } = groups;
        let (stride, classes) = (batch_size * world_size, self.count());
        let Turn { epoch, position, positions } = turn;
        let (step, row) = (position / stride, position % stride / world_size);
        let slot = step * stride + position % world_size * batch_size + row;
        let (group, member) = (slot / per_class, slot % per_class);
        let round = group / classes;
        // If a batch has room for every class, one order for the whole epoch puts them all in each.
        let variant = if batch_size / per_class >= classes { 0 } else { round };
        let key = combine(derive(Purpose::Shuffle, seed, epoch), variant);
        let class = Permutation::new(classes, key).get(group % classes);
        let members = &self.members[class as usize];
        let (len, rounds) = (members.len() as u64, (positions / per_class).div_ceil(classes));
        let draw = epoch.wrapping_mul(rounds).wrapping_add(round).wrapping_mul(per_class);
        let draw = draw.wrapping_add(member);
        let order =
            Permutation::new(len, combine(derive(Purpose::Choice, seed, draw / len), class));
        let first = draw.wrapping_sub(member + round * per_class);
        (members[order.get(draw % len) as usize], (draw / len).wrapping_sub(first / len))
    }

    pub(crate) fn hash(&self) -> u64 {
        self.hash
    }
}

/// A position in an epoch of `positions`.
pub(crate) struct Turn {
    pub epoch: u64,
    pub position: u64,
    pub positions: u64,
}
