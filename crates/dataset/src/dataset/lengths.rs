//! Each sample's length, for batching by it.

use feedline_core::{Error, Field, Kind, Progress, Result, Sample, Source, Step, Value};

use super::Dataset;
use super::views::Scanner;

/// Without a field's name, the length is that of one of these. The first has no duration.
const USUAL_NAMES: [&str; 3] = ["input_ids", "audio", "input_features"];
/// An array with more rows than this is not a waveform.
const MAX_CHANNELS: usize = 8;

fn number(value: &Value) -> Option<f64> {
    let array = value.as_array().filter(|array| array.shape().is_empty())?;
    let exact = array.as_slice::<f64>().map(|own| own[0]);
    Some(exact.unwrap_or_else(|| array.dtype().read_f32(array.bytes()).into()))
}

impl Scanner<'_> {
    /// Each index, with its sample's length. That is the value of the `named` field if it is a
    /// number, and otherwise the size of its last axis, in elements or `in_seconds`. Random
    /// transforms use seed 0 and epoch 0.
    pub fn lengths(
        self,
        named: Option<&str>,
        in_seconds: bool,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Vec<(u64, f64)>> {
        let data = self.0;
        let usual = &USUAL_NAMES[usize::from(in_seconds)..];
        let field = data.length_field(named, usual, skips_bad, progress)?;
        if !in_seconds && let Some(counts) = data.token_counts(&field.name) {
            return Ok((0..).zip(counts).map(|(index, count)| (index, count as f64)).collect());
        }
        let stored = data.stored_positions(&field);
        let measure = |index| {
            let length = match &stored {
                Some(fields) => number(&data.stored(index)?[fields[data.locate(index).branch]]),
                None => length_in(&data.sample(index, 0, 0)?, &field, in_seconds)?,
            };
            let problem = || {
                let location = data.samples().location(index);
                Error::BadData(format!("{location} has no length in {:?}", field.name))
            };
            length.filter(|length| length.is_finite() && *length >= 0.0).ok_or_else(problem)
        };
        let or_skip = |index| match measure(index) {
            Err(Error::Sample(error)) if skips_bad && error.bad_data => Ok(None),
            Err(Error::BadData(_)) if skips_bad => Ok(None),
            length => length.map(Some),
        };
        let purpose = format!("lengths {:?}", (&field.name, in_seconds, skips_bad));
        Ok(data.prepared(&purpose, progress, |_| self.scan(progress, or_skip))?.table)
    }
}

impl Dataset {
    fn length_field(
        &self,
        named: Option<&str>,
        usual: &[&str],
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Field> {
        let mut schema = self.schema().clone();
        if named.is_none() && schema.open {
            let is_skipped = |loaded: &Result<Sample>| {
                skips_bad && matches!(loaded, Err(Error::Sample(error)) if error.bad_data)
            };
            let load = |index| progress.check().and_then(|()| self.sample(index, 0, 0));
            let first = (0..self.len()).map(load).find(|loaded| !is_skipped(loaded));
            let first = first.unwrap_or_else(|| load(0))?;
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

    /// The position of `field` in each source, if it is a number that no transform can have
    /// changed.
    fn stored_positions(&self, field: &Field) -> Option<Vec<usize>> {
        let changes = |transform: &Step| !matches!(transform, Step::Op(op) if op.params()["field"] != *field.name);
        let is_number = field.kind == Kind::Array && field.shape.as_deref() == Some(&[]);
        if !is_number || self.pipeline.transforms().any(changes) {
            return None;
        }
        let at = self.schema().position(&field.name)?;
        let in_source = |source: &dyn Source| {
            (source.schema().fields.get(at)?.name == field.name).then_some(at)
        };
        self.each_source().map(in_source).collect()
    }

    /// Each sample's number of tokens, if `field` is unchanged and the sources know without
    /// reading.
    pub(super) fn token_counts(&self, field: &str) -> Option<Vec<u64>> {
        if self.pipeline.programs.iter().any(|program| program.untouched_field(field).is_none()) {
            return None;
        }
        let rows = (0..self.len()).map(|index| self.source_row(index));
        rows.map(|(source, row)| source.columnar().token_count(row)).collect()
    }
}

fn length_in(sample: &Sample, field: &Field, in_seconds: bool) -> Result<Option<f64>> {
    let len = match sample.get(&field.name) {
        Some(Value::Array(array)) if let Some(&len) = array.shape().last() => len,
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
        return Ok(Some(len as f64));
    }
    let is_waveform = sample.get(&field.name).and_then(Value::as_array).is_some_and(|array| {
        let channels: usize = array.shape().iter().rev().skip(1).product();
        array.dtype().is_float() && channels <= MAX_CHANNELS
    });
    let stated = sample.get("sample_rate").and_then(number).filter(|_| is_waveform);
    match field.rate.or(stated) {
        Some(rate) => Ok(Some(len as f64 / rate)),
        None => Err(Error::Argument(format!(
            "the rate of {:?} is not known; a waveform needs a field sample_rate, and anything else tokens= or a field= with its seconds",
            field.name
        ))),
    }
}
