//! Windowed-sinc resampling with torchaudio's default filter, which no Rust library provides.

use std::cell::RefCell;
use std::f64::consts::PI;
use std::rc::Rc;

use bytemuck::cast_slice_mut;
use feedline_core::{DType, Fault, Sink, gcd};
use feedline_op_kit::{find_or_insert, vectorised};

use crate::waveform::{MAX_VALUES, Waveform};

const ZERO_CROSSINGS: f64 = 6.0;
/// The cutoff, as a fraction of the lower Nyquist frequency.
const ROLLOFF: f64 = 0.99;
const LANES: usize = 8;
const MAX_CACHED_FILTERS: usize = 8;

/// A polyphase filter that produces `to` output values for every `from` input values.
struct Filter {
    from: usize,
    to: usize,
    /// The number of taps before the output's position.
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

    fn cached(from: usize, to: usize) -> Rc<Self> {
        let matches = |filter: &Rc<Self>| filter.from == from && filter.to == to;
        let build = || Rc::new(Self::new(from, to));
        FILTERS
            .with_borrow_mut(|all| find_or_insert(all, MAX_CACHED_FILTERS, matches, build).clone())
    }

    /// The input is treated as zero beyond its ends.
    #[inline(always)]
    fn run(&self, input: &[f32], output: &mut [f32]) {
        let whole = self.from / self.to;
        let part = self.from % self.to;
        let mut position = 0usize;
        let mut past = 0;
        let mut edge = vec![0.0; self.taps];
        for (to, weights) in output.iter_mut().zip(self.weights.chunks_exact(self.taps).cycle()) {
            let inside = position
                .checked_sub(self.before)
                .and_then(|first| input.get(first..first + self.taps));
            let values = inside.unwrap_or_else(|| {
                for (at, to) in (position..).zip(&mut edge) {
                    let value = at.checked_sub(self.before).and_then(|at| input.get(at));
                    *to = value.copied().unwrap_or(0.0);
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
            position += whole + usize::from(carries);
            past = past + part - if carries { self.to } else { 0 };
        }
    }
}

/// Writes `waveform`, resampled by the ratio `to / from`.
pub fn resample(
    waveform: &Waveform<'_>,
    from: u32,
    to: u32,
    output: &mut dyn Sink,
) -> Result<(), Fault> {
    let divisor = gcd(from.into(), to.into()) as usize;
    let from = from as usize / divisor;
    let to = to as usize / divisor;
    let len = (waveform.len * to).div_ceil(from);
    if len * waveform.channels.unwrap_or(1) > MAX_VALUES {
        return Err(Fault::bad_data(format!(
            "the result would be above the limit of {MAX_VALUES} values"
        )));
    }
    let output = cast_slice_mut(output.claim(DType::F32, &waveform.shape_with(&[len]))?);
    if from == to {
        output.copy_from_slice(&waveform.values);
        return Ok(());
    }
    let filter = Filter::cached(from, to);
    for (input, output) in waveform.each_channel().zip(output.chunks_exact_mut(len)) {
        vectorised!(|| filter.run(input, output));
    }
    Ok(())
}
