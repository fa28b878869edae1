//! An image between reading its header and giving its pixels.

use feedline_core::{Array, Buffer, Context, DType, Fault};

use super::jpeg::{self, Jpeg};
use super::markers::{self, Ending};
use super::orientation::{Transform, copy_upright};
use super::raster::Raster;
use super::{ColorMode, DecodeImage, convert, formats, metadata, region};
use crate::image::frame::{Frame, PixelFormat, Viewport};
use crate::image::geometry::{Rect, Size};
use crate::image::write::luma;

const WHOLE: &str = "images_decoded_whole";
const BY_LIBRARY: &str = "jpegs_decoded_by_library";

/// A file's stored size and orientation, from its header. `None` if that cannot be read.
pub fn read_header(file: &[u8]) -> Option<(Size, Transform)> {
    let is_jpeg = file.starts_with(&jpeg::MAGIC);
    let size = if is_jpeg { Jpeg::open(file).ok()?.size() } else { formats::size(file)? };
    Some((size, metadata::orientation(file).into()))
}

/// An image whose size is known, and whose pixels may still be undecoded.
pub struct Opened<'a> {
    pending: Pending<'a>,
    op: &'a DecodeImage,
    orientation: Transform,
}

#[allow(clippy::large_enum_variant, reason = "a box would be allocated for every sample")]
enum Pending<'a> {
    Baseline(&'a [u8], feedline_jpeg::Jpeg<'a>),
    Jpeg(Jpeg<'a>),
    /// With the event that it counts as.
    Decoded(Raster, &'static str),
}

/// An upright image.
pub enum Decoded {
    /// uint8 pixels of one to four channels, which show the view that was asked for.
    Narrow(Frame<'static>),
    /// Any other pixels: the whole image, as height × width or height × width × channels.
    Deep(Array),
}

impl<'a> Pending<'a> {
    fn of_jpeg(file: &'a [u8], op: &DecodeImage) -> Result<Self, Fault> {
        if op.mode == ColorMode::Index {
            return Err(convert::no_indices("is a JPEG"));
        }
        if let Some(jpeg) = feedline_jpeg::Jpeg::open(file) {
            op.admit(Size { height: jpeg.height(), width: jpeg.width() })?;
            return Ok(Self::Baseline(file, jpeg));
        }
        let jpeg = Jpeg::open(file)?;
        op.admit(jpeg.size())?;
        let raster = match markers::ending(file) {
            Ending::Marked if jpeg.streams() => return Ok(Self::Jpeg(jpeg)),
            Ending::Marked => jpeg.decode_whole(op)?,
            Ending::Unmarked(end) => {
                op.leave_to_pillow_if(region::UNMARKED, || true)?;
                jpeg::decode_unmarked(&file[..end], op)?
            }
            Ending::Truncated => return Err(jpeg::truncated()),
        };
        Ok(Self::Decoded(raster, BY_LIBRARY))
    }
}

impl<'a> Opened<'a> {
    pub fn new(file: &'a [u8], op: &'a DecodeImage) -> Result<Self, Fault> {
        let mut pending = if file.starts_with(&jpeg::MAGIC) {
            Pending::of_jpeg(file, op)?
        } else {
            Pending::Decoded(formats::decode(file, op)?, WHOLE)
        };
        if let Pending::Decoded(raster, _) = &mut pending {
            convert::apply(raster, op)?;
        }
        let is_oriented = match op.mode {
            ColorMode::Pillow => matches!(file, [b'I', b'I', ..] | [b'M', b'M', ..]),
            _ => op.apply_exif_orientation,
        };
        let orientation = is_oriented.then(|| metadata::orientation(file).into());
        Ok(Self { pending, op, orientation: orientation.unwrap_or_default() })
    }

    /// What decoding does to the stored pixels to make them upright.
    pub fn orientation(&self) -> Transform {
        self.orientation
    }

    /// The size of the upright image.
    pub fn size(&self) -> Size {
        self.orientation().size(self.stored_size())
    }

    fn stored_size(&self) -> Size {
        match &self.pending {
            Pending::Baseline(_, jpeg) => Size { height: jpeg.height(), width: jpeg.width() },
            Pending::Jpeg(jpeg) => jpeg.size(),
            Pending::Decoded(raster, _) => raster.size,
        }
    }

    fn channels(&self) -> usize {
        match (self.op.mode, &self.pending) {
            (ColorMode::Rgb | ColorMode::Pillow, _) => 3,
            (ColorMode::Gray | ColorMode::Index, _) => 1,
            (ColorMode::Unchanged, Pending::Baseline(_, jpeg)) => jpeg.channels(),
            (ColorMode::Unchanged, Pending::Jpeg(jpeg)) => jpeg.channels(),
            (ColorMode::Unchanged, Pending::Decoded(raster, _)) => raster.channels,
        }
    }

    /// Whether the result is height × width × channels, and not height × width.
    pub fn has_channel_axis(&self) -> bool {
        self.channels() > 1
    }

    /// Decodes at least `view` of the upright image.
    pub fn decode(self, mut view: Viewport, cx: &mut Context) -> Result<Decoded, Fault> {
        let size = self.stored_size();
        let channels = self.channels();
        let transform = self.orientation;
        let part = transform.stored_rect(view.rect, size);
        let rows = part.top..part.top + part.size.height;
        // A region decodes straight into the crop. The other decoders write whole stored rows.
        let is_region = matches!(self.pending, Pending::Baseline(..));
        let mut held = if is_region { view.rect.size } else { Size { height: rows.len(), ..size } };
        let take = |cx: &mut Context, size: Size| cx.spares.take(size.pixels() as usize * 4);
        let (mut buffer, event) = match self.pending {
            Pending::Decoded(raster, event) if raster.dtype != DType::U8 || channels > 4 => {
                cx.count(event);
                cx.meter.usage.decoded_bytes += raster.samples.len() as u64;
                return raster.into_array(transform).map(Decoded::Deep);
            }
            Pending::Decoded(raster, event) => {
                let mut buffer = take(cx, held)?;
                raster.copy_rows(rows.start, buffer.as_chunks_mut().0);
                (buffer, event)
            }
            Pending::Baseline(file, jpeg) => {
                let mut buffer = take(cx, held)?;
                let output = buffer.as_chunks_mut().0;
                let event = region::decode(file, &jpeg, part, transform, self.op, output, cx)?;
                (buffer, event)
            }
            Pending::Jpeg(mut jpeg) => {
                let mut buffer = take(cx, held)?;
                jpeg.decode_rows(rows, &mut buffer)?;
                (buffer, BY_LIBRARY)
            }
        };
        if !is_region && !transform.is_identity() {
            held = view.rect.size;
            let mut upright = take(cx, held)?;
            let part = Rect { top: 0, ..part };
            let output = upright.as_chunks_mut().0;
            copy_upright(buffer.as_chunks().0, size.width, part, transform, output);
            cx.spares.give(std::mem::replace(&mut buffer, upright));
        }
        cx.count(event);
        cx.meter.usage.decoded_bytes += size.pixels() * channels as u64;
        let format = pack(&mut buffer, channels)?;
        let mut frame = Frame::own(buffer, held, format);
        view.rect.top = 0;
        if held == view.rect.size {
            view.rect.left = 0;
        }
        frame.view = view;
        Ok(Decoded::Narrow(frame))
    }
}

/// Packs pixels of four bytes in place, where the result has fewer than three channels.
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
