//! Each sample's length, for batching by it.

use feedline_core::{DType, Error, Field, Kind, Progress, Result, Sample, Step, Value};

use super::Dataset;

/// Without a name, the length is that of one of these. The first has no seconds.
const USUAL_NAMES: [&str; 3] = ["input_ids", "audio", "input_features"];
/// An array with more rows is no waveform.
const MOST_CHANNELS: usize = 8;

fn number(value: &Value) -> Option<f64> {
    let array = value.as_array().filter(|array| array.shape().is_empty())?;
    Some(
        array
            .as_slice::<f64>()
            .map_or_else(|| array.dtype().read_f32(array.bytes()).into(), |own| own[0]),
    )
}

impl Dataset {
    /// Each index, with its sample's value of the `named` field if that is a number, and otherwise the
    /// length of its last axis: in steps, or `in_seconds`. Random steps draw as for seed 0 and epoch 0.
    pub(crate) fn lengths(
        &self,
        named: Option<&str>,
        in_seconds: bool,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Vec<(u64, f64)>> {
        let usual = &USUAL_NAMES[usize::from(in_seconds)..];
        let field = self.length_field(named, usual, skips_bad, progress)?;
        if !in_seconds && let Some(counts) = self.token_counts(&field.name) {
            return Ok((0..).zip(counts).map(|(index, count)| (index, count as f64)).collect());
        }
        let stored = self.stored_positions(&field);
        let measure = |index| {
            let length = match &stored {
                Some(fields) => number(&self.stored(index)?[fields[self.locate(index).branch]]),
                None => length_in(&self.sample(index, 0, 0)?, &field, in_seconds)?,
            };
            let problem = || {
                Error::BadData(format!(
                    "{} has no length in {:?}",
                    self.location(index),
                    field.name
                ))
            };
            length.filter(|length| length.is_finite() && *length >= 0.0).ok_or_else(problem)
        };
        let or_skip = |index| match measure(index) {
            Err(Error::Sample(error)) if skips_bad && error.bad_data => Ok(None),
            Err(Error::BadData(_)) if skips_bad => Ok(None),
            length => length.map(Some),
        };
        let purpose = format!("lengths {:?}", (&field.name, in_seconds, skips_bad));
        Ok(self.prepared(&purpose, progress, |_| self.scan(progress, or_skip))?.table)
    }

    fn length_field(
        &self,
        named: Option<&str>,
        usual: &[&str],
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Field> {
        let mut schema = self.schema().clone();
        if named.is_none() && schema.open {
            let is_skipped = |made: &Result<Sample>| {
                skips_bad && matches!(made, Err(Error::Sample(error)) if error.bad_data)
            };
            let make = |index| progress.check().and_then(|()| self.sample(index, 0, 0));
            let first = (0..self.len()).map(make).find(|made| !is_skipped(made));
            let first = first.unwrap_or_else(|| make(0))?;
            let usual = usual.iter().find(|name| first.get(name).is_some());
            usual.map(|name| schema.require(name)).transpose()?;
        }
        let varies =
            |field: &&Field| field.shape.as_ref().is_some_and(|shape| shape.last() == Some(&None));
        let varying: Vec<&Field> = schema.fields.iter().filter(varies).collect();
        let usual = usual.iter().copied().find(|name| schema.position(name).is_some());
        match (named.or(usual), &varying[..]) {
            (Some(name), _) => schema.require(name).map(|at| schema.fields[at].clone()),
            (None, [only]) => Ok((*only).clone()),
            _ => Err(Error::Argument(format!(
                "it is not clear which field of {schema} has the length; pass field="
            ))),
        }
    }

    /// Where each source has `field`, if it is a number that no step can have changed.
    fn stored_positions(&self, field: &Field) -> Option<Vec<usize>> {
        let changes =
            |step: &Step| !matches!(step, Step::Op(op) if op.params()["field"] != *field.name);
        let is_number = field.kind == Kind::Array && field.shape.as_deref() == Some(&[]);
        if !is_number || self.steps().any(changes) {
            return None;
        }
        let at = self.schema().position(&field.name)?;
        let in_source = |source: &std::sync::Arc<dyn feedline_core::Source>| {
            (source.schema().fields.get(at)?.name == field.name).then_some(at)
        };
        self.each_source().map(in_source).collect()
    }

    /// Each sample's tokens, if `field` has them as the sources do, and those know without reading.
    pub(super) fn token_counts(&self, field: &str) -> Option<Vec<u64>> {
        if self.pipeline.programs.iter().any(|program| program.untouched_field(field).is_none()) {
            return None;
        }
        let places = (0..self.len()).map(|index| self.locate(index));
        places.map(|at| self.pipeline.source(at).token_count(at.row)).collect()
    }
}

fn length_in(sample: &Sample, field: &Field, in_seconds: bool) -> Result<Option<f64>> {
    let steps = match sample.get(&field.name) {
        Some(Value::Array(array)) if let Some(&steps) = array.shape().last() => steps,
        Some(Value::List(items)) => items.len(),
        Some(Value::Text(_) | Value::Bytes(_) | Value::Object(_)) => {
            return Err(Error::Argument(format!(
                "{:?} must be a NumPy array or a number; tokenise, decode or convert it first",
                field.name
            )));
        }
        other => return Ok(other.and_then(number)),
    };
    if !in_seconds {
        return Ok(Some(steps as f64));
    }
    let is_waveform = sample.get(&field.name).and_then(Value::as_array).is_some_and(|array| {
        let is_float = matches!(array.dtype(), DType::F16 | DType::BF16 | DType::F32 | DType::F64);
        is_float && array.shape().iter().rev().skip(1).product::<usize>() <= MOST_CHANNELS
    });
    let stated = sample.get("sample_rate").and_then(number).filter(|_| is_waveform);
    match field.rate.or(stated) {
        Some(rate) => Ok(Some(steps as f64 / rate)),
        None => Err(Error::Argument(format!(
            "the rate of {:?} is not known; a waveform needs a field sample_rate, and anything else tokens= or a field= with its seconds",
            field.name
        ))),
    }
}
