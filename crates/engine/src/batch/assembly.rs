//! A batch while it is being filled.

use std::sync::{Arc, Mutex};

use feedline_core::{Buffer, DType, Name, Result, Schema, Shape, byte_len};

use super::slots::SharedColumn;
use super::{Batch, Outcome, Pool, Values};
use crate::lock;

#[derive(Debug, PartialEq)]
pub struct ColumnLayout {
    pub name: Name,
    pub dtype: DType,
    pub shape: Shape,
    pub row_bytes: usize,
}

/// The columns that a batch is opened with. Values that fit none are collated at the end.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    pub columns: Vec<ColumnLayout>,
    /// Whether every field has a column, so that a batch's size is known before its first sample.
    pub is_complete: bool,
    /// Whether every field of every sample is sure to fit.
    pub certain: bool,
}

/// Fields mostly come in one order, so trying the `likely` place first keeps wide tables linear.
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

    /// The guess that later batches will stack as `batch` did. A wrong guess only costs a copy.
    pub fn like(batch: &Batch) -> Self {
        let columns = batch.fields.iter().filter_map(|(name, values)| match values {
            Values::Stacked(array) => {
                Some(ColumnLayout::new(name, array.dtype(), &array.shape()[1..]))
            }
            Values::List(_) => None,
        });
        Self { columns: columns.collect(), ..Self::default() }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.position_from(0, name)
    }

    pub fn position_from(&self, likely: usize, name: &str) -> Option<usize> {
        position_from(likely, &self.columns, |column| &*column.name == name)
    }

    /// The memory that the columns take for `rows` rows.
    pub fn bytes(&self, rows: usize) -> usize {
        let each = self.columns.iter().map(|column| column.row_bytes.saturating_mul(rows));
        each.fold(0, usize::saturating_add)
    }
}

impl ColumnLayout {
    pub fn new(name: &Name, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.clone(), dtype, shape: shape.into(), row_bytes: byte_len(dtype, shape) }
    }
}

pub struct Assembly {
    pub step: u64,
    pub rows: usize,
    pub layout: Arc<Layout>,
    pub(super) columns: Vec<SharedColumn>,
    /// Each finished chunk's first row and outcome.
    outcomes: Mutex<Vec<(usize, Outcome)>>,
}

impl Assembly {
    /// Takes memory for `capacity` rows, so that a short batch can reuse a full one's.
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
        let columns = buffers.into_iter().map(SharedColumn::new).collect();
        Self { step, rows, layout, columns, outcomes: Mutex::default() }
    }

    /// The rows and the columns' memory, for collating elsewhere.
    pub fn into_parts(self) -> (Outcome, Vec<Buffer>) {
        (self.merge_outcomes(), self.columns.into_iter().map(SharedColumn::into_buffer).collect())
    }

    pub fn record(&self, first_row: usize, outcome: Outcome) {
        lock(&self.outcomes).push((first_row, outcome));
    }

    /// All outcomes as one, in row order. So the error is the first row's, whichever came first.
    pub(super) fn merge_outcomes(&self) -> Outcome {
        let mut outcomes = std::mem::take(&mut *lock(&self.outcomes));
        outcomes.sort_unstable_by_key(|&(first_row, _)| first_row);
        let mut outcomes = outcomes.into_iter().map(|(_, outcome)| outcome);
        let mut merged = outcomes.next().unwrap_or_default();
        outcomes.for_each(|outcome| merged.append(outcome));
        merged
    }
}
