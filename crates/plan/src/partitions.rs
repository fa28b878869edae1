//! One epoch of a block shuffle.
//!
//! A *run* is a sequence of blocks that must be read in order. The runs are shuffled, concatenated
//! and split into equal partitions. A partition takes its runs one group at a time. A group of long
//! runs is sliced across, so that each run is still read in order. Each slice is a *window*, whose
//! samples are permuted. All offsets here are *slots*, which equal the layout's places unless
//! weights repeat or skip some.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use feedline_core::seed::{Rng, combine};

use crate::stratified::stratified_shuffle;
use crate::{BlockShuffleParams, Layout, Permutation, Weights};

/// A partition reads at most this many long runs concurrently, since each needs a decoder.
const MAX_STREAMS: u64 = 16;

/// A partition is built on first use, since one of many ranks reads only a few.
#[derive(Debug)]
pub struct Partitions {
    runs: RunOrder,
    params: BlockShuffleParams,
    key: u64,
    partitions: Vec<(RunCursor, OnceLock<Partition>)>,
}

/// The runs, in the order in which they are assigned to partitions.
#[derive(Debug)]
struct RunOrder {
    layout: Arc<Layout>,
    /// The weights, and the RNG key for sampling by them.
    weights: Option<(Arc<Weights>, u64)>,
    order: Vec<usize>,
}

/// A position in the order of runs: the rest of a split run, and the next whole one.
#[derive(Clone, Debug, Default)]
struct RunCursor {
    rest: Option<Part>,
    next: usize,
}

#[derive(Debug, Default)]
struct Partition {
    windows: Vec<PartitionWindow>,
    /// Ranges of slots, each as its offset in the partition and its first slot.
    ranges: Vec<(u64, u64)>,
    len: u64,
}

#[derive(Debug)]
struct PartitionWindow {
    offsets: Range<u64>,
    ranges: Range<usize>,
    order: Permutation,
}

/// The part of a run that belongs to one partition.
#[derive(Clone, Debug)]
struct Part {
    blocks: Range<usize>,
    slots: Range<u64>,
}

impl Partitions {
    /// `weights` come with the RNG key for sampling by them.
    pub fn new(
        layout: Arc<Layout>,
        params: BlockShuffleParams,
        key: u64,
        weights: Option<(Arc<Weights>, u64)>,
    ) -> Self {
        let count = layout.runs();
        let shuffled = || stratified_shuffle(count, &mut Rng::new(key));
        let order = if params.keep { (0..count).collect() } else { shuffled() };
        let runs = RunOrder { layout, weights, order };
        let mut cursor = RunCursor::default();
        let partitions = (0..params.lanes).map(|partition| {
            if let Some(before) = partition.checked_sub(1) {
                runs.take_slots(&mut cursor, runs.partition_len(before, params.lanes), drop);
            }
            (cursor.clone(), OnceLock::new())
        });
        Self { partitions: partitions.collect(), runs, params, key }
    }

    #[inline]
    fn partition(&self, partition: u64) -> &Partition {
        let (cursor, built) = &self.partitions[partition as usize];
        built.get_or_init(|| self.build(partition, cursor.clone()))
    }

    fn build(&self, partition: u64, mut cursor: RunCursor) -> Partition {
        let runs = &self.runs;
        let mut parts = Vec::new();
        let len = runs.partition_len(partition, self.count());
        runs.take_slots(&mut cursor, len, |part| parts.push(part));
        let mut rng = Rng::new(combine(self.key, partition));
        if self.params.keep {
            let order = stratified_shuffle(parts.len(), &mut rng);
            parts = order.into_iter().map(|at| parts[at].clone()).collect();
        }
        Partition::new(&parts, self.params.window, &mut rng, &|block| runs.start(block))
    }

    /// The slot at `position`.
    #[inline]
    pub fn get(&self, position: u64) -> u64 {
        let (partition, window, offset) = self.find(position);
        let offset = window.offsets.start + window.order.get(offset - window.offsets.start);
        let ranges = &partition.ranges[window.ranges.clone()];
        let (first, slot) = ranges[ranges.partition_point(|range| range.0 <= offset) - 1];
        slot + (offset - first)
    }

    /// The number of partitions.
    pub fn count(&self) -> u64 {
        self.params.lanes
    }

    /// The positions that share a window with `position`: the first, and how many.
    pub fn window_of(&self, position: u64) -> (u64, u64) {
        let offsets = &self.find(position).1.offsets;
        (offsets.start * self.count() + position % self.count(), offsets.end - offsets.start)
    }

    /// The first position, the last, and the length of each window of `partition`.
    pub fn windows(&self, partition: u64) -> impl Iterator<Item = (u64, u64, u64)> {
        let position = move |offset| offset * self.count() + partition;
        let windows = self.partition(partition).windows.iter();
        windows.map(move |PartitionWindow { offsets, .. }| {
            (position(offsets.start), position(offsets.end - 1), offsets.end - offsets.start)
        })
    }

    /// The slots of the window that contains `position`.
    pub fn slots(&self, position: u64) -> impl Iterator<Item = Range<u64>> {
        let (partition, window, _) = self.find(position);
        window.ranges.clone().map(|at| {
            let (offset, slot) = partition.ranges[at];
            slot..slot + partition.ranges.get(at + 1).map_or(partition.len, |next| next.0) - offset
        })
    }

    #[inline]
    fn find(&self, position: u64) -> (&Partition, &PartitionWindow, u64) {
        let partition = self.partition(position % self.count());
        let offset = position / self.count();
        let at = partition.windows.partition_point(|window| window.offsets.end <= offset);
        (partition, &partition.windows[at], offset)
    }
}

impl RunOrder {
    /// The first slot of `block`, which may be the one after the last.
    #[inline]
    fn start(&self, block: usize) -> u64 {
        let place = self.layout.start(block);
        self.weights.as_ref().map_or(place, |(weights, key)| weights.first_slot(place, *key))
    }

    /// The number of slots in `partition`.
    fn partition_len(&self, partition: u64, partitions: u64) -> u64 {
        self.start(self.layout.blocks()).saturating_sub(partition).div_ceil(partitions)
    }

    /// Emits the parts that hold the `wanted` slots after `cursor`, and advances it past them.
    fn take_slots(&self, cursor: &mut RunCursor, mut wanted: u64, mut emit: impl FnMut(Part)) {
        while wanted > 0 {
            let run = cursor.rest.take().unwrap_or_else(|| {
                let blocks = self.layout.run(self.order[cursor.next]);
                cursor.next += 1;
                Part { slots: self.start(blocks.start)..self.start(blocks.end), blocks }
            });
            let (part, rest) = run.split(wanted, &|block| self.start(block));
            cursor.rest = rest;
            wanted -= part.slots.end - part.slots.start;
            if !part.slots.is_empty() {
                emit(part);
            }
        }
    }
}

impl Part {
    /// Its first `count` slots, and the rest if there is any.
    fn split(self, count: u64, start: &impl Fn(usize) -> u64) -> (Part, Option<Part>) {
        let cut = self.slots.start + count;
        if cut >= self.slots.end {
            return (self, None);
        }
        let Range { start: first, end } = self.blocks;
        let shared = (first..end).take_while(|&block| start(block) < cut).last().unwrap_or(first);
        let rest = Part { blocks: shared..end, slots: cut..self.slots.end };
        (Part { blocks: first..shared + 1, slots: self.slots.start..cut }, Some(rest))
    }
}

impl Partition {
    fn new(parts: &[Part], window: u64, rng: &mut Rng, start: &impl Fn(usize) -> u64) -> Self {
        let blocks =
            |parts: &[Part]| parts.iter().map(|part| part.blocks.len() as u64).sum::<u64>();
        let count = parts.len() as u64;
        let mut partition = Partition::default();
        let runs_per_window = window * count / blocks(parts).max(1);
        let groups = count.div_ceil(runs_per_window.max(MAX_STREAMS).min(window));
        for group in 0..groups {
            let parts =
                &parts[(group * count / groups) as usize..((group + 1) * count / groups) as usize];
            let slices = blocks(parts).div_ceil(window);
            // Otherwise all short runs would fall into the last slice.
            let phases: Vec<u64> = parts.iter().map(|_| rng.below(slices)).collect();
            for slice in 0..slices {
                let ranges = parts.iter().zip(&phases).map(|(part, phase)| {
                    let cut = |slice| {
                        let blocks = (part.blocks.len() as u64 * slice + phase) / slices;
                        start(part.blocks.start + blocks as usize)
                            .clamp(part.slots.start, part.slots.end)
                    };
                    cut(slice)..cut(slice + 1)
                });
                partition.add_window(ranges, rng.bits());
            }
        }
        partition
    }

    fn add_window(&mut self, ranges: impl Iterator<Item = Range<u64>>, key: u64) {
        let offset = self.len;
        let first = self.ranges.len();
        for slots in ranges.filter(|slots| !slots.is_empty()) {
            self.ranges.push((self.len, slots.start));
            self.len += slots.end - slots.start;
        }
        if self.len > offset {
            let order = Permutation::new(self.len - offset, key);
            let ranges = first..self.ranges.len();
            self.windows.push(PartitionWindow { offsets: offset..self.len, ranges, order });
        }
    }
}
