//! The Resize op.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, Interpolation, Size};
use smallvec::smallvec;

use crate::bind::define_image_op;
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

define_image_op! {
    /// Resizes an image, with antialiasing.
    ///
    /// Every filter that Pillow has gives Pillow's bytes. torchvision calls its `nearest`
    /// `nearest-exact` on tensors. `area` is within 1/255 of OpenCV's `INTER_AREA`.
    ///
    /// In Python: `ops.Resize(256)`
    Resize(
        /// The new length of the shorter side, keeping the aspect ratio; or (height, width).
        size: OneOrMany<u32>,
    ) {
        /// The maximum length of the longer side, if `size` is one number.
        max_size: Option<u32> = None,
        /// The interpolation filter.
        interpolation: Interpolation = Interpolation::Bilinear,
    }
    random = false
}

impl Resize {
    fn exact_size(&self) -> Option<Size> {
        (self.size.as_slice().len() == 2).then(|| Size::of(&self.size))
    }

    /// Truncates, as torchvision does.
    fn keeping_ratio(&self, image: Size) -> Size {
        let short = image.height.min(image.width);
        let long = image.height.max(image.width);
        let mut new_short = Size::of(&self.size).height;
        let mut new_long = new_short * long / short;
        if let Some(max_size) = self.max_size.map(|max_size| max_size as usize)
            && new_long > max_size
        {
            new_short = (max_size * new_short / new_long).max(1);
            new_long = max_size;
        }
        if image.width <= image.height {
            Size { height: new_long, width: new_short }
        } else {
            Size { height: new_short, width: new_long }
        }
    }
}

impl ImageOp for Resize {
    fn check(&self) -> Result<()> {
        Size::check(&self.size)?;
        let Some(max_size) = self.max_size else { return Ok(()) };
        ensure(matches!(self.size.as_slice(), &[short] if short < max_size), || {
            format!("max_size={max_size} needs size to be one number below it")
        })
    }

    fn properties(&self) -> Properties {
        Properties { fixed_size: self.exact_size(), ..Properties::of(Effect::Resample) }
    }

    fn edits(&self, image: Size, _: &[Corners], _: &mut Rng) -> Result<Edits, String> {
        let size = self.exact_size().unwrap_or_else(|| self.keeping_ratio(image));
        Ok(smallvec![Edit::Resize(size, self.interpolation)])
    }
}
