//! How a dataset's samples are stored in its sources' blocks, and prefetching them.

use std::collections::HashSet;
use std::ops::Range;
use std::ptr;

use feedline_core::{Access, Block, BlockPin, LoadLimit, Result, Shards, Source, Traffic};
use feedline_plan::{Layout, prefix_sums};

use super::Dataset;
use super::views::StorageView;

impl Dataset {
    pub(super) fn each_source(&self) -> impl Iterator<Item = &dyn Source> {
        self.pipeline.branches().map(|branch| &*branch.source)
    }

    pub(super) fn fetch_key_hashes(&self) -> Result<()> {
        let mut indexes = self.each_source().filter_map(|source| source.capabilities().keys);
        indexes.try_for_each(|keys| keys.fetch_key_hashes())
    }

    /// The blocks that contain any sample, and the indices sorted by block unless they already are.
    pub(super) fn blocks(&self) -> (Vec<Block>, Option<Vec<u64>>) {
        let by_branch: Vec<Vec<Block>> = self.each_source().map(|source| source.blocks()).collect();
        if self.index.is_whole() {
            // Unlike `concat`, this does not copy a single source's millions of blocks.
            let joined = by_branch.into_iter().reduce(|mut all, more| {
                all.extend(more);
                all
            });
            return (joined.unwrap_or_default(), None);
        }
        let starts = |blocks: &Vec<Block>| prefix_sums(blocks.iter().map(|block| block.rows));
        let first_rows: Vec<Vec<u64>> = by_branch.iter().map(starts).collect();
        let first_blocks = prefix_sums(by_branch.iter().map(|blocks| blocks.len() as u64));
        let block_of = |index| {
            let at = self.locate(index);
            let within = first_rows[at.branch].partition_point(|&start| start <= at.row) - 1;
            first_blocks[at.branch] as usize + within
        };
        let mut used = vec![0; first_blocks[by_branch.len()] as usize];
        let mut latest = 0;
        let mut rises = true;
        for block in (0..self.len()).map(block_of) {
            used[block] += 1;
            rises &= block >= latest;
            latest = block;
        }
        let indices = (!rises).then(|| {
            let mut next = prefix_sums(used.iter().copied());
            let mut indices = vec![0; self.len() as usize];
            for index in 0..self.len() {
                let place = &mut next[block_of(index)];
                indices[*place as usize] = index;
                *place += 1;
            }
            indices
        });
        let all = self.each_source().zip(&by_branch);
        let all = all.flat_map(|(source, blocks)| {
            blocks.iter().map(|block| (source.storage().access(), block))
        });
        let mut in_run = false;
        let kept = all.zip(used).filter_map(|((access, block), rows)| {
            let continues = in_run && block.continues;
            in_run = continues || rows > 0;
            let share = if access == Access::Blocks { block.rows } else { rows.min(block.rows) };
            let bytes =
                (u128::from(block.bytes) * u128::from(share) / u128::from(block.rows)) as u64;
            (rows > 0).then_some(Block { rows, bytes, continues })
        });
        (kept.collect(), indices)
    }
}

/// Adds `range`, as part of the last one if they touch.
fn extend(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if (last.start..=last.end).contains(&range.start) => {
            last.end = last.end.max(range.end)
        }
        _ => ranges.push(range),
    }
}

impl<'a> StorageView<'a> {
    /// The highest cost of reading one sample by itself.
    pub fn access(self) -> Access {
        self.0.each_source().map(|source| source.storage().access()).max().unwrap_or_default()
    }

    /// Whether any samples come from a server.
    pub fn is_remote(self) -> bool {
        self.0.each_source().any(|source| source.storage().is_remote())
    }

    pub fn traffic(self) -> Traffic {
        let mut seen = HashSet::new();
        let distinct =
            self.0.each_source().filter(|&source| seen.insert(ptr::from_ref(source).addr()));
        distinct.fold(Traffic::default(), |sum, source| {
            sum.merged(source.storage().traffic(), u64::wrapping_add)
        })
    }

    pub fn shards(self) -> Vec<&'a dyn Shards> {
        self.0.each_source().flat_map(|source| source.storage().shards()).collect()
    }

    /// The load limit of the source that has the most loads waiting.
    pub fn flight(self) -> Option<LoadLimit> {
        self.shards().iter().filter_map(|shards| shards.flight()).max_by_key(|flight| flight.queued)
    }

    /// The warnings about the sources' storage since the last call.
    pub fn take_notices(self) -> Vec<String> {
        self.0.each_source().flat_map(|source| source.storage().take_warnings()).collect()
    }

    /// The approximate number of distinct samples, and the mean size of the sources' records.
    pub fn footprint(self) -> (u64, f64) {
        let rows: u64 = self.0.each_source().map(|source| source.rows()).sum();
        let bytes: u64 = self.0.sources().map(|source| source.bytes).sum();
        (self.0.len().min(rows), bytes as f64 / rows.max(1) as f64)
    }

    pub fn layout(self) -> Layout {
        let (blocks, indices) = self.0.blocks();
        Layout::new(&blocks, indices)
    }

    /// Whether the first samples jump back and forth within a source, so that no block can be
    /// released.
    pub fn is_scattered(self) -> bool {
        let count = self.0.len().min(4096);
        let mut latest = vec![(0, true); self.0.pipeline.programs.len()];
        let mut turns = 0;
        for at in (0..count).map(|index| self.0.locate(index)) {
            let (row, rose) = latest[at.branch];
            latest[at.branch] = (at.row, at.row >= row);
            turns += u64::from(rose != (at.row >= row));
        }
        turns > count / 2
    }

    /// Starts loading the samples at `indices`. They stay in memory until the result is dropped.
    /// With `skips_cached`, those that a cache has are left out.
    pub fn pin(self, indices: &[Range<u64>], skips_cached: bool) -> Vec<BlockPin> {
        let mut rows = vec![Vec::new(); self.0.pipeline.programs.len()];
        for range in indices {
            self.0.index.locate_all(range.clone(), 0, &mut |branch, range| {
                extend(&mut rows[branch], range)
            });
        }
        let mut pins = Vec::new();
        for (branch, scattered) in rows.into_iter().enumerate() {
            self.pin_rows(branch, scattered, skips_cached, &mut pins);
        }
        pins
    }

    /// Like `pin` for single indices, which skips cached samples and sources that need no loading.
    pub fn pin_each(self, indices: impl Iterator<Item = u64>) -> Vec<BlockPin> {
        if self.access() == Access::Direct {
            return Vec::new();
        }
        self.pin(&indices.map(|index| index..index + 1).collect::<Vec<_>>(), true)
    }

    /// Like `pin`, for rows of one branch's source.
    pub fn pin_rows(
        self,
        branch: usize,
        mut scattered: Vec<Range<u64>>,
        skips_cached: bool,
        pins: &mut Vec<BlockPin>,
    ) {
        let program = &self.0.pipeline.programs[branch];
        let source = &program.branch.source;
        program.route_bytes();
        if skips_cached && source.storage().access() != Access::Direct {
            program.drop_cached(&mut scattered);
        }
        scattered.sort_unstable_by_key(|range| range.start);
        let mut rising = Vec::new();
        scattered.into_iter().for_each(|range| extend(&mut rising, range));
        source.storage().pin(&rising, pins);
    }
}
