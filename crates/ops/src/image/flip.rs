//! The flips.

use feedline_core::seed::Rng;
use feedline_core::{Binding, Place, Result, Schema};

use super::field::bind_moves;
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

            fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
                bind_moves(self, self.field.as_deref(), schema, place)
            }
        }

        impl ImageOp for $op {
            fn effect(&self) -> Effect {
                Effect::Flip
            }

            fn draw(&self, _: Size, rng: &mut Rng) -> Result<Moves, String> {
                Ok(rng.chance(self.p).then_some($flip).into_iter().collect())
            }
        }
    )*};
}

flips!(RandomHorizontalFlip => Move::Mirror, RandomVerticalFlip => Move::UpsideDown);
