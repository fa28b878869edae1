//! The trait of ops that only choose edits, and leave applying them to a chain.

use feedline_core::seed::Rng;
use feedline_pixels::{Edit, MAX_PIXELS, Size};
use smallvec::SmallVec;

use crate::boxes::Corners;

pub type Edits = SmallVec<[Edit; 2]>;

/// What is known about an op's edits before they are chosen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It starts with a crop, which can be pushed down into the decoder.
    Crop,
    /// It only flips, which the final pass does for free.
    Flip,
    /// It needs every pixel, and may change the size.
    Resample,
    /// It needs every pixel, and keeps the size.
    Warp,
    /// It changes values, and moves no pixel.
    Color,
}

/// An op on pixels. It only chooses edits; its chain applies them.
pub trait ImageOp: Send + Sync + 'static {
    fn effect(&self) -> Effect;

    /// Chooses the edits for an image of `size`, or returns the reason why it cannot.
    fn edits(&self, size: Size, rng: &mut Rng) -> Result<Edits, String>;

    /// Like [`Self::edits`], for an op that depends on the image's boxes.
    fn edits_with_boxes(
        &self,
        size: Size,
        _boxes: &[Corners],
        rng: &mut Rng,
    ) -> Result<Edits, String> {
        self.edits(size, rng)
    }

    /// Whether its edits depend on the image's boxes.
    fn reads_boxes(&self) -> bool {
        false
    }

    /// Whether a random op is deterministic with its current parameters.
    fn is_deterministic(&self) -> bool {
        false
    }

    /// The output size, if it is the same for every input.
    fn fixed_size(&self) -> Option<Size> {
        None
    }

    /// Whether inputs of one size may give outputs of different sizes.
    fn has_random_size(&self) -> bool {
        false
    }

    /// The padding: one value, or one per channel.
    fn fill_values(&self) -> &[u8] {
        &[0]
    }

    /// Whether it works only on grey and RGB.
    fn needs_colors(&self) -> bool {
        self.effect() == Effect::Color
    }

    /// The number of output channels, if it is fixed.
    fn channels(&self) -> Option<usize> {
        None
    }
}

/// One op's edits. Fails if the image is empty or would become too large.
#[inline]
pub fn checked_edits(
    op: &dyn ImageOp,
    size: Size,
    boxes: &[Corners],
    rng: &mut Rng,
) -> Result<Edits, String> {
    if size.pixels() == 0 {
        return Err(format!("the image is {size}"));
    }
    let edits = op.edits_with_boxes(size, boxes, rng)?;
    let limit = MAX_PIXELS.max(size.pixels());
    match edits.iter().map(|edit| edit.size_after(size)).find(|after| after.pixels() > limit) {
        Some(after) => {
            Err(format!("the result would be {after}, above the limit of {limit} pixels"))
        }
        None => Ok(edits),
    }
}
