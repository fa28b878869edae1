//! The SpecAugment op.

use std::ops::Range;

use feedline_op_kit::prelude::*;

use crate::waveform::find_time_series;

const MAX_MASKS: u32 = 10_000;

define_op! {
    /// Masks random time spans and frequency bands, with torchaudio's distributions.
    ///
    /// It takes a spectrogram whose last axes are frequencies × frames, and returns float32.
    ///
    /// In Python: `ops.SpecAugment(time_mask_param=50)`
    SpecAugment() {
        /// The number of time masks.
        n_time_masks: u32 = 2,
        /// Each time mask has fewer frames than this.
        time_mask_param: u32 = 100,
        /// The number of frequency masks.
        n_freq_masks: u32 = 2,
        /// Each frequency mask has fewer rows than this.
        freq_mask_param: u32 = 27,
        /// The maximum fraction of the frames or rows in one mask.
        p: f64 = 1.0,
        /// Whether to fill masks with 0 instead of the spectrogram's mean.
        zero_masking: bool = false,
        /// The field to transform (default: `audio` or `input_features`).
        field: Option<String> = None,
    }
}

struct Masking(SpecAugment, OpPosition);

impl Behaviour for SpecAugment {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        ensure(self.n_time_masks.max(self.n_freq_masks) <= MAX_MASKS, || {
            format!("there can be at most {MAX_MASKS} masks of each kind")
        })?;
        check_probability("p", self.p)
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = find_time_series(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        ensure(
            output.kind != Kind::Audio && output.shape.as_ref().is_none_or(|shape| shape.len() > 1),
            || format!("{:?} is a waveform; put LogMelSpectrogram before it", output.name),
        )?;
        if output.kind != Kind::Unknown {
            output.kind = Kind::Array;
            output.dtype = Some(DType::F32);
        }
        Ok(Binding::Field { field, output, kernel: Box::new(Masking(self.clone(), position)) })
    }
}

fn random_mask(len: usize, max_width: usize, rng: &mut Rng) -> Range<usize> {
    let width = rng.uniform(0.0, max_width as f64);
    let start = rng.uniform(0.0, len as f64 - width) as usize;
    start..start + width as usize
}

fn mean(values: &[f32]) -> f32 {
    let (blocks, rest) = values.as_chunks::<16>();
    let add = |sums: [f64; 16], block: &[f32; 16]| {
        std::array::from_fn(|lane| sums[lane] + f64::from(block[lane]))
    };
    let sums = blocks.iter().fold([0.0; 16], add);
    let sum: f64 = sums.into_iter().chain(rest.iter().copied().map(f64::from)).sum();
    (sum / values.len() as f64) as f32
}

impl Kernel for Masking {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let input = expect_array(input)?;
        let op = &self.0;
        let output = output.claim(DType::F32, input.shape)?;
        let (&[.., rows, frames], false) = (input.shape, output.is_empty()) else { return Ok(()) };
        convert(input.dtype, input.bytes, DType::F32, output)?;
        let values = cast_slice_mut::<_, f32>(output);
        let mut rng = cx.rng(self.1);
        let fill = if op.zero_masking { 0.0 } else { mean(values) };
        let max_width = |param: u32, len: usize| (param as usize).min((op.p * len as f64) as usize);
        for _ in 0..op.n_time_masks {
            let span = random_mask(frames, max_width(op.time_mask_param, frames), &mut rng);
            values.chunks_exact_mut(frames).for_each(|row| row[span.clone()].fill(fill));
        }
        for _ in 0..op.n_freq_masks {
            let band = random_mask(rows, max_width(op.freq_mask_param, rows), &mut rng);
            for plane in values.chunks_exact_mut(rows * frames) {
                plane[band.start * frames..band.end * frames].fill(fill);
            }
        }
        Ok(())
    }
}
