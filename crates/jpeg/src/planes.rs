//! Each component's pixels around a region, libjpeg's chroma upsampling, and reduction.

use std::ops::Range;

use crate::{Jpeg, Region};

#[derive(Default)]
pub struct Plane {
    pub pixels: Vec<u8>,
    /// The rows and the columns of blocks that it holds.
    pub blocks: [Range<usize>; 2],
    /// The whole component's height and width.
    size: [usize; 2],
    /// Whether each block is averaged into one pixel.
    pub needs_only_dc: bool,
}

impl Plane {
    /// Allocates the blocks of the component `number` that `region` needs.
    pub fn cover(&mut self, jpeg: &Jpeg<'_>, number: usize, region: &Region) {
        self.needs_only_dc = jpeg.reduction == 8 && jpeg.subsampling(number) == [1, 1];
        for (axis, wanted) in [&region.rows, &region.columns].into_iter().enumerate() {
            let wanted = wanted.start * jpeg.reduction..wanted.end * jpeg.reduction;
            let step = jpeg.subsampling(number)[axis];
            self.size[axis] = jpeg.size[axis].div_ceil(step);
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
        scratch: &'a mut RowScratch,
    ) -> &'a [u8] {
        let RowScratch { sums, pairs } = scratch;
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

    /// One row of the means of `tall` × `wide` pixels. `row` and `columns` count those.
    #[inline(always)]
    fn reduced<'a>(
        &self,
        row: usize,
        columns: &Range<usize>,
        [tall, wide]: [usize; 2],
        RowScratch { sums, pairs }: &'a mut RowScratch,
    ) -> &'a [u8] {
        #[inline(always)]
        fn divide<const WIDE: usize>(sums: &[u16], count: usize, means: &mut [u8]) {
            for (mean, sums) in means.iter_mut().zip(sums.as_chunks::<WIDE>().0) {
                let total =
                    sums.iter().fold(count as u16 / 2, |total, &sum| total.wrapping_add(sum));
                *mean = total.wrapping_shr(count.trailing_zeros()) as u8;
            }
        }
        sums.clear();
        sums.resize(columns.len() * wide, 0);
        for row in row * tall..(row + 1) * tall {
            let levels = self.row(row, &(columns.start * wide..columns.end * wide));
            sums.iter_mut()
                .zip(levels)
                .for_each(|(sum, &level)| *sum = sum.wrapping_add(level.into()));
        }
        pairs.resize(columns.len().div_ceil(2), [0; 2]);
        let means = pairs.as_flattened_mut();
        match wide {
            1 => divide::<1>(sums, tall, means),
            2 => divide::<2>(sums, 2 * tall, means),
            4 => divide::<4>(sums, 4 * tall, means),
            _ => divide::<8>(sums, 8 * tall, means),
        }
        means
    }
}

#[derive(Default)]
struct RowScratch {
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
    let [for_luma, for_blue, for_red] = &mut <[RowScratch; 3]>::default();
    let reduction = jpeg.reduction;
    for (row, output) in rows.clone().zip(output.chunks_exact_mut(columns.len())) {
        let luma = match reduction {
            1 => planes[0].row(row, columns),
            _ => planes[0].reduced(row, columns, [reduction; 2], for_luma),
        };
        if jpeg.channels() == 1 {
            output.iter_mut().zip(luma).for_each(|(to, &luma)| {
                *to = ((u32::from(luma) * 0x01_0101) | 255 << 24).to_le_bytes()
            });
            continue;
        }
        let (blue, red) = match jpeg.sampling {
            [tall, wide] if reduction > 1 => (
                planes[1].reduced(row, columns, [reduction / tall, reduction / wide], for_blue),
                planes[2].reduced(row, columns, [reduction / tall, reduction / wide], for_red),
            ),
            [_, 1] => (planes[1].row(row, columns), planes[2].row(row, columns)),
            [tall, _] => (
                planes[1].upsampled(row, columns, tall == 2, for_blue),
                planes[2].upsampled(row, columns, tall == 2, for_red),
            ),
        };
        convert([luma, blue, red], output);
    }
}
