//! WebP, through libwebp. That decodes twice as fast as the Rust libraries, and can crop.

#![allow(unsafe_code, reason = "it calls a C library")]

use feedline_core::{DType, Fault};
use feedline_pixels::{Rect, Size};
use libwebp_sys::{
    VP8StatusCode, WEBP_CSP_MODE, WebPAnimDecoderDelete, WebPAnimDecoderGetNext,
    WebPAnimDecoderNewInternal, WebPData, WebPDecode, WebPDecoderConfig, WebPGetDemuxABIVersion,
    WebPGetFeatures, WebPRGBABuffer,
};

use super::damaged;
use crate::config::DecodeConfig;
use crate::raster::Raster;

/// A WebP whose header has been read.
pub struct WebP<'a> {
    file: &'a [u8],
    pub size: Size,
    has_alpha: bool,
    is_animated: bool,
}

pub fn is_webp(file: &[u8]) -> bool {
    matches!(file, [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..])
}

fn new_config() -> WebPDecoderConfig {
    WebPDecoderConfig::new().expect("the library is linked statically")
}

fn check(status: VP8StatusCode) -> Result<(), Fault> {
    match status {
        VP8StatusCode::VP8_STATUS_OK => Ok(()),
        VP8StatusCode::VP8_STATUS_OUT_OF_MEMORY => Err(Fault::fatal("libwebp is out of memory")),
        VP8StatusCode::VP8_STATUS_NOT_ENOUGH_DATA => Err(damaged("WebP", "it ends too early")),
        _ => Err(damaged("WebP", "its data is not valid")),
    }
}

impl<'a> WebP<'a> {
    pub fn open(file: &'a [u8]) -> Result<Self, Fault> {
        let mut found = new_config().input;
        // SAFETY: it reads `file` within its length, and writes only `found`.
        check(unsafe { WebPGetFeatures(file.as_ptr(), file.len(), &raw mut found) })?;
        let size = Size { height: found.height as usize, width: found.width as usize };
        Ok(Self {
            file,
            size,
            has_alpha: found.has_alpha != 0,
            is_animated: found.has_animation != 0,
        })
    }

    /// Whether it is one opaque image, which needs no conversion.
    pub fn is_plain(&self) -> bool {
        !self.has_alpha && !self.is_animated
    }

    /// What must be decoded so that `part` has the pixels of a whole decode. Colour has half the
    /// resolution, and is interpolated from its neighbours.
    pub fn around(&self, Rect { top, left, size }: Rect) -> Rect {
        let widen = |start: usize, len: usize, limit: usize| {
            start.saturating_sub(2) & !1..(start + len + 2).next_multiple_of(2).min(limit)
        };
        let rows = widen(top, size.height, self.size.height);
        let columns = widen(left, size.width, self.size.width);
        Rect {
            top: rows.start,
            left: columns.start,
            size: Size { height: rows.len(), width: columns.len() },
        }
    }

    /// Writes `part`, which starts at even coordinates, as RGBA. Rows below it are not read.
    pub fn decode_part(&self, part: Rect, output: &mut [u8]) -> Result<(), Fault> {
        let mut config = new_config();
        config.options.use_cropping = (part.size != self.size).into();
        config.options.crop_top = part.top as i32;
        config.options.crop_left = part.left as i32;
        config.options.crop_height = part.size.height as i32;
        config.options.crop_width = part.size.width as i32;
        config.output.colorspace = WEBP_CSP_MODE::MODE_RGBA;
        config.output.is_external_memory = 1;
        let stride = 4 * part.size.width as i32;
        config.output.u.RGBA =
            WebPRGBABuffer { rgba: output.as_mut_ptr(), stride, size: output.len() };
        // SAFETY: it reads `file` within its length, and checks that the pixels fit `output`.
        check(unsafe { WebPDecode(self.file.as_ptr(), self.file.len(), &raw mut config) })
    }

    /// The whole image, or an animation's first frame.
    pub fn decode_whole(&self, config: &DecodeConfig) -> Result<Raster, Fault> {
        let mut raster = Raster::new(self.size, 4, DType::U8, config)?;
        if self.is_animated {
            self.decode_first_frame(&mut raster.samples)?;
        } else {
            self.decode_part(Rect::whole(self.size), &mut raster.samples)?;
        }
        if !self.has_alpha {
            raster.select([0, 1, 2])?;
            raster.alpha = None;
        }
        Ok(raster)
    }

    fn decode_first_frame(&self, output: &mut [u8]) -> Result<(), Fault> {
        let data = WebPData { bytes: self.file.as_ptr(), size: self.file.len() };
        let mut canvas = std::ptr::null_mut();
        // SAFETY: the decoder lives within this block, and each call accepts a null one. Its canvas
        // is RGBA of the size in the file's header, as `output` is.
        let is_decoded = unsafe {
            let version = WebPGetDemuxABIVersion();
            let decoder = WebPAnimDecoderNewInternal(&raw const data, std::ptr::null(), version);
            let is_decoded = WebPAnimDecoderGetNext(decoder, &raw mut canvas, &mut 0) != 0;
            if is_decoded {
                output.copy_from_slice(std::slice::from_raw_parts(canvas, output.len()));
            }
            WebPAnimDecoderDelete(decoder);
            is_decoded
        };
        if is_decoded { Ok(()) } else { Err(damaged("WebP", "its first frame is not valid")) }
    }
}
