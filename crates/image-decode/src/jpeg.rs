//! Decodes the JPEGs that `feedline_jpeg` does not, with zune-jpeg. It always reads to the end, so
//! that a crop cannot hide damage.

use std::ops::Range;

use feedline_core::{DType, Fault};
use feedline_pixels::Size;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus, ScanlineStatus};

use crate::config::DecodeConfig;
use crate::markers::{self, END_OF_IMAGE};
use crate::raster::{Colors, Raster};
use crate::unsupported;

pub const MAGIC: [u8; 3] = [0xff, 0xd8, 0xff];

/// A JPEG whose headers have been read.
pub struct Jpeg<'a> {
    decoder: JpegDecoder<ZCursor<&'a [u8]>>,
    size: Size,
    stored: ColorSpace,
}

fn options(colors: ColorSpace) -> DecoderOptions {
    DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .set_strict_mode(true)
        .jpeg_set_out_colorspace(colors)
}

impl<'a> Jpeg<'a> {
    pub fn open(file: &'a [u8]) -> Result<Self, Fault> {
        check_frame(file)?;
        // Stray bytes between headers are common and harmless. Damaged pixel data is neither.
        let lenient = options(ColorSpace::RGBA).set_strict_mode(false);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), lenient);
        decoder.decode_headers().map_err(fault)?;
        let (width, height) = decoder.dimensions().ok_or_else(truncated)?;
        let stored = decoder.input_colorspace().ok_or_else(truncated)?;
        Ok(Self { decoder, size: Size { height, width }, stored })
    }

    /// Whether `decode_rows` may be used.
    pub fn streams(&self) -> bool {
        matches!(self.stored, ColorSpace::Luma | ColorSpace::YCbCr)
            && !self.decoder.info().is_some_and(|info| info.sof.is_lossless())
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn channels(&self) -> usize {
        self.stored.num_components()
    }

    /// The components as they are stored, with no conversion of colours.
    pub fn decode_components(mut self) -> Result<Vec<u8>, Fault> {
        self.decoder.set_options(options(self.stored));
        self.decoder.decode().map_err(fault)
    }

    pub fn decode_whole(mut self, config: &DecodeConfig) -> Result<Raster, Fault> {
        let colors = match self.channels() {
            1 => ColorSpace::Luma,
            3 => ColorSpace::RGB,
            _ => ColorSpace::CMYK,
        };
        let mut raster = Raster::new(self.size, colors.num_components(), DType::U8, config)?;
        self.decoder.set_options(options(colors));
        self.decoder.decode_into(&mut raster.samples).map_err(fault)?;
        if colors == ColorSpace::CMYK {
            // Adobe stores CMYK inverted.
            raster.samples.iter_mut().for_each(|sample| *sample = !*sample);
            raster.colors = Colors::Cmyk;
            raster.alpha = None;
        }
        Ok(raster)
    }

    /// Writes `rows` as padded RGB.
    pub fn decode_rows(&mut self, rows: Range<usize>, output: &mut [u8]) -> Result<(), Fault> {
        let stride = self.size.width * 4;
        self.decoder.set_options(options(ColorSpace::RGBA));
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

/// Decodes a file that has all its scans but no end marker, if its last scan is complete.
///
/// The library requires the marker, but invents any data that is missing before it. So the file is
/// decoded twice with different padding, which changes the pixels only if it is read.
pub fn decode_without_end_marker(mut file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    // An interrupted download may leave zeros, which would decode as valid codes.
    if file.ends_with(&[0, 0]) {
        let last = file.iter().rposition(|&byte| byte != 0).unwrap_or(0);
        file = &file[..=last + usize::from(file[last] == 0xff)];
    }
    let file = file.strip_suffix(&[0xff]).unwrap_or(file);
    let decode = |padding: u8| {
        let padded = [file, &[padding; 8], &[0xff, END_OF_IMAGE]].concat();
        Jpeg::open(&padded)?.decode_whole(config)
    };
    match (decode(0), decode(0xaa)) {
        (Ok(first), Ok(second)) if *first.samples == *second.samples => Ok(first),
        _ => Err(truncated()),
    }
}

/// Reports unsupported variants by name. The library would call them damaged.
fn check_frame(file: &[u8]) -> Result<(), Fault> {
    let Some(frame) = markers::headers(file).find(markers::Segment::is_frame) else {
        return Ok(());
    };
    let [bits, _, _, _, _, count, components @ ..] = frame.body else { return Ok(()) };
    let has_thirds = |factors: &u8| factors >> 4 == 3 || factors & 15 == 3;
    let (reason, reader) = match frame.marker {
        0xf7 => ("it is JPEG-LS".into(), "imagecodecs"),
        0xc5..=0xc7 | 0xcd..=0xcf => ("it is hierarchical".into(), "pylibjpeg"),
        _ if matches!(bits, 2..=7 | 9..=16) => {
            (format!("it has {bits}-bit samples"), "imagecodecs")
        }
        _ if *count == 2 => ("it has two channels".into(), "imagecodecs"),
        _ if components.iter().skip(1).step_by(3).any(has_thirds) => {
            ("it has a sampling factor of 3".into(), "Pillow")
        }
        _ => return Ok(()),
    };
    Err(unsupported::variant("JPEG", reason, reader))
}

pub fn truncated() -> Fault {
    Fault::bad_data("the JPEG is truncated")
}

fn fault(error: DecodeErrors) -> Fault {
    let reason = error.to_string();
    let reason = reason.trim().trim_matches('"');
    match error {
        _ if error.is_recoverable_eof() => truncated(),
        DecodeErrors::Unsupported(_) => unsupported::variant("JPEG", reason, "imagecodecs"),
        _ => Fault::bad_data(format!("the JPEG is damaged: {reason}")),
    }
}
