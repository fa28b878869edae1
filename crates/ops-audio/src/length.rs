//! The PadOrTrim op.

use feedline_op_kit::prelude::*;

use crate::waveform::{MAX_VALUES, find_time_series, set_length};

/// The counter of samples that were trimmed.
pub const TRIMMED: &str = "samples_trimmed";

/// Which part [`PadOrTrim`] keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TrimPosition {
    /// The beginning.
    Start,
    /// The middle.
    Center,
    /// A random part.
    Random,
}

define_op! {
    /// Pads the last axis of a waveform or spectrogram with trailing zeros, or trims it, to one
    /// length.
    ///
    /// Trimmed samples are counted as `samples_trimmed` in the loader's statistics.
    ///
    /// In Python: `ops.PadOrTrim(480000)`
    PadOrTrim(
        /// The number of elements along that axis.
        length: u32,
    ) {
        /// Which part to keep when trimming.
        position: TrimPosition = TrimPosition::Start,
        /// The field to transform (default: `audio`).
        field: Option<String> = None,
    }
}

struct PadOrTrimKernel(PadOrTrim, OpPosition);

impl Behaviour for PadOrTrim {
    fn uses_rng(&self) -> bool {
        self.position == TrimPosition::Random
    }

    fn check(&self) -> Result<()> {
        check_between("length", self.length as usize, 1, MAX_VALUES)
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = find_time_series(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        set_length(&mut output, Some(self.length as usize));
        let kernel = Box::new(PadOrTrimKernel(self.clone(), position));
        Ok(Binding::Field { field, output, kernel })
    }
}

impl Kernel for PadOrTrimKernel {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let input = expect_array(input)?;
        let mut shape = Shape::from(input.shape);
        let wanted = self.0.length as usize;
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
