//! PNG.

use std::io::Cursor;

use feedline_core::{DType, Fault};
use png::{DecodeOptions, Decoder, Limits, Transformations};

use super::{DecodeImage, Raster, Size, damaged};
use crate::image::decode::raster::{from_big_endian, unpack};
use crate::image::decode::{ColorMode, metadata};

pub fn decode(file: &[u8], op: &DecodeImage) -> Result<Raster, Fault> {
    op.leave_to_pillow_if("a PNG with so much metadata", || metadata::exceeds_png_limit(file))?;
    let fault = |error| damaged("PNG", error);
    let mut options = DecodeOptions::default();
    options.set_ignore_text_chunk(true);
    options.set_ignore_iccp_chunk(true);
    options.set_skip_ancillary_crc_failures(op.mode != ColorMode::Pillow);
    let mut decoder = Decoder::new_with_options(Cursor::new(file), options);
    decoder.set_limits(Limits { bytes: op.max_bytes().try_into().unwrap_or(usize::MAX) });
    let header = decoder.read_header_info().map_err(fault)?;
    let size = Size { height: header.height as usize, width: header.width as usize };
    let is_gray = header.color_type == png::ColorType::Grayscale;
    op.admit(size)?;
    // Pillow clips 16-bit grey, also where one level is transparent.
    let is_clipped = op.mode == ColorMode::Pillow && is_gray;
    if op.mode != ColorMode::Index && !is_clipped {
        decoder.set_transformations(Transformations::EXPAND);
    }
    let mut reader = decoder.read_info().map_err(fault)?;
    let (colors, depth) = reader.output_color_type();
    let bits = depth as usize;
    let dtype = if bits > 8 { DType::U16 } else { DType::U8 };
    let mut raster = Raster::new(size, colors.samples(), dtype, op)?;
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
