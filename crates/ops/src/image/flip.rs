//! The flips.

use feedline_core::Result;
use feedline_core::seed::Rng;

use super::field::geometric_behaviour;
use super::geometry::Size;
use super::moves::{Effect, ImageOp, Move, Moves};
use crate::define::{Behaviour, check_probability, define_op};

define_op! {
    /// Swaps left and right, at random.
    RandomHorizontalFlip() {
        /// The probability of a flip.
        p: f64 = 0.5,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

define_op! {
    /// Swaps top and bottom, at random.
    RandomVerticalFlip() {
        /// The probability of a flip.
        p: f64 = 0.5,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

macro_rules! flips {
    ($($op:ident => $flip:expr),*) => {$(
        impl Behaviour for $op {
            const RANDOM: bool = true;

            fn check(&self) -> Result<()> {
                check_probability("p", self.p)
            }

            geometric_behaviour!();
        }

        impl ImageOp for $op {
            fn effect(&self) -> Effect {
                Effect::Flip
            }

            fn is_certain(&self) -> bool {
                self.p == 0.0 || self.p == 1.0
            }

            fn draw(&self, _: Size, rng: &mut Rng) -> Result<Moves, String> {
                Ok(rng.chance(self.p).then_some($flip).into_iter().collect())
            }
        }
    )*};
}

flips!(RandomHorizontalFlip => Move::Mirror, RandomVerticalFlip => Move::UpsideDown);
