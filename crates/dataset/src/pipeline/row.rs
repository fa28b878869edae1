//! The sample that a worker is loading.

use feedline_core::{Name, Sample, Schema, Value};

use crate::batch::Cells;

/// The result of loading a sample, and scratch space that is reused for the next.
#[derive(Default)]
pub struct Row {
    /// The output of the last chain of transforms.
    pub cells: Cells,
    /// The input of the next chain: what was read, or what a cache returned.
    pub values: Vec<Value>,
    /// Their schema, if a callable has made it unknown in advance.
    pub(super) schema: Option<Schema>,
}

impl Row {
    /// Turns the values into cells with the names in `schema`.
    pub(super) fn name_values(&mut self, schema: &Schema) {
        let names = schema.fields.iter().map(|field| field.name.clone());
        self.cells.clear();
        self.cells.extend(names.zip(self.values.drain(..).map(Some)));
    }

    /// Turns the output of one chain into the input of the next.
    pub(super) fn reopen(&mut self) {
        self.values.extend(self.cells.drain(..).filter_map(|(_, value)| value));
    }

    /// Removes the fields that did not go into a batch.
    pub(super) fn take_fields(&mut self) -> impl Iterator<Item = (Name, Value)> {
        self.cells.drain(..).filter_map(|(name, value)| Some((name, value?)))
    }

    pub(crate) fn take_sample(&mut self) -> Sample {
        self.take_fields().collect()
    }
}
