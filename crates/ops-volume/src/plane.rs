//! Copying a window out of one plane of a volume.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use feedline_op_kit::vectorised;
use feedline_sys::prefetch;

/// How many rows ahead to prefetch. The gaps between rows defeat the hardware prefetcher.
const LOOKAHEAD: usize = 6;

pub struct Plane<'a> {
    /// Starts at the window's first voxel.
    pub input: &'a [u8],
    pub element_size: usize,
    /// The row stride and the window's width, in voxels.
    pub stride: usize,
    pub width: usize,
    pub upside_down: bool,
    pub mirrored: bool,
}

impl Plane<'_> {
    pub fn copy(&self, output: &mut [u8]) {
        vectorised!(|| match self.element_size {
            1 => self.copy_as::<u8>(output),
            2 => self.copy_as::<u16>(output),
            4 => self.copy_as::<u32>(output),
            _ => self.copy_as::<u64>(output),
        });
    }

    /// The output is written forwards whatever the flips, so that it needs no prefetching.
    #[inline(always)]
    fn copy_as<T: Pod>(&self, output: &mut [u8]) {
        let input: &[T] = cast_slice(self.input);
        let output: &mut [T] = cast_slice_mut(output);
        let height = output.len() / self.width;
        let source = |row: usize| {
            let row = if self.upside_down { height - 1 - row } else { row };
            &input[row * self.stride..][..self.width]
        };
        (0..LOOKAHEAD.min(height)).for_each(|row| prefetch(cast_slice(source(row))));
        for (row, to) in output.chunks_exact_mut(self.width).enumerate() {
            if row + LOOKAHEAD < height {
                prefetch(cast_slice(source(row + LOOKAHEAD)));
            }
            if self.mirrored {
                to.iter_mut().zip(source(row).iter().rev()).for_each(|(to, from)| *to = *from);
            } else {
                to.copy_from_slice(source(row));
            }
        }
    }
}
