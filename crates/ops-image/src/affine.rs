//! The ops that rotate, translate, scale and shear.

use feedline_op_kit::prelude::*;
use feedline_pixels::{AffineParams, Edit, Interpolation, Size, Warp};
use smallvec::smallvec;

use crate::bind::define_image_op;
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

const MAX_DEGREES: f64 = 3600.0;

fn symmetric_range(given: &OneOrMany<f64>) -> (f64, f64) {
    given.range(|x| (-x, x))
}

fn uniform((low, high): (f64, f64), rng: &mut Rng) -> f64 {
    rng.uniform(low, high)
}

define_image_op! {
    /// Rotates an image counter-clockwise by a random angle.
    ///
    /// `nearest` matches Pillow exactly; the other filters are within 1/255.
    ///
    /// In Python: `ops.RandomRotation(15)`
    RandomRotation(
        /// The angle's range: `x` for (-x, x), or (low, high).
        degrees: OneOrMany<f64>,
    ) {
        /// The interpolation filter: `nearest`, `bilinear` or `bicubic`.
        interpolation: Interpolation = Interpolation::Nearest,
        /// Whether to enlarge the output to fit the whole image.
        expand: bool = false,
        /// The (x, y) to rotate about (default: the center).
        center: Option<(f64, f64)> = None,
        /// The value outside the image: one number, or one per channel.
        fill: OneOrMany<u8> = 0.into(),
        /// The value outside `mask`, such as an ignore index of 255.
        mask_fill: u8 = 0,
    }
    random = true
}

impl ImageOp for RandomRotation {
    fn check(&self) -> Result<()> {
        Warp::check_filter(self.interpolation)?;
        check_range("degrees", symmetric_range(&self.degrees), -MAX_DEGREES, MAX_DEGREES)
    }

    fn properties(&self) -> Properties {
        let effect = if self.expand { Effect::Resample } else { Effect::Warp };
        let fill = self.fill.clone();
        Properties { has_random_size: self.expand, fill, ..Properties::of(effect) }
    }

    fn edits(&self, size: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let angle = -uniform(symmetric_range(&self.degrees), rng);
        let params =
            AffineParams { angle, center: self.center.map(Into::into), ..AffineParams::NONE };
        let mut warp = Warp::new(params, size, self.interpolation, self.fill.cycled());
        warp.mask_fill = self.mask_fill;
        Ok(smallvec![Edit::Warp(if self.expand { warp.expanded() } else { warp })])
    }
}

define_image_op! {
    /// Randomly rotates, translates, scales and shears an image, keeping its size.
    ///
    /// It matches Pillow as `RandomRotation` does, except that `nearest` may pick the neighbour
    /// where a pixel's center falls on an edge.
    ///
    /// In Python: `ops.RandomAffine(10, translate=(0.1, 0.1))`
    RandomAffine(
        /// The clockwise angle's range: `x` for (-x, x), or (low, high).
        degrees: OneOrMany<f64>,
    ) {
        /// The maximum shift in each direction, as fractions of (width, height).
        translate: Option<(f64, f64)> = None,
        /// The range of the scale factor.
        scale: Option<(f64, f64)> = None,
        /// Degrees along x, as `x` for (-x, x) or (low, high); or four numbers, for x and then y.
        shear: Option<OneOrMany<f64>> = None,
        /// The interpolation filter: `nearest`, `bilinear` or `bicubic`.
        interpolation: Interpolation = Interpolation::Nearest,
        /// The value outside the image: one number, or one per channel.
        fill: OneOrMany<u8> = 0.into(),
        /// The (x, y) that stays fixed (default: the center).
        center: Option<(f64, f64)> = None,
        /// The value outside `mask`, such as an ignore index of 255.
        mask_fill: u8 = 0,
    }
    random = true
}

impl RandomAffine {
    fn shears(&self) -> [(f64, f64); 2] {
        match &self.shear {
            None => [(0.0, 0.0); 2],
            Some(four) if let [a, b, c, d] = *four.as_slice() => [(a, b), (c, d)],
            Some(along_x) => [symmetric_range(along_x), (0.0, 0.0)],
        }
    }
}

impl ImageOp for RandomAffine {
    fn check(&self) -> Result<()> {
        Warp::check_filter(self.interpolation)?;
        check_range("degrees", symmetric_range(&self.degrees), -MAX_DEGREES, MAX_DEGREES)?;
        let (x, y) = self.translate.unwrap_or_default();
        ensure([x, y].iter().all(|fraction| (0.0..=1.0).contains(fraction)), || {
            format!("translate must be two fractions from 0 to 1, not {:?}", (x, y))
        })?;
        check_range("scale", self.scale.unwrap_or((1.0, 1.0)), 1e-3, 1e3)?;
        self.shears().into_iter().try_for_each(|range| check_range("shear", range, -89.0, 89.0))
    }

    fn properties(&self) -> Properties {
        Properties { fill: self.fill.clone(), ..Properties::of(Effect::Warp) }
    }

    fn edits(&self, size: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let (x, y) = self.translate.unwrap_or_default();
        let max_shift = [x * size.width as f64, y * size.height as f64];
        let params = AffineParams {
            angle: uniform(symmetric_range(&self.degrees), rng),
            shift: max_shift.map(|max| rng.uniform(-max, max).round_ties_even()),
            scale: uniform(self.scale.unwrap_or((1.0, 1.0)), rng),
            shear: self.shears().map(|range| uniform(range, rng)),
            center: self.center.map(Into::into),
        };
        let mut warp = Warp::new(params, size, self.interpolation, self.fill.cycled());
        warp.mask_fill = self.mask_fill;
        Ok(smallvec![Edit::Warp(warp)])
    }
}
