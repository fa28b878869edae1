//! The changes that image ops draw, and the trait of those ops.

use feedline_core::seed::Rng;
use smallvec::SmallVec;

use super::boxes::Corners;
use super::geometry::{PIXEL_LIMIT, Rect, Size, Window};
use super::resample::Interpolation;
use super::tone::Tone;
use super::warp::Warp;

/// One change to an image, with all that was random already drawn.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    Crop(Rect),
    Pad(Window),
    Resize(Size, Interpolation),
    Mirror,
    UpsideDown,
    Warp(Warp),
    Tone(Tone),
    /// Empties the boxes whose centres lie outside. No pixel changes.
    Focus(Rect),
}

impl Move {
    /// A plain crop if `window` stays inside an image of `size`, and padding otherwise.
    pub fn cut(window: Window, size: Size) -> Self {
        let inside =
            |start: isize, len, limit| usize::try_from(start).ok().filter(|s| s + len <= limit);
        let top = inside(window.top, window.size.height, size.height);
        match (top, inside(window.left, window.size.width, size.width)) {
            (Some(top), Some(left)) => Move::Crop(Rect { top, left, size: window.size }),
            _ => Move::Pad(window),
        }
    }

    /// The size that an image of `size` has afterwards.
    pub fn size_after(&self, size: Size) -> Size {
        match self {
            Move::Crop(Rect { size, .. })
            | Move::Pad(Window { size, .. })
            | Move::Resize(size, _)
            | Move::Warp(Warp { size, .. }) => *size,
            Move::Mirror | Move::UpsideDown | Move::Tone(_) | Move::Focus(_) => size,
        }
    }
}

pub type Moves = SmallVec<[Move; 2]>;

/// What is known of an op's moves before it draws them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It starts by taking a region, which a decoder can be told.
    Crop,
    /// It reorders pixels, which the last pass does for free.
    Flip,
    /// It needs every pixel, and may change the size.
    Resample,
    /// It needs every pixel, and keeps the size.
    Warp,
    /// It changes pixels where they are.
    Tone,
}

/// An op on uint8 pixels. It decides what changes, and leaves the doing to its chain.
pub trait ImageOp: Send + Sync + 'static {
    fn effect(&self) -> Effect;

    /// The moves for an image of `size`, or why there are none.
    fn draw(&self, size: Size, rng: &mut Rng) -> Result<Moves, String>;

    /// The same, for an op that looks at the image's boxes.
    fn draw_around(&self, size: Size, _boxes: &[Corners], rng: &mut Rng) -> Result<Moves, String> {
        self.draw(size, rng)
    }

    /// Whether its moves depend on the image's boxes.
    fn looks_at_boxes(&self) -> bool {
        false
    }

    /// Whether it draws nothing with its present parameters, although it may with others.
    fn is_certain(&self) -> bool {
        false
    }

    /// The size that every image gets, whatever it had.
    fn fixed_size(&self) -> Option<Size> {
        None
    }

    /// Whether images of one size may come out in several.
    fn draws_size(&self) -> bool {
        false
    }

    /// What it fills in beyond the image: one value, or one for each channel.
    fn fill_values(&self) -> &[u8] {
        &[0]
    }

    /// Whether it works only on grey and RGB.
    fn needs_colors(&self) -> bool {
        self.effect() == Effect::Tone
    }

    /// The channels of its result, if they are always the same.
    fn channels(&self) -> Option<usize> {
        None
    }
}

/// One op's moves, unless the image is empty or would grow beyond reason.
#[inline]
pub fn draw(
    op: &dyn ImageOp,
    size: Size,
    boxes: &[Corners],
    rng: &mut Rng,
) -> Result<Moves, String> {
    if size.pixels() == 0 {
        return Err(format!("the image is {size}"));
    }
    let moves = op.draw_around(size, boxes, rng)?;
    let limit = PIXEL_LIMIT.max(size.pixels());
    match moves.iter().map(|step| step.size_after(size)).find(|after| after.pixels() > limit) {
        Some(after) => {
            Err(format!("the result would be {after}, above the limit of {limit} pixels"))
        }
        None => Ok(moves),
    }
}
