//! A batch while it is being filled.

use std::sync::{Arc, Mutex};

use feedline_core::{Buffer, DType, Name, Result, Schema, Shape, byte_len, lock};

use super::{Batch, Outcome, Pool, Values};

/// The type and shape that a field has in every row of a batch.
#[derive(Debug, PartialEq)]
pub struct ColumnLayout {
    /// The field's name.
    pub name: Name,
    /// The element type.
    pub dtype: DType,
    /// The shape of one row.
    pub shape: Shape,
    /// The size of one row.
    pub row_bytes: usize,
}

/// The columns that a batch is opened with. Values that fit none are collated at the end.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    /// The columns, in the order of their fields.
    pub columns: Vec<ColumnLayout>,
    /// Whether every field has a column, so that a batch's size is known before its first sample.
    pub is_complete: bool,
    /// Whether every field of every sample is guaranteed to fit.
    pub certain: bool,
}

/// Finds an item, trying the `likely` position first. Fields usually come in the same order, so
/// this keeps the cost linear for wide tables.
pub(super) fn position_from<T>(
    likely: usize,
    all: &[T],
    is_it: impl Fn(&T) -> bool,
) -> Option<usize> {
    all.get(likely).is_some_and(&is_it).then_some(likely).or_else(|| all.iter().position(is_it))
}

impl Layout {
    /// A column for each field whose type and shape are declared.
    pub fn declared(schema: &Schema) -> Self {
        let known = schema.fields.iter().filter(|_| !schema.open);
        let columns: Vec<ColumnLayout> = known
            .filter_map(|field| {
                let (dtype, shape) = field.likely_layout()?;
                Some(ColumnLayout::new(&field.name, dtype, &shape))
            })
            .collect();
        let is_fixed = schema.fields.iter().all(|field| field.fixed_layout().is_some());
        let is_complete = !schema.open && columns.len() == schema.fields.len();
        Self { is_complete, certain: is_complete && is_fixed, columns }
    }

    /// The layout in which `batch` was stacked, as a prediction for later ones. A wrong prediction
    /// only costs a copy.
    pub fn like(batch: &Batch) -> Self {
        let columns = batch.fields.iter().filter_map(|(name, values)| match values {
            Values::Stacked(array) => {
                Some(ColumnLayout::new(name, array.dtype(), &array.shape()[1..]))
            }
            Values::List(_) => None,
        });
        Self { columns: columns.collect(), ..Self::default() }
    }

    /// The position of the column called `name`.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.position_from(0, name)
    }

    pub(crate) fn position_from(&self, likely: usize, name: &str) -> Option<usize> {
        position_from(likely, &self.columns, |column| &*column.name == name)
    }

    /// The memory that the columns take for `rows` rows.
    pub fn bytes(&self, rows: usize) -> usize {
        let each = self.columns.iter().map(|column| column.row_bytes.saturating_mul(rows));
        each.fold(0, usize::saturating_add)
    }
}

impl ColumnLayout {
    /// The column `name`, whose rows have `dtype` and `shape`.
    pub fn new(name: &Name, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.clone(), dtype, shape: shape.into(), row_bytes: byte_len(dtype, shape) }
    }
}

/// A batch whose rows are still being loaded.
pub struct Assembly {
    /// The batch's number.
    pub step: u64,
    /// The number of rows.
    pub rows: usize,
    /// The columns that it was opened with.
    pub layout: Arc<Layout>,
    /// Each column's memory. It is moved out while workers write to it.
    pub(super) columns: Vec<Buffer>,
    /// Each finished chunk's first row and outcome.
    pub(super) outcomes: Mutex<Vec<(usize, Outcome)>>,
}

impl Assembly {
    /// Allocates `capacity` rows, so that a short batch can reuse the buffers of a full one.
    pub fn open(
        step: u64,
        rows: usize,
        capacity: usize,
        layout: Arc<Layout>,
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let take = |column: &ColumnLayout| pool.take(column.row_bytes.saturating_mul(capacity));
        let buffers = layout.columns.iter().map(take).collect::<Result<_>>()?;
        Ok(Self::over(step, rows, layout, buffers))
    }

    /// An assembly whose columns are `buffers`.
    pub fn over(step: u64, rows: usize, layout: Arc<Layout>, buffers: Vec<Buffer>) -> Self {
        Self { step, rows, layout, columns: buffers, outcomes: Mutex::default() }
    }

    /// The rows and the columns' memory, for collating elsewhere.
    pub fn into_parts(self) -> (Outcome, Vec<Buffer>) {
        (self.merge_outcomes(), self.columns)
    }

    /// Stores the outcome of the chunk that starts at `first_row`.
    pub fn record(&self, first_row: usize, outcome: Outcome) {
        lock(&self.outcomes).push((first_row, outcome));
    }

    /// Joins all outcomes in row order, so that the error is the first row's, whichever failed
    /// first.
    pub(super) fn merge_outcomes(&self) -> Outcome {
        let mut outcomes = std::mem::take(&mut *lock(&self.outcomes));
        outcomes.sort_unstable_by_key(|&(first_row, _)| first_row);
        let mut outcomes = outcomes.into_iter().map(|(_, outcome)| outcome);
        let mut merged = outcomes.next().unwrap_or_default();
        outcomes.for_each(|outcome| merged.append(outcome));
        merged
    }
}
