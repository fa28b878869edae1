//! The settings of the decoders, and the limits that follow from them.

use feedline_core::Fault;
use feedline_pixels::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// With `max_pixels`, these bound the memory for an image with many channels.
const MAX_BYTES_PER_PIXEL: u64 = 32;
const MIN_BYTE_LIMIT: u64 = 512 << 20;

/// The colour format that `DecodeImage` returns.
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
    /// Height × width: the class numbers of a label image.
    #[serde(alias = "index", alias = "P")]
    Index,
    /// The file's own channels. Grey is height × width.
    #[serde(alias = "unchanged")]
    Unchanged,
    /// For the drop-in: exactly Pillow's `convert("RGB")`, or an error that defers to Pillow.
    #[doc(hidden)]
    #[schemars(skip)]
    #[serde(rename = "_PILLOW")]
    Pillow,
}

impl ColorMode {
    /// The number of channels in the result, unless it depends on the file.
    #[doc(hidden)]
    #[inline]
    pub fn channels(self) -> Option<usize> {
        match self {
            ColorMode::Rgb | ColorMode::Pillow => Some(3),
            ColorMode::Gray | ColorMode::Index => Some(1),
            ColorMode::Unchanged => None,
        }
    }
}

/// How to decode an image.
pub struct DecodeConfig {
    /// The colour format of the result.
    pub mode: ColorMode,
    /// Whether to apply the orientation tag.
    pub apply_exif_orientation: bool,
    /// A larger image is rejected.
    pub max_pixels: u64,
    /// The colour behind transparent pixels. `None` drops alpha.
    pub background: Option<[u8; 3]>,
    /// Whether the pixels are uint8 even if the file has more bits.
    pub is_always_uint8: bool,
    /// Whether a JPEG that is about to be shrunk may be decoded at a reduced scale.
    pub reduces: bool,
    /// Whether a JPEG is read only as far as its crop, so that damage below that goes unnoticed.
    pub stops_early: bool,
}

impl DecodeConfig {
    /// In the drop-in's mode, fails if `differs`. Pillow then decodes `what` or raises its own
    /// error.
    pub(crate) fn leave_to_pillow_if(
        &self,
        what: &str,
        differs: impl FnOnce() -> bool,
    ) -> Result<(), Fault> {
        if self.mode == ColorMode::Pillow && differs() {
            return Err(Fault::bad_data(format!("Pillow must decode {what}")));
        }
        Ok(())
    }

    pub(crate) fn max_bytes(&self) -> u64 {
        self.max_pixels.saturating_mul(MAX_BYTES_PER_PIXEL).max(MIN_BYTE_LIMIT)
    }

    pub(crate) fn check_bytes(&self, bytes: u64) -> Result<(), Fault> {
        if bytes > self.max_bytes() {
            return Err(Fault::bad_data(format!(
                "the image takes {bytes} bytes, above the limit of {}; raise max_pixels to allow it",
                self.max_bytes()
            )));
        }
        Ok(())
    }

    pub(crate) fn check_size(&self, size: Size) -> Result<(), Fault> {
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
