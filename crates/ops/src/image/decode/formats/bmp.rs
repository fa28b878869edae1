//! BMP.

use std::io::Cursor;

use feedline_core::Fault;
use image::codecs::bmp::BmpDecoder;

use super::{DecodeImage, Raster, library_fault, read};
use crate::image::decode::ColorMode;
use crate::image::decode::raster::Colors;

const FILE_HEADER_BYTES: usize = 14;
/// The length of OS/2's header, whose palette has three bytes for a colour.
const CORE_HEADER_BYTES: usize = 12;

pub fn decode(file: &[u8], op: &DecodeImage) -> Result<Raster, Fault> {
    let open = |file| BmpDecoder::new(Cursor::new(file)).map_err(|e| library_fault("BMP", e));
    let renumbered;
    let mut decoder = open(file)?;
    op.leave_to_pillow_if("this kind of BMP", || !is_plain(file))?;
    let palette = decoder.get_palette();
    let mut is_gray = palette.is_some_and(|all| all.iter().all(|[r, g, b]| r == g && g == b));
    if palette.is_some() && op.mode == ColorMode::Index {
        renumbered = with_indices_as_palette(file);
        decoder = open(&renumbered)?;
        is_gray = true;
    }
    let mut raster = read("BMP", decoder, op)?;
    if is_gray {
        raster.select([0])?;
        raster.colors = Colors::Gray;
    }
    // Many writers declare an alpha channel and leave it empty. Viewers take that as opaque.
    if raster.alpha.is_some() && raster.samples.iter().skip(3).step_by(4).all(|&alpha| alpha == 0) {
        raster.alpha = None;
    }
    Ok(raster)
}

fn field(file: &[u8], offset: usize) -> usize {
    let bytes = file.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.map_or(0, |&bytes| u32::from_le_bytes(bytes) as usize)
}

/// Whether it is uncompressed, and not one of the kinds that Pillow reads in its own way.
fn is_plain(file: &[u8]) -> bool {
    let bits = field(file, 28) & 0xffff;
    let compression = field(file, 30);
    let colors = field(file, 46);
    field(file, FILE_HEADER_BYTES) != CORE_HEADER_BYTES
        && compression == 0
        && matches!((bits, colors), (24 | 32, _) | (8, 0 | 3..=256) | (1, 0 | 2))
}

/// The library's own way to give indices is wrong for run lengths and for fewer than 8 bits.
fn with_indices_as_palette(file: &[u8]) -> Vec<u8> {
    let header = field(file, FILE_HEADER_BYTES);
    let entry = if header == CORE_HEADER_BYTES { 3 } else { 4 };
    let pixels = field(file, 10);
    let mut copy = file.to_vec();
    let palette = copy.get_mut(FILE_HEADER_BYTES + header..pixels).unwrap_or_default();
    for (color, index) in palette.chunks_exact_mut(entry).zip(0..=255) {
        color.fill(index);
    }
    copy
}
