//! The PadOrTrim op.

use feedline_core::{Binding, Context, Fault, Kernel, Place, Result, Schema, Shape, Sink, View};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::waveform::{SAMPLE_LIMIT, find_timed, set_length};
use crate::define::{Behaviour, define_op, ensure};

/// The event that is counted for each sample which loses its end, or more.
pub const TRIMMED: &str = "samples_trimmed";

/// Which part [`PadOrTrim`] keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TrimPosition {
    /// The first.
    Start,
    /// The middle.
    Center,
    /// Any.
    Random,
}

define_op! {
    /// Gives the last axis of a waveform or a spectrogram one length, with zeros at its end.
    ///
    /// One that was longer is counted as `samples_trimmed` in the loader's statistics.
    PadOrTrim(
        /// The length, in the axis's own steps.
        length: u32,
    ) {
        /// Which part of a longer one stays.
        position: TrimPosition = TrimPosition::Start,
        /// The field to change. By default `audio`.
        field: Option<String> = None,
    }
}

struct Fit(PadOrTrim, Place);

impl Behaviour for PadOrTrim {
    fn draws(&self) -> bool {
        self.position == TrimPosition::Random
    }

    fn check(&self) -> Result<()> {
        let length = self.length as usize;
        ensure((1..=SAMPLE_LIMIT).contains(&length), || {
            format!("length must be from 1 to 2^30, not {length}")
        })
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let field = find_timed(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        set_length(&mut output, Some(self.length as usize));
        Ok(Binding::Field { field, output, kernel: Box::new(Fit(self.clone(), place)) })
    }
}

impl Kernel for Fit {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let View::Array(input) = input else { return Err(Fault::fatal("the field is no array")) };
        let (mut shape, wanted) = (Shape::from(input.shape), self.0.length as usize);
        let len = shape.last_mut().map_or(1, |last| std::mem::replace(last, wanted));
        let spare = len.saturating_sub(wanted);
        let start = match self.0.position {
            TrimPosition::Start => 0,
            TrimPosition::Center => spare / 2,
            TrimPosition::Random => cx.rng(self.1).below(spare as u64 + 1) as usize,
        };
        cx.meter.count(TRIMMED, (spare > 0).into());
        let size = input.dtype.size();
        for (row, output) in
            output.claim(input.dtype, &shape)?.chunks_exact_mut(wanted * size).enumerate()
        {
            let (kept, padding) = output.split_at_mut(len.min(wanted) * size);
            kept.copy_from_slice(&input.bytes[(row * len + start) * size..][..kept.len()]);
            padding.fill(0);
        }
        Ok(())
    }
}
