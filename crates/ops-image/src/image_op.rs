//! The trait of ops that only choose edits, and leave applying them to a chain.

use feedline_op_kit::prelude::*;
use feedline_pixels::{Edit, MAX_PIXELS, Size};
use smallvec::SmallVec;

pub use crate::boxes::Corners;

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

/// What a chain must know of an op before it sees an image.
pub struct Properties {
    pub effect: Effect,
    /// Whether its edits depend on the image's boxes.
    pub reads_boxes: bool,
    /// Whether a random op is deterministic with its current parameters.
    pub is_deterministic: bool,
    /// The output size, if it is the same for every input.
    pub fixed_size: Option<Size>,
    /// Whether inputs of one size may give outputs of different sizes.
    pub has_random_size: bool,
    /// The padding: one value, or one per channel.
    pub fill: OneOrMany<u8>,
    /// Whether it works only on grey and RGB.
    pub needs_colors: bool,
    /// The number of output channels, if it is fixed.
    pub channels: Option<usize>,
}

impl Properties {
    /// The usual properties of an op with this effect.
    pub fn of(effect: Effect) -> Self {
        Self {
            effect,
            reads_boxes: false,
            is_deterministic: false,
            fixed_size: None,
            has_random_size: false,
            fill: 0.into(),
            needs_colors: effect == Effect::Color,
            channels: None,
        }
    }
}

/// An op on pixels. It only chooses edits; its chain applies them.
pub trait ImageOp: Send + Sync + 'static {
    /// Checks the parameters, other than the fill values.
    fn check(&self) -> Result<()>;

    fn properties(&self) -> Properties;

    /// Chooses the edits for an image of `size` with `boxes`, or returns the reason why it cannot.
    fn edits(&self, size: Size, boxes: &[Corners], rng: &mut Rng) -> Result<Edits, String>;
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
    let edits = op.edits(size, boxes, rng)?;
    let limit = MAX_PIXELS.max(size.pixels());
    match edits.iter().map(|edit| edit.size_after(size)).find(|after| after.pixels() > limit) {
        Some(after) => {
            Err(format!("the result would be {after}, above the limit of {limit} pixels"))
        }
        None => Ok(edits),
    }
}
