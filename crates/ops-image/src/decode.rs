//! The DecodeImage op.

use feedline_image_decode::{ColorMode, DecodeConfig};
use feedline_op_kit::prelude::*;
use feedline_pixels::MAX_PIXELS;

use crate::annotated;
use crate::chain::Chain;
use crate::field::positions_of;
use crate::resize::Resize;
use crate::role::{is_annotation, is_label_map};

/// A type that [`DecodeImage`] converts every image to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PixelType {
    /// 8 bits.
    Uint8,
}

define_op! {
    /// Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM to upright pixels, height × width × 3.
    ///
    /// The format is detected from the bytes, never the name. Grayscale, palette and CMYK images
    /// become RGB, transparency is composited on white, and an animation gives its first frame.
    /// Color profiles are ignored. A clip becomes frames × height × width × 3.
    ///
    /// Pixels are uint8, but a file with more than 8 bits keeps its dtype and values, such as
    /// uint16 or float32. See [image files](images.md) for each format.
    ///
    /// In Python: `ops.DecodeImage("INDEX", field="mask")`
    DecodeImage() {
        /// `GRAY` returns height × width, weighted as Pillow's `convert("L")`. `INDEX` returns a
        /// mask's class numbers in that shape: palette indices or gray levels. `UNCHANGED` keeps
        /// all channels, including alpha; a single channel gives height × width.
        mode: ColorMode = ColorMode::Rgb,
        /// Whether to apply the orientation tag, as viewers do.
        apply_exif_orientation: bool = true,
        /// An image whose header claims more pixels is rejected before any allocation.
        max_pixels: u64 = MAX_PIXELS,
        /// The color behind transparent pixels in `RGB` and `GRAY`: a gray level or (red, green,
        /// blue), from 0 to 255 at any bit depth. `None` drops alpha and shows the pixels under it.
        /// For a mask, white is replaced by black.
        background: Option<OneOrMany<u8>> = Some(255.into()),
        /// `"uint8"` converts deeper images to 8 bits: integers keep their highest 8, and floats
        /// are scaled from [0, 1]. With `INDEX`, class numbers are unchanged and must fit.
        dtype: Option<PixelType> = None,
        /// The field to decode in place (default: the only encoded one, which is renamed `image`).
        field: Option<String> = None,
        /// Whether a JPEG that the next ops crop and shrink is decoded at 1/2, 1/4 or 1/8 of its
        /// size, as with Pillow's `draft`. It is faster, and [changes pixels slightly](images.md#reduced-decoding).
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        reduce: bool = false,
    }
}

impl Behaviour for DecodeImage {
    const VERSION: u32 = 2;

    fn fuses_until(&self) -> Option<&'static str> {
        self.reduce.then_some(Resize::NAME)
    }

    fn check(&self) -> Result<()> {
        ensure(self.max_pixels > 0, || "max_pixels must be at least 1".into())?;
        let levels = self.background.as_ref().map_or(1, |color| color.as_slice().len());
        ensure(matches!(levels, 1 | 3), || {
            format!("background must be a grey level or (red, green, blue), not {levels} numbers")
        })
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = match &self.field {
            Some(name) => schema.require(name)?,
            None => only_encoded(schema)?,
        };
        let mut output = schema.fields[field].clone();
        let is_encoded =
            matches!(output.kind, Kind::EncodedImage | Kind::Bytes | Kind::Frames | Kind::Unknown);
        check_type(is_encoded, &output, "the bytes of an image file", "leave it out")?;
        if self.field.is_none() && output.kind != Kind::Frames {
            ensure(schema.position("image").is_none_or(|image| image == field), || {
                format!("its result would replace \"image\"; pass field={:?}", output.name)
            })?;
            output.name = "image".into();
        }
        let channels = self.mode.channels();
        let (kind, shape) = match output.kind {
            Kind::Frames => {
                let frames = output.shape.as_ref().and_then(|shape| shape[0]);
                (Kind::Array, Some(vec![frames, None, None, channels]))
            }
            _ if channels == Some(1) => (Kind::Image, Some(vec![None, None])),
            // Without a known number of channels, the number of axes is not known either.
            _ => (Kind::Image, channels.map(|_| vec![None, None, channels])),
        };
        output.kind = kind;
        output.dtype = Some(DType::U8);
        output.shape = shape;
        let is_pillow = self.mode == ColorMode::Pillow;
        let is_always_uint8 = self.dtype.is_some() || is_pillow;
        output.depth = if is_always_uint8 { Depth::Declared } else { Depth::OfFile };
        let mut background = self.background.as_ref().filter(|_| !is_pillow).map(OneOrMany::cycled);
        // White would be a mask's foreground.
        if is_label_map(&output) && background == Some([255; 3]) {
            background = Some([0; 3]);
        }
        let Self { mode, apply_exif_orientation, max_pixels, .. } = *self;
        let config = DecodeConfig {
            mode,
            apply_exif_orientation,
            max_pixels,
            background,
            is_always_uint8,
            reduces: self.reduce,
            stops_early: false,
        };
        let chain = Chain::decoding(Self::NAME, position, config);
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
        encoded.retain(|&at| !is_annotation(&schema.fields[at]));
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
