//! The resizes and the crop of detection recipes.

use feedline_core::seed::Rng;
use feedline_core::{Binding, OpPosition, Result, Schema, ensure};
use feedline_op_kit::{Behaviour, OneOrMany, check_range, define_op};
use feedline_pixels::{Edit, Interpolation, Rect, Size};
use smallvec::smallvec;

use crate::bind::geometric_behaviour;
use crate::boxes::{Corners, center_is_in, corners_of, intersection_over_union};
use crate::image_op::{Edits, Effect, ImageOp};
use crate::role::is_boxes;

/// torchvision would loop forever if no option can be met.
const MAX_ROUNDS: usize = 100;

/// Truncates, as torchvision does.
fn scaled(image: Size, factor: f64, filter: Interpolation) -> Edits {
    let side = |side: usize| ((side as f64 * factor) as usize).max(1);
    smallvec![Edit::Resize(Size { height: side(image.height), width: side(image.width) }, filter)]
}

define_op! {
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
        /// The field to transform (default: the only image).
        field: Option<String> = None,
    }
}

impl Behaviour for RandomShortestSize {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        let sizes = self.min_size.as_slice();
        ensure(!sizes.is_empty() && !sizes.contains(&0) && self.max_size != Some(0), || {
            format!("min_size and max_size must be positive, not {sizes:?} and {:?}", self.max_size)
        })
    }

    geometric_behaviour!();
}

impl ImageOp for RandomShortestSize {
    fn effect(&self) -> Effect {
        Effect::Resample
    }

    fn edits(&self, image: Size, rng: &mut Rng) -> Result<Edits, String> {
        let sizes = self.min_size.as_slice();
        let wanted = f64::from(sizes[rng.below(sizes.len() as u64) as usize]);
        let short = image.height.min(image.width);
        let long = image.height.max(image.width);
        let max = self.max_size.map_or(f64::INFINITY, |max| f64::from(max) / long as f64);
        Ok(scaled(image, max.min(wanted / short as f64), self.interpolation))
    }

    fn has_random_size(&self) -> bool {
        true
    }
}

define_op! {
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
        /// The field to transform (default: the only image).
        field: Option<String> = None,
    }
}

impl Behaviour for ScaleJitter {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        Size::check(&self.target_size).and(check_range("scale_range", self.scale_range, 1e-3, 1e3))
    }

    geometric_behaviour!();
}

impl ImageOp for ScaleJitter {
    fn effect(&self) -> Effect {
        Effect::Resample
    }

    fn edits(&self, image: Size, rng: &mut Rng) -> Result<Edits, String> {
        let [width, height] = self.target_size.cycled().map(f64::from);
        let fitting = (height / image.height as f64).min(width / image.width as f64);
        let factor = fitting * rng.uniform(self.scale_range.0, self.scale_range.1);
        Ok(scaled(image, factor, self.interpolation))
    }

    fn has_random_size(&self) -> bool {
        true
    }
}

define_op! {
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
        /// The field to transform (default: the only image).
        field: Option<String> = None,
    }
}

impl Behaviour for RandomIoUCrop {
    const RANDOM: bool = true;
    const VERSION: u32 = crate::bind::GEOMETRY_VERSION;

    fn random_moves(&self, is_conditional: bool) -> Vec<(&'static str, Option<String>)> {
        crate::bind::random_moves(self, self.field.as_deref(), is_conditional)
    }

    fn check(&self) -> Result<()> {
        check_range("min_scale and max_scale", (self.min_scale, self.max_scale), 0.0, 1.0)?;
        check_range("the aspect ratios", (self.min_aspect_ratio, self.max_aspect_ratio), 0.0, 1e6)?;
        ensure(!self.sampler_options.is_empty(), || "sampler_options must not be empty".into())?;
        ensure(self.trials <= 10_000, || {
            format!("trials must be at most 10000, not {}", self.trials)
        })
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        ensure(schema.open || schema.fields.iter().any(is_boxes), || {
            format!(
                "it needs a field \"boxes\" of (left, top, right, bottom), but the fields are {schema}"
            )
        })?;
        crate::bind::bind_edits(self, self.field.as_deref(), schema, position)
    }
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
    fn effect(&self) -> Effect {
        Effect::Crop
    }

    fn reads_boxes(&self) -> bool {
        true
    }

    fn edits(&self, _: Size, _: &mut Rng) -> Result<Edits, String> {
        Ok(Edits::new())
    }

    fn edits_with_boxes(
        &self,
        image: Size,
        boxes: &[Corners],
        rng: &mut Rng,
    ) -> Result<Edits, String> {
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

    fn has_random_size(&self) -> bool {
        true
    }
}
