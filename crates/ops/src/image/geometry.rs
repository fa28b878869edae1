//! Sizes and regions.

use std::fmt;

use feedline_core::Result;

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
