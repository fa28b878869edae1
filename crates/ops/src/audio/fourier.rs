//! The power spectra of eight real frames at once, one in each lane of a vector.
//!
//! For speech's short frames that is faster than a library's transform of each, and its bits are the
//! same on every CPU. It is Stockham's arrangement, which needs no reordering.

use std::f64::consts::TAU;
use std::ops::{Add, Mul, Sub};

use super::lanes::Lanes;

#[derive(Clone, Copy, Default)]
pub struct Complex<const AVX: bool>(Lanes<AVX>, Lanes<AVX>);

/// A point on the unit circle.
#[derive(Clone, Copy)]
struct Turn(f32, f32);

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
    Mul mul(a, b: Turn) = Self(a.0 * b.0 - a.1 * b.1, a.0 * b.1 + a.1 * b.0);
}

impl<const AVX: bool> Complex<AVX> {
    /// `self - i * other` and `self + i * other`.
    #[inline(always)]
    fn across(self, other: Self) -> [Self; 2] {
        [Self(self.0 + other.1, self.1 - other.0), Self(self.0 - other.1, self.1 + other.0)]
    }

    #[inline(always)]
    fn power(self) -> Lanes<AVX> {
        self.0 * self.0 + self.1 * self.1
    }
}

pub struct Fourier {
    /// Frames of an even length go in as half as many complex values.
    points: usize,
    radices: Vec<usize>,
    /// Once round the circle, clockwise, in as many steps as a frame has values.
    turns: Vec<Turn>,
}

#[inline(always)]
fn of_four<const AVX: bool>([a, b, c, d]: [Complex<AVX>; 4]) -> [Complex<AVX>; 4] {
    let [second, fourth] = (a - c).across(b - d);
    [(a + c) + (b + d), second, (a + c) - (b + d), fourth]
}

#[inline(always)]
fn of_five<const AVX: bool>([a, b, c, d, e]: [Complex<AVX>; 5]) -> [Complex<AVX>; 5] {
    const COS: [f32; 2] = [0.309_017, -0.809_017];
    const SIN: [f32; 2] = [0.951_056_54, 0.587_785_24];
    let [second, fifth] =
        (a + (b + e) * COS[0] + (c + d) * COS[1]).across((b - e) * SIN[0] + (c - d) * SIN[1]);
    let [third, fourth] =
        (a + (b + e) * COS[1] + (c + d) * COS[0]).across((b - e) * SIN[1] - (c - d) * SIN[0]);
    [a + (b + e) + (c + d), second, third, fourth, fifth]
}

impl Fourier {
    pub fn new(len: usize) -> Self {
        let points = if len.is_multiple_of(2) { len / 2 } else { len };
        let (mut radices, mut rest) = (Vec::new(), points);
        for radix in [4].into_iter().chain(2..=points) {
            while rest.is_multiple_of(radix) {
                radices.push(radix);
                rest /= radix;
            }
        }
        let angles = (0..len).map(|step| -TAU * step as f64 / len as f64);
        let turns = angles.map(|angle| Turn(libm::cos(angle) as f32, libm::sin(angle) as f32));
        Self { points, radices, turns: turns.collect() }
    }

    pub fn scratch<const AVX: bool>(&self) -> Vec<Complex<AVX>> {
        vec![Complex::default(); 2 * self.points]
    }

    /// Fills `powers`, which has a bin for each frequency from 0 to half the rate.
    #[inline(always)]
    #[allow(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
    pub fn powers<const AVX: bool>(
        &self,
        frames: &[Lanes<AVX>],
        scratch: &mut [Complex<AVX>],
        powers: &mut [Lanes<AVX>],
    ) {
        let (mut from, mut to) = scratch.split_at_mut(self.points);
        let each = frames.len() / self.points;
        if each == 1 {
            from.iter_mut().zip(frames).for_each(|(to, &own)| *to = Complex(own, Lanes::default()));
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
                    |values| of_four(values),
                ),
                5 => self.pass(
                    stride,
                    from,
                    to,
                    #[inline(always)]
                    |values| of_five(values),
                ),
                _ => self.plain_pass(radix, stride, from, to),
            }
            (from, to, stride) = (to, from, stride * radix);
        }
        if each == 1 {
            powers.iter_mut().zip(from).for_each(|(to, bin)| *to = bin.power());
            return;
        }
        for bin in 0..=self.points / 2 {
            let (a, b) = (from[bin], from[if bin == 0 { 0 } else { self.points - bin }]);
            let of_odd = Complex(a.0 - b.0, a.1 + b.1) * self.turns[bin];
            let [low, high] = Complex(a.0 + b.0, a.1 - b.1).across(of_odd);
            (powers[bin], powers[self.points - bin]) = (low.power() * 0.25, high.power() * 0.25);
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
        let (part, step) = (self.points / RADIX, self.turns.len() / self.points * stride);
        for (group, to) in to.chunks_exact_mut(RADIX * stride).enumerate() {
            let parts: [_; RADIX] =
                std::array::from_fn(|number| &from[group * stride + number * part..][..stride]);
            let turns: [_; RADIX] = std::array::from_fn(|number| self.turns[group * number * step]);
            for at in 0..stride {
                let values = transform(std::array::from_fn(|number| parts[number][at]));
                to[at] = values[0];
                for number in 1..RADIX {
                    to[number * stride + at] = values[number] * turns[number];
                }
            }
        }
    }

    /// For any radix, in a time that grows with it.
    #[inline(always)]
    fn plain_pass<const AVX: bool>(
        &self,
        radix: usize,
        stride: usize,
        from: &[Complex<AVX>],
        to: &mut [Complex<AVX>],
    ) {
        let (len, part) = (self.turns.len(), self.points / radix);
        for (place, to) in to.iter_mut().enumerate() {
            let (group, number) = (place / stride / radix, place / stride % radix);
            let (mut sum, mut angle) = (Complex::default(), 0);
            for &value in from[group * stride + place % stride..].iter().step_by(part) {
                sum = sum + value * self.turns[angle];
                angle += number * (len / radix);
                angle -= if angle >= len { len } else { 0 };
            }
            *to = sum * self.turns[group * number * stride * (len / self.points)];
        }
    }
}
