//! Two-phase decoding: read the header to learn the size, then decode only the crop.

use feedline_core::{Array, Buffer, Context, DType, Fault};
use feedline_pixels::write::luma;
use feedline_pixels::{PixelFormat, Pixmap, Rect, Size, Viewport};

use crate::config::{ColorMode, DecodeConfig};
use crate::formats::webp::{self, WebP};
use crate::jpeg::{self, Jpeg};
use crate::markers::{self, Ending};
use crate::orientation::{Reorientation, copy_upright};
use crate::raster::Raster;
use crate::{convert, formats, metadata, region};

const WHOLE: &str = "images_decoded_whole";
const IN_PART: &str = "images_decoded_in_part";
const BY_LIBRARY: &str = "jpegs_decoded_by_library";

/// A file's stored size and orientation, from its header. `None` if that cannot be read.
pub fn read_header(file: &[u8]) -> Option<(Size, Reorientation)> {
    let is_jpeg = file.starts_with(&jpeg::MAGIC);
    let size = if is_jpeg { Jpeg::open(file).ok()?.size() } else { formats::size(file)? };
    Some((size, metadata::orientation(file).into()))
}

/// An image whose size is known, and whose pixels may still be undecoded.
pub struct Opened<'a> {
    pending: Pending<'a>,
    config: &'a DecodeConfig,
    /// The mapping from the stored image to the one that is returned.
    pub orientation: Reorientation,
}

#[allow(clippy::large_enum_variant, reason = "a box would be allocated for every sample")]
enum Pending<'a> {
    Region(&'a [u8], feedline_jpeg::Jpeg<'a>),
    Jpeg(Jpeg<'a>),
    WebP(WebP<'a>),
    /// With the name of the counter to increment.
    Decoded(Raster, &'static str),
}

/// An upright image.
pub enum Decoded {
    /// uint8 pixels with one to four channels, whose view is the one requested.
    Narrow(Pixmap<'static>),
    /// Any other pixels: the whole image, as height × width or height × width × channels.
    Deep(Array),
}

impl<'a> Pending<'a> {
    fn of_jpeg(file: &'a [u8], config: &DecodeConfig) -> Result<Self, Fault> {
        if config.mode == ColorMode::Index {
            return Err(convert::no_indices("is a JPEG"));
        }
        if let Some(jpeg) = feedline_jpeg::Jpeg::open(file) {
            config.check_size(Size { height: jpeg.height(), width: jpeg.width() })?;
            return Ok(Self::Region(file, jpeg));
        }
        let jpeg = Jpeg::open(file)?;
        config.check_size(jpeg.size())?;
        let raster = match markers::ending(file) {
            Ending::Complete if jpeg.streams() => return Ok(Self::Jpeg(jpeg)),
            Ending::Complete => jpeg.decode_whole(config)?,
            Ending::NoEndMarker(end) => {
                config.leave_to_pillow_if(region::NO_END_MARKER, || true)?;
                jpeg::decode_without_end_marker(&file[..end], config)?
            }
            Ending::Truncated => return Err(jpeg::truncated()),
        };
        Ok(Self::Decoded(raster, BY_LIBRARY))
    }

    fn of_webp(file: &'a [u8], config: &DecodeConfig) -> Result<Self, Fault> {
        let webp = WebP::open(file)?;
        config.check_size(webp.size)?;
        if webp.is_plain() && config.mode != ColorMode::Index {
            return Ok(Self::WebP(webp));
        }
        Ok(Self::Decoded(webp.decode_whole(config)?, WHOLE))
    }
}

impl<'a> Opened<'a> {
    /// Reads the header of a JPEG or an opaque WebP. Other files are decoded whole.
    pub fn new(file: &'a [u8], config: &'a DecodeConfig) -> Result<Self, Fault> {
        let mut pending = if file.starts_with(&jpeg::MAGIC) {
            Pending::of_jpeg(file, config)?
        } else if webp::is_webp(file) {
            Pending::of_webp(file, config)?
        } else {
            Pending::Decoded(formats::decode(file, config)?, WHOLE)
        };
        if let Pending::Decoded(raster, _) = &mut pending {
            convert::apply(raster, config)?;
        }
        let is_oriented = match config.mode {
            ColorMode::Pillow => matches!(file, [b'I', b'I', ..] | [b'M', b'M', ..]),
            _ => config.apply_exif_orientation,
        };
        let orientation = is_oriented.then(|| metadata::orientation(file).into());
        Ok(Self { pending, config, orientation: orientation.unwrap_or_default() })
    }

    /// The size of the upright image.
    #[inline]
    pub fn size(&self) -> Size {
        self.orientation.size(self.stored_size())
    }

    fn stored_size(&self) -> Size {
        match &self.pending {
            Pending::Region(_, jpeg) => Size { height: jpeg.height(), width: jpeg.width() },
            Pending::Jpeg(jpeg) => jpeg.size(),
            Pending::WebP(webp) => webp.size,
            Pending::Decoded(raster, _) => raster.size,
        }
    }

    fn channels(&self) -> usize {
        self.config.mode.channels().unwrap_or_else(|| match &self.pending {
            Pending::Region(_, jpeg) => jpeg.channels(),
            Pending::Jpeg(jpeg) => jpeg.channels(),
            Pending::WebP(_) => 3,
            Pending::Decoded(raster, _) => raster.channels,
        })
    }

    /// Whether the result is height × width × channels, and not height × width.
    #[inline]
    pub fn has_channel_axis(&self) -> bool {
        self.channels() > 1
    }

    /// For a JPEG: whether libjpeg reads it without an error, and to the pixels that are decoded
    /// here. If its pixel data is damaged, decoding may still fail.
    pub fn is_complete_jpeg(&self) -> Option<bool> {
        match &self.pending {
            Pending::Region(_, jpeg) => Some(region::is_complete(jpeg)),
            Pending::Jpeg(_) | Pending::Decoded(_, BY_LIBRARY) => Some(false),
            _ => None,
        }
    }

    /// Makes the image `factor` times smaller, if that is allowed and saves work.
    ///
    /// Its sides are first padded to multiples of `factor`. Returns the padding above and left of
    /// the upright image.
    pub fn reduce(&mut self, factor: usize) -> Option<[usize; 2]> {
        let Size { height, width } = self.size();
        match &mut self.pending {
            Pending::Region(_, jpeg) if self.config.reduces && factor > 1 => jpeg.reduce(factor),
            _ => return None,
        }
        let Reorientation { upside_down, mirrored, .. } = self.orientation;
        let margin = |side: usize, is_flipped| {
            (side.next_multiple_of(factor) - side) * usize::from(is_flipped)
        };
        Some([margin(height, upside_down), margin(width, mirrored)])
    }

    /// Decodes at least `view` of the upright image.
    pub fn decode(self, mut view: Viewport, cx: &mut Context) -> Result<Decoded, Fault> {
        let size = self.stored_size();
        let channels = self.channels();
        let orientation = self.orientation;
        let part = orientation.stored_rect(view.rect, size);
        let rows = part.top..part.top + part.size.height;
        // The region decoder writes only the crop, and upright.
        let is_region = matches!(self.pending, Pending::Region(..));
        let written = match &self.pending {
            Pending::Region(..) => Rect { size: view.rect.size, ..part },
            Pending::WebP(webp) => webp.around(part),
            _ => Rect { top: part.top, left: 0, size: Size { height: rows.len(), ..size } },
        };
        let take = |cx: &mut Context, size: Size| cx.scratch.take(size.pixels() as usize * 4);
        let (mut buffer, event) = match self.pending {
            Pending::Decoded(raster, event) if raster.dtype != DType::U8 || channels > 4 => {
                cx.count(event);
                cx.meter.usage.decoded_bytes += raster.samples.len() as u64;
                return raster.into_array(orientation).map(Decoded::Deep);
            }
            Pending::Decoded(raster, event) => {
                let mut buffer = take(cx, written.size)?;
                raster.copy_rows(rows.start, buffer.as_chunks_mut().0);
                (buffer, event)
            }
            Pending::Region(file, jpeg) => {
                let mut buffer = take(cx, written.size)?;
                let output = buffer.as_chunks_mut().0;
                let event =
                    region::decode(file, &jpeg, part, orientation, self.config, output, cx)?;
                (buffer, event)
            }
            Pending::Jpeg(mut jpeg) => {
                let mut buffer = take(cx, written.size)?;
                jpeg.decode_rows(rows, &mut buffer)?;
                (buffer, BY_LIBRARY)
            }
            Pending::WebP(webp) => {
                let mut buffer = take(cx, written.size)?;
                webp.decode_part(written, &mut buffer)?;
                (buffer, if written.size == size { WHOLE } else { IN_PART })
            }
        };
        let mut buffered = written.size;
        view.rect.top = part.top - written.top;
        view.rect.left = part.left - written.left;
        if !is_region && !orientation.is_identity() {
            buffered = view.rect.size;
            let mut upright = take(cx, buffered)?;
            let part = Rect { size: part.size, ..view.rect };
            let output = upright.as_chunks_mut().0;
            copy_upright(buffer.as_chunks().0, written.size.width, part, orientation, output);
            cx.scratch.give(std::mem::replace(&mut buffer, upright));
            view.rect = Rect::whole(buffered);
        }
        cx.count(event);
        cx.meter.usage.decoded_bytes += size.pixels() * channels as u64;
        let format = pack(&mut buffer, channels)?;
        let mut pixmap = Pixmap::own(buffer, buffered, format);
        pixmap.view = view;
        Ok(Decoded::Narrow(pixmap))
    }
}

/// Packs four-byte pixels in place, if the result has fewer than three channels.
fn pack(pixels: &mut Buffer, channels: usize) -> Result<PixelFormat, Fault> {
    let count = pixels.len() / 4;
    let bytes = &mut **pixels;
    match channels {
        1 => {
            for at in 0..count {
                bytes[at] = luma(u32::from_le_bytes(bytes.as_chunks().0[at])) as u8;
            }
        }
        2 => {
            for at in 0..count {
                let [level, _, _, alpha] = bytes.as_chunks().0[at];
                bytes.as_chunks_mut().0[at] = [level, alpha];
            }
        }
        3 => return Ok(PixelFormat::PADDED_RGB),
        _ => {}
    }
    pixels.reset(count * channels)?;
    Ok(PixelFormat::packed(channels))
}
