//! WebP.

use std::io::Cursor;

use feedline_core::Fault;
use image::codecs::webp::WebPDecoder;

use super::{library_fault, read};
use crate::config::DecodeConfig;
use crate::raster::Raster;

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    let decoder =
        WebPDecoder::new(Cursor::new(file)).map_err(|error| library_fault("WebP", error))?;
    config.leave_to_pillow_if("an animated WebP", || decoder.has_animation())?;
    config.leave_to_pillow_if("a truncated WebP", || {
        let length = u32::from_le_bytes([file[4], file[5], file[6], file[7]]);
        file.len() - 8 < length as usize
    })?;
    read("WebP", decoder, config)
}
