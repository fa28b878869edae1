//! What a worker made of some rows.

use feedline_core::{Error, Name, SampleError, Value};
use feedline_plan::Planned;

/// A row's fields in order. `None` stands for a value that is in its column already.
pub type Cells = Vec<(Name, Option<Value>)>;

/// Consecutive rows, beside what was written into their slots.
#[derive(Default)]
pub struct Outcome {
    pub positions: Vec<u64>,
    pub indices: Vec<u64>,
    pub valid: Vec<bool>,
    /// Empty if every value is sure to be in its column.
    pub cells: Vec<Cells>,
    /// The bad samples, each with the position that it was to have.
    pub replaced: Vec<(u64, SampleError)>,
    /// What became of the row after these.
    pub error: Option<Error>,
}

impl Outcome {
    /// The rows as they are if nothing goes wrong.
    pub fn planned(rows: impl ExactSizeIterator<Item = Planned>) -> Self {
        let count = rows.len();
        let (positions, indices) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let mut outcome =
            Self { positions, indices, valid: Vec::with_capacity(count), ..Self::default() };
        for row in rows {
            outcome.positions.push(row.position);
            outcome.indices.push(row.index);
            outcome.valid.push(row.valid);
        }
        outcome
    }

    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    /// The bytes held outside a batch's columns.
    pub fn loose_bytes(&self) -> usize {
        let values = self.cells.iter().flatten().filter_map(|(_, value)| value.as_ref());
        values.map(Value::byte_len).sum()
    }

    pub fn append(&mut self, mut next: Outcome) {
        self.positions.append(&mut next.positions);
        self.indices.append(&mut next.indices);
        self.valid.append(&mut next.valid);
        self.cells.append(&mut next.cells);
        self.replaced.append(&mut next.replaced);
        self.error = self.error.take().or(next.error);
    }

    /// Takes off the rows from `row` on.
    pub fn split_off(&mut self, row: usize) -> Outcome {
        let positions = self.positions.split_off(row);
        let moves = |(position, _): &mut (u64, _)| positions.contains(position);
        Outcome {
            replaced: self.replaced.extract_if(.., moves).collect(),
            indices: self.indices.split_off(row),
            valid: self.valid.split_off(row),
            cells: self.cells.split_off(row.min(self.cells.len())),
            error: self.error.take(),
            positions,
        }
    }
}
