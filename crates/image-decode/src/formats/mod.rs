//! The formats other than JPEG. Each can be decoded whole, into a [`Raster`].

mod bmp;
mod gif;
mod png;
mod pnm;
mod tiff;
pub mod webp;

use std::fmt::Display;
use std::io::Cursor;

use feedline_core::{DType, Fault};
use feedline_pixels::Size;
use image::{ImageDecoder, ImageError, ImageReader};

use crate::config::DecodeConfig;
use crate::directory::Directory;
use crate::raster::Raster;
use crate::unsupported;

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    if let Some(fault) = unsupported::identify(file) {
        return Err(fault);
    }
    match file {
        [0x89, b'P', b'N', b'G', ..] => png::decode(file, config),
        [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..] => {
            tiff::decode(file, config)
        }
        [b'G', b'I', b'F', b'8', ..] => gif::decode(file, config),
        [b'B', b'M', ..] => bmp::decode(file, config),
        [b'P', b'1'..=b'7', ..] => pnm::decode(file, config),
        _ => Err(unsupported::unknown(file)),
    }
}

/// The size that the header of `file` gives.
pub fn size(file: &[u8]) -> Option<Size> {
    if let Some(tags) = Directory::first(file) {
        return tiff::size(tags);
    }
    if webp::is_webp(file) {
        return Some(webp::WebP::open(file).ok()?.size);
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

/// Reads 8-bit pixels from one of the `image` crate's decoders.
fn read(format: &str, decoder: impl ImageDecoder, config: &DecodeConfig) -> Result<Raster, Fault> {
    let (width, height) = decoder.dimensions();
    let size = Size { height: height as usize, width: width as usize };
    let channels = decoder.color_type().channel_count().into();
    let mut raster = Raster::new(size, channels, DType::U8, config)?;
    decoder.read_image(&mut raster.samples).map_err(|error| library_fault(format, error))?;
    Ok(raster)
}
