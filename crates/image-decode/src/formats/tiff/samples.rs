//! Copies the decompressed bytes of a strip or a tile into the image.

use feedline_core::DType;
use feedline_pixels::write::interleave;

use super::layout::{Chunk, Layout, Predictor};
use super::tag;
use crate::directory::Directory;
use crate::raster::{Raster, unpack};

pub fn copy_chunk(decoded: &mut [u8], layout: &Layout, chunk: &Chunk<'_>, raster: &mut Raster) {
    let mut scratch = Vec::new();
    for (y, row) in decoded.chunks_exact_mut(layout.chunk_stride()).enumerate() {
        copy_row(native_row(row, layout, &mut scratch), y, layout, chunk, raster);
    }
}

/// Fills a chunk that the file leaves out with GDAL's value for missing data, if there is one.
pub fn fill_sparse(tags: Directory<'_>, layout: &Layout, chunk: &Chunk<'_>, raster: &mut Raster) {
    let text = tags.bytes(tag::GDAL_NODATA).and_then(|text| str::from_utf8(text).ok());
    let value = text.and_then(|text| text.trim_matches(['\0', ' ']).parse().ok());
    if let Some(sample) = value.and_then(|value| layout.dtype.element(value)) {
        let row = sample.repeat(chunk.rect.size.width * layout.chunk_channels());
        (0..chunk.rect.size.height).for_each(|y| copy_row(&row, y, layout, chunk, raster));
    }
}

/// The samples of `row`, in whole bytes and in this machine's byte order.
fn native_row<'a>(row: &'a mut [u8], layout: &Layout, scratch: &'a mut Vec<u8>) -> &'a [u8] {
    let size = layout.dtype.size();
    let step = layout.chunk_channels();
    scratch.clear();
    if layout.bits != 8 * size {
        let values = unpack(row, layout.bits);
        match layout.dtype {
            DType::U8 => scratch.extend(values.map(|value| value as u8)),
            _ => scratch.extend(values.flat_map(u16::to_ne_bytes)),
        }
        return scratch;
    }
    let mut is_big_endian = layout.is_big_endian;
    if layout.predictor == Predictor::FloatingPoint {
        accumulate(row, step, |a, b| [a[0].wrapping_add(b[0])]);
        scratch.extend_from_slice(row);
        for (byte, plane) in scratch.chunks_exact(row.len() / size).enumerate() {
            row.chunks_exact_mut(size).zip(plane).for_each(|(sample, &from)| sample[byte] = from);
        }
        is_big_endian = true;
    }
    if size > 1 && is_big_endian != cfg!(target_endian = "big") {
        row.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    macro_rules! accumulate_as {
        ($integer:ty) => {
            accumulate(row, step, |a, b| {
                <$integer>::from_ne_bytes(a)
                    .wrapping_add(<$integer>::from_ne_bytes(b))
                    .to_ne_bytes()
            })
        };
    }
    match size {
        _ if layout.predictor != Predictor::Horizontal => {}
        1 => accumulate_as!(u8),
        2 => accumulate_as!(u16),
        4 => accumulate_as!(u32),
        _ => accumulate_as!(u64),
    }
    row
}

/// Undoes a predictor: adds to each value the one `step` positions before it.
fn accumulate<const N: usize>(
    row: &mut [u8],
    step: usize,
    add: impl Fn([u8; N], [u8; N]) -> [u8; N],
) {
    let values = row.as_chunks_mut().0;
    for at in step..values.len() {
        values[at] = add(values[at], values[at - step]);
    }
}

fn copy_row(row: &[u8], y: usize, layout: &Layout, chunk: &Chunk<'_>, raster: &mut Raster) {
    let pixel_bytes = layout.channels * layout.dtype.size();
    let start = (chunk.rect.top + y) * layout.size.width + chunk.rect.left;
    let output = &mut raster.samples[start * pixel_bytes..][..chunk.rect.size.width * pixel_bytes];
    if !layout.is_planar {
        return output.copy_from_slice(&row[..output.len()]);
    }
    interleave(row, layout.dtype.size(), chunk.first_channel, layout.channels, output);
}
