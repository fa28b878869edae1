//! WebP.

use std::io::Cursor;

use feedline_core::Fault;
use image::codecs::webp::WebPDecoder;

use super::{DecodeImage, Raster, library_fault, read};

pub fn decode(file: &[u8], op: &DecodeImage) -> Result<Raster, Fault> {
    let decoder =
        WebPDecoder::new(Cursor::new(file)).map_err(|error| library_fault("WebP", error))?;
    op.leave_to_pillow_if("an animated WebP", || decoder.has_animation())?;
    op.leave_to_pillow_if("a WebP that is cut short", || {
        let length = u32::from_le_bytes([file[4], file[5], file[6], file[7]]);
        file.len() - 8 < length as usize
    })?;
    read("WebP", decoder, op)
}
