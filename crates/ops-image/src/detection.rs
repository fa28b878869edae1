//! The resizes and the crop of detection recipes.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, Interpolation, Rect, Size};
use smallvec::smallvec;

use crate::bind::define_image_op;
use crate::boxes::{center_is_in, corners_of, intersection_over_union};
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

/// torchvision would loop forever if no option can be met.
const MAX_ROUNDS: usize = 100;

/// Truncates, as torchvision does.
fn scaled(image: Size, factor: f64, filter: Interpolation) -> Edits {
    let side = |side: usize| ((side as f64 * factor) as usize).max(1);
    smallvec![Edit::Resize(Size { height: side(image.height), width: side(image.width) }, filter)]
}

define_image_op! {
    /// Resizes an image as `Resize` does, with a random length for its shorter side.
    ///
    /// In Python: `ops.RandomShortestSize((480, 640, 800), max_size=1333)`
    RandomShortestSize(
        /// Equally likely lengths.
        min_size: OneOrMany<u32>,
    ) {
        /// The maximum length of the longer side.
        max_size: Option<u32> = None,
        /// The interpolation filter.
        interpolation: Interpolation = Interpolation::Bilinear,
    }
    random = true
}

impl ImageOp for RandomShortestSize {
    fn check(&self) -> Result<()> {
        let sizes = self.min_size.as_slice();
        ensure(!sizes.is_empty() && !sizes.contains(&0) && self.max_size != Some(0), || {
            format!("min_size and max_size must be positive, not {sizes:?} and {:?}", self.max_size)
        })
    }

    fn properties(&self) -> Properties {
        Properties { has_random_size: true, ..Properties::of(Effect::Resample) }
    }

    fn edits(&self, image: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let sizes = self.min_size.as_slice();
        let wanted = f64::from(sizes[rng.below(sizes.len() as u64) as usize]);
        let short = image.height.min(image.width);
        let long = image.height.max(image.width);
        let max = self.max_size.map_or(f64::INFINITY, |max| f64::from(max) / long as f64);
        Ok(scaled(image, max.min(wanted / short as f64), self.interpolation))
    }
}

define_image_op! {
    /// Resizes an image to fit a random multiple of a size, keeping its aspect ratio.
    ///
    /// In Python: `ops.ScaleJitter(1024)`
    ScaleJitter(
        /// The side of a square, or (width, height) as in torchvision.
        target_size: OneOrMany<u32>,
    ) {
        /// The range of the multiple.
        scale_range: (f64, f64) = (0.1, 2.0),
        /// The interpolation filter.
        interpolation: Interpolation = Interpolation::Bilinear,
    }
    random = true
}

impl ImageOp for ScaleJitter {
    fn check(&self) -> Result<()> {
        Size::check(&self.target_size).and(check_range("scale_range", self.scale_range, 1e-3, 1e3))
    }

    fn properties(&self) -> Properties {
        Properties { has_random_size: true, ..Properties::of(Effect::Resample) }
    }

    fn edits(&self, image: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let [width, height] = self.target_size.cycled().map(f64::from);
        let fitting = (height / image.height as f64).min(width / image.width as f64);
        let factor = fitting * rng.uniform(self.scale_range.0, self.scale_range.1);
        Ok(scaled(image, factor, self.interpolation))
    }
}

define_image_op! {
    /// SSD's crop: a random region with enough IoU with a box, chosen as in torchvision.
    ///
    /// A box whose center is outside the crop becomes zeros, so follow this with
    /// `SanitizeBoundingBoxes`. An image without boxes is not cropped.
    ///
    /// In Python: `ops.RandomIoUCrop()`
    RandomIoUCrop() {
        /// The crop's minimum side, as a fraction of the image's.
        min_scale: f64 = 0.3,
        /// Its maximum side.
        max_scale: f64 = 1.0,
        /// The crop's minimum width divided by its height.
        min_aspect_ratio: f64 = 0.5,
        /// Its maximum aspect ratio.
        max_aspect_ratio: f64 = 2.0,
        /// The IoU thresholds to choose from. 1 means no crop.
        sampler_options: Vec<f64> = vec![0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0],
        /// The number of attempts before another threshold is chosen.
        trials: u32 = 40,
    }
    random = true
}

impl RandomIoUCrop {
    fn try_rect(
        &self,
        image: Size,
        boxes: &[Corners],
        overlap: f64,
        rng: &mut Rng,
    ) -> Option<Rect> {
        let [width, height] = [image.width, image.height]
            .map(|side| (side as f64 * rng.uniform(self.min_scale, self.max_scale)) as usize);
        let ratios = self.min_aspect_ratio..=self.max_aspect_ratio;
        if width == 0 || !ratios.contains(&(width as f64 / height as f64)) {
            return None;
        }
        let [left, top] = [image.width - width, image.height - height]
            .map(|room| rng.uniform(0.0, room as f64) as usize);
        let part = Rect { top, left, size: Size { height, width } };
        let suits = |corners: &Corners| {
            center_is_in(corners, part)
                && f64::from(intersection_over_union(corners, &corners_of(part))) >= overlap
        };
        boxes.iter().any(suits).then_some(part)
    }
}

impl ImageOp for RandomIoUCrop {
    fn check(&self) -> Result<()> {
        check_range("min_scale and max_scale", (self.min_scale, self.max_scale), 0.0, 1.0)?;
        check_range("the aspect ratios", (self.min_aspect_ratio, self.max_aspect_ratio), 0.0, 1e6)?;
        ensure(!self.sampler_options.is_empty(), || "sampler_options must not be empty".into())?;
        check_between("trials", self.trials, 0, 10_000)
    }

    fn properties(&self) -> Properties {
        Properties { reads_boxes: true, has_random_size: true, ..Properties::of(Effect::Crop) }
    }

    fn edits(&self, image: Size, boxes: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        for _ in 0..if boxes.is_empty() { 0 } else { MAX_ROUNDS } {
            let overlap =
                self.sampler_options[rng.below(self.sampler_options.len() as u64) as usize];
            if overlap >= 1.0 {
                break;
            }
            if let Some(part) =
                (0..self.trials).find_map(|_| self.try_rect(image, boxes, overlap, rng))
            {
                return Ok(smallvec![Edit::KeepBoxesIn(part), Edit::Crop(part)]);
            }
        }
        Ok(Edits::new())
    }
}
