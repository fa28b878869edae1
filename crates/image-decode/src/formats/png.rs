//! PNG.

use std::io::Cursor;

use feedline_core::{DType, Fault};
use feedline_pixels::Size;
use png::{DecodeOptions, Decoder, Limits, Transformations};

use super::damaged;
use crate::config::{ColorMode, DecodeConfig};
use crate::metadata;
use crate::raster::{Raster, from_big_endian, unpack};

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    config
        .leave_to_pillow_if("a PNG with so much metadata", || metadata::exceeds_png_limit(file))?;
    let fault = |error| damaged("PNG", error);
    let mut options = DecodeOptions::default();
    options.set_ignore_text_chunk(true);
    options.set_ignore_iccp_chunk(true);
    options.set_skip_ancillary_crc_failures(config.mode != ColorMode::Pillow);
    let mut decoder = Decoder::new_with_options(Cursor::new(file), options);
    decoder.set_limits(Limits { bytes: config.max_bytes().try_into().unwrap_or(usize::MAX) });
    let header = decoder.read_header_info().map_err(fault)?;
    let size = Size { height: header.height as usize, width: header.width as usize };
    let is_gray = header.color_type == png::ColorType::Grayscale;
    config.check_size(size)?;
    // Pillow clips 16-bit grey, also where one level is transparent.
    let is_clipped = config.mode == ColorMode::Pillow && is_gray;
    if config.mode != ColorMode::Index && !is_clipped {
        decoder.set_transformations(Transformations::EXPAND);
    }
    let mut reader = decoder.read_info().map_err(fault)?;
    let (colors, depth) = reader.output_color_type();
    let bits = depth as usize;
    let dtype = if bits > 8 { DType::U16 } else { DType::U8 };
    let mut raster = Raster::new(size, colors.samples(), dtype, config)?;
    raster.bits = bits;
    let stride = reader.next_frame(&mut raster.samples).map_err(fault)?.line_size;
    if bits > 8 {
        from_big_endian(&mut raster.samples);
    } else if bits < 8 {
        let packed = raster.samples[..stride * size.height].to_vec();
        for (row, packed) in raster.samples.chunks_mut(size.width).zip(packed.chunks(stride)) {
            row.iter_mut().zip(unpack(packed, bits)).for_each(|(to, value)| *to = value as u8);
        }
    }
    Ok(raster)
}
