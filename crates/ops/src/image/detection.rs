//! The resizes and the crop of detection recipes.

use feedline_core::seed::Rng;
use feedline_core::{Binding, Place, Result, Schema};
use smallvec::smallvec;

use super::boxes::{Corners, centre_is_in, corners_of, intersection_over_union};
use super::field::geometric_behaviour;
use super::geometry::{Rect, Size};
use super::moves::{Effect, ImageOp, Move, Moves};
use super::resample::Interpolation;
use super::role::is_boxes;
use crate::OneOrMany;
use crate::define::{Behaviour, check_range, define_op, ensure};

/// torchvision would try for ever, if no option can be met.
const MOST_ROUNDS: usize = 100;

/// torchvision's arithmetic, which truncates.
fn scaled(image: Size, factor: f64, filter: Interpolation) -> Moves {
    let side = |side: usize| ((side as f64 * factor) as usize).max(1);
    smallvec![Move::Resize(Size { height: side(image.height), width: side(image.width) }, filter)]
}

define_op! {
    /// Resizes an image so that its shorter side has one of some lengths, as `Resize` would.
    RandomShortestSize(
        /// The lengths, which are equally likely.
        min_size: OneOrMany<u32>,
    ) {
        /// The greatest length of the longer side.
        max_size: Option<u32> = None,
        /// The filter.
        interpolation: Interpolation = Interpolation::Bilinear,
        /// The field to change. By default the only image.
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

    fn draw(&self, image: Size, rng: &mut Rng) -> Result<Moves, String> {
        let sizes = self.min_size.as_slice();
        let wanted = f64::from(sizes[rng.below(sizes.len() as u64) as usize]);
        let (short, long) = (image.height.min(image.width), image.height.max(image.width));
        let most = self.max_size.map_or(f64::INFINITY, |most| f64::from(most) / long as f64);
        Ok(scaled(image, most.min(wanted / short as f64), self.interpolation))
    }

    fn draws_size(&self) -> bool {
        true
    }
}

define_op! {
    /// Resizes an image to fit a random multiple of a size, and keeps its aspect ratio.
    ScaleJitter(
        /// The side of a square, or (width, height) as in torchvision.
        target_size: OneOrMany<u32>,
    ) {
        /// The least and greatest multiple.
        scale_range: (f64, f64) = (0.1, 2.0),
        /// The filter.
        interpolation: Interpolation = Interpolation::Bilinear,
        /// The field to change. By default the only image.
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

    fn draw(&self, image: Size, rng: &mut Rng) -> Result<Moves, String> {
        let [width, height] = self.target_size.cycled().map(f64::from);
        let fitting = (height / image.height as f64).min(width / image.width as f64);
        let factor = fitting * rng.uniform(self.scale_range.0, self.scale_range.1);
        Ok(scaled(image, factor, self.interpolation))
    }

    fn draws_size(&self) -> bool {
        true
    }
}

define_op! {
    /// SSD's crop: a random part that overlaps a box enough, drawn as torchvision draws it.
    ///
    /// A box whose centre lies outside the part becomes zeros, so put `SanitizeBoundingBoxes`
    /// after it. An image without boxes stays whole.
    RandomIoUCrop() {
        /// The least side of the part, as a fraction of the image's.
        min_scale: f64 = 0.3,
        /// The greatest.
        max_scale: f64 = 1.0,
        /// The least width of the part over its height.
        min_aspect_ratio: f64 = 0.5,
        /// The greatest.
        max_aspect_ratio: f64 = 2.0,
        /// The least overlaps to choose from. 1 leaves the image whole.
        sampler_options: Vec<f64> = vec![0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0],
        /// How many parts are tried before another overlap is chosen.
        trials: u32 = 40,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl Behaviour for RandomIoUCrop {
    const RANDOM: bool = true;
    const VERSION: u32 = super::field::GEOMETRY_VERSION;

    fn moves(&self, is_gated: bool) -> Vec<(&'static str, Option<String>)> {
        super::field::random_moves(self, self.field.as_deref(), is_gated)
    }

    fn check(&self) -> Result<()> {
        check_range("min_scale and max_scale", (self.min_scale, self.max_scale), 0.0, 1.0)?;
        check_range("the aspect ratios", (self.min_aspect_ratio, self.max_aspect_ratio), 0.0, 1e6)?;
        ensure(!self.sampler_options.is_empty(), || "sampler_options must not be empty".into())?;
        ensure(self.trials <= 10_000, || {
            format!("trials must be at most 10000, not {}", self.trials)
        })
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        ensure(schema.open || schema.fields.iter().any(is_boxes), || {
            format!(
                "it needs a field \"boxes\" of (left, top, right, bottom), but the fields are {schema}"
            )
        })?;
        super::field::bind_moves(self, self.field.as_deref(), schema, place)
    }
}

impl RandomIoUCrop {
    fn try_part(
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
            centre_is_in(corners, part)
                && f64::from(intersection_over_union(corners, &corners_of(part))) >= overlap
        };
        boxes.iter().any(suits).then_some(part)
    }
}

impl ImageOp for RandomIoUCrop {
    fn effect(&self) -> Effect {
        Effect::Crop
    }

    fn looks_at_boxes(&self) -> bool {
        true
    }

    fn draw(&self, _: Size, _: &mut Rng) -> Result<Moves, String> {
        Ok(Moves::new())
    }

    fn draw_around(&self, image: Size, boxes: &[Corners], rng: &mut Rng) -> Result<Moves, String> {
        for _ in 0..if boxes.is_empty() { 0 } else { MOST_ROUNDS } {
            let overlap =
                self.sampler_options[rng.below(self.sampler_options.len() as u64) as usize];
            if overlap >= 1.0 {
                break;
            }
            if let Some(part) =
                (0..self.trials).find_map(|_| self.try_part(image, boxes, overlap, rng))
            {
                return Ok(smallvec![Move::Focus(part), Move::Crop(part)]);
            }
        }
        Ok(Moves::new())
    }

    fn draws_size(&self) -> bool {
        true
    }
}
