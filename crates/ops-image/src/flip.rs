//! The flips.

use feedline_core::Result;
use feedline_core::seed::Rng;
use feedline_op_kit::{Behaviour, check_probability, define_op};
use feedline_pixels::{Edit, Size};

use crate::bind::geometric_behaviour;
use crate::image_op::{Edits, Effect, ImageOp};

macro_rules! flips {
    ($($(#[doc = $doc:literal])* $op:ident => $flip:expr;)*) => {$(
        define_op! {
            $(#[doc = $doc])*
            $op() {
                /// The probability of a flip.
                p: f64 = 0.5,
                /// The field to transform (default: the only image).
                field: Option<String> = None,
            }
        }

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

            fn is_deterministic(&self) -> bool {
                self.p == 0.0 || self.p == 1.0
            }

            fn edits(&self, _: Size, rng: &mut Rng) -> Result<Edits, String> {
                Ok(rng.chance(self.p).then_some($flip).into_iter().collect())
            }
        }
    )*};
}

flips! {
    /// Flips an image left to right, at random.
    ///
    /// In Python: `ops.RandomHorizontalFlip()`
    RandomHorizontalFlip => Edit::FlipHorizontal;

    /// Flips an image top to bottom, at random.
    ///
    /// In Python: `ops.RandomVerticalFlip(p=0.5)`
    RandomVerticalFlip => Edit::FlipVertical;
}
