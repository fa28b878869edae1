//! Sizes and regions.

use std::fmt;

use feedline_core::{Result, ensure};
use feedline_op_kit::OneOrMany;

/// Pillow's limit on an image's size, so that we open everything that Pillow opens.
pub const MAX_PIXELS: u64 = 178_956_970;

/// The size of an image or a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    /// In pixels.
    pub height: usize,
    /// In pixels.
    pub width: usize,
}

impl Size {
    /// The area.
    #[inline]
    pub fn pixels(self) -> u64 {
        (self.height as u64).saturating_mul(self.width as u64)
    }

    /// Reads a `size` parameter that has passed [`Size::check`]: one side, or height and width.
    #[inline]
    pub fn of(param: &OneOrMany<u32>) -> Self {
        let [height, width] = param.cycled().map(|side| side as usize);
        Self { height, width }
    }

    /// Checks a `size` parameter.
    pub fn check(param: &OneOrMany<u32>) -> Result<()> {
        let sides = param.as_slice();
        ensure(matches!(sides.len(), 1 | 2) && !sides.contains(&0), || {
            format!("size must be a positive integer or (height, width), not {sides:?}")
        })?;
        ensure(Self::of(param).pixels() <= MAX_PIXELS, || {
            format!("size {sides:?} is above the limit of {MAX_PIXELS} pixels")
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
    /// The first row.
    pub top: usize,
    /// The first column.
    pub left: usize,
    /// Its size.
    pub size: Size,
}

impl Rect {
    /// All of an image of `size`.
    #[inline]
    pub fn whole(size: Size) -> Self {
        Self { top: 0, left: 0, size }
    }
}
