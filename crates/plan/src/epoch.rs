//! One rank's share of an epoch: the sample of each row, and the steps that may yield it.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::sequence::Sequence;
use crate::{Backlog, Cursor, Order, Plan};

/// One row of one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planned {
    /// The row's position in the epoch's global sequence.
    pub position: u64,
    /// The sample's index in the dataset.
    pub index: u64,
    /// False for a padding sample.
    pub valid: bool,
}

/// A shuffle window: some blocks whose samples are shuffled together.
#[derive(Clone, Debug)]
pub struct ShuffleWindow {
    /// The steps that read from it.
    pub steps: Range<u64>,
    /// How many samples it has.
    pub samples: u64,
    position: u64,
}

/// One rank's share of an epoch, or of the rest of one. Steps count from its start.
#[derive(Clone, Debug)]
pub struct Epoch {
    plan: Plan,
    number: u64,
    start: u64,
    sequence: Sequence,
    /// Maps a place, which decides the rank, to a position. They differ only after resuming an
    /// out-of-order run.
    origin: Arc<Backlog>,
    /// This rank's remaining places, each divided by the world size.
    own: Backlog,
    /// The offset that is added to every index.
    first_index: u64,
}

impl Plan {
    /// The order of epoch `number`, from the global position `start` on.
    pub fn epoch(&self, number: u64, start: u64) -> Epoch {
        self.rest_of_epoch(&Cursor::at(number, start))
    }

    /// The rest of the epoch at `cursor`, with the overtaken samples first.
    pub fn rest_of_epoch(&self, cursor: &Cursor) -> Epoch {
        let number = cursor.epoch();
        let start = cursor.position();
        let mut own = cursor.overtaken();
        own.position = self.first_from(start) / self.world_size;
        own.owed.iter_mut().chain(&mut own.early).for_each(|place| *place /= self.world_size);
        let sequence = Sequence::new(self, number);
        let origin = cursor.origin().clone();
        Epoch { plan: self.clone(), number, start, sequence, origin, own, first_index: 0 }
    }
}

impl Epoch {
    /// The same order over the indices from `first_index` on, for a dataset whose samples differ
    /// from epoch to epoch.
    #[must_use]
    pub fn with_first_index(self, first_index: u64) -> Self {
        Self { first_index, ..self }
    }

    /// The lowest index that it can have.
    pub fn first_index(&self) -> u64 {
        self.first_index
    }

    /// The epoch's number.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Whether its batches are bucketed by length.
    pub fn is_bucketed(&self) -> bool {
        matches!(self.plan.order, Order::Bucketed(..))
    }

    /// The number of steps.
    pub fn steps(&self) -> u64 {
        self.plan.steps_from(self.start)
    }

    /// The number of rows in this rank's batch at `step`.
    pub fn rows(&self, step: u64) -> usize {
        let first = self.plan.first_from(self.start + step * self.plan.stride());
        match self.sequence.bucketed(first) {
            Some(batch) if first < self.plan.samples => batch.rows as usize,
            _ => self.plan.rows_from(first) as usize,
        }
    }

    /// The rows of this rank's batch at `step`, from row `from` on.
    pub fn batch(&self, step: u64, from: usize) -> impl Iterator<Item = Planned> {
        (from..self.rows(step)).map(move |row| self.row(step, row))
    }

    /// One row of this rank's batch at `step`.
    #[inline]
    pub fn row(&self, step: u64, row: usize) -> Planned {
        if let Order::Bucketed(..) = self.plan.order {
            return self.bucketed_row(self.position(step, 0), row as u64);
        }
        let position = self.position(step, row);
        let index = self.first_index + self.sequence.index(position);
        Planned { position, index, valid: position < self.plan.samples }
    }

    fn bucketed_row(&self, position: u64, row: u64) -> Planned {
        Planned {
            position: position * Plan::ROWS_PER_POSITION + row,
            index: self.sequence.bucketed(position).map_or(0, |batch| batch.index(row)),
            valid: position < self.plan.samples,
        }
    }

    /// Distinguishes the repeats of a sample under weights, balancing or `repeats`. It is 0 for the
    /// first.
    #[inline]
    pub fn occurrence(&self, position: u64) -> u64 {
        self.sequence.occurrence(position)
    }

    /// Under a block shuffle, this rank's remaining windows, in order of first use.
    pub fn windows(&self) -> Option<Vec<ShuffleWindow>> {
        let earliest = self.position(0, 0).min(self.start);
        let step = |position: u64| position.saturating_sub(self.start) / self.plan.stride();
        let left = self.sequence.windows()?.into_iter().filter(|&(_, last, _)| last >= earliest);
        let window = |(position, last, samples)| ShuffleWindow {
            steps: step(position)..step(last) + 1,
            samples,
            position,
        };
        Some(left.map(window).collect())
    }

    /// The indices of the samples in `window`.
    pub fn indices_in(&self, window: &ShuffleWindow) -> Vec<Range<u64>> {
        let ranges = self.sequence.window(window.position).into_iter();
        ranges.map(|range| self.first_index + range.start..self.first_index + range.end).collect()
    }

    /// The steps that may yield a row, if no sample may move more than `slip` steps from its
    /// planned step.
    ///
    /// The bound is relative to the sample's original position, so it holds across a resume.
    /// Padding never moves.
    pub fn allowed_steps(&self, step: u64, row: usize, slip: u64) -> RangeInclusive<u64> {
        let position = self.position(step, row);
        if position >= self.plan.samples {
            return step..=step;
        }
        let home = (position as i64 - self.start as i64).div_euclid(self.plan.stride() as i64);
        let slip = slip.min(1 << 62) as i64;
        let latest = (home + slip).clamp(step as i64, self.steps() as i64 - 1);
        home.saturating_sub(slip).max(0) as u64..=latest as u64
    }

    /// Indices to try in place of a bad sample at `position`: the same on every run and rank.
    pub fn replacements(&self, position: u64) -> impl Iterator<Item = u64> {
        self.sequence.replacements(position).map(|index| self.first_index + index)
    }

    #[inline]
    fn position(&self, step: u64, row: usize) -> u64 {
        let Plan { batch_size, rank, world_size, .. } = self.plan;
        let own = self.own.get(self.own.position + step * batch_size + row as u64);
        self.origin.get(own * world_size + rank)
    }
}
