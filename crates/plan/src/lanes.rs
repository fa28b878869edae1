//! One epoch of a block shuffle.
//!
//! The runs are shuffled, laid end to end and cut into equal lanes. A lane takes its runs a group
//! at a time. A group of long runs is sliced across, so that each run is still read in order. Each
//! slice is a *window*, whose samples are permuted. All this is in *slots*, which are the layout's
//! places unless weights repeat or skip some.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use feedline_core::seed::{Rng, combine};

use crate::spread::spread;
use crate::{Dealing, Layout, Permutation, Weights};

/// A lane reads at most so many long runs side by side, since each needs a decoder.
const MOST_STREAMS: u64 = 16;

/// A lane is built when it is first asked for, since a rank of many draws on few.
#[derive(Debug)]
pub struct Lanes {
    deck: Deck,
    dealing: Dealing,
    key: u64,
    lanes: Vec<(Cut, OnceLock<Lane>)>,
}

/// The runs, in the order in which they are dealt.
#[derive(Debug)]
struct Deck {
    layout: Arc<Layout>,
    /// With the key of their choices.
    weights: Option<(Arc<Weights>, u64)>,
    runs: Vec<usize>,
}

/// A point in the deck: what is left of one run, and where the whole ones start.
#[derive(Clone, Debug, Default)]
struct Cut {
    rest: Option<Part>,
    next: usize,
}

#[derive(Debug, Default)]
struct Lane {
    windows: Vec<Window>,
    /// Ranges of slots, each as its offset in the lane and its first slot.
    pieces: Vec<(u64, u64)>,
    len: u64,
}

#[derive(Debug)]
struct Window {
    offsets: Range<u64>,
    pieces: Range<usize>,
    order: Permutation,
}

/// The part of a run that one lane has.
#[derive(Clone, Debug)]
struct Part {
    blocks: Range<usize>,
    slots: Range<u64>,
}

impl Lanes {
    /// `weights` come with the key of their choices.
    pub fn new(
        layout: Arc<Layout>,
        dealing: Dealing,
        key: u64,
        weights: Option<(Arc<Weights>, u64)>,
    ) -> Self {
        let count = layout.runs();
        let runs =
            if dealing.keep { (0..count).collect() } else { spread(count, &mut Rng::new(key)) };
        let (deck, mut cut) = (Deck { layout, weights, runs }, Cut::default());
        let lanes = (0..dealing.lanes).map(|lane| {
            if let Some(before) = lane.checked_sub(1) {
                deck.deal(&mut cut, deck.share(before, dealing.lanes), drop);
            }
            (cut.clone(), OnceLock::new())
        });
        Self { lanes: lanes.collect(), deck, dealing, key }
    }

    #[inline]
    fn lane(&self, lane: u64) -> &Lane {
        let (cut, built) = &self.lanes[lane as usize];
        built.get_or_init(|| self.build(lane, cut.clone()))
    }

    fn build(&self, lane: u64, mut cut: Cut) -> Lane {
        let (deck, mut parts) = (&self.deck, Vec::new());
        deck.deal(&mut cut, deck.share(lane, self.count()), |part| parts.push(part));
        let mut rng = Rng::new(combine(self.key, lane));
        if self.dealing.keep {
            parts = spread(parts.len(), &mut rng).into_iter().map(|at| parts[at].clone()).collect();
        }
        Lane::new(&parts, self.dealing.window, &mut rng, &|block| deck.start(block))
    }

    /// The slot at `position`.
    #[inline]
    pub fn get(&self, position: u64) -> u64 {
        let (lane, window, offset) = self.find(position);
        let offset = window.offsets.start + window.order.get(offset - window.offsets.start);
        let pieces = &lane.pieces[window.pieces.clone()];
        let (first, slot) = pieces[pieces.partition_point(|piece| piece.0 <= offset) - 1];
        slot + (offset - first)
    }

    /// The number of lanes.
    pub fn count(&self) -> u64 {
        self.dealing.lanes
    }

    /// The positions that share a window with `position`: the first, and how many.
    pub fn window_of(&self, position: u64) -> (u64, u64) {
        let offsets = &self.find(position).1.offsets;
        (offsets.start * self.count() + position % self.count(), offsets.end - offsets.start)
    }

    /// The first position, the last, and the length of each window of `lane`.
    pub fn windows(&self, lane: u64) -> impl Iterator<Item = (u64, u64, u64)> {
        let position = move |offset| offset * self.count() + lane;
        let windows = self.lane(lane).windows.iter();
        windows.map(move |Window { offsets, .. }| {
            (position(offsets.start), position(offsets.end - 1), offsets.end - offsets.start)
        })
    }

    /// The slots of the window that has `position`.
    pub fn slots(&self, position: u64) -> impl Iterator<Item = Range<u64>> {
        let (lane, window, _) = self.find(position);
        window.pieces.clone().map(|at| {
            let (offset, slot) = lane.pieces[at];
            slot..slot + lane.pieces.get(at + 1).map_or(lane.len, |next| next.0) - offset
        })
    }

    #[inline]
    fn find(&self, position: u64) -> (&Lane, &Window, u64) {
        let (lane, offset) = (self.lane(position % self.count()), position / self.count());
        let at = lane.windows.partition_point(|window| window.offsets.end <= offset);
        (lane, &lane.windows[at], offset)
    }
}

impl Deck {
    /// The first slot of `block`, which may be the one after the last.
    #[inline]
    fn start(&self, block: usize) -> u64 {
        let place = self.layout.start(block);
        self.weights.as_ref().map_or(place, |(weights, key)| weights.first_slot(place, *key))
    }

    /// The number of slots in `lane`.
    fn share(&self, lane: u64, lanes: u64) -> u64 {
        self.start(self.layout.blocks()).saturating_sub(lane).div_ceil(lanes)
    }

    /// Gives the parts that hold the `wanted` slots after `cut`, and moves it past them.
    fn deal(&self, cut: &mut Cut, mut wanted: u64, mut take: impl FnMut(Part)) {
        while wanted > 0 {
            let run = cut.rest.take().unwrap_or_else(|| {
                let blocks = self.layout.run(self.runs[cut.next]);
                cut.next += 1;
                Part { slots: self.start(blocks.start)..self.start(blocks.end), blocks }
            });
            let part;
            (part, cut.rest) = run.split(wanted, &|block| self.start(block));
            wanted -= part.slots.end - part.slots.start;
            if !part.slots.is_empty() {
                take(part);
            }
        }
    }
}

impl Part {
    /// Its first `count` slots, and the rest if there is any.
    fn split(self, count: u64, start: &impl Fn(usize) -> u64) -> (Part, Option<Part>) {
        let (Range { start: first, end }, cut) = (self.blocks, self.slots.start + count);
        if cut >= self.slots.end {
            return (Part { blocks: first..end, slots: self.slots }, None);
        }
        let shared = (first..end).take_while(|&block| start(block) < cut).last().unwrap_or(first);
        let rest = Part { blocks: shared..end, slots: cut..self.slots.end };
        (Part { blocks: first..shared + 1, slots: self.slots.start..cut }, Some(rest))
    }
}

impl Lane {
    fn new(parts: &[Part], window: u64, rng: &mut Rng, start: &impl Fn(usize) -> u64) -> Self {
        let blocks =
            |parts: &[Part]| parts.iter().map(|part| part.blocks.len() as u64).sum::<u64>();
        let (count, mut lane) = (parts.len() as u64, Lane::default());
        let filling_a_window = window * count / blocks(parts).max(1);
        let groups = count.div_ceil(filling_a_window.max(MOST_STREAMS).min(window));
        for group in 0..groups {
            let parts =
                &parts[(group * count / groups) as usize..((group + 1) * count / groups) as usize];
            let slices = blocks(parts).div_ceil(window);
            // Otherwise all short runs would fall into the last slice.
            let phases: Vec<u64> = parts.iter().map(|_| rng.below(slices)).collect();
            for slice in 0..slices {
                let pieces = parts.iter().zip(&phases).map(|(part, phase)| {
                    let cut = |slice| {
                        let blocks = (part.blocks.len() as u64 * slice + phase) / slices;
                        start(part.blocks.start + blocks as usize)
                            .clamp(part.slots.start, part.slots.end)
                    };
                    cut(slice)..cut(slice + 1)
                });
                lane.add_window(pieces, rng.bits());
            }
        }
        lane
    }

    fn add_window(&mut self, pieces: impl Iterator<Item = Range<u64>>, key: u64) {
        let (offset, first) = (self.len, self.pieces.len());
        for slots in pieces.filter(|slots| !slots.is_empty()) {
            self.pieces.push((self.len, slots.start));
            self.len += slots.end - slots.start;
        }
        if self.len > offset {
            let (order, pieces) =
                (Permutation::new(self.len - offset, key), first..self.pieces.len());
            self.windows.push(Window { offsets: offset..self.len, pieces, order });
        }
    }
}
