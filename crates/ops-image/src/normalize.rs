//! The Normalize op.

use feedline_op_kit::prelude::*;
use feedline_pixels::{FloatType, Layout, Normalization, Scaling};

use crate::annotated;
use crate::chain::Chain;
use crate::field::{channels, find_image, leading_axes};

define_op! {
    /// Converts pixels to floats, `(pixel / max_value - mean) / std`, with channels first.
    ///
    /// It replaces torchvision's `ToTensor` and `Normalize`. A height × width image gains a channel
    /// axis, and a clip keeps its frames first. `Normalize(0, 1)` only scales to [0, 1].
    ///
    /// In Python: `ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))`
    Normalize(
        /// One number, or one per channel, on a scale of 0 to 1.
        mean: OneOrMany<f64>,
        /// One number, or one per channel, on a scale of 0 to 1.
        std: OneOrMany<f64>,
    ) {
        /// The output dtype. 16-bit types are the float32 result, rounded to nearest.
        dtype: FloatType = FloatType::Float32,
        /// The order of the output's axes.
        layout: Layout = Layout::Chw,
        /// The field to transform (default: the only image).
        field: Option<String> = None,
        /// The pixel value that maps to 1, such as 4095 for a 12-bit scan (default: 255 for uint8,
        /// 65535 for uint16, 1 for floats).
        max_value: Option<f64> = None,
        /// To match torchvision's last bit on uint8 pixels: `divide` for its `ToTensor`, or
        /// `multiply` for its `ToDtype`. The default is one faster multiplication and addition.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        scaling: Option<Scaling> = None,
    }
}

impl Normalize {
    fn normalization(&self) -> Normalization {
        let Self { mean, std, max_value, dtype, layout, .. } = self;
        let fused =
            Normalization::new(mean.as_slice(), std.as_slice(), *max_value, *dtype, *layout);
        self.scaling.into_iter().fold(fused, Normalization::stepwise)
    }
}

impl Behaviour for Normalize {
    const TAKES_STATISTICS: bool = true;
    const WIDENS: bool = true;

    fn check(&self) -> Result<()> {
        let mean = self.mean.as_slice();
        let std = self.std.as_slice();
        for (name, values) in [("mean", mean), ("std", std)] {
            ensure(!values.is_empty() && values.iter().all(|v| v.is_finite()), || {
                format!("{name} must be one or more finite numbers, not {values:?}")
            })?;
        }
        if let Some(max_value) = self.max_value {
            ensure(max_value > 0.0, || format!("max_value must be above 0, not {max_value}"))?;
        }
        let is_plain =
            (self.dtype, self.layout, self.max_value) == (FloatType::Float32, Layout::Chw, None);
        ensure(is_plain || self.scaling.is_none(), || {
            "scaling requires the default dtype, layout and max_value".into()
        })?;
        let normalization = self.normalization();
        let is_usable = |channel| {
            let [scale, bias] = normalization.of_channel(channel, DType::U8);
            scale > 0.0 && scale.is_finite() && bias.is_finite()
        };
        ensure((0..mean.len().max(std.len())).all(is_usable), || {
            format!("std must be above 0, not {std:?}")
        })?;
        // Means on a scale of 0 to 255 are a common mistake, and would silently ruin training.
        let is_unscaled = mean.iter().chain(std).all(|&value| value > 1.0);
        ensure(!is_unscaled || self.max_value.is_some(), || {
            format!(
                "mean {mean:?} and std {std:?} apply after scaling to 0..1; divide them by 255, or \
                 pass max_value=1 to give them in the pixels' own units"
            )
        })
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = find_image(schema, self.field.as_deref())?;
        let mut output = schema.fields[field].clone();
        let channels = channels(&output);
        let normalization = self.normalization();
        if let Some(problem) = channels.and_then(|channels| normalization.mismatch(channels)) {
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
        output.kind = Kind::Array;
        output.dtype = Some(self.dtype.into());
        output.depth = Depth::Converted;
        let chain = Chain::normalizing(Self::NAME, position, normalization);
        annotated::bind(chain, schema, field, output, self.field.as_deref())
    }
}
