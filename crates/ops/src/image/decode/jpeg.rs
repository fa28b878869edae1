//! Every other kind of JPEG, by the library. It reads to the end, so that no crop hides damage.

use std::ops::Range;

use feedline_core::Fault;
use image::{DynamicImage, RgbImage, RgbaImage};
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus, ScanlineStatus};

use crate::image::geometry::Size;

pub const MAGIC: [u8; 3] = [0xff, 0xd8, 0xff];

/// A JPEG whose headers have been read.
pub struct Jpeg<'a> {
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
    size: Size,
    /// False for the rare kinds that the library cannot give row by row as padded RGB.
    streams: bool,
}

impl<'a> Jpeg<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, Fault> {
        let options = DecoderOptions::default()
            .set_max_width(usize::MAX)
            .set_max_height(usize::MAX)
            .jpeg_set_out_colorspace(ColorSpace::RGBA);
        // Stray bytes between headers are common and harmless. Damaged pixel data is neither.
        let mut decoder =
            JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
        decoder.decode_headers().map_err(fault)?;
        let (width, height) = decoder.dimensions().ok_or_else(truncated)?;
        let streams = decoder.input_colorspace() != Some(ColorSpace::RGB)
            && !decoder.info().is_some_and(|info| info.sof.is_lossless());
        let colors = if streams { ColorSpace::RGBA } else { ColorSpace::RGB };
        decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(colors));
        Ok(Self { decoder, size: Size { height, width }, streams })
    }

    /// Whether `decode_rows` may be used.
    pub fn streams(&self) -> bool {
        self.streams
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn decode_whole(mut self) -> Result<DynamicImage, Fault> {
        let (width, height) = (self.size.width as u32, self.size.height as u32);
        if !self.streams {
            let mut image = RgbImage::new(width, height);
            self.decoder.decode_into(&mut image).map_err(fault)?;
            return Ok(image.into());
        }
        let mut image = RgbaImage::new(width, height);
        self.decode_rows(0..self.size.height, &mut image)?;
        Ok(image.into())
    }

    /// Writes `rows` as padded RGB.
    pub fn decode_rows(&mut self, rows: Range<usize>, output: &mut [u8]) -> Result<(), Fault> {
        let stride = self.size.width * 4;
        let mut session = self.decoder.scanline_output();
        if session.start().map_err(fault)? != ScanlineStatus::Ready {
            return Err(truncated());
        }
        while session.output_scanline() < rows.end {
            let status = match session.output_scanline().checked_sub(rows.start) {
                None => session.skip_scanlines(rows.start - session.output_scanline()),
                Some(done) => session.read_scanlines(&mut output[done * stride..], stride),
            };
            if !matches!(status.map_err(fault)?, ScanlineReadStatus::RowsProcessed { rows: 1.. }) {
                return Err(truncated());
            }
        }
        match session.finish().map_err(fault)? {
            ScanlineStatus::Complete => Ok(()),
            _ => Err(truncated()),
        }
    }
}

fn truncated() -> Fault {
    Fault::bad_data("the JPEG is truncated")
}

fn fault(error: DecodeErrors) -> Fault {
    if error.is_recoverable_eof() {
        return truncated();
    }
    Fault::bad_data(format!(
        "the JPEG is damaged or not supported: {}",
        error.to_string().trim().trim_matches('"')
    ))
}
