//! The Resize op.

use feedline_core::Result;
use feedline_core::seed::Rng;
use smallvec::smallvec;

use super::field::geometric_behaviour;
use super::geometry::Size;
use super::moves::{Effect, ImageOp, Move, Moves};
use super::resample::Interpolation;
use crate::OneOrMany;
use crate::define::{Behaviour, define_op, ensure};

define_op! {
    /// Resizes an image, with antialiasing.
    ///
    /// `bilinear` and `bicubic` are within 2 of 255 of Pillow's. `nearest` gives Pillow's bytes, which
    /// torchvision calls `nearest-exact` on tensors.
    Resize(
        /// The new length of the shorter side, keeping the aspect ratio; or (height, width).
        size: OneOrMany<u32>,
    ) {
        /// The greatest length of the longer side, if `size` is one number.
        max_size: Option<u32> = None,
        /// The filter.
        interpolation: Interpolation = Interpolation::Bilinear,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl Behaviour for Resize {
    fn check(&self) -> Result<()> {
        Size::check(&self.size)?;
        let Some(max_size) = self.max_size else { return Ok(()) };
        ensure(matches!(self.size.as_slice(), &[short] if short < max_size), || {
            format!("max_size={max_size} needs size to be one number below it")
        })
    }

    geometric_behaviour!();
}

impl Resize {
    /// torchvision's arithmetic, which truncates.
    fn keeping_ratio(&self, image: Size) -> Size {
        let (short, long) = (image.height.min(image.width), image.height.max(image.width));
        let mut new_short = Size::of(&self.size).height;
        let mut new_long = new_short * long / short;
        if let Some(max_size) = self.max_size.map(|max_size| max_size as usize)
            && new_long > max_size
        {
            (new_short, new_long) = ((max_size * new_short / new_long).max(1), max_size);
        }
        if image.width <= image.height {
            Size { height: new_long, width: new_short }
        } else {
            Size { height: new_short, width: new_long }
        }
    }
}

impl ImageOp for Resize {
    fn effect(&self) -> Effect {
        Effect::Resample
    }

    fn draw(&self, image: Size, _: &mut Rng) -> Result<Moves, String> {
        let size = self.fixed_size().unwrap_or_else(|| self.keeping_ratio(image));
        Ok(smallvec![Move::Resize(size, self.interpolation)])
    }

    fn fixed_size(&self) -> Option<Size> {
        (self.size.as_slice().len() == 2).then(|| Size::of(&self.size))
    }
}
