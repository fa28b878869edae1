//! The partitions of a dataset that are assigned to remote workers. Samples that are stored
//! together share one.

use std::ops::Range;

use feedline_core::Access;
use feedline_core::seed::combine;
use feedline_dataset::Dataset;
use feedline_dataset::pipeline::Located;

const SLOTS: usize = 4096;
/// Neighbouring blocks stay together up to this, as long as that leaves this many groups.
const MAX_GROUP: u64 = 8 << 20;
const MIN_GROUPS: u64 = 1024;
/// This many samples show how much each slot is used.
const PROBES: u64 = 1 << 16;

pub struct Slots {
    /// For each branch that is read by block, the row that each block ends before, and its slot.
    blocks: Vec<Vec<(u64, u16)>>,
}

impl Slots {
    pub fn of(dataset: &Dataset) -> Self {
        let mut group = 0;
        let mut by_branch = Vec::new();
        for source in dataset.pipeline.branches().map(|branch| &branch.source) {
            let has_blocks = source.storage().access() >= Access::Ranges;
            let blocks = if has_blocks { source.blocks() } else { Vec::new() };
            let all: u64 = blocks.iter().map(|block| block.bytes).sum();
            let ends = by_branch.push_mut(Vec::with_capacity(blocks.len()));
            let mut end = 0;
            let mut bytes = u64::MAX;
            for block in blocks {
                if bytes >= MAX_GROUP.min(all / MIN_GROUPS) && !(block.continues && end > 0) {
                    group += 1;
                    bytes = 0;
                }
                end += block.rows;
                bytes += block.bytes;
                ends.push((end, (group % SLOTS) as u16));
            }
        }
        Self { blocks: by_branch }
    }

    pub fn slot(&self, at: Located) -> u16 {
        let blocks = &self.blocks[at.branch];
        match blocks.get(blocks.partition_point(|&(end, _)| end <= at.row)) {
            Some(&(_, slot)) => slot,
            None => (combine(at.branch as u64, at.row) % SLOTS as u64) as u16,
        }
    }

    /// The rows of its source that are stored with the sample, if the source is read by block.
    pub fn block(&self, at: Located) -> Option<Range<u64>> {
        let blocks = &self.blocks[at.branch];
        let number = blocks.partition_point(|&(end, _)| end <= at.row);
        Some(number.checked_sub(1).map_or(0, |before| blocks[before].0)..blocks.get(number)?.0)
    }

    /// About how many of the samples each slot has, in any unit.
    pub fn weights(&self, dataset: &Dataset) -> Vec<u32> {
        let len = u128::from(dataset.len());
        let mut weights = vec![0; SLOTS];
        let probes = len.min(PROBES.into());
        for index in (0..probes).map(|probe| (probe * len / probes) as u64) {
            weights[usize::from(self.slot(dataset.locate(index)))] += 1;
        }
        weights
    }
}
