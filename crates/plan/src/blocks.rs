//! A dataset's blocks, and the parameters of a block shuffle over them.

use std::ops::Range;

use feedline_core::seed::combine;
use feedline_core::{Block, gcd};
use serde::{Deserialize, Serialize};

use crate::prefix_sums::prefix_sums;

/// A window has at least this many blocks, however large they are.
const MIN_WINDOW: u64 = 4;
/// Spare partitions allow resuming with a larger world size. They are added only while each keeps
/// this many blocks in its window and this many runs in all. A run that two partitions share is
/// read twice.
const MIN_PER_PARTITION: u64 = 16;
const MAX_SPARE_PARTITIONS: u64 = 8;

/// The blocks of a dataset. A sample's *place* is its offset in storage order, so each block is a
/// range of places.
#[derive(Debug)]
pub struct Layout {
    /// Each block's first place, and then the number of places.
    starts: Vec<u64>,
    /// The first block of each run, and then the number of blocks. A run is read in order.
    runs: Vec<usize>,
    bytes: u64,
    /// The index at each place, unless the two are the same.
    indices: Option<Vec<u64>>,
}

/// The parameters that, with the seed and the layout, determine a block shuffle's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockShuffleParams {
    /// The number of partitions. Position p comes from partition p mod `lanes`. The name is that of
    /// the user's argument, and of the key in saved states.
    pub lanes: u64,
    /// The number of blocks that one partition shuffles at a time.
    pub window: u64,
    /// Whether a partition has the same blocks in every epoch.
    pub keep: bool,
}

impl Layout {
    /// The layout of `blocks`, whose places hold `indices`.
    pub fn new(blocks: &[Block], indices: Option<Vec<u64>>) -> Self {
        let starts = prefix_sums(blocks.iter().map(|block| block.rows));
        let firsts = (0..blocks.len()).filter(|&at| at == 0 || !blocks[at].continues);
        let runs = firsts.chain([blocks.len()]).collect();
        Self { starts, runs, bytes: blocks.iter().map(|block| block.bytes).sum(), indices }
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// The size of all blocks in memory.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The first place of `block`, which may be the one after the last.
    pub fn start(&self, block: usize) -> u64 {
        self.starts[block]
    }

    /// The index at `place`.
    #[inline]
    pub fn index(&self, place: u64) -> u64 {
        self.indices.as_ref().map_or(place, |indices| indices[place as usize])
    }

    /// Whether every sample's index equals its place.
    pub fn is_in_order(&self) -> bool {
        self.indices.is_none()
    }

    pub(crate) fn runs(&self) -> usize {
        self.runs.len() - 1
    }

    pub(crate) fn run(&self, run: usize) -> Range<usize> {
        self.runs[run]..self.runs[run + 1]
    }

    /// A hash of everything here that the order depends on.
    pub(crate) fn hash(&self) -> u64 {
        self.starts.iter().copied().chain(self.runs.iter().map(|&run| run as u64)).fold(0, combine)
    }

    fn mean_bytes(&self) -> u64 {
        (self.bytes / self.blocks().max(1) as u64).max(1)
    }

    /// Chooses parameters with which a rank shuffles up to `window` bytes at a time.
    pub fn shuffle_params(
        &self,
        window: u64,
        lanes: Option<u64>,
        keep: bool,
        world: u64,
    ) -> BlockShuffleParams {
        let blocks = (window / self.mean_bytes()).clamp(MIN_WINDOW, u32::MAX.into());
        let max_spare =
            (blocks.min(self.runs() as u64) / MIN_PER_PARTITION).clamp(1, MAX_SPARE_PARTITIONS);
        // With spare partitions, every world size that divides their number has the same order.
        let spare = Some(1 << max_spare.ilog2()).filter(|spare| !keep && spare % world == 0);
        let sharing = lanes.map_or(spare.unwrap_or(1), |count| partitions_per_rank(count, world));
        let lanes = lanes.or(spare).unwrap_or(world);
        BlockShuffleParams { lanes, window: (blocks / sharing).max(1), keep }
    }

    /// The size in memory of the blocks that a rank shuffles at a time.
    pub fn window_bytes(&self, params: BlockShuffleParams, world: u64) -> u64 {
        let blocks = params.window.saturating_mul(partitions_per_rank(params.lanes, world));
        blocks.saturating_mul(self.mean_bytes()).min(self.bytes)
    }
}

impl BlockShuffleParams {
    /// The maximum number of partitions. Each costs time and memory in every epoch.
    pub const MAX_PARTITIONS: u64 = 1 << 20;

    /// How many ranks read each partition. It is 1 if the world size divides the number of
    /// partitions.
    pub fn readers(self, world: u64) -> u64 {
        world / gcd(self.lanes, world)
    }
}

fn partitions_per_rank(partitions: u64, world: u64) -> u64 {
    partitions / gcd(partitions, world)
}
