//! Resampling by a windowed sinc. The filter is torchaudio's default, which no library has.

use std::cell::RefCell;
use std::f64::consts::PI;
use std::rc::Rc;

use bytemuck::cast_slice_mut;
use feedline_core::{DType, Fault, Sink, common_divisor};

use super::waveform::{SAMPLE_LIMIT, Waveform};
use crate::simd::vectorised;

const ZERO_CROSSINGS: f64 = 6.0;
/// The cutoff, as a share of the lower Nyquist frequency.
const ROLLOFF: f64 = 0.99;
const LANES: usize = 8;
const MOST_KEPT: usize = 8;

/// For each `from` values of the input, the output has `to`.
struct Filter {
    from: usize,
    to: usize,
    /// How many of a phase's taps lie before its place.
    before: usize,
    taps: usize,
    /// The taps of each of the `to` phases.
    weights: Vec<f32>,
}

thread_local! {
    static FILTERS: RefCell<Vec<Rc<Filter>>> = const { RefCell::new(Vec::new()) };
}

impl Filter {
    fn new(from: usize, to: usize) -> Self {
        let cutoff = from.min(to) as f64 * ROLLOFF / from as f64;
        let before = (ZERO_CROSSINGS / cutoff) as usize;
        let taps = (2 * before + 2).next_multiple_of(LANES);
        let weight = |phase: usize, tap: usize| {
            let past = (phase * from % to) as f64 / to as f64;
            let x = PI * cutoff * (tap as f64 - before as f64 - past);
            if x.abs() >= PI * ZERO_CROSSINGS {
                return 0.0;
            }
            let window = libm::cos(x / ZERO_CROSSINGS / 2.0);
            (cutoff * window * window * if x == 0.0 { 1.0 } else { libm::sin(x) / x }) as f32
        };
        let weights = (0..to * taps).map(|at| weight(at / taps, at % taps)).collect();
        Self { from, to, before, taps, weights }
    }

    fn kept(from: usize, to: usize) -> Rc<Self> {
        FILTERS.with_borrow_mut(|kept| {
            kept.iter()
                .find(|filter| (filter.from, filter.to) == (from, to))
                .cloned()
                .unwrap_or_else(|| {
                    kept.truncate(MOST_KEPT - 1);
                    kept.insert(0, Rc::new(Self::new(from, to)));
                    kept[0].clone()
                })
        })
    }

    /// Beyond its ends, the input is silent.
    #[inline(always)]
    fn run(&self, input: &[f32], output: &mut [f32]) {
        let (whole, part) = (self.from / self.to, self.from % self.to);
        let (mut place, mut past, mut edge) = (0usize, 0, vec![0.0; self.taps]);
        for (to, weights) in output.iter_mut().zip(self.weights.chunks_exact(self.taps).cycle()) {
            let inside = place
                .checked_sub(self.before)
                .and_then(|first| input.get(first..first + self.taps));
            let values = inside.unwrap_or_else(|| {
                for (at, to) in (place..).zip(&mut edge) {
                    *to = at
                        .checked_sub(self.before)
                        .and_then(|at| input.get(at))
                        .map_or(0.0, |&value| value);
                }
                &edge
            });
            let mut sums = [0.0f32; LANES];
            for (values, weights) in
                values.as_chunks::<LANES>().0.iter().zip(weights.as_chunks::<LANES>().0)
            {
                sums = std::array::from_fn(|lane| sums[lane] + values[lane] * weights[lane]);
            }
            let [a, b, c, d] = std::array::from_fn(|lane| sums[lane] + sums[lane + 4]);
            *to = (a + c) + (b + d);
            let carries = past + part >= self.to;
            (place, past) = (
                place + whole + usize::from(carries),
                past + part - if carries { self.to } else { 0 },
            );
        }
    }
}

/// Writes `waveform` with `to` values for each `from`.
pub fn resample(
    waveform: &Waveform<'_>,
    from: u32,
    to: u32,
    output: &mut dyn Sink,
) -> Result<(), Fault> {
    let divisor = common_divisor(from.into(), to.into()) as usize;
    let (from, to) = (from as usize / divisor, to as usize / divisor);
    let len = (waveform.len * to).div_ceil(from);
    if len * waveform.channels.unwrap_or(1) > SAMPLE_LIMIT {
        return Err(Fault::bad_data(format!(
            "the result would be above the limit of {SAMPLE_LIMIT} values"
        )));
    }
    let output = cast_slice_mut(output.claim(DType::F32, &waveform.shape_with(&[len]))?);
    if from == to {
        output.copy_from_slice(&waveform.values);
        return Ok(());
    }
    let filter = Filter::kept(from, to);
    for (input, output) in waveform.each_channel().zip(output.chunks_exact_mut(len)) {
        vectorised(
            #[inline(always)]
            || filter.run(input, output),
        );
    }
    Ok(())
}
