//! A dataset in terms of its sources' blocks, and loading its samples in advance.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use feedline_core::{Access, Block, Flight, Hold, Result, Shards, Source, Traffic};
use feedline_plan::Layout;

use super::Dataset;

impl Dataset {
    pub(super) fn each_source(&self) -> impl Iterator<Item = &Arc<dyn Source>> {
        self.pipeline.branches().map(|branch| &branch.source)
    }

    /// The most that reading one sample by itself takes.
    pub(crate) fn access(&self) -> Access {
        self.each_source().map(|source| source.access()).max().unwrap_or_default()
    }

    /// Whether any samples come from a server.
    #[doc(hidden)]
    pub fn is_remote(&self) -> bool {
        self.each_source().any(|source| source.is_remote())
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let mut seen = HashSet::new();
        let distinct = self.each_source().filter(|source| seen.insert(Arc::as_ptr(source).addr()));
        distinct
            .fold(Traffic::default(), |sum, source| sum.merged(source.traffic(), u64::wrapping_add))
    }

    pub(crate) fn shards(&self) -> Vec<&dyn Shards> {
        self.each_source().flat_map(|source| source.shards()).collect()
    }

    /// The loads of the source that has most of them waiting.
    pub(crate) fn flight(&self) -> Option<Flight> {
        self.shards().iter().filter_map(|shards| shards.flight()).max_by_key(|flight| flight.queued)
    }

    /// What has happened to the sources' storage since the last call, and is worth a warning.
    #[doc(hidden)]
    pub fn take_notices(&self) -> Vec<String> {
        self.each_source().flat_map(|source| source.take_notices()).collect()
    }

    pub(super) fn fetch_key_hashes(&self) -> Result<()> {
        self.each_source().try_for_each(|source| source.fetch_key_hashes())
    }

    pub(crate) fn layout(&self) -> Layout {
        let (blocks, indices) = self.blocks();
        Layout::new(&blocks, indices)
    }

    /// The blocks that hold any sample, and the samples by block unless they are in that order.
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
        let mut count = 0;
        let ends: Vec<(usize, Vec<u64>)> = (by_branch.iter())
            .map(|blocks| {
                count += blocks.len();
                (count - blocks.len(), running_sums(blocks.iter().map(|block| block.rows)))
            })
            .collect();
        let block_of = |index| {
            let at = self.locate(index);
            let (first, ends) = &ends[at.branch];
            first + ends.partition_point(|&end| end <= at.row)
        };
        let (mut used, mut latest, mut rises) = (vec![0; count], 0, true);
        for block in (0..self.len()).map(block_of) {
            used[block] += 1;
            (rises, latest) = (rises && block >= latest, block);
        }
        let indices = (!rises).then(|| {
            let (mut next, mut indices) =
                (running_sums(used.iter().copied()), vec![0; self.len() as usize]);
            for index in (0..self.len()).rev() {
                let place = &mut next[block_of(index)];
                *place -= 1;
                indices[*place as usize] = index;
            }
            indices
        });
        let all = self.each_source().zip(&by_branch);
        let all =
            all.flat_map(|(source, blocks)| blocks.iter().map(|block| (source.access(), block)));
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

    /// Whether the first samples go back and forth within a source, so that no block is ever done with.
    pub(crate) fn is_scattered(&self) -> bool {
        let (count, mut latest) =
            (self.len().min(4096), vec![(0, true); self.pipeline.programs.len()]);
        let turns = (0..count).map(|index| self.locate(index)).filter(|at| {
            let (row, rose) = latest[at.branch];
            latest[at.branch] = (at.row, at.row >= row);
            rose != (at.row >= row)
        });
        turns.count() as u64 > count / 2
    }

    /// Starts to load the samples at `indices`. They stay in memory while the result does.
    /// With `skips_cached`, those that a cache has are left out.
    pub(crate) fn hold(&self, indices: &[Range<u64>], skips_cached: bool) -> Vec<Hold> {
        let mut rows = vec![Vec::new(); self.pipeline.programs.len()];
        for range in indices {
            self.index.locate_all(range.clone(), 0, &mut |branch, range| {
                extend(&mut rows[branch], range)
            });
        }
        let mut holds = Vec::new();
        for (branch, scattered) in rows.into_iter().enumerate() {
            self.hold_rows(branch, scattered, skips_cached, &mut holds);
        }
        holds
    }

    /// The same for rows of one branch's source.
    pub(crate) fn hold_rows(
        &self,
        branch: usize,
        mut scattered: Vec<Range<u64>>,
        skips_cached: bool,
        holds: &mut Vec<Hold>,
    ) {
        let program = &self.pipeline.programs[branch];
        let source = &program.branch.source;
        program.route_bytes();
        if skips_cached && source.access() != Access::Direct {
            program.drop_cached(&mut scattered);
        }
        scattered.sort_unstable_by_key(|range| range.start);
        let mut rising = Vec::new();
        scattered.into_iter().for_each(|range| extend(&mut rising, range));
        source.hold(&rising, holds);
    }
}

fn running_sums(numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    let sums = numbers.scan(0, |sum, number| {
        *sum += number;
        Some(*sum)
    });
    sums.collect()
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
