//! Sizes, regions, and the moves that geometric ops draw.

use std::fmt;

use feedline_core::Result;
use feedline_core::seed::Rng;
use smallvec::SmallVec;

use super::pad::Border;
use crate::OneOrMany;
use crate::define::ensure;

/// The size above which Pillow refuses an image, so that all it opens is open to us too.
pub const PIXEL_LIMIT: u64 = 178_956_970;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn pixels(self) -> u64 {
        (self.height as u64).saturating_mul(self.width as u64)
    }

    /// A `size` parameter that has passed [`Size::check`]: a side, or a height and a width.
    pub fn of(param: &OneOrMany<u32>) -> Self {
        let [height, width] = param.cycled().map(|side| side as usize);
        Self { height, width }
    }

    pub fn check(param: &OneOrMany<u32>) -> Result<()> {
        let sides = param.as_slice();
        ensure(matches!(sides.len(), 1 | 2) && !sides.contains(&0), || {
            format!("size must be a positive integer or (height, width), not {sides:?}")
        })?;
        ensure(Self::of(param).pixels() <= PIXEL_LIMIT, || {
            format!("size {sides:?} is above the limit of {PIXEL_LIMIT} pixels")
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} high and {} wide", self.height, self.width)
    }
}

/// A region that lies inside an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    pub top: usize,
    pub left: usize,
    pub size: Size,
}

impl Rect {
    pub fn whole(size: Size) -> Self {
        Self { top: 0, left: 0, size }
    }
}

/// A region that may reach beyond an image.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub top: isize,
    pub left: isize,
    pub size: Size,
    pub border: Border,
}

/// One change to an image, with all that was random already drawn.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    Crop(Rect),
    Pad(Window),
    Resize(Size),
    Mirror,
    UpsideDown,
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
            Move::Crop(Rect { size, .. }) | Move::Pad(Window { size, .. }) | Move::Resize(size) => {
                *size
            }
            Move::Mirror | Move::UpsideDown => size,
        }
    }
}

pub type Moves = SmallVec<[Move; 2]>;

/// What a chain can make of an op without touching pixels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// It starts by taking a region, which a decoder can be told.
    Crop,
    /// It reorders pixels, which the last pass does for free.
    Flip,
    /// It needs every pixel.
    Resample,
}

/// An op that moves pixels. It decides how, and leaves the doing to its chain.
pub trait Geometry: Send + Sync + 'static {
    fn effect(&self) -> Effect;

    /// The moves for an image of `size`, or why there are none.
    fn draw(&self, size: Size, rng: &mut Rng) -> Result<Moves, String>;

    /// The size that every image gets, whatever it had.
    fn fixed_size(&self) -> Option<Size> {
        None
    }
}
