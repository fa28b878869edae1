//! The crops.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Border, Edit, Interpolation, PadRegion, PaddingMode, Rect, Size};
use smallvec::smallvec;

use crate::bind::define_image_op;
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

define_image_op! {
    /// Crops the center of an image. A side that is too short is padded with zeros.
    ///
    /// In Python: `ops.CenterCrop(224)`
    CenterCrop(
        /// The side of a square, or (height, width).
        size: OneOrMany<u32>,
    ) {
        /// The value outside `mask`, such as an ignore index of 255.
        mask_fill: u8 = 0,
    }
    random = false
}

impl ImageOp for CenterCrop {
    fn check(&self) -> Result<()> {
        Size::check(&self.size)
    }

    fn properties(&self) -> Properties {
        Properties { fixed_size: Some(Size::of(&self.size)), ..Properties::of(Effect::Crop) }
    }

    fn edits(&self, image: Size, _: &[Corners], _: &mut Rng) -> Result<Edits, String> {
        // torchvision rounds a crop's offset to even, and puts an odd pixel of padding last.
        let start = |have: usize, want: usize| match have as isize - want as isize {
            spare @ 0.. => (spare as f64 / 2.0).round_ties_even() as isize,
            missing => missing / 2,
        };
        let size = Size::of(&self.size);
        let top = start(image.height, size.height);
        let left = start(image.width, size.width);
        let border = Border { mask_fill: self.mask_fill, ..Border::default() };
        Ok(smallvec![Edit::cut(PadRegion { top, left, size, border }, image)])
    }
}

define_image_op! {
    /// Crops an image at a uniformly random position, after optional padding.
    ///
    /// In Python: `ops.RandomCrop(32, padding=4)`
    RandomCrop(
        /// The side of a square, or (height, width).
        size: OneOrMany<u32>,
    ) {
        /// Padding to add first: for all sides, (horizontal, vertical), or (left, top, right,
        /// bottom).
        padding: OneOrMany<u32> = 0.into(),
        /// Whether to pad an image that is smaller than the crop. Otherwise that is an error.
        pad_if_needed: bool = false,
        /// The constant padding value: one number, or one per channel.
        fill: OneOrMany<u8> = 0.into(),
        /// Pad with `fill`, with the edge pixel, or with the image mirrored without (`reflect`) or
        /// with (`symmetric`) its edge pixel.
        padding_mode: PaddingMode = PaddingMode::Constant,
        /// The constant padding value for `mask`, such as an ignore index of 255.
        mask_fill: u8 = 0,
    }
    random = true
}

impl ImageOp for RandomCrop {
    fn check(&self) -> Result<()> {
        let padding = self.padding.as_slice();
        ensure(matches!(padding.len(), 1 | 2 | 4), || {
            format!("padding must be 1, 2 or 4 integers, not {padding:?}")
        })?;
        Size::check(&self.size)
    }

    fn properties(&self) -> Properties {
        let fixed_size = Some(Size::of(&self.size));
        Properties { fill: self.fill.clone(), fixed_size, ..Properties::of(Effect::Crop) }
    }

    fn edits(&self, image: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let size = Size::of(&self.size);
        let [left, top, right, bottom] = self.padding.cycled().map(|pixels| pixels as isize);
        let mut start = |have: usize, want: usize, before: isize, after: isize| {
            let spare = have as isize + before + after - want as isize;
            if spare < 0 && !self.pad_if_needed {
                return Err(format!(
                    "the image is {image}, too small for a crop {size}; \
                     resize it first, or pass pad_if_needed=True"
                ));
            }
            // As in torchvision, the missing pixels are added on both sides.
            Ok(rng.below(spare.unsigned_abs() as u64 + 1) as isize - before + spare.min(0))
        };
        let top = start(image.height, size.height, top, bottom)?;
        let left = start(image.width, size.width, left, right)?;
        let border =
            Border { mode: self.padding_mode, fill: self.fill.cycled(), mask_fill: self.mask_fill };
        Ok(smallvec![Edit::cut(PadRegion { top, left, size, border }, image)])
    }
}

define_image_op! {
    /// Crops a region of random area and aspect ratio, and resizes it as `Resize` does.
    ///
    /// The region is chosen as in torchvision: ten attempts, then a center crop.
    ///
    /// In Python: `ops.RandomResizedCrop(224)`
    RandomResizedCrop(
        /// The side of a square output, or (height, width).
        size: OneOrMany<u32>,
    ) {
        /// The range of the crop's area, as a fraction of the image's.
        scale: (f64, f64) = (0.08, 1.0),
        /// The range of the crop's width divided by its height.
        ratio: (f64, f64) = (3.0 / 4.0, 4.0 / 3.0),
        /// The interpolation filter.
        interpolation: Interpolation = Interpolation::Bilinear,
    }
    random = true
}

impl RandomResizedCrop {
    /// Uses libm's `exp` and `log`, since the system's may differ in the last bit.
    fn random_rect(&self, image: Size, rng: &mut Rng) -> Rect {
        let round = |side: f64| side.round_ties_even() as usize;
        let log_ratio = (libm::log(self.ratio.0), libm::log(self.ratio.1));
        for _ in 0..10 {
            let area = image.pixels() as f64 * rng.uniform(self.scale.0, self.scale.1);
            let ratio = libm::exp(rng.uniform(log_ratio.0, log_ratio.1));
            let height = round((area / ratio).sqrt());
            let width = round((area * ratio).sqrt());
            if (1..=image.height).contains(&height) && (1..=image.width).contains(&width) {
                let top = rng.below((image.height - height + 1) as u64) as usize;
                let left = rng.below((image.width - width + 1) as u64) as usize;
                return Rect { top, left, size: Size { height, width } };
            }
        }
        let height = round(image.width as f64 / self.ratio.0).clamp(1, image.height);
        let width = round(image.height as f64 * self.ratio.1).clamp(1, image.width);
        let top = (image.height - height) / 2;
        let left = (image.width - width) / 2;
        Rect { top, left, size: Size { height, width } }
    }
}

impl ImageOp for RandomResizedCrop {
    fn check(&self) -> Result<()> {
        let Self { scale, ratio, .. } = self;
        let ordered = |(low, high): (f64, f64)| low <= high && high > 0.0 && high.is_finite();
        ensure(scale.0 >= 0.0 && ordered(*scale), || {
            format!("scale must be (low, high) with 0 <= low <= high and 0 < high, not {scale:?}")
        })?;
        ensure(ratio.0 > 0.0 && ordered(*ratio), || {
            format!("ratio must be (low, high) with 0 < low <= high, not {ratio:?}")
        })?;
        Size::check(&self.size)
    }

    fn properties(&self) -> Properties {
        Properties { fixed_size: Some(Size::of(&self.size)), ..Properties::of(Effect::Crop) }
    }

    fn edits(&self, image: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let resize = Edit::Resize(Size::of(&self.size), self.interpolation);
        Ok(smallvec![Edit::Crop(self.random_rect(image, rng)), resize])
    }
}
