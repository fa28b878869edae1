//! The DecodeImage op.

mod convert;
mod directory;
mod formats;
mod jpeg;
mod markers;
mod metadata;
mod opened;
mod orientation;
mod raster;
mod region;
mod unsupported;

use feedline_core::{Binding, DType, Depth, Error, Fault, Kind, Place, Result, Schema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::opened::{Decoded, Opened, read_header};
pub use self::orientation::Transform;
use super::annotated;
use super::chain::Chain;
use super::field::positions_of;
use super::geometry::{PIXEL_LIMIT, Size};
use super::role::is_label_map;
use crate::OneOrMany;
use crate::define::{Behaviour, Declared, define_op, ensure};

/// With `max_pixels`, these bound the memory for an image of many channels.
const MAX_BYTES_PER_PIXEL: u64 = 32;
const MIN_BYTE_LIMIT: u64 = 512 << 20;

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
    /// The file's own channels. Grey is height × width.
    #[serde(alias = "unchanged")]
    Unchanged,
    /// For the drop-in: the bytes of Pillow's `convert("RGB")`, or an error that leaves the file to it.
    #[doc(hidden)]
    #[schemars(skip)]
    #[serde(rename = "_PILLOW")]
    Pillow,
}

/// A type that [`DecodeImage`] converts every image to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PixelType {
    /// 8 bits.
    Uint8,
}

define_op! {
    /// Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM into upright pixels, height × width × 3.
    ///
    /// The format is told from the bytes, never from the name. Grey, palette and CMYK images become
    /// RGB, transparency is composited on white, and an animation gives its first frame. Colour
    /// profiles are ignored. The frames of a clip become frames × height × width × 3.
    ///
    /// Pixels are uint8, unless the file has more than 8 bits: then they keep its type and its
    /// values, such as uint16 or float32. See [image files](images.md) for each format.
    DecodeImage() {
        /// `GRAY` gives height × width, with the weights of Pillow's `convert("L")`. `INDEX` gives
        /// the class numbers of a mask in that shape: palette indices, or grey levels. `UNCHANGED`
        /// keeps all the file's channels, alpha included; a single one gives height × width.
        mode: ColorMode = ColorMode::Rgb,
        /// Whether to turn the image upright by its orientation tag, as viewers do.
        apply_exif_orientation: bool = true,
        /// An image whose header claims more pixels is refused before memory is taken for it.
        max_pixels: u64 = PIXEL_LIMIT,
        /// The colour behind transparent pixels in `RGB` and `GRAY`: a grey level or (red, green,
        /// blue), from 0 to 255 at any depth. `None` drops alpha, and shows what it was hiding.
        /// A mask is black there instead of white.
        background: Option<OneOrMany<u8>> = Some(255.into()),
        /// `"uint8"` converts deeper images to 8 bits: integers keep their highest 8, and floats
        /// are scaled from 0 to 1. With `INDEX`, the class numbers stay, and must fit.
        dtype: Option<PixelType> = None,
        /// The field to decode in place. By default the only encoded one, which becomes `image`.
        field: Option<String> = None,
    }
}

impl Behaviour for DecodeImage {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        ensure(self.max_pixels > 0, || "max_pixels must be at least 1".into())?;
        let levels = self.background.as_ref().map_or(1, |color| color.as_slice().len());
        ensure(matches!(levels, 1 | 3), || {
            format!("background must be a grey level or (red, green, blue), not {levels} numbers")
        })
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
        let channels = match self.mode {
            ColorMode::Rgb | ColorMode::Pillow => Some(3),
            ColorMode::Gray | ColorMode::Index => Some(1),
            ColorMode::Unchanged => None,
        };
        let (kind, shape) = match output.kind {
            Kind::Frames => {
                let frames = output.shape.as_ref().and_then(|shape| shape[0]);
                (Kind::Array, Some(vec![frames, None, None, channels]))
            }
            _ if channels == Some(1) => (Kind::Image, Some(vec![None, None])),
            // Without a known number of channels, the number of axes is not known either.
            _ => (Kind::Image, channels.map(|_| vec![None, None, channels])),
        };
        (output.kind, output.dtype, output.shape) = (kind, Some(DType::U8), shape);
        output.depth = if self.is_always_uint8() { Depth::Declared } else { Depth::OfFile };
        let mut op = self.clone();
        // White would be a mask's foreground.
        if is_label_map(&output) && self.background_color() == Some([255; 3]) {
            op.background = Some(0.into());
        }
        let chain = Chain::decoding(Self::NAME, place, op);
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

    /// Whether the pixels are uint8 also where the file has more bits.
    fn is_always_uint8(&self) -> bool {
        self.dtype.is_some() || self.mode == ColorMode::Pillow
    }

    fn background_color(&self) -> Option<[u8; 3]> {
        self.background.as_ref().filter(|_| self.mode != ColorMode::Pillow).map(OneOrMany::cycled)
    }

    /// Refuses `what` in the drop-in, which then has Pillow decode it or raise its own error.
    fn leave_to_pillow_if(&self, what: &str, differs: impl FnOnce() -> bool) -> Result<(), Fault> {
        if self.mode == ColorMode::Pillow && differs() {
            return Err(Fault::bad_data(format!("only Pillow gives its own result for {what}")));
        }
        Ok(())
    }

    fn max_bytes(&self) -> u64 {
        self.max_pixels.saturating_mul(MAX_BYTES_PER_PIXEL).max(MIN_BYTE_LIMIT)
    }

    fn admit_bytes(&self, bytes: u64) -> Result<(), Fault> {
        if bytes > self.max_bytes() {
            return Err(Fault::bad_data(format!(
                "the image takes {bytes} bytes, above the limit of {}; raise max_pixels to allow it",
                self.max_bytes()
            )));
        }
        Ok(())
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
