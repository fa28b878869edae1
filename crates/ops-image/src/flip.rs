//! The flips.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, Size};

use crate::bind::define_image_op;
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

macro_rules! flips {
    ($($(#[doc = $doc:literal])* $op:ident => $flip:expr;)*) => {$(
        define_image_op! {
            $(#[doc = $doc])*
            $op() {
                /// The probability of a flip.
                p: f64 = 0.5,
            }
            random = true
        }

        impl ImageOp for $op {
            fn check(&self) -> Result<()> {
                check_probability("p", self.p)
            }

            fn properties(&self) -> Properties {
                Properties { is_deterministic: self.p == 0.0 || self.p == 1.0, ..Properties::of(Effect::Flip) }
            }

            fn edits(&self, _: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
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
