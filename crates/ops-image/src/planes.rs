//! Locates pixels in an image or a clip of any dtype and layout.

use std::ops::Range;

use feedline_core::DType;
use feedline_pixels::{Rect, Size};

/// An array viewed as planes of equal size, whose pixels have `depth` elements.
#[derive(Clone, Copy)]
pub struct Planes {
    count: usize,
    pub size: Size,
    pub depth: usize,
    pub channels: usize,
}

/// Whether an array that ends in these three axes is height × width × channels, and not channels first.
pub fn are_channels_last(dtype: DType, height: usize, width: usize, channels: usize) -> bool {
    match channels {
        0 => false,
        1..=4 => dtype == DType::U8 || height > 4,
        _ => channels < height && channels < width,
    }
}

impl Planes {
    pub fn of(dtype: DType, shape: &[usize]) -> Option<Self> {
        let (leading, height, width, depth, channels) = match *shape {
            [height, width] => (0, height, width, 1, 1),
            [.., height, width, depth] if are_channels_last(dtype, height, width, depth) => {
                (shape.len() - 3, height, width, depth, depth)
            }
            [.., channels, height, width] => (shape.len() - 2, height, width, 1, channels),
            _ => return None,
        };
        Some(Self {
            count: shape[..leading].iter().product(),
            size: Size { height, width },
            depth,
            channels,
        })
    }

    /// The element range of each row of `part` in each plane, with its first element's channel.
    pub fn runs(self, part: Rect) -> impl Iterator<Item = (usize, Range<usize>)> {
        (0..self.count).flat_map(move |plane| {
            (part.top..part.top + part.size.height).map(move |y| {
                let start =
                    ((plane * self.size.height + y) * self.size.width + part.left) * self.depth;
                let channel = if self.depth == 1 { plane % self.channels } else { 0 };
                (channel, start..start + part.size.width * self.depth)
            })
        })
    }
}
