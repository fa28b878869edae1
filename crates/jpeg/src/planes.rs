//! Each component's pixels around a region, and libjpeg's chroma upsampling.

use std::ops::Range;

use crate::{Jpeg, Region};

#[derive(Default)]
pub struct Plane {
    pub pixels: Vec<u8>,
    /// The rows and the columns of blocks that it holds.
    pub blocks: [Range<usize>; 2],
    /// The whole component's height and width.
    size: [usize; 2],
}

impl Plane {
    /// Allocates the blocks of the component `number` that `region` needs.
    pub fn cover(&mut self, jpeg: &Jpeg<'_>, number: usize, region: &Region) {
        let sides = [(jpeg.height(), &region.rows), (jpeg.width(), &region.columns)];
        for (axis, (side, wanted)) in sides.into_iter().enumerate() {
            let step = if number == 0 { 1 } else { jpeg.sampling[axis] };
            self.size[axis] = side.div_ceil(step);
            let first = wanted.start.saturating_sub(step - 1) / step;
            let last = ((wanted.end + step - 2) / step).min(self.size[axis] - 1);
            self.blocks[axis] = first / 8..last / 8 + 1;
        }
        let len = 64 * self.blocks[0].len() * self.blocks[1].len();
        self.pixels.resize(len.max(self.pixels.len()), 0);
    }

    #[inline(always)]
    fn stride(&self) -> usize {
        8 * (self.blocks[1].end - self.blocks[1].start)
    }

    /// For the blocks `left + step * n` in `row`: the range of `n` needed, and the first one's
    /// offset.
    pub fn wanted(&self, row: usize, left: usize, step: usize) -> (Range<usize>, usize) {
        let [rows, columns] = &self.blocks;
        if !rows.contains(&row) {
            return (0..0, 0);
        }
        let [first, end] = [columns.start, columns.end].map(|at| (at + step - 1 - left) / step);
        (first..end, (row - rows.start) * self.stride() + left + step * first - columns.start)
    }

    /// `start` is in units of eight pixels.
    #[inline(always)]
    pub fn put(&mut self, start: usize, block: [[u8; 8]; 8]) {
        let stride = self.stride() / 8;
        let eights = self.pixels.as_chunks_mut().0;
        for (row, pixels) in block.into_iter().enumerate() {
            eights[start.wrapping_add(stride.wrapping_mul(row))] = pixels;
        }
    }

    #[inline(always)]
    fn row(&self, row: usize, columns: &Range<usize>) -> &[u8] {
        let start = (row - 8 * self.blocks[0].start) * self.stride() + columns.start
            - 8 * self.blocks[1].start;
        &self.pixels[start..][..columns.len()]
    }

    /// Upsamples one row of a component that has half the width and, if `is_short`, half the
    /// height.
    ///
    /// Along each halved axis, a pixel is 3/4 of the nearest sample and 1/4 of the next.
    #[inline(always)]
    fn upsampled<'a>(
        &self,
        row: usize,
        columns: &Range<usize>,
        is_short: bool,
        scratch: &'a mut UpsamplingScratch,
    ) -> &'a [u8] {
        let UpsamplingScratch { sums, pairs } = scratch;
        let [height, width] = self.size;
        let halved = columns.start / 2..columns.end.div_ceil(2);
        let near = if is_short { row / 2 } else { row };
        pairs.resize(halved.len(), [0; 2]);
        if width <= 2 {
            pairs.iter_mut().zip(self.row(near, &halved)).for_each(|(to, &level)| *to = [level; 2]);
        } else {
            let far = match row % 2 {
                _ if !is_short => near,
                0 => near.saturating_sub(1),
                _ => (near + 1).min(height - 1),
            };
            // At the image's edges, a pixel is its own neighbour. Elsewhere one may just not be needed.
            let known = columns.start.saturating_sub(1) / 2..(columns.end / 2 + 1).min(width);
            let lead = 1 + known.start - halved.start;
            let len = halved.len() + 2;
            sums.resize(len, 0);
            for ((to, &near), &far) in
                sums[lead..].iter_mut().zip(self.row(near, &known)).zip(self.row(far, &known))
            {
                *to = u16::from(near).wrapping_mul(3).wrapping_add(far.into());
            }
            sums[0] = sums[lead];
            sums[len - 1] = sums[lead + known.len() - 1];
            let [for_left, for_right] = if is_short { [8, 7] } else { [4, 8] };
            for (to, ((&left, &middle), &right)) in
                pairs.iter_mut().zip(sums.iter().zip(&sums[1..]).zip(&sums[2..]))
            {
                let mixed = |next: u16, bias| {
                    middle.wrapping_mul(3).wrapping_add(next).wrapping_add(bias) >> 4
                };
                *to = (mixed(left, for_left) | mixed(right, for_right) << 8).to_le_bytes();
            }
        }
        &pairs.as_flattened()[columns.start % 2..]
    }
}

#[derive(Default)]
struct UpsamplingScratch {
    sums: Vec<u16>,
    pairs: Vec<[u8; 2]>,
}

#[inline(always)]
pub fn write(
    jpeg: &Jpeg<'_>,
    planes: &[Plane; 3],
    Region { rows, columns }: &Region,
    output: &mut [[u8; 4]],
    convert: impl Fn([&[u8]; 3], &mut [[u8; 4]]),
) {
    let (mut for_blue, mut for_red) = Default::default();
    for (row, output) in rows.clone().zip(output.chunks_exact_mut(columns.len())) {
        let luma = planes[0].row(row, columns);
        if jpeg.components.len() == 1 {
            output.iter_mut().zip(luma).for_each(|(to, &luma)| {
                *to = ((u32::from(luma) * 0x01_0101) | 255 << 24).to_le_bytes()
            });
            continue;
        }
        let (blue, red) = match jpeg.sampling {
            [_, 1] => (planes[1].row(row, columns), planes[2].row(row, columns)),
            [tall, _] => (
                planes[1].upsampled(row, columns, tall == 2, &mut for_blue),
                planes[2].upsampled(row, columns, tall == 2, &mut for_red),
            ),
        };
        convert([luma, blue, red], output);
    }
}
