//! Crops a region that extends past the image, with padding.

use feedline_core::{Fault, Scratch};
use feedline_op_kit::reflect;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::geometry::Size;
use crate::pixmap::Pixmap;
use crate::write;

/// How to pad an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PaddingMode {
    /// One value.
    #[default]
    Constant,
    /// The edge pixel, repeated.
    Edge,
    /// The image mirrored, without its edge pixel.
    Reflect,
    /// The image mirrored, with its edge pixel.
    Symmetric,
}

/// What lies outside an image.
#[derive(Clone, Copy, Debug, Default)]
pub struct Border {
    /// The kind of padding.
    pub mode: PaddingMode,
    /// The constant for each channel.
    pub fill: [u8; 4],
    /// The constant for masks.
    pub mask_fill: u8,
}

/// A region that may extend past an image, and how to pad it.
#[derive(Clone, Copy, Debug)]
pub struct PadRegion {
    /// The first row, which may be negative.
    pub top: isize,
    /// The first column, which may be negative.
    pub left: isize,
    /// Its size.
    pub size: Size,
    /// The padding.
    pub border: Border,
}

impl Border {
    /// The index in `0..len` that supplies the pixel at `at`, or `None` for the fill value.
    #[inline]
    pub fn source(self, at: isize, len: usize) -> Option<usize> {
        let last = len as isize - 1;
        match self.mode {
            _ if (0..=last).contains(&at) => Some(at as usize),
            PaddingMode::Constant => None,
            PaddingMode::Edge => Some(at.clamp(0, last) as usize),
            PaddingMode::Reflect => Some(reflect(at, len)),
            PaddingMode::Symmetric => {
                let phase = at.rem_euclid((2 * last + 2).max(1));
                Some(phase.min(2 * last + 1 - phase) as usize)
            }
        }
    }
}

/// Copies `region` of the visible image. Only the region is padded, never the whole image.
pub fn apply<'a>(
    pixmap: Pixmap<'a>,
    region: &PadRegion,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let pixmap = write::materialize_flips(pixmap, scratch)?;
    let mut buffer = scratch.take(region.size.pixels() as usize * pixmap.format.step)?;
    let copy = [copy::<1>, copy::<2>, copy::<3>, copy::<4>][pixmap.format.step - 1];
    copy(&pixmap, region, &mut buffer);
    Ok(pixmap.redrawn(buffer, region.size, scratch))
}

fn copy<const STEP: usize>(pixmap: &Pixmap<'_>, region: &PadRegion, output: &mut [u8]) {
    let image = pixmap.size();
    let border = region.border;
    let fill: [u8; STEP] = std::array::from_fn(|channel| border.fill[channel]);
    let width = region.size.width;
    let column = |x: isize| (x - region.left).clamp(0, width as isize) as usize;
    let inside = column(0)..column(image.width as isize);
    for (y, output) in (region.top..).zip(output.as_chunks_mut::<STEP>().0.chunks_exact_mut(width))
    {
        let Some(y) = border.source(y, image.height) else {
            output.fill(fill);
            continue;
        };
        let row = pixmap.row(y).as_chunks::<STEP>().0;
        if !inside.is_empty() {
            output[inside.clone()]
                .copy_from_slice(&row[region.left.max(0) as usize..][..inside.len()]);
        }
        for x in (0..inside.start).chain(inside.end..width) {
            output[x] =
                border.source(region.left + x as isize, image.width).map_or(fill, |x| row[x]);
        }
    }
}
