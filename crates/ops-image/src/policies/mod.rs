//! Augmentation policies, with torchvision's magnitudes and probabilities.

mod learned;
mod space;

use feedline_op_kit::prelude::*;
use feedline_pixels::{Interpolation, Size};

pub use self::learned::AutoAugmentPolicy;
use self::space::{Augmentation, Canvas, Space};
use crate::bind::define_image_op;
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

const MAX_OPS: u32 = 100;

trait Policy {
    fn check_params(&self) -> Result<()> {
        Ok(())
    }

    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Edits;
}

fn check_bins(bins: u32) -> Result<()> {
    ensure(bins > 1, || format!("num_magnitude_bins must be at least 2, not {bins}"))
}

impl Policy for RandAugment {
    fn check_params(&self) -> Result<()> {
        let Self { num_ops, magnitude, num_magnitude_bins: bins, .. } = *self;
        ensure(num_ops <= MAX_OPS, || format!("num_ops must be at most {MAX_OPS}, not {num_ops}"))?;
        ensure(magnitude < bins, || {
            format!("magnitude must be below num_magnitude_bins ({bins}), but is {magnitude}")
        })?;
        check_bins(bins)
    }

    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Edits {
        let space = Space::usual(canvas, self.num_magnitude_bins);
        (0..self.num_ops)
            .filter_map(|_| space.edit(Augmentation::any(rng), self.magnitude, rng))
            .collect()
    }
}

impl Policy for TrivialAugmentWide {
    fn check_params(&self) -> Result<()> {
        check_bins(self.num_magnitude_bins)
    }

    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Edits {
        let bins = self.num_magnitude_bins;
        let augmentation = Augmentation::any(rng);
        let bin = rng.below(bins.into()) as u32;
        Space::wide(canvas, bins).edit(augmentation, bin, rng).into_iter().collect()
    }
}

impl Policy for AutoAugment {
    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Edits {
        let space = Space::usual(canvas, 10);
        let pairs = self.policy.pairs();
        let pair = pairs[rng.below(pairs.len() as u64) as usize];
        let edit = |(augmentation, tenths, bin): learned::Entry| {
            (rng.below(10) < tenths.into()).then(|| space.edit(augmentation, bin.into(), rng))?
        };
        pair.into_iter().filter_map(edit).collect()
    }
}

macro_rules! policies {
    ($($(#[doc = $doc:literal])* $op:ident { $($params:tt)* })*) => {$(
        define_image_op! {
            $(#[doc = $doc])*
            $op() {
                $($params)*
                /// The filter for rotations and shears: `nearest`, `bilinear` or `bicubic`.
                interpolation: Interpolation = Interpolation::Nearest,
                /// The value outside the image: one number, or one per channel.
                fill: OneOrMany<u8> = 0.into(),
                /// The value outside `mask`, such as an ignore index of 255.
                mask_fill: u8 = 0,
            } after_field {
                /// Whether to round enhanced values half up, as Pillow 13.1 does. The default truncates
                /// them, as older versions do.
                #[serde(skip_serializing_if = "std::ops::Not::not")]
                round_blends: bool = false,
                /// Whether autocontrast computes in integers, as Pillow 13.1 does. The default uses
                /// floats, as older versions do, and may be one level darker.
                #[serde(skip_serializing_if = "std::ops::Not::not")]
                integer_autocontrast: bool = false,
            }
            random = true
        }

        impl ImageOp for $op {
            fn check(&self) -> Result<()> {
                feedline_pixels::Warp::check_filter(self.interpolation)?;
                self.check_params()
            }

            fn properties(&self) -> Properties {
                Properties { fill: self.fill.clone(), needs_colors: true, ..Properties::of(Effect::Warp) }
            }

            fn edits(&self, size: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
                let Self { interpolation: filter, mask_fill, round_blends, integer_autocontrast, .. } = *self;
                let fill = self.fill.cycled();
                let canvas = Canvas { size, filter, fill, mask_fill, round_blends, integer_autocontrast };
                Ok(self.choose(canvas, rng))
            }
        }
    )*};
}

policies! {
    /// Applies several of 14 augmentations, each chosen uniformly, at one magnitude.
    ///
    /// Each has the tolerance of the corresponding op. Boxes and masks are transformed too.
    ///
    /// In Python: `ops.RandAugment(num_ops=2, magnitude=9)`
    RandAugment {
        /// The number of augmentations to apply.
        num_ops: u32 = 2,
        /// The magnitude, below `num_magnitude_bins`.
        magnitude: u32 = 9,
        /// The number of magnitudes.
        num_magnitude_bins: u32 = 31,
    }

    /// Applies one of 14 augmentations at one of a wide range of magnitudes, both chosen uniformly.
    ///
    /// Each has the tolerance of the corresponding op. Boxes and masks are transformed too.
    ///
    /// In Python: `ops.TrivialAugmentWide(interpolation="bilinear")`
    TrivialAugmentWide {
        /// The number of magnitudes.
        num_magnitude_bins: u32 = 31,
    }

    /// Applies one of the 25 pairs of augmentations that were learned for a dataset.
    ///
    /// Each has the tolerance of the corresponding op. Boxes and masks are transformed too.
    ///
    /// In Python: `ops.AutoAugment("cifar10")`
    AutoAugment {
        /// The dataset that they were learned for.
        policy: AutoAugmentPolicy = AutoAugmentPolicy::Imagenet,
    }
}
