//! The two passes of a resize. The horizontal one transposes a band of rows, and blends its columns
//! as the vertical one blends rows.

use std::array::from_fn;

use feedline_core::{Fault, Scratch};

use super::kernels::{Kernel, Rows, VECTOR_BYTES};
use super::weights::Axis;
use crate::geometry::Size;
use crate::pixmap::{PixelFormat, Pixmap};
use crate::write::{repack, transpose};

const BAND_ROWS: usize = VECTOR_BYTES / 4;

type Pixel = [u8; 4];
/// One column of a band, in groups of four rows.
type Column = [[Pixel; 4]; BAND_ROWS / 4];

/// Changes the height of the visible pixels, which must have no pending flips.
pub fn vertical<'a, K: Kernel>(
    pixmap: Pixmap<'a>,
    axis: &Axis,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    if axis.is_identity() {
        return Ok(pixmap);
    }
    let Pixmap { stored, format, view, .. } = pixmap;
    let size = Size { height: axis.kept.len(), ..pixmap.size() };
    let len = size.width * format.step;
    let mut buffer = scratch.take(size.height * len)?;
    let weights = axis.weights(K::round);
    let is_padded = format == PixelFormat::PADDED_RGB;
    if len >= VECTOR_BYTES {
        let stride = stored.width * format.step;
        let bytes = &pixmap.bytes()[view.rect.top * stride + view.rect.left * format.step..];
        K::convolve(Rows { bytes, stride, len }, &weights, is_padded, &mut buffer);
    } else {
        let mut input = vec![[0; VECTOR_BYTES]; view.rect.size.height];
        input.iter_mut().zip(0..).for_each(|(row, y)| row[..len].copy_from_slice(pixmap.row(y)));
        let mut output = vec![[0; VECTOR_BYTES]; size.height];
        K::convolve(vectors(input.as_flattened()), &weights, is_padded, output.as_flattened_mut());
        buffer.chunks_mut(len).zip(output).for_each(|(to, row)| to.copy_from_slice(&row[..len]));
    }
    Ok(pixmap.redrawn(buffer, size, scratch))
}

/// Changes the width of the visible pixels, which must have no pending flips. RGB becomes padded.
pub fn horizontal<'a, K: Kernel>(
    mut pixmap: Pixmap<'a>,
    axis: &Axis,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    if axis.is_identity() {
        return Ok(pixmap);
    }
    let channels = pixmap.format.channels;
    if pixmap.format.step < 4 {
        pixmap = repack(pixmap, PixelFormat { channels, step: 4 }, scratch)?;
    }
    let Size { height, width } = pixmap.size();
    let size = Size { height, width: axis.kept.len() };
    let mut buffer = scratch.take(size.pixels() as usize * size_of::<Pixel>())?;
    let mut band = scratch.take((width + size.width) * VECTOR_BYTES)?;
    let (columns, blended) = band.split_at_mut(width * VECTOR_BYTES);
    let weights = axis.weights(K::round);
    let bands = buffer.as_chunks_mut().0.chunks_mut(BAND_ROWS * size.width);
    for (output, top) in bands.zip((0..).step_by(BAND_ROWS)) {
        let row = |n: usize| pixmap.row((top + n).min(height - 1)).as_chunks().0;
        into_columns(from_fn(row), bytemuck::cast_slice_mut(columns));
        K::convolve(vectors(columns), &weights, channels < 4, blended);
        into_rows(bytemuck::cast_slice(blended), output);
    }
    scratch.give(band);
    let pixmap = pixmap.redrawn(buffer, size, scratch);
    if channels < 3 { repack(pixmap, PixelFormat::packed(channels), scratch) } else { Ok(pixmap) }
}

fn vectors(bytes: &[u8]) -> Rows<'_> {
    Rows { bytes, stride: VECTOR_BYTES, len: VECTOR_BYTES }
}

fn into_columns(rows: [&[Pixel]; BAND_ROWS], columns: &mut [Column]) {
    let (blocks, rest) = columns.as_chunks_mut::<4>();
    for (group, [a, b, c, d]) in rows.as_chunks().0.iter().enumerate() {
        let upper = a.as_chunks().0.iter().zip(b.as_chunks().0);
        let lower = c.as_chunks().0.iter().zip(d.as_chunks().0);
        for ([e, f, g, h], ((a, b), (c, d))) in blocks.iter_mut().zip(upper.zip(lower)) {
            [e[group], f[group], g[group], h[group]] = transpose([*a, *b, *c, *d]);
        }
    }
    for (column, x) in rest.iter_mut().zip(4 * blocks.len()..) {
        *column = bytemuck::cast(rows.map(|row| row[x]));
    }
}

/// `output` may have fewer rows than a band.
fn into_rows(columns: &[Column], output: &mut [Pixel]) {
    let width = columns.len();
    for (group, rows) in (0..BAND_ROWS / 4).zip(output.chunks_mut(4 * width)) {
        let mut done = 0;
        if let Ok([a, b, c, d]) = rows.get_disjoint_mut(from_fn(|n| n * width..(n + 1) * width)) {
            let upper = a.as_chunks_mut().0.iter_mut().zip(b.as_chunks_mut().0);
            let lower = c.as_chunks_mut().0.iter_mut().zip(d.as_chunks_mut().0);
            let blocks = columns.as_chunks().0.iter();
            for ([e, f, g, h], ((a, b), (c, d))) in blocks.zip(upper.zip(lower)) {
                [*a, *b, *c, *d] = transpose([e[group], f[group], g[group], h[group]]);
            }
            done = width / 4 * 4;
        }
        for (n, row) in rows.chunks_exact_mut(width).enumerate() {
            let rest = row[done..].iter_mut().zip(&columns[done..]);
            rest.for_each(|(to, column)| *to = column[group][n]);
        }
    }
}
