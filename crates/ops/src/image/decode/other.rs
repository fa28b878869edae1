//! Every format but JPEG, decoded whole by the `image` crate.

use std::io::Cursor;
use std::ops::Range;

use feedline_core::Fault;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::{DecodeImage, rare_tiff};
use crate::image::geometry::Size;

/// Four float32 channels, twice over: the most that a decoder holds for a pixel.
const MOST_BYTES_PER_PIXEL: u64 = 32;

pub fn decode(bytes: &[u8], op: &DecodeImage) -> Result<DynamicImage, Fault> {
    let is_big_tiff = bytes.starts_with(b"II+\0") || bytes.starts_with(b"MM\0+");
    let format = if is_big_tiff { Ok(ImageFormat::Tiff) } else { image::guess_format(bytes) };
    let format = format.map_err(|_| not_an_image(bytes))?;
    let name = format!("{format:?}").to_uppercase();
    let fault = |error: ImageError| match error {
        ImageError::Unsupported(_) => {
            Fault::bad_data(format!("this {name} is not supported: {error}"))
        }
        _ => Fault::bad_data(format!("the {name} is truncated or damaged: {error}")),
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc =
        limits.max_alloc.max(Some(op.max_pixels.saturating_mul(MOST_BYTES_PER_PIXEL)));
    reader.limits(limits);
    let decoder = match reader.into_decoder() {
        Err(error @ ImageError::Unsupported(_)) if format == ImageFormat::Tiff => {
            return rare_tiff::decode(bytes, op)?.ok_or_else(|| fault(error));
        }
        opened => opened.map_err(fault)?,
    };
    let (width, height) = decoder.dimensions();
    op.admit(Size { height: height as usize, width: width as usize })?;
    DynamicImage::from_decoder(decoder).map_err(fault)
}

fn not_an_image(bytes: &[u8]) -> Fault {
    Fault::bad_data(match bytes {
        [] => "the file is empty".into(),
        _ => format!(
            "this is not a JPEG, PNG, WebP, BMP, GIF, TIFF or PNM image; it starts with \"{}\"",
            bytes[..bytes.len().min(16)].escape_ascii()
        ),
    })
}

/// Writes `rows` of `image` as padded RGB.
pub fn copy_rows(image: DynamicImage, rows: Range<usize>, output: &mut [[u8; 4]]) {
    fn copy<T: Copy, const N: usize>(
        samples: &[T],
        first: usize,
        output: &mut [[u8; 4]],
        byte: impl Fn(T) -> u8,
    ) {
        for (to, from) in output.iter_mut().zip(&samples.as_chunks::<N>().0[first..]) {
            let [r, g, b] = if N < 3 { [0; 3] } else { [0, 1, 2] }.map(|c| byte(from[c]));
            *to = [r, g, b, 255];
        }
    }
    let first = rows.start * image.width() as usize;
    let (same, high) = (|sample: u8| sample, |sample: u16| (sample >> 8) as u8);
    match image {
        DynamicImage::ImageLuma8(image) => copy::<_, 1>(&image, first, output, same),
        DynamicImage::ImageLumaA8(image) => copy::<_, 2>(&image, first, output, same),
        DynamicImage::ImageRgb8(image) => copy::<_, 3>(&image, first, output, same),
        DynamicImage::ImageLuma16(image) => copy::<_, 1>(&image, first, output, high),
        DynamicImage::ImageLumaA16(image) => copy::<_, 2>(&image, first, output, high),
        DynamicImage::ImageRgb16(image) => copy::<_, 3>(&image, first, output, high),
        DynamicImage::ImageRgba16(image) => copy::<_, 4>(&image, first, output, high),
        image => copy::<_, 4>(&image.into_rgba8(), first, output, same),
    }
}
