//! The ops that change a waveform's rate, speed or channels.

use feedline_op_kit::prelude::*;

use crate::sinc::resample;
use crate::waveform::{
    RATE_FIELD, Rate, Waveform, add_rate_field, check_rate, find_waveform, set_length,
};

/// Speeds are rounded to multiples of one over this.
const SPEED_RESOLUTION: u32 = 1000;

define_op! {
    /// Changes a waveform's sample rate, within 1e-5 of torchaudio's default filter.
    ///
    /// In Python: `ops.Resample(16000)`
    Resample(
        /// The new rate, which is also stored in the field `sample_rate`.
        sample_rate: u32,
    ) {
        /// The old rate (default: the one from `DecodeAudio`, or the field `sample_rate`).
        orig_freq: Option<u32> = None,
        /// The field to transform (default: `audio`).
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

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        let known = Rate::of(schema, field);
        if let (Rate::Fixed(known), Some(given)) = (known, self.orig_freq) {
            ensure(known == given, || {
                format!("orig_freq is {given}, but the waveform has {known} Hz")
            })?;
        }
        let from = self.orig_freq.map_or(known, Rate::Fixed);
        ensure(schema.open || !matches!(from, Rate::Unknown), || {
            format!("there is no field {RATE_FIELD:?}; pass orig_freq=")
        })?;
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
    /// Changes a waveform's speed and pitch at random, by resampling as in `Resample`.
    ///
    /// In Python: `ops.SpeedPerturbation((0.9, 1.0, 1.1))`
    SpeedPerturbation() {
        /// Equally likely speeds, rounded to thousandths.
        factors: OneOrMany<f64> = [0.9, 1.0, 1.1].into(),
        /// The field to transform (default: `audio`).
        field: Option<String> = None,
    }
}

struct Speeds(Vec<u32>, OpPosition);

impl Behaviour for SpeedPerturbation {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        let factors = self.factors.as_slice();
        ensure(
            !factors.is_empty() && factors.iter().all(|factor| (0.1..=10.0).contains(factor)),
            || format!("factors must be numbers from 0.1 to 10, not {factors:?}"),
        )
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        set_length(&mut output, None);
        let steps = |factor: &f64| (factor * f64::from(SPEED_RESOLUTION)).round() as u32;
        let kernel =
            Box::new(Speeds(self.factors.as_slice().iter().map(steps).collect(), position));
        Ok(Binding::Field { field, output, kernel })
    }
}

impl Kernel for Speeds {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let speed = self.0[cx.rng(self.1).below(self.0.len() as u64) as usize];
        resample(&Waveform::of(expect_array(input)?)?, speed, SPEED_RESOLUTION, output)
    }
}

define_op! {
    /// Averages the channels of a channels × time waveform.
    ///
    /// In Python: `ops.ToMono()`
    ToMono() {
        /// The field to transform (default: `audio`).
        field: Option<String> = None,
    }
}

impl Behaviour for ToMono {
    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        output.shape = output.shape.map(|shape| shape[shape.len() - 1..].into());
        Ok(Binding::Field { field, output, kernel: Box::new(Mean) })
    }
}

struct Mean;

impl Kernel for Mean {
    fn run(&self, input: View<'_>, _: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let waveform = Waveform::of(expect_array(input)?)?;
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
