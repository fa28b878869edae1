//! A dataset's class labels: their counts, and whether its transforms renumber them.

use std::collections::BTreeMap;

use feedline_core::{Array, DType, Error, Result, Value};

use super::views::MetadataView;

const MAX_PROBES: u64 = 256;

fn class_in(value: Option<&Value>) -> Option<i64> {
    value?.as_array().and_then(Array::as_slice::<i64>)?.first().copied()
}

impl MetadataView<'_> {
    /// How many samples have each value of `field`, if that is a stored column of int64 scalars.
    pub fn label_counts(self, field: &str) -> Option<BTreeMap<i64, u64>> {
        let mut counts = BTreeMap::new();
        for index in 0..self.0.len() {
            let value = self.0.samples().column_value(index, field)?;
            let bytes = value.bytes.try_into().ok().filter(|_| value.dtype == DType::I64)?;
            *counts.entry(i64::from_ne_bytes(bytes)).or_default() += 1;
        }
        Some(counts)
    }

    /// Whether samples from all over the dataset keep the class that they have in their source.
    pub fn keeps_classes(self) -> Result<bool> {
        let data = self.0;
        if !data.pipeline.has_callables() {
            return Ok(true);
        }
        for index in data.spaced_indices(MAX_PROBES) {
            let fields = &data.source_row(index).0.schema().fields;
            let Some(field) = label_field(fields) else { continue };
            let sample = match data.sample(index, 0, 0) {
                // The loader reports it when it gets there.
                Err(Error::Sample(_)) => continue,
                sample => sample?,
            };
            let stored = data.stored(index)?;
            if class_in(sample.get(&fields[field].name)) != class_in(stored.get(field)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The field whose classes are the dataset's: `label`, or else the first that has any.
pub fn label_field(fields: &[feedline_core::Field]) -> Option<usize> {
    let with_classes = (0..fields.len()).filter(|&at| fields[at].classes.is_some());
    with_classes.min_by_key(|&at| !matches!(&*fields[at].name, "label" | "labels"))
}
