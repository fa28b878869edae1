//! The fields of a folder dataset: one media field, and a label if there are class folders.

use feedline_core::seed::hash_bytes;
use feedline_core::{Array, ArrayView, Fault, Field, Result, Schema, Value};
use feedline_format_core::opening::Opening;
use feedline_format_core::projection;

pub struct Labels {
    labels: Option<Array>,
    /// The requested fields: 0 for the media and 1 for the label.
    fields: Vec<usize>,
}

impl Labels {
    /// Also returns the schema of the requested columns.
    pub fn new(
        media: Field,
        classes: Option<(Field, Vec<i64>)>,
        opening: &Opening<'_>,
    ) -> Result<(Schema, Self)> {
        let mut schema = Schema::new(vec![media]);
        let mut labels = None;
        if let Some((field, numbers)) = classes {
            schema.fields.push(field);
            let rows = numbers.len();
            labels = Some(Array::from_vec(numbers, &[rows])?);
        }
        let fields = projection::choose(&mut schema, opening.columns())?;
        Ok((schema, Self { labels, fields }))
    }

    pub fn has_media(&self) -> bool {
        self.fields.contains(&0)
    }

    pub fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.labels.as_ref().filter(|_| self.fields[field] == 1).map(Array::view)
    }

    pub fn hash(&self, row: u64) -> u64 {
        self.labels.as_ref().map_or(0, |labels| hash_bytes(labels.view().row(row as usize).bytes))
    }

    /// Appends the requested fields of `row`, calling `media` for the media field.
    pub fn push_row(
        &self,
        row: u64,
        values: &mut Vec<Value>,
        media: impl Fn() -> Result<Value, Fault>,
    ) -> Result<(), Fault> {
        for field in 0..self.fields.len() {
            values.push(match self.column(field) {
                Some(labels) => Value::Array(labels.row(row as usize).to_array()?),
                None => media()?,
            });
        }
        Ok(())
    }
}
