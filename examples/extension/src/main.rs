//! Adds a source and an op to Feedline, using only its public API.
//!
//!     cargo run --profile quick -p feedline-extension-example
//!
//! Shuffling, sharding, batching, checkpoints and profiling work with them as with the built-in ones.

use std::f32::consts::TAU;
use std::sync::Arc;

use feedline::ops::{FieldOp, Rng};
use feedline::{
    Array, DType, Dataset, Fault, Field, Loader, LoaderOptions, Result, Schema, Scratch, Source,
    Summary, Value,
};
use serde::{Deserialize, Serialize};

const SAMPLE_RATE: usize = 8000;

/// One second of a sine tone for each frequency from 1 to `count` Hz.
struct Tones {
    count: u64,
    schema: Schema,
    summary: Summary,
}

impl Tones {
    fn new(count: u64) -> Self {
        let fields = vec![
            Field::array("audio", DType::F32, &[SAMPLE_RATE]),
            Field::array("hertz", DType::I64, &[]),
        ];
        let summary = Summary::new("tones", "a synthesiser".into(), 0);
        Self { count, schema: Schema::new(fields), summary }
    }
}

impl Source for Tones {
    fn rows(&self) -> u64 {
        self.count
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn key(&self, row: u64) -> String {
        format!("{} Hz", row + 1)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        let hertz = row as i64 + 1;
        let phase_step = TAU * hertz as f32 / SAMPLE_RATE as f32;
        let audio = (0..SAMPLE_RATE).map(|frame| (frame as f32 * phase_step).sin()).collect();
        values.push(Value::Array(Array::from_vec::<f32>(audio, &[SAMPLE_RATE])?));
        values.push(Value::scalar(hertz)?);
        Ok(())
    }
}

/// Multiplies a waveform by a random factor between 1 and `max`.
#[derive(Debug, Serialize, Deserialize)]
struct RandomGain {
    max: f64,
}

impl FieldOp for RandomGain {
    const NAME: &'static str = "RandomGain";

    fn apply(&self, value: Value, rng: &mut Rng) -> Result<Value, Fault> {
        let array = value.as_array().ok_or_else(|| Fault::bad_data("the audio is missing"))?;
        let input: &[f32] = array.as_slice().ok_or_else(|| Fault::fatal("expected float32"))?;
        let gain = rng.uniform(1.0, self.max) as f32;
        let output = input.iter().map(|sample| sample * gain).collect();
        Ok(Value::Array(Array::from_vec::<f32>(output, array.shape())?))
    }
}

fn loader(tones: u64) -> Result<Loader> {
    let data = Dataset::from_source(Arc::new(Tones::new(tones)))?;
    let data = data.map([RandomGain { max: 2.0 }.on("audio")])?;
    let mut options = LoaderOptions::new(8);
    options.shuffle = true.into();
    Loader::new(&data, &options)
}

fn main() -> Result<()> {
    for batch in &mut loader(40)? {
        let hertz = batch?.array("hertz").and_then(Array::as_slice::<i64>).map(<[i64]>::to_vec);
        println!("{:?}", hertz.unwrap_or_default());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The frequency and the peak of each tone in the next `batches` batches.
    fn peaks(loader: &mut Loader, batches: usize) -> Vec<(i64, f32)> {
        let mut found = Vec::new();
        for batch in loader.into_iter().take(batches) {
            let batch = batch.unwrap();
            let hertz: &[i64] = batch.array("hertz").unwrap().as_slice().unwrap();
            let audio: &[f32] = batch.array("audio").unwrap().as_slice().unwrap();
            let peak = |tone: &[f32]| tone.iter().copied().fold(0.0, f32::max);
            found.extend(hertz.iter().copied().zip(audio.chunks(SAMPLE_RATE).map(peak)));
        }
        found
    }

    #[test]
    fn each_tone_comes_once_with_its_own_gain() {
        let mut found = peaks(&mut loader(40).unwrap(), 5);
        assert!(!found.is_sorted_by_key(|tone| tone.0));
        found.sort_by_key(|tone| tone.0);
        assert!(found.iter().map(|tone| tone.0).eq(1..=40));
        assert!(found.iter().all(|tone| (0.99..=2.0).contains(&tone.1)));
        assert!(found.iter().any(|tone| tone.1 < 1.3) && found.iter().any(|tone| tone.1 > 1.7));
    }

    #[test]
    fn a_checkpoint_resumes_exactly_and_only_on_the_same_data() {
        let whole = peaks(&mut loader(40).unwrap(), 5);
        let mut interrupted = loader(40).unwrap();
        peaks(&mut interrupted, 2);
        let mut resumed = loader(40).unwrap();
        resumed.load_state(&interrupted.state()).unwrap();
        assert_eq!(peaks(&mut resumed, 3), whole[16..]);
        assert!(loader(48).unwrap().load_state(&interrupted.state()).is_err());
    }
}
