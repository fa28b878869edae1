//! The DecodeImage op.

mod directory;
mod indexed;
mod jpeg;
mod metadata;
mod orientation;
mod other;
mod rare_tiff;
mod region;

use feedline_core::{Binding, Context, DType, Error, Fault, Kind, Place, Result, Schema};
use image::DynamicImage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::jpeg::Jpeg;
pub use self::orientation::Transform;
use super::annotated;
use super::chain::Chain;
use super::field::positions_of;
use super::frame::{Frame, PixelFormat, Viewport};
use super::geometry::{PIXEL_LIMIT, Rect, Size};
use super::write::luma;
use crate::define::{Behaviour, Declared, define_op, ensure};

const WHOLE: &str = "images_decoded_whole";
const BY_LIBRARY: &str = "jpegs_decoded_by_library";

/// The colours that [`DecodeImage`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum ColorMode {
    /// Height × width × 3.
    #[serde(alias = "rgb")]
    Rgb,
    /// Height × width.
    #[serde(alias = "gray", alias = "L")]
    Gray,
    /// Height × width: the numbers of a label image.
    #[serde(alias = "index", alias = "P")]
    Index,
}

define_op! {
    /// Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM into uint8 pixels, height × width × 3.
    ///
    /// The format is told from the bytes, never from the name. Grey, palette and CMYK images become
    /// RGB, alpha is dropped, 16-bit samples keep their high byte, and an animation gives its first
    /// frame. Colour profiles are ignored. The frames of a clip become frames × height × width × 3.
    DecodeImage() {
        /// `GRAY` gives height × width instead, with the weights of Pillow's `convert("L")`. `INDEX`
        /// gives the class numbers of a mask so: a PNG's places in its palette, or grey levels.
        mode: ColorMode = ColorMode::Rgb,
        /// Whether to turn the image upright by its orientation tag, as viewers do.
        apply_exif_orientation: bool = true,
        /// An image whose header claims more pixels is refused before memory is taken for it.
        max_pixels: u64 = PIXEL_LIMIT,
        /// The field to decode in place. By default the only encoded one, which becomes `image`.
        field: Option<String> = None,
    }
}

impl Behaviour for DecodeImage {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        ensure(self.max_pixels > 0, || "max_pixels must be at least 1".into())
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let field = match &self.field {
            Some(name) => schema.require(name)?,
            None => only_encoded(schema)?,
        };
        let mut output = schema.fields[field].clone();
        ensure(
            matches!(output.kind, Kind::EncodedImage | Kind::Bytes | Kind::Frames | Kind::Unknown),
            || {
                let (name, found) = (&output.name, output.type_name());
                format!(
                    "it needs the bytes of an image file, but {name:?} is {found}; leave it out"
                )
            },
        )?;
        if self.field.is_none() && output.kind != Kind::Frames {
            ensure(schema.position("image").is_none_or(|image| image == field), || {
                format!("its result would replace \"image\"; pass field={:?}", output.name)
            })?;
            output.name = "image".into();
        }
        let is_gray = self.mode != ColorMode::Rgb;
        let (kind, shape) = match output.kind {
            Kind::Frames => {
                let frames = output.shape.as_ref().and_then(|shape| shape[0]);
                (Kind::Array, vec![frames, None, None, Some(if is_gray { 1 } else { 3 })])
            }
            _ if is_gray => (Kind::Image, vec![None, None]),
            _ => (Kind::Image, vec![None, None, Some(3)]),
        };
        (output.kind, output.dtype, output.shape) = (kind, Some(DType::U8), Some(shape));
        let chain = Chain::decoding(Self::NAME, place, self.clone());
        annotated::bind(chain, schema, field, output, self.field.as_deref())
    }
}

fn only_encoded(schema: &mut Schema) -> Result<usize> {
    let mut encoded =
        [Kind::EncodedImage, Kind::Frames].map(|kind| positions_of(schema, kind)).concat();
    if encoded.is_empty() {
        encoded = positions_of(schema, Kind::Bytes);
    }
    if encoded.len() > 1 {
        encoded.retain(|&at| !annotated::is_annotation(&schema.fields[at]));
    }
    match encoded[..] {
        [only] => Ok(only),
        [] if schema.open || schema.position("image").is_some() => schema.require("image"),
        [] => Err(Error::Argument(format!("there is no encoded image in {schema}"))),
        _ => Err(Error::Argument(format!(
            "several fields of {schema} could be meant; pass field=, or field=[...] to decode several"
        ))),
    }
}

impl DecodeImage {
    pub(super) fn color_mode(&self) -> ColorMode {
        self.mode
    }

    fn admit(&self, size: Size) -> Result<(), Fault> {
        match size.pixels() {
            0 => Err(Fault::bad_data(format!("the image is {size}"))),
            pixels if pixels > self.max_pixels => Err(Fault::bad_data(format!(
                "the image is {size}, above the limit of {} pixels; raise max_pixels to allow it",
                self.max_pixels
            ))),
            _ => Ok(()),
        }
    }
}

/// A file's stored size and orientation, from its header. `None` if that cannot be read.
pub fn read_header(bytes: &[u8]) -> Option<(Size, Transform)> {
    let size = if bytes.starts_with(&jpeg::MAGIC) {
        Jpeg::open(bytes).ok()?.size()
    } else {
        let reader = image::ImageReader::new(std::io::Cursor::new(bytes));
        let (width, height) = reader.with_guessed_format().ok()?.into_dimensions().ok()?;
        Size { height: height as usize, width: width as usize }
    };
    Some((size, metadata::orientation(bytes).into()))
}

/// An image whose size is known, and whose pixels may still be undecoded.
pub struct Opened<'a> {
    pending: Pending<'a>,
    mode: ColorMode,
    orientation: Transform,
}

#[allow(clippy::large_enum_variant, reason = "a box would be allocated for every sample")]
enum Pending<'a> {
    Baseline(&'a [u8], feedline_jpeg::Jpeg<'a>),
    Jpeg(Jpeg<'a>),
    /// With the event that it counts as.
    Decoded(DynamicImage, &'static str),
}

impl<'a> Opened<'a> {
    pub fn new(bytes: &'a [u8], op: &DecodeImage) -> Result<Self, Fault> {
        let mut orientation = Transform::default();
        if op.apply_exif_orientation {
            orientation = metadata::orientation(bytes).into();
        }
        let pending = if op.mode == ColorMode::Index {
            Pending::Decoded(indexed::decode(bytes, op)?, WHOLE)
        } else if let Some(jpeg) = feedline_jpeg::Jpeg::open(bytes) {
            Pending::Baseline(bytes, jpeg)
        } else if bytes.starts_with(&jpeg::MAGIC) {
            let jpeg = Jpeg::open(bytes)?;
            op.admit(jpeg.size())?;
            if jpeg.streams() {
                Pending::Jpeg(jpeg)
            } else {
                Pending::Decoded(jpeg.decode_whole()?, BY_LIBRARY)
            }
        } else {
            Pending::Decoded(other::decode(bytes, op)?, WHOLE)
        };
        let opened = Self { pending, mode: op.mode, orientation };
        op.admit(opened.stored_size()).map(|()| opened)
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
            Pending::Decoded(image, _) => {
                Size { height: image.height() as usize, width: image.width() as usize }
            }
        }
    }

    /// A frame that shows `view`. Pixels outside it may never be decoded.
    pub fn decode(self, mut view: Viewport, cx: &mut Context) -> Result<Frame<'static>, Fault> {
        let size = self.stored_size();
        let transform = self.orientation;
        let part = transform.stored_rect(view.rect, size);
        let rows = part.top..part.top + part.size.height;
        let is_region = matches!(self.pending, Pending::Baseline(..));
        let mut stored =
            if is_region { view.rect.size } else { Size { height: rows.len(), ..size } };
        let mut buffer = cx.spares.take(stored.pixels() as usize * 4)?;
        let event = match self.pending {
            Pending::Baseline(file, jpeg) => {
                region::decode(file, &jpeg, part, transform, buffer.as_chunks_mut().0, cx)?
            }
            Pending::Jpeg(mut jpeg) => jpeg.decode_rows(rows, &mut buffer).map(|()| BY_LIBRARY)?,
            Pending::Decoded(image, event) => {
                other::copy_rows(image, rows, buffer.as_chunks_mut().0);
                event
            }
        };
        if is_region {
            view.rect.left = 0;
        } else if !transform.is_identity() {
            stored = view.rect.size;
            view.rect.left = 0;
            let mut upright = cx.spares.take(stored.pixels() as usize * 4)?;
            let part = Rect { top: 0, ..part };
            let output = upright.as_chunks_mut().0;
            orientation::copy_upright(buffer.as_chunks().0, size.width, part, transform, output);
            cx.spares.give(std::mem::replace(&mut buffer, upright));
        }
        cx.count(event);
        cx.meter.usage.decoded_bytes +=
            size.pixels() * if self.mode == ColorMode::Rgb { 3 } else { 1 };
        let format = match self.mode {
            ColorMode::Rgb => PixelFormat::PADDED_RGB,
            ColorMode::Gray | ColorMode::Index => {
                to_gray(&mut buffer);
                buffer.reset(stored.pixels() as usize)?;
                PixelFormat::packed(1)
            }
        };
        let mut frame = Frame::own(buffer, stored, format);
        view.rect.top = 0;
        frame.view = view;
        Ok(frame)
    }
}

/// Packs padded RGB into its own first quarter.
fn to_gray(pixels: &mut [u8]) {
    for at in 0..pixels.len() / 4 {
        pixels[at] = luma(u32::from_le_bytes(pixels.as_chunks().0[at])) as u8;
    }
}
