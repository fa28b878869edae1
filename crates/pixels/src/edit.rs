//! The primitive operations that image ops are made of.

use crate::color::ColorEdit;
use crate::geometry::{Rect, Size};
use crate::pad::PadRegion;
use crate::pixmap::Viewport;
use crate::resample::Interpolation;
use crate::warp::Warp;

/// One operation on an image, with its random parameters already chosen.
#[derive(Clone, Copy, Debug)]
pub enum Edit {
    /// Keeps a region inside the image.
    Crop(Rect),
    /// Keeps a region that extends past the image.
    Pad(PadRegion),
    /// Resizes with antialiasing.
    Resize(Size, Interpolation),
    /// Swaps left and right.
    FlipHorizontal,
    /// Swaps top and bottom.
    FlipVertical,
    /// Applies an affine map.
    Warp(Warp),
    /// Changes values.
    Color(ColorEdit),
    /// Zeroes the boxes whose centers lie outside the region. No pixel changes.
    KeepBoxesIn(Rect),
}

impl Edit {
    /// A plain crop if `region` is inside an image of `size`, and padding otherwise.
    #[inline]
    pub fn cut(region: PadRegion, size: Size) -> Self {
        let inside =
            |start: isize, len, limit| usize::try_from(start).ok().filter(|s| s + len <= limit);
        let top = inside(region.top, region.size.height, size.height);
        match (top, inside(region.left, region.size.width, size.width)) {
            (Some(top), Some(left)) => Edit::Crop(Rect { top, left, size: region.size }),
            _ => Edit::Pad(region),
        }
    }

    /// The size that an image of `size` has afterwards.
    #[inline]
    pub fn size_after(&self, size: Size) -> Size {
        match self {
            Edit::Crop(Rect { size, .. })
            | Edit::Pad(PadRegion { size, .. })
            | Edit::Resize(size, _)
            | Edit::Warp(Warp { size, .. }) => *size,
            Edit::FlipHorizontal | Edit::FlipVertical | Edit::Color(_) | Edit::KeepBoxesIn(_) => {
                size
            }
        }
    }
}

/// Records `edit` in the view if it needs no pixels, and returns whether it did.
#[inline]
pub fn defer(view: &mut Viewport, edit: &Edit) -> bool {
    match edit {
        Edit::Crop(part) => view.crop(*part),
        Edit::FlipHorizontal => view.mirrored ^= true,
        Edit::FlipVertical => view.upside_down ^= true,
        Edit::KeepBoxesIn(_) => {}
        Edit::Resize(size, _) => return *size == view.rect.size,
        Edit::Pad(_) | Edit::Warp(_) | Edit::Color(_) => return false,
    }
    true
}
