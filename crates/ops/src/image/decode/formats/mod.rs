//! The formats that are decoded whole, each into a [`Raster`].

mod bmp;
mod gif;
mod png;
mod pnm;
mod tiff;
mod webp;

use std::fmt::Display;
use std::io::Cursor;

use feedline_core::{DType, Fault};
use image::{ImageDecoder, ImageError, ImageReader};

use super::directory::Directory;
use super::raster::Raster;
use super::{DecodeImage, unsupported};
use crate::image::geometry::Size;

pub fn decode(file: &[u8], op: &DecodeImage) -> Result<Raster, Fault> {
    if let Some(fault) = unsupported::identify(file) {
        return Err(fault);
    }
    match file {
        [0x89, b'P', b'N', b'G', ..] => png::decode(file, op),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => webp::decode(file, op),
        [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..] => {
            tiff::decode(file, op)
        }
        [b'G', b'I', b'F', b'8', ..] => gif::decode(file, op),
        [b'B', b'M', ..] => bmp::decode(file, op),
        [b'P', b'1'..=b'7', ..] => pnm::decode(file, op),
        _ => Err(unsupported::unknown(file)),
    }
}

/// The size that the header of `file` gives.
pub fn size(file: &[u8]) -> Option<Size> {
    if let Some(tags) = Directory::first(file) {
        return tiff::size(tags);
    }
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format().ok()?;
    let (width, height) = reader.into_dimensions().ok()?;
    Some(Size { height: height as usize, width: width as usize })
}

fn damaged(format: &str, reason: impl Display) -> Fault {
    Fault::bad_data(format!("the {format} is truncated or damaged: {reason}"))
}

fn library_fault(format: &str, error: ImageError) -> Fault {
    match error {
        ImageError::Unsupported(error) => unsupported::variant(format, error, "ImageMagick"),
        _ => damaged(format, error),
    }
}

/// The 8-bit pixels of one of the `image` crate's decoders.
fn read(format: &str, decoder: impl ImageDecoder, op: &DecodeImage) -> Result<Raster, Fault> {
    let (width, height) = decoder.dimensions();
    let size = Size { height: height as usize, width: width as usize };
    let channels = decoder.color_type().channel_count().into();
    let mut raster = Raster::new(size, channels, DType::U8, op)?;
    decoder.read_image(&mut raster.samples).map_err(|error| library_fault(format, error))?;
    Ok(raster)
}
