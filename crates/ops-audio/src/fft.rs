//! An FFT that computes the power spectra of eight real frames at once, one per SIMD lane.
//!
//! For the short frames of speech this is twice as fast as realfft on each frame, and the result
//! is bit-identical on every CPU. It is the Stockham algorithm, which needs no reordering.

use std::f64::consts::TAU;
use std::ops::{Add, Mul, Sub};

use crate::f32x8::F32x8;

#[derive(Clone, Copy, Default)]
pub struct Complex<const AVX: bool>(F32x8<AVX>, F32x8<AVX>);

/// A twiddle factor: a point on the unit circle.
#[derive(Clone, Copy)]
struct Twiddle(f32, f32);

macro_rules! operators {
    ($($name:ident $method:ident($a:ident, $b:ident: $right:ty) = $result:expr;)*) => {$(
        impl<const AVX: bool> $name<$right> for Complex<AVX> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: $right) -> Self {
                let $a = self;
                $result
            }
        }
    )*};
}

operators! {
    Add add(a, b: Complex<AVX>) = Self(a.0 + b.0, a.1 + b.1);
    Sub sub(a, b: Complex<AVX>) = Self(a.0 - b.0, a.1 - b.1);
    Mul mul(a, b: f32) = Self(a.0 * b, a.1 * b);
    Mul mul(a, b: Twiddle) = Self(a.0 * b.0 - a.1 * b.1, a.0 * b.1 + a.1 * b.0);
}

impl<const AVX: bool> Complex<AVX> {
    /// `self - i * other` and `self + i * other`.
    #[inline(always)]
    fn across(self, other: Self) -> [Self; 2] {
        [Self(self.0 + other.1, self.1 - other.0), Self(self.0 - other.1, self.1 + other.0)]
    }

    #[inline(always)]
    fn power(self) -> F32x8<AVX> {
        self.0 * self.0 + self.1 * self.1
    }
}

pub struct Fft {
    /// The FFT size. A frame of even length is packed into half as many complex values.
    points: usize,
    radices: Vec<usize>,
    /// One full clockwise turn, with one entry per value of a frame.
    twiddles: Vec<Twiddle>,
}

#[inline(always)]
fn butterfly4<const AVX: bool>([a, b, c, d]: [Complex<AVX>; 4]) -> [Complex<AVX>; 4] {
    let [second, fourth] = (a - c).across(b - d);
    [(a + c) + (b + d), second, (a + c) - (b + d), fourth]
}

#[inline(always)]
fn butterfly5<const AVX: bool>([a, b, c, d, e]: [Complex<AVX>; 5]) -> [Complex<AVX>; 5] {
    const COS: [f32; 2] = [0.309_017, -0.809_017];
    const SIN: [f32; 2] = [0.951_056_54, 0.587_785_24];
    let [second, fifth] =
        (a + (b + e) * COS[0] + (c + d) * COS[1]).across((b - e) * SIN[0] + (c - d) * SIN[1]);
    let [third, fourth] =
        (a + (b + e) * COS[1] + (c + d) * COS[0]).across((b - e) * SIN[1] - (c - d) * SIN[0]);
    [a + (b + e) + (c + d), second, third, fourth, fifth]
}

impl Fft {
    pub fn new(len: usize) -> Self {
        let points = if len.is_multiple_of(2) { len / 2 } else { len };
        let mut radices = Vec::new();
        let mut rest = points;
        for radix in [4].into_iter().chain(2..=points) {
            while rest.is_multiple_of(radix) {
                radices.push(radix);
                rest /= radix;
            }
        }
        let angles = (0..len).map(|step| -TAU * step as f64 / len as f64);
        let twiddles =
            angles.map(|angle| Twiddle(libm::cos(angle) as f32, libm::sin(angle) as f32));
        Self { points, radices, twiddles: twiddles.collect() }
    }

    pub fn scratch<const AVX: bool>(&self) -> Vec<Complex<AVX>> {
        vec![Complex::default(); 2 * self.points]
    }

    /// Fills `powers`, which has one bin for each frequency from 0 to the Nyquist frequency.
    #[inline(always)]
    #[allow(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
    pub fn powers<const AVX: bool>(
        &self,
        frames: &[F32x8<AVX>],
        scratch: &mut [Complex<AVX>],
        powers: &mut [F32x8<AVX>],
    ) {
        let (mut from, mut to) = scratch.split_at_mut(self.points);
        let each = frames.len() / self.points;
        if each == 1 {
            from.iter_mut()
                .zip(frames)
                .for_each(|(to, &real)| *to = Complex(real, F32x8::default()));
        } else {
            from.iter_mut().zip(frames.as_chunks().0).for_each(|(to, &[a, b])| *to = Complex(a, b));
        }
        let mut stride = 1;
        for &radix in &self.radices {
            match radix {
                2 => self.pass(
                    stride,
                    from,
                    to,
                    #[inline(always)]
                    |[a, b]| [a + b, a - b],
                ),
                4 => self.pass(
                    stride,
                    from,
                    to,
                    #[inline(always)]
                    |values| butterfly4(values),
                ),
                5 => self.pass(
                    stride,
                    from,
                    to,
                    #[inline(always)]
                    |values| butterfly5(values),
                ),
                _ => self.generic_pass(radix, stride, from, to),
            }
            std::mem::swap(&mut from, &mut to);
            stride *= radix;
        }
        if each == 1 {
            powers.iter_mut().zip(from).for_each(|(to, bin)| *to = bin.power());
            return;
        }
        for bin in 0..=self.points / 2 {
            let a = from[bin];
            let b = from[if bin == 0 { 0 } else { self.points - bin }];
            let of_odd = Complex(a.0 - b.0, a.1 + b.1) * self.twiddles[bin];
            let [low, high] = Complex(a.0 + b.0, a.1 - b.1).across(of_odd);
            powers[bin] = low.power() * 0.25;
            powers[self.points - bin] = high.power() * 0.25;
        }
    }

    #[inline(always)]
    fn pass<const AVX: bool, const RADIX: usize>(
        &self,
        stride: usize,
        from: &[Complex<AVX>],
        to: &mut [Complex<AVX>],
        transform: impl Fn([Complex<AVX>; RADIX]) -> [Complex<AVX>; RADIX],
    ) {
        let part = self.points / RADIX;
        let step = self.twiddles.len() / self.points * stride;
        for (group, to) in to.chunks_exact_mut(RADIX * stride).enumerate() {
            let parts: [_; RADIX] =
                std::array::from_fn(|number| &from[group * stride + number * part..][..stride]);
            let twiddles: [_; RADIX] =
                std::array::from_fn(|number| self.twiddles[group * number * step]);
            for at in 0..stride {
                let values = transform(std::array::from_fn(|number| parts[number][at]));
                to[at] = values[0];
                for number in 1..RADIX {
                    to[number * stride + at] = values[number] * twiddles[number];
                }
            }
        }
    }

    /// A pass for any radix. Its cost grows with the radix.
    #[inline(always)]
    fn generic_pass<const AVX: bool>(
        &self,
        radix: usize,
        stride: usize,
        from: &[Complex<AVX>],
        to: &mut [Complex<AVX>],
    ) {
        let len = self.twiddles.len();
        let part = self.points / radix;
        for (index, to) in to.iter_mut().enumerate() {
            let group = index / stride / radix;
            let number = index / stride % radix;
            let mut sum = Complex::default();
            let mut angle = 0;
            for &value in from[group * stride + index % stride..].iter().step_by(part) {
                sum = sum + value * self.twiddles[angle];
                angle += number * (len / radix);
                angle -= if angle >= len { len } else { 0 };
            }
            *to = sum * self.twiddles[group * number * stride * (len / self.points)];
        }
    }
}
