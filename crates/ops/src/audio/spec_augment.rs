//! The SpecAugment op.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use feedline_core::seed::Rng;
use feedline_core::{
    Binding, Context, DType, Fault, Kernel, Kind, Place, Result, Schema, Sink, View,
};

use super::waveform::find_timed;
use crate::convert;
use crate::define::{Behaviour, check_probability, define_op, ensure};

const MOST_MASKS: u32 = 10_000;

define_op! {
    /// Masks random stretches of time and bands of frequency, drawn as torchaudio draws them.
    ///
    /// It takes a spectrogram that ends in frequencies × frames, and gives float32.
    SpecAugment() {
        /// How many stretches are masked.
        n_time_masks: u32 = 2,
        /// Each has fewer frames than this.
        time_mask_param: u32 = 100,
        /// How many bands are masked.
        n_freq_masks: u32 = 2,
        /// Each has fewer rows than this.
        freq_mask_param: u32 = 27,
        /// The greatest share of the frames or rows in one mask.
        p: f64 = 1.0,
        /// Whether masks hold 0. Otherwise they hold the spectrogram's mean.
        zero_masking: bool = false,
        /// The field to change. By default `audio` or `input_features`.
        field: Option<String> = None,
    }
}

struct Masking(SpecAugment, Place);

impl Behaviour for SpecAugment {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        ensure(self.n_time_masks.max(self.n_freq_masks) <= MOST_MASKS, || {
            format!("there can be at most {MOST_MASKS} masks of each kind")
        })?;
        check_probability("p", self.p)
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let field = find_timed(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        ensure(
            output.kind != Kind::Audio && output.shape.as_ref().is_none_or(|shape| shape.len() > 1),
            || format!("{:?} is a waveform; put LogMelSpectrogram before it", output.name),
        )?;
        if output.kind != Kind::Unknown {
            (output.kind, output.dtype) = (Kind::Array, Some(DType::F32));
        }
        Ok(Binding::Field { field, output, kernel: Box::new(Masking(self.clone(), place)) })
    }
}

fn draw_mask(len: usize, widest: usize, rng: &mut Rng) -> Range<usize> {
    let width = rng.uniform(0.0, widest as f64);
    let start = rng.uniform(0.0, len as f64 - width) as usize;
    start..start + width as usize
}

fn mean(values: &[f32]) -> f32 {
    let (blocks, rest) = values.as_chunks::<16>();
    let add = |sums: [f64; 16], block: &[f32; 16]| {
        std::array::from_fn(|lane| sums[lane] + f64::from(block[lane]))
    };
    let sums = blocks
        .iter()
        .fold([0.0; 16], add)
        .into_iter()
        .chain(rest.iter().map(|&value| value.into()));
    (sums.sum::<f64>() / values.len() as f64) as f32
}

impl Kernel for Masking {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let View::Array(input) = input else { return Err(Fault::fatal("the field is no array")) };
        let (op, output) = (&self.0, output.claim(DType::F32, input.shape)?);
        let (&[.., rows, frames], false) = (input.shape, output.is_empty()) else { return Ok(()) };
        convert(input.dtype, input.bytes, DType::F32, output)?;
        let (values, mut rng) = (cast_slice_mut::<_, f32>(output), cx.rng(self.1));
        let fill = if op.zero_masking { 0.0 } else { mean(values) };
        let most = |param: u32, len: usize| (param as usize).min((op.p * len as f64) as usize);
        for _ in 0..op.n_time_masks {
            let stretch = draw_mask(frames, most(op.time_mask_param, frames), &mut rng);
            values.chunks_exact_mut(frames).for_each(|row| row[stretch.clone()].fill(fill));
        }
        for _ in 0..op.n_freq_masks {
            let band = draw_mask(rows, most(op.freq_mask_param, rows), &mut rng);
            for plane in values.chunks_exact_mut(rows * frames) {
                plane[band.start * frames..band.end * frames].fill(fill);
            }
        }
        Ok(())
    }
}
