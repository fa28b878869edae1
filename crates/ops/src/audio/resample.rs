//! The ops that change a waveform's rate, speed or channels.

use bytemuck::cast_slice_mut;
use feedline_core::{
    Binding, Context, DType, Error, Fault, Fields, JointKernel, Kernel, Place, Result, Schema,
    Sink, Value, View,
};

use super::sinc::resample;
use super::waveform::{
    RATE_FIELD, Rate, Waveform, add_rate_field, check_rate, find_waveform, set_length,
};
use crate::OneOrMany;
use crate::define::{Behaviour, define_op, ensure};
use crate::fields::{FieldSink, take_loaded};

/// Speeds are rounded to one part in so many.
const SPEED_STEPS: u32 = 1000;

define_op! {
    /// Changes a waveform's sample rate, within 1e-5 of torchaudio's default filter.
    Resample(
        /// The new rate, which also goes into the field `sample_rate`.
        sample_rate: u32,
    ) {
        /// The old rate. By default the one that `DecodeAudio` found, or the field `sample_rate`.
        orig_freq: Option<u32> = None,
        /// The field to change. By default `audio`.
        field: Option<String> = None,
    }
}

struct Resampler {
    field: usize,
    from: Rate,
    to: u32,
    rate_field: usize,
}

impl Behaviour for Resample {
    fn check(&self) -> Result<()> {
        check_rate("sample_rate", self.sample_rate)
            .and(check_rate("orig_freq", self.orig_freq.unwrap_or(1)))
    }

    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        let from = match (Rate::of(schema, field), self.orig_freq) {
            (Rate::Fixed(known), Some(given)) if known != given => {
                return Err(Error::Argument(format!(
                    "orig_freq is {given}, but the waveform has {known} Hz"
                )));
            }
            (Rate::Unknown, None) if !schema.open => {
                return Err(Error::Argument(format!(
                    "there is no field {RATE_FIELD:?}; pass orig_freq="
                )));
            }
            (known, given) => given.map_or(known, Rate::Fixed),
        };
        set_length(&mut schema.fields[field], None);
        schema.fields[field].rate = Some(self.sample_rate.into());
        let rate_field = add_rate_field(schema, field)?;
        Ok(Binding::Joint(Box::new(Resampler { field, from, to: self.sample_rate, rate_field })))
    }
}

impl JointKernel for Resampler {
    fn run(&self, fields: &mut dyn Fields, _: &mut Context) -> Result<(), Fault> {
        let from = self.from.read(fields)?.ok_or_else(|| Fault::fatal("the rate is not known"))?;
        let value = take_loaded(fields, self.field)?;
        fields.put(self.rate_field, Value::scalar(i64::from(self.to))?);
        resample(&Waveform::in_value(&value)?, from, self.to, &mut FieldSink(fields, self.field))
    }
}

define_op! {
    /// Plays a waveform faster or slower, pitch and all, by resampling it as `Resample` does.
    SpeedPerturbation() {
        /// The speeds, which are equally likely. They are rounded to thousandths.
        factors: OneOrMany<f64> = [0.9, 1.0, 1.1].into(),
        /// The field to change. By default `audio`.
        field: Option<String> = None,
    }
}

struct Speeds(Vec<u32>, Place);

impl Behaviour for SpeedPerturbation {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        let factors = self.factors.as_slice();
        ensure(
            !factors.is_empty() && factors.iter().all(|factor| (0.1..=10.0).contains(factor)),
            || format!("factors must be numbers from 0.1 to 10, not {factors:?}"),
        )
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        set_length(&mut output, None);
        let steps = |factor: &f64| (factor * f64::from(SPEED_STEPS)).round() as u32;
        let kernel = Box::new(Speeds(self.factors.as_slice().iter().map(steps).collect(), place));
        Ok(Binding::Field { field, output, kernel })
    }
}

fn waveform_in(input: View<'_>) -> Result<Waveform<'_>, Fault> {
    let View::Array(array) = input else { return Err(Fault::fatal("the field is no array")) };
    Waveform::of(array)
}

impl Kernel for Speeds {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let speed = self.0[cx.rng(self.1).below(self.0.len() as u64) as usize];
        resample(&waveform_in(input)?, speed, SPEED_STEPS, output)
    }
}

define_op! {
    /// Turns channels × time into the mean of the channels.
    ToMono() {
        /// The field to change. By default `audio`.
        field: Option<String> = None,
    }
}

impl Behaviour for ToMono {
    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        output.shape = output.shape.map(|shape| shape[shape.len() - 1..].into());
        Ok(Binding::Field { field, output, kernel: Box::new(Mean) })
    }
}

struct Mean;

impl Kernel for Mean {
    fn run(&self, input: View<'_>, _: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let waveform = waveform_in(input)?;
        let sums: &mut [f32] = cast_slice_mut(output.claim(DType::F32, &[waveform.len])?);
        sums.fill(0.0);
        for channel in waveform.each_channel() {
            sums.iter_mut().zip(channel).for_each(|(sum, value)| *sum += value);
        }
        let count = waveform.channels.unwrap_or(1) as f32;
        sums.iter_mut().for_each(|sum| *sum /= count);
        Ok(())
    }
}
