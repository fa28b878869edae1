//! The conversion of pixels to normalised floats.

use feedline_core::{DType, Shape};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::geometry::Size;

/// The element types that `Normalize` can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FloatType {
    /// IEEE single precision.
    Float32,
    /// IEEE half precision.
    Float16,
    /// The upper half of a float32.
    BFloat16,
}

impl From<FloatType> for DType {
    #[inline]
    fn from(dtype: FloatType) -> Self {
        match dtype {
            FloatType::Float32 => DType::F32,
            FloatType::Float16 => DType::F16,
            FloatType::BFloat16 => DType::BF16,
        }
    }
}

/// The order of an image's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Layout {
    /// Channels, height, width.
    #[serde(alias = "chw")]
    Chw,
    /// Height, width, channels.
    #[serde(alias = "hwc")]
    Hwc,
}

/// How torchvision scales uint8 pixels to floats, before it subtracts and divides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Scaling {
    /// By 255, as `ToTensor` does.
    Divide,
    /// By 1/255, as `ToDtype` does.
    Multiply,
}

/// `(pixel / max_value - mean) / std`, and the type and layout to store it in.
pub struct Normalization {
    mean: Vec<f64>,
    std: Vec<f64>,
    /// By default the white of the pixels' type.
    max_value: Option<f64>,
    /// The output type.
    pub dtype: FloatType,
    pub(crate) layout: Layout,
    /// [`Self::of_channel`] for uint8 pixels, computed once.
    pub(crate) scale: [f32; 4],
    pub(crate) bias: [f32; 4],
    /// The results for uint8 pixels, if they must be rounded as by torchvision.
    pub(crate) tables: Option<Box<[[f32; 256]; 4]>>,
}

impl Normalization {
    /// `mean` and `std` must not be empty.
    pub fn new(
        mean: &[f64],
        std: &[f64],
        max_value: Option<f64>,
        dtype: FloatType,
        layout: Layout,
    ) -> Self {
        let mut new = Self {
            mean: mean.into(),
            std: std.into(),
            max_value,
            dtype,
            layout,
            scale: [0.0; 4],
            bias: [0.0; 4],
            tables: None,
        };
        for channel in 0..4 {
            [new.scale[channel], new.bias[channel]] = new.of_channel(channel, DType::U8);
        }
        new
    }

    /// Rounds after every step, as torchvision does. The output must be float32 planes.
    pub fn stepwise(mut self, scaling: Scaling) -> Self {
        let table = |channel: usize| {
            let mean = self.mean[channel % self.mean.len()] as f32;
            let std = self.std[channel % self.std.len()] as f32;
            std::array::from_fn(|level| match scaling {
                Scaling::Divide => (level as f32 / 255.0 - mean) / std,
                Scaling::Multiply => (level as f32 * (1.0 / 255.0) - mean) / std,
            })
        };
        self.tables = Some(Box::new(std::array::from_fn(table)));
        self
    }

    /// The scale and the bias for one channel of pixels of any type.
    pub fn of_channel(&self, channel: usize, pixels: DType) -> [f32; 2] {
        let mean = self.mean[channel % self.mean.len()];
        let std = self.std[channel % self.std.len()];
        let white = self.max_value.unwrap_or(pixels.white());
        [(1.0 / (white * std)) as f32, (-mean / std) as f32]
    }

    /// The reason, if any, why it does not fit an image with this many channels.
    #[inline]
    pub fn mismatch(&self, channels: usize) -> Option<String> {
        let lens = [("mean", self.mean.len()), ("std", self.std.len())];
        let (name, len) = lens.into_iter().find(|(_, len)| ![1, channels].contains(len))?;
        Some(format!(
            "{name} has {len} values, but the image has {channels} channels; give one, or one for \
             each channel"
        ))
    }

    /// The output shape for one image.
    #[inline]
    pub fn shape(&self, Size { height, width }: Size, channels: usize) -> Shape {
        let shape = match self.layout {
            Layout::Chw => [channels, height, width, 0],
            Layout::Hwc => [height, width, channels, 0],
        };
        Shape::from_buf_and_len(shape, 3)
    }
}
