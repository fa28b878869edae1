//! The Normalize op.

use feedline_core::{Binding, DType, Kind, Place, Result, Schema};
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
    /// Turns uint8 pixels into floats, `(pixel / 255 - mean) / std`, with the channels first.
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
    }
}

/// `pixel * scale + bias` for each channel, and the form to store it in.
pub struct Affine {
    pub scale: [f32; 4],
    pub bias: [f32; 4],
    pub dtype: FloatType,
    pub layout: Layout,
}

impl Normalize {
    fn affine(&self) -> Affine {
        let (mean, std) = (self.mean.cycled::<4>(), self.std.cycled::<4>());
        let scale = std.map(|std| (1.0 / (255.0 * std)) as f32);
        let bias = std::array::from_fn(|channel| (-mean[channel] / std[channel]) as f32);
        Affine { scale, bias, dtype: self.dtype, layout: self.layout }
    }

    fn named_params(&self) -> [(&str, &[f64]); 2] {
        [("mean", self.mean.as_slice()), ("std", self.std.as_slice())]
    }
}

impl Behaviour for Normalize {
    const TAKES_STATISTICS: bool = true;
    const WIDENS: bool = true;

    fn check(&self) -> Result<()> {
        for (name, values) in self.named_params() {
            ensure(matches!(values.len(), 1..=4) && values.iter().all(|v| v.is_finite()), || {
                format!("{name} must be 1 to 4 finite numbers, not {values:?}")
            })?;
        }
        let (Affine { scale, bias, .. }, std) = (self.affine(), self.std.as_slice());
        ensure(
            scale.iter().all(|&s| s > 0.0) && scale.iter().chain(&bias).all(|v| v.is_finite()),
            || format!("std must be above 0, not {std:?}"),
        )?;
        // Means on the scale of 0 to 255 are a common slip, and would ruin training quietly.
        let mean = self.mean.as_slice();
        ensure(!(mean.iter().all(|&m| m > 1.0) && std.iter().all(|&s| s > 1.0)), || {
            format!("mean {mean:?} and std {std:?} apply after scaling to 0..1; divide them by 255")
        })
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let field = find_image(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        let channels = channels(&output);
        for (name, values) in self.named_params() {
            let (given, channels) = (values.len(), channels.unwrap_or(values.len()));
            ensure(given == 1 || given == channels, || {
                format!(
                    "{name} has {given} values, but {:?} is {}; give one, or one for each channel",
                    output.name,
                    output.type_name()
                )
            })?;
        }
        let leading = leading_axes(&output);
        if let Some(shape) = &mut output.shape {
            shape.truncate(leading + 2);
            shape.insert(if self.layout == Layout::Chw { leading } else { leading + 2 }, channels);
        }
        (output.kind, output.dtype) = (Kind::Array, Some(self.dtype.into()));
        let chain = Chain::normalizing(Self::NAME, place, self.affine());
        annotated::bind(chain, schema, field, output, self.field.as_deref())
    }
}
