//! A dataset's blocks, and how many of them a block shuffle deals and mixes.

use std::ops::Range;

use feedline_core::seed::combine;
use feedline_core::{Block, common_divisor};
use serde::{Deserialize, Serialize};

/// A window has at least so many blocks, however large they are.
const LEAST_WINDOW: u64 = 4;
/// Lanes are added, for the sake of later world sizes, only while each keeps this many blocks in
/// its window and this many runs in all. A run that two lanes share is read twice.
const LEAST_PER_LANE: u64 = 16;
const MOST_SPARE_LANES: u64 = 8;

/// The blocks of a dataset. Its samples have *places*, in which each block is a range.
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

/// The choices that, with the seed and the layout, decide a block shuffle's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dealing {
    /// Position p comes from lane p mod `lanes`.
    pub lanes: u64,
    /// The blocks that one lane mixes at a time.
    pub window: u64,
    /// Whether a lane has the same blocks in every epoch.
    pub keep: bool,
}

impl Layout {
    /// The layout of `blocks`, whose places hold `indices`.
    pub fn new(blocks: &[Block], indices: Option<Vec<u64>>) -> Self {
        let ends = blocks.iter().scan(0, |end, block| {
            *end += block.rows;
            Some(*end)
        });
        let starts = std::iter::once(0).chain(ends).collect();
        let firsts = (0..blocks.len()).filter(|&at| at == 0 || !blocks[at].continues);
        let runs = firsts.chain([blocks.len()]).collect();
        Self { starts, runs, bytes: blocks.iter().map(|block| block.bytes).sum(), indices }
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// The memory that all blocks take when loaded.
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

    /// Whether each place holds the index of its own number.
    pub fn is_in_order(&self) -> bool {
        self.indices.is_none()
    }

    pub(crate) fn runs(&self) -> usize {
        self.runs.len() - 1
    }

    pub(crate) fn run(&self, run: usize) -> Range<usize> {
        self.runs[run]..self.runs[run + 1]
    }

    /// Changes with anything here that the order depends on.
    pub(crate) fn hash(&self) -> u64 {
        self.starts.iter().copied().chain(self.runs.iter().map(|&run| run as u64)).fold(0, combine)
    }

    fn mean_bytes(&self) -> u64 {
        (self.bytes / self.blocks().max(1) as u64).max(1)
    }

    /// A dealing in which a rank mixes up to `window` bytes at a time.
    pub fn dealing(&self, window: u64, lanes: Option<u64>, keep: bool, world: u64) -> Dealing {
        let blocks = (window / self.mean_bytes()).clamp(LEAST_WINDOW, u32::MAX.into());
        let most = (blocks.min(self.runs() as u64) / LEAST_PER_LANE).clamp(1, MOST_SPARE_LANES);
        // Where these serve, every world size that divides them has the same order.
        let spare = Some(1 << most.ilog2()).filter(|spare| !keep && spare % world == 0);
        let (lanes, sharing) = match (lanes, spare) {
            (Some(lanes), _) => (lanes, lanes_of_a_rank(lanes, world)),
            (None, Some(spare)) => (spare, spare),
            (None, None) => (world, 1),
        };
        Dealing { lanes, window: (blocks / sharing).max(1), keep }
    }

    /// The memory that the blocks which a rank mixes at a time take.
    pub fn window_bytes(&self, dealing: Dealing, world: u64) -> u64 {
        let blocks = dealing.window.saturating_mul(lanes_of_a_rank(dealing.lanes, world));
        blocks.saturating_mul(self.mean_bytes()).min(self.bytes)
    }
}

impl Dealing {
    /// Each lane costs time and memory in every epoch.
    pub const MOST_LANES: u64 = 1 << 20;

    /// How many ranks read each lane. It is 1 if the world size divides the lanes.
    pub fn readers(self, world: u64) -> u64 {
        world / common_divisor(self.lanes, world)
    }
}

fn lanes_of_a_rank(lanes: u64, world: u64) -> u64 {
    lanes / common_divisor(lanes, world)
}
