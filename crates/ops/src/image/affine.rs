//! The ops that turn, shift, scale and shear.

use feedline_core::Result;
use feedline_core::seed::Rng;
use smallvec::smallvec;

use super::field::{check_fill, geometric_behaviour};
use super::geometry::Size;
use super::moves::{Effect, ImageOp, Move, Moves};
use super::resample::Interpolation;
use super::warp::{Motion, Warp};
use crate::OneOrMany;
use crate::define::{Behaviour, check_range, define_op, ensure};

const MOST_DEGREES: f64 = 3600.0;

fn either_way(given: &OneOrMany<f64>) -> (f64, f64) {
    given.range(|x| (-x, x))
}

fn within((low, high): (f64, f64), rng: &mut Rng) -> f64 {
    rng.uniform(low, high)
}

define_op! {
    /// Turns an image anticlockwise by a random angle.
    ///
    /// `nearest` gives Pillow's bytes, and the other filters are within 1 of 255 of Pillow's.
    RandomRotation(
        /// The angle is from `-x` to `x` degrees, or in (low, high).
        degrees: OneOrMany<f64>,
    ) {
        /// The filter.
        interpolation: Interpolation = Interpolation::Nearest,
        /// Whether the result grows to hold all of the image.
        expand: bool = false,
        /// The (x, y) to turn about. By default the middle.
        center: Option<(f64, f64)> = None,
        /// What lies beyond the image: one number, or one for each channel.
        fill: OneOrMany<u8> = 0.into(),
        /// What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        mask_fill: u8 = 0,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl Behaviour for RandomRotation {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_range("degrees", either_way(&self.degrees), -MOST_DEGREES, MOST_DEGREES)?;
        check_fill(self.fill.as_slice())
    }

    geometric_behaviour!();
}

impl ImageOp for RandomRotation {
    fn effect(&self) -> Effect {
        if self.expand { Effect::Resample } else { Effect::Warp }
    }

    fn draw(&self, size: Size, rng: &mut Rng) -> Result<Moves, String> {
        let angle = -within(either_way(&self.degrees), rng);
        let motion = Motion { angle, centre: self.center.map(Into::into), ..Motion::NONE };
        let mut warp = Warp::new(motion, size, self.interpolation, self.fill.cycled());
        warp.mask_fill = self.mask_fill;
        Ok(smallvec![Move::Warp(if self.expand { warp.expanded() } else { warp })])
    }

    fn draws_size(&self) -> bool {
        self.expand
    }

    fn fill_values(&self) -> &[u8] {
        self.fill.as_slice()
    }
}

define_op! {
    /// Turns, shifts, scales and shears an image at random, and keeps its size.
    ///
    /// It is as close to Pillow as `RandomRotation` is, except that `nearest` may take the
    /// neighbour where a pixel's centre falls on an edge.
    RandomAffine(
        /// The clockwise angle is from `-x` to `x` degrees, or in (low, high).
        degrees: OneOrMany<f64>,
    ) {
        /// The greatest shift either way, as fractions of (width, height).
        translate: Option<(f64, f64)> = None,
        /// The least and greatest factor.
        scale: Option<(f64, f64)> = None,
        /// In degrees: from `-x` to `x` along x, (low, high) along x, or that and then along y.
        shear: Option<OneOrMany<f64>> = None,
        /// The filter.
        interpolation: Interpolation = Interpolation::Nearest,
        /// What lies beyond the image: one number, or one for each channel.
        fill: OneOrMany<u8> = 0.into(),
        /// The (x, y) that stays. By default the middle.
        center: Option<(f64, f64)> = None,
        /// What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        mask_fill: u8 = 0,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl RandomAffine {
    fn shears(&self) -> [(f64, f64); 2] {
        match &self.shear {
            None => [(0.0, 0.0); 2],
            Some(four) if let [a, b, c, d] = *four.as_slice() => [(a, b), (c, d)],
            Some(along_x) => [either_way(along_x), (0.0, 0.0)],
        }
    }
}

impl Behaviour for RandomAffine {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_range("degrees", either_way(&self.degrees), -MOST_DEGREES, MOST_DEGREES)?;
        let (x, y) = self.translate.unwrap_or_default();
        ensure([x, y].iter().all(|share| (0.0..=1.0).contains(share)), || {
            format!("translate must be two fractions from 0 to 1, not {:?}", (x, y))
        })?;
        check_range("scale", self.scale.unwrap_or((1.0, 1.0)), 1e-3, 1e3)?;
        self.shears().into_iter().try_for_each(|range| check_range("shear", range, -89.0, 89.0))?;
        check_fill(self.fill.as_slice())
    }

    geometric_behaviour!();
}

impl ImageOp for RandomAffine {
    fn effect(&self) -> Effect {
        Effect::Warp
    }

    fn draw(&self, size: Size, rng: &mut Rng) -> Result<Moves, String> {
        let (x, y) = self.translate.unwrap_or_default();
        let reach = [x * size.width as f64, y * size.height as f64];
        let motion = Motion {
            angle: within(either_way(&self.degrees), rng),
            shift: reach.map(|most| rng.uniform(-most, most).round_ties_even()),
            scale: within(self.scale.unwrap_or((1.0, 1.0)), rng),
            shear: self.shears().map(|range| within(range, rng)),
            centre: self.center.map(Into::into),
        };
        let mut warp = Warp::new(motion, size, self.interpolation, self.fill.cycled());
        warp.mask_fill = self.mask_fill;
        Ok(smallvec![Move::Warp(warp)])
    }

    fn fill_values(&self) -> &[u8] {
        self.fill.as_slice()
    }
}
