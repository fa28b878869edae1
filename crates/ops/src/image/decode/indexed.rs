//! The numbers that a label image stores: a PNG's places in its palette, or grey levels.

use std::io::Cursor;

use feedline_core::Fault;
use image::{DynamicImage, GrayImage};

use super::{DecodeImage, other};
use crate::image::geometry::Size;

pub fn decode(bytes: &[u8], op: &DecodeImage) -> Result<DynamicImage, Fault> {
    let damaged = |error| Fault::bad_data(format!("the PNG is truncated or damaged: {error}"));
    let no_labels = || {
        Fault::bad_data("mode=\"INDEX\" needs a PNG with a palette, or 8-bit grey that is no JPEG")
    };
    if !bytes.starts_with(b"\x89PNG") {
        let is_jpeg = bytes.starts_with(&super::jpeg::MAGIC);
        let decoded = (!is_jpeg).then(|| other::decode(bytes, op)).transpose()?;
        return decoded.filter(|image| image.as_luma8().is_some()).ok_or_else(no_labels);
    }
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().map_err(damaged)?;
    let ((width, height), (colors, depth)) = (reader.info().size(), reader.output_color_type());
    op.admit(Size { height: height as usize, width: width as usize })?;
    let bits = depth as usize;
    if bits > 8 || !matches!(colors, png::ColorType::Indexed | png::ColorType::Grayscale) {
        return Err(no_labels());
    }
    let mut packed = vec![0; reader.output_buffer_size().ok_or_else(no_labels)?];
    let line = reader.next_frame(&mut packed).map_err(damaged)?.line_size;
    let image = GrayImage::from_fn(width, height, |x, y| {
        let bit = x as usize * bits;
        [packed[y as usize * line + bit / 8] << (bit % 8) >> (8 - bits)].into()
    });
    Ok(image.into())
}
