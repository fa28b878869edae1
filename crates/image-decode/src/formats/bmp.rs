//! BMP.

use std::io::Cursor;

use feedline_core::Fault;
use image::codecs::bmp::BmpDecoder;

use super::{library_fault, read};
use crate::config::{ColorMode, DecodeConfig};
use crate::raster::{Colors, Raster};

const FILE_HEADER_BYTES: usize = 14;
/// The length of the OS/2 header, whose palette has three bytes per colour.
const CORE_HEADER_BYTES: usize = 12;

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    let open = |file| BmpDecoder::new(Cursor::new(file)).map_err(|e| library_fault("BMP", e));
    let renumbered;
    let mut decoder = open(file)?;
    config.leave_to_pillow_if("this kind of BMP", || !is_plain(file))?;
    let palette = decoder.get_palette();
    let mut is_gray = palette.is_some_and(|all| all.iter().all(|[r, g, b]| r == g && g == b));
    if palette.is_some() && config.mode == ColorMode::Index {
        renumbered = with_indices_as_palette(file);
        decoder = open(&renumbered)?;
        is_gray = true;
    }
    let mut raster = read("BMP", decoder, config)?;
    if is_gray {
        raster.select([0])?;
        raster.colors = Colors::Gray;
    }
    // Many writers declare an alpha channel and leave it zero. Viewers treat that as opaque.
    if raster.alpha.is_some() && raster.samples.iter().skip(3).step_by(4).all(|&alpha| alpha == 0) {
        raster.alpha = None;
    }
    Ok(raster)
}

fn field(file: &[u8], offset: usize) -> usize {
    let bytes = file.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.map_or(0, |&bytes| u32::from_le_bytes(bytes) as usize)
}

/// Whether the file is uncompressed, and not a variant that Pillow decodes differently.
fn is_plain(file: &[u8]) -> bool {
    let bits = field(file, 28) & 0xffff;
    let compression = field(file, 30);
    let colors = field(file, 46);
    field(file, FILE_HEADER_BYTES) != CORE_HEADER_BYTES
        && compression == 0
        && matches!((bits, colors), (24 | 32, _) | (8, 0 | 3..=256) | (1, 0 | 2))
}

/// The library's own indexed output is wrong for RLE and for fewer than 8 bits.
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
