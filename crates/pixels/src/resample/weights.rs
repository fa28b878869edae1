//! Which input pixels contribute to each output pixel along one axis, and by how much.

use std::f64::consts::PI;
use std::ops::Range;

use super::Interpolation;

/// The resize along one axis.
pub struct Axis {
    pub filter: Interpolation,
    from: usize,
    to: usize,
    /// Where in the input the output starts, and the input pixels per output pixel.
    start: f64,
    scale: f64,
    /// The output pixels that are needed.
    pub kept: Range<usize>,
}

/// The weights of consecutive output pixels.
pub struct Weights<W> {
    /// For each output pixel: its first input pixel, counted from the first one's, and its weights.
    spans: Vec<(usize, Range<usize>)>,
    values: Vec<W>,
}

impl<W> Weights<W> {
    /// Each output pixel's first input pixel, and its weights.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (usize, &[W])> {
        self.spans.iter().map(|(first, range)| (*first, &self.values[range.clone()]))
    }
}

/// The nearest of `from` indices for each of `to`. The steps are summed, to round as Pillow does.
pub fn nearest_indices(from: usize, to: usize) -> impl Iterator<Item = usize> {
    let step = from as f64 / to as f64;
    let centers = std::iter::successors(Some(step / 2.0), move |center| Some(center + step));
    centers.take(to).map(move |center| (center as usize).min(from - 1))
}

impl Axis {
    pub fn new(from: usize, to: usize, filter: Interpolation) -> Self {
        Self { filter, from, to, start: 0.0, scale: from as f64 / to as f64, kept: 0..to }
    }

    /// Whether it changes no pixel.
    pub fn is_identity(&self) -> bool {
        self.scale == 1.0 && self.start == 0.0
    }

    /// How many pixels fewer the output has.
    pub fn removed(&self) -> i64 {
        self.from as i64 - self.to as i64
    }

    /// The whole number of input pixels that may be averaged in advance.
    pub fn ratio(&self) -> usize {
        if self.filter == Interpolation::Nearest { 1 } else { self.from / self.to }
    }

    pub fn reduce(&mut self, factor: usize, margin: usize) {
        self.from = (margin + self.from).div_ceil(factor);
        self.start = margin as f64 / factor as f64;
        self.scale /= factor as f64;
    }

    /// The nearest input pixel of each kept one.
    pub fn nearest(&self) -> Vec<usize> {
        nearest_indices(self.from, self.to).take(self.kept.end).skip(self.kept.start).collect()
    }

    /// The input pixels that contribute to the kept ones.
    pub fn source(&self) -> Range<usize> {
        if self.is_identity() {
            self.kept.clone()
        } else if self.filter == Interpolation::Nearest {
            let indices = self.nearest();
            indices[0]..indices[indices.len() - 1] + 1
        } else {
            self.taps(self.kept.start).start..self.taps(self.kept.end - 1).end
        }
    }

    /// The kept pixels' weights, each set summing to 1 before `round` converts it.
    #[inline(always)]
    pub fn weights<W>(&self, round: impl Fn(f64) -> W) -> Weights<W> {
        let origin = self.taps(self.kept.start).start;
        let mut spans = Vec::with_capacity(self.kept.len());
        let mut values =
            Vec::with_capacity(self.kept.len() * (2.0 * self.support() + 1.0) as usize);
        let narrowing = 1.0 / self.scale.max(1.0);
        for output in self.kept.clone() {
            let center = self.center(output);
            let taps = self.taps(output);
            let start = values.len();
            spans.push((taps.start - origin, start..start + taps.len()));
            let weight = |tap: usize| self.weight(tap as i32 as f64 - center + 0.5, narrowing);
            values.extend(taps.map(weight));
            let sum: f64 = values[start..].iter().sum();
            if sum != 0.0 {
                values[start..].iter_mut().for_each(|weight| *weight /= sum);
            }
        }
        Weights { spans, values: values.into_iter().map(round).collect() }
    }

    #[inline(always)]
    fn center(&self, output: usize) -> f64 {
        self.start + (output as i32 as f64 + 0.5) * self.scale
    }

    /// The filter's radius in input pixels. It is widened when shrinking, which antialiases.
    #[inline(always)]
    fn support(&self) -> f64 {
        let radius = match self.filter {
            Interpolation::Area => return (self.scale + 1.0) / 2.0,
            Interpolation::Nearest | Interpolation::Box => 0.5,
            Interpolation::Bilinear => 1.0,
            Interpolation::Bicubic => 2.0,
            Interpolation::Lanczos => 3.0,
        };
        radius * self.scale.max(1.0)
    }

    #[inline(always)]
    fn taps(&self, output: usize) -> Range<usize> {
        let [first, end] = [-self.support(), self.support()]
            .map(|offset| ((self.center(output) + offset + 0.5) as i32).max(0) as usize);
        first..end.min(self.from)
    }

    /// The weight of an input pixel at `offset` from the center. The order of operations is fixed,
    /// since it decides the last bit.
    #[inline(always)]
    fn weight(&self, offset: f64, narrowing: f64) -> f64 {
        let x = offset * narrowing;
        let distance = x.abs();
        match self.filter {
            Interpolation::Area => (self.support() - offset.abs()).clamp(0.0, self.scale.min(1.0)),
            Interpolation::Box if x > -0.5 && x <= 0.5 => 1.0,
            Interpolation::Bilinear => (1.0 - distance).max(0.0),
            Interpolation::Bicubic if distance < 1.0 => {
                (1.5 * distance - 2.5) * distance * distance + 1.0
            }
            Interpolation::Bicubic if distance < 2.0 => {
                (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5
            }
            Interpolation::Lanczos if (-3.0..3.0).contains(&x) => sinc(x) * sinc(x / 3.0),
            _ => 0.0,
        }
    }
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { libm::sin(x * PI) / (x * PI) }
}
