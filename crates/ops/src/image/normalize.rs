//! The Normalize op.

use feedline_core::{Binding, DType, Depth, Error, Kind, Place, Result, Schema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::annotated;
use super::chain::Chain;
use super::field::{channels, find_image, leading_axes};
use crate::OneOrMany;
use crate::define::{Behaviour, Declared, define_op, ensure};

/// The element types that [`Normalize`] can write.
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

define_op! {
    /// Turns pixels into floats, `(pixel / max_value - mean) / std`, with the channels first.
    ///
    /// It does the work of torchvision's `ToTensor` and `Normalize`. A grey image of height × width
    /// gains a channel axis, and a clip keeps its frames first. `Normalize(0, 1)` only scales to the range from 0 to 1.
    Normalize(
        /// One number, or one for each channel, on the scale from 0 to 1.
        mean: OneOrMany<f64>,
        /// One number, or one for each channel, on the scale from 0 to 1.
        std: OneOrMany<f64>,
    ) {
        /// The result's type. The 16-bit types are the float32 result, rounded to nearest.
        dtype: FloatType = FloatType::Float32,
        /// The order of the result's axes.
        layout: Layout = Layout::Chw,
        /// The field to change. By default the only image.
        field: Option<String> = None,
        /// The pixel value that becomes 1, such as 4095 for a 12-bit scan. By default that of each
        /// image's type: 255 for uint8, 65535 for uint16 and 1 for floats.
        max_value: Option<f64> = None,
    }
}

/// `pixel * scale + bias` for each channel, and the form to store it in.
pub struct Affine {
    /// For uint8 pixels.
    pub scale: [f32; 4],
    pub bias: [f32; 4],
    pub dtype: FloatType,
    pub layout: Layout,
    pub op: Normalize,
}

impl Affine {
    /// The scale and the bias for one channel of pixels of any type.
    pub fn of_channel(&self, channel: usize, pixels: DType) -> [f32; 2] {
        self.op.of_channel(channel, pixels)
    }
}

impl Normalize {
    pub(super) fn affine(&self) -> Affine {
        let [scale, bias] = [0, 1]
            .map(|part| std::array::from_fn(|channel| self.of_channel(channel, DType::U8)[part]));
        Affine { scale, bias, dtype: self.dtype, layout: self.layout, op: self.clone() }
    }

    fn of_channel(&self, channel: usize, pixels: DType) -> [f32; 2] {
        let [mean, std] = self.named_params().map(|(_, values)| values[channel % values.len()]);
        let white = self.max_value.unwrap_or(pixels.white());
        [(1.0 / (white * std)) as f32, (-mean / std) as f32]
    }

    fn named_params(&self) -> [(&str, &[f64]); 2] {
        [("mean", self.mean.as_slice()), ("std", self.std.as_slice())]
    }

    /// Why it does not fit an image of so many channels, if it does not.
    #[inline]
    pub(super) fn misfit(&self, channels: usize) -> Option<String> {
        let is_misfit = |(_, values): &(&str, &[f64])| ![1, channels].contains(&values.len());
        let (name, values) = self.named_params().into_iter().find(is_misfit)?;
        Some(format!(
            "{name} has {} values, but the image has {channels} channels; give one, or one for \
             each channel",
            values.len()
        ))
    }
}

impl Behaviour for Normalize {
    const TAKES_STATISTICS: bool = true;
    const WIDENS: bool = true;

    fn check(&self) -> Result<()> {
        for (name, values) in self.named_params() {
            ensure(!values.is_empty() && values.iter().all(|v| v.is_finite()), || {
                format!("{name} must be one or more finite numbers, not {values:?}")
            })?;
        }
        if let Some(max_value) = self.max_value {
            ensure(max_value > 0.0, || format!("max_value must be above 0, not {max_value}"))?;
        }
        let [(_, mean), (_, std)] = self.named_params();
        let is_usable = |channel| {
            let [scale, bias] = self.of_channel(channel, DType::U8);
            scale > 0.0 && scale.is_finite() && bias.is_finite()
        };
        ensure((0..mean.len().max(std.len())).all(is_usable), || {
            format!("std must be above 0, not {std:?}")
        })?;
        // Means on the scale of 0 to 255 are a common slip, and would ruin training quietly.
        let is_unscaled = mean.iter().chain(std).all(|&value| value > 1.0);
        ensure(!is_unscaled || self.max_value.is_some(), || {
            format!(
                "mean {mean:?} and std {std:?} apply after scaling to 0..1; divide them by 255, or \
                 pass max_value=1 to give them in the pixels' own units"
            )
        })
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let field = find_image(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        let channels = channels(&output);
        if let Some(problem) = channels.and_then(|channels| self.misfit(channels)) {
            return Err(Error::Argument(problem));
        }
        ensure(output.depth != Depth::Converted || self.max_value.is_some(), || {
            format!(
                "{:?} was converted to {}, so its range is unknown; start from uint8 or the \
                 file's own type, or pass max_value=",
                output.name,
                output.type_name()
            )
        })?;
        let leading = leading_axes(&output);
        if let Some(shape) = &mut output.shape {
            shape.truncate(leading + 2);
            shape.insert(if self.layout == Layout::Chw { leading } else { leading + 2 }, channels);
        }
        (output.kind, output.dtype) = (Kind::Array, Some(self.dtype.into()));
        output.depth = Depth::Converted;
        let chain = Chain::normalizing(Self::NAME, place, self.affine());
        annotated::bind(chain, schema, field, output, self.field.as_deref())
    }
}
