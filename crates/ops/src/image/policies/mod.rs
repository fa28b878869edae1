//! The policies that choose among many augmentations, with torchvision's scales and odds.

mod learnt;
mod space;

use feedline_core::Result;
use feedline_core::seed::Rng;

pub use self::learnt::AutoAugmentPolicy;
use self::space::{Augmentation, Canvas, Space};
use super::field::{check_fill, geometric_behaviour};
use super::geometry::Size;
use super::moves::{Effect, ImageOp, Moves};
use super::resample::Interpolation;
use crate::OneOrMany;
use crate::define::{Behaviour, define_op, ensure};

const MOST_OPS: u32 = 100;

define_op! {
    /// Applies some of 14 augmentations, each chosen uniformly, at one strength.
    ///
    /// Each is as close to Pillow as the op that does it alone. Boxes and masks move too.
    RandAugment() {
        /// How many are applied.
        num_ops: u32 = 2,
        /// The strength, below `num_magnitude_bins`.
        magnitude: u32 = 9,
        /// How many strengths there are.
        num_magnitude_bins: u32 = 31,
        /// The filter of turns, shears and shifts.
        interpolation: Interpolation = Interpolation::Nearest,
        /// What lies beyond the image: one number, or one for each channel.
        fill: OneOrMany<u8> = 0.into(),
        /// What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        mask_fill: u8 = 0,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

define_op! {
    /// Applies one of 14 augmentations at one of a wide range of strengths, both chosen uniformly.
    ///
    /// Each is as close to Pillow as the op that does it alone. Boxes and masks move too.
    TrivialAugmentWide() {
        /// How many strengths there are.
        num_magnitude_bins: u32 = 31,
        /// The filter of turns, shears and shifts.
        interpolation: Interpolation = Interpolation::Nearest,
        /// What lies beyond the image: one number, or one for each channel.
        fill: OneOrMany<u8> = 0.into(),
        /// What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        mask_fill: u8 = 0,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

define_op! {
    /// Applies one of the 25 pairs of augmentations that were learnt for a dataset.
    ///
    /// Each is as close to Pillow as the op that does it alone. Boxes and masks move too.
    AutoAugment() {
        /// The dataset that they were learnt for.
        policy: AutoAugmentPolicy = AutoAugmentPolicy::Imagenet,
        /// The filter of turns, shears and shifts.
        interpolation: Interpolation = Interpolation::Nearest,
        /// What lies beyond the image: one number, or one for each channel.
        fill: OneOrMany<u8> = 0.into(),
        /// What lies beyond `mask`, such as 255 for pixels that are to be ignored.
        mask_fill: u8 = 0,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

trait Policy {
    fn check_own(&self) -> Result<()> {
        Ok(())
    }

    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Moves;
}

fn check_bins(bins: u32) -> Result<()> {
    ensure(bins > 1, || format!("num_magnitude_bins must be at least 2, not {bins}"))
}

impl Policy for RandAugment {
    fn check_own(&self) -> Result<()> {
        let Self { num_ops, magnitude, num_magnitude_bins: bins, .. } = *self;
        ensure(num_ops <= MOST_OPS, || {
            format!("num_ops must be at most {MOST_OPS}, not {num_ops}")
        })?;
        ensure(magnitude < bins, || {
            format!("magnitude must be below num_magnitude_bins ({bins}), but is {magnitude}")
        })?;
        check_bins(bins)
    }

    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Moves {
        let space = Space::usual(canvas, self.num_magnitude_bins);
        (0..self.num_ops)
            .filter_map(|_| space.step(Augmentation::any(rng), self.magnitude, rng))
            .collect()
    }
}

impl Policy for TrivialAugmentWide {
    fn check_own(&self) -> Result<()> {
        check_bins(self.num_magnitude_bins)
    }

    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Moves {
        let bins = self.num_magnitude_bins;
        let (augmentation, bin) = (Augmentation::any(rng), rng.below(bins.into()) as u32);
        Space::wide(canvas, bins).step(augmentation, bin, rng).into_iter().collect()
    }
}

impl Policy for AutoAugment {
    fn choose(&self, canvas: Canvas, rng: &mut Rng) -> Moves {
        let (space, pairs) = (Space::usual(canvas, 10), self.policy.pairs());
        let pair = pairs[rng.below(pairs.len() as u64) as usize];
        let step = |(augmentation, tenths, bin): learnt::Entry| {
            (rng.below(10) < tenths.into()).then(|| space.step(augmentation, bin.into(), rng))?
        };
        pair.into_iter().filter_map(step).collect()
    }
}

macro_rules! policies {
    ($($op:ident),*) => {$(
        impl Behaviour for $op {
            const RANDOM: bool = true;

            fn check(&self) -> Result<()> {
                self.check_own().and(check_fill(self.fill.as_slice()))
            }

            geometric_behaviour!();
        }

        impl ImageOp for $op {
            fn effect(&self) -> Effect {
                Effect::Warp
            }

            fn draw(&self, size: Size, rng: &mut Rng) -> Result<Moves, String> {
                Ok(self.choose(Canvas { size, filter: self.interpolation, fill: self.fill.cycled(), mask_fill: self.mask_fill }, rng))
            }

            fn fill_values(&self) -> &[u8] {
                self.fill.as_slice()
            }

            fn needs_colors(&self) -> bool {
                true
            }
        }
    )*};
}

policies!(RandAugment, TrivialAugmentWide, AutoAugment);
