//! Whether a dataset's steps renumber its classes.

use feedline_core::{Array, Error, Result, Value};

use super::Dataset;

const MAX_PROBES: u64 = 256;

fn class_in(value: Option<&Value>) -> Option<i64> {
    value?.as_array().and_then(Array::as_slice::<i64>)?.first().copied()
}

impl Dataset {
    /// Whether samples from all over the dataset come out with the class that their source has.
    #[doc(hidden)]
    pub fn keeps_classes(&self) -> Result<bool> {
        if !self.has_callables() {
            return Ok(true);
        }
        let probes = self.len().min(MAX_PROBES);
        for probe in 0..probes {
            let index = (u128::from(probe) * u128::from(self.len()) / u128::from(probes)) as u64;
            let fields = &self.pipeline.source(self.locate(index)).schema().fields;
            let Some(field) = label_field(fields) else {
                continue;
            };
            let sample = match self.sample(index, 0, 0) {
                // The loader reports it in its turn.
                Err(Error::Sample(_)) => continue,
                sample => sample?,
            };
            if class_in(sample.get(&fields[field].name)) != class_in(self.stored(index)?.get(field))
            {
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
