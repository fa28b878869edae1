//! The results of loading some rows of a batch.

use feedline_core::{Error, Name, SampleError, Value};
use feedline_plan::Planned;

/// A row's fields in order. `None` is a value that has already been written to its column.
pub type Cells = Vec<(Name, Option<Value>)>;

/// Consecutive rows, apart from the values that were written to their batch slots.
#[derive(Default)]
pub struct Outcome {
    /// Each row's position in the epoch's order.
    pub positions: Vec<u64>,
    /// Each row's index in the dataset.
    pub indices: Vec<u64>,
    /// False for each padding or replacement sample.
    pub valid: Vec<bool>,
    /// Each row's fields. Empty if every value is guaranteed to be in its column.
    pub cells: Vec<Cells>,
    /// The bad samples, each with its planned position.
    pub replaced: Vec<(u64, SampleError)>,
    /// The error of the row after these, if it failed.
    pub error: Option<Error>,
}

impl Outcome {
    /// The outcome of `rows` if nothing goes wrong.
    pub fn planned(rows: impl ExactSizeIterator<Item = Planned>) -> Self {
        let count = rows.len();
        let mut outcome = Self {
            positions: Vec::with_capacity(count),
            indices: Vec::with_capacity(count),
            valid: Vec::with_capacity(count),
            ..Self::default()
        };
        for row in rows {
            outcome.positions.push(row.position);
            outcome.indices.push(row.index);
            outcome.valid.push(row.valid);
        }
        outcome
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    /// The size of the values that are outside a batch's columns.
    pub fn loose_bytes(&self) -> usize {
        let values = self.cells.iter().flatten().filter_map(|(_, value)| value.as_ref());
        values.map(Value::byte_len).sum()
    }

    /// Adds the rows of `next`. The earlier error is kept.
    pub fn append(&mut self, mut next: Outcome) {
        self.positions.append(&mut next.positions);
        self.indices.append(&mut next.indices);
        self.valid.append(&mut next.valid);
        self.cells.append(&mut next.cells);
        self.replaced.append(&mut next.replaced);
        self.error = self.error.take().or(next.error);
    }

    /// Removes and returns the rows from `row` on.
    pub fn split_off(&mut self, row: usize) -> Outcome {
        let positions = self.positions.split_off(row);
        let is_in_tail = |(position, _): &mut (u64, _)| positions.contains(position);
        Outcome {
            replaced: self.replaced.extract_if(.., is_in_tail).collect(),
            indices: self.indices.split_off(row),
            valid: self.valid.split_off(row),
            cells: self.cells.split_off(row.min(self.cells.len())),
            error: self.error.take(),
            positions,
        }
    }
}
