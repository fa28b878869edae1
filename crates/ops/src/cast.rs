//! The Cast op.

use feedline_op_kit::prelude::*;

/// The type that [`Cast`] converts to. Any [`DType`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CastType(DType);

impl From<DType> for CastType {
    fn from(dtype: DType) -> Self {
        Self(dtype)
    }
}

impl_json_schema!(CastType, {"type": "string", "enum": DType::ALL});

define_op! {
    /// Converts an array to another dtype without scaling, like NumPy's `astype`.
    ///
    /// Floats outside an integer type's range saturate, and NaN becomes 0.
    ///
    /// In Python: `ops.Cast("float32", field="label")`
    Cast(
        /// The new dtype.
        dtype: CastType,
    ) {
        /// The field to convert (default: `image`, or else the only array).
        field: Option<String> = None,
    }
}

impl Behaviour for Cast {
    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let index = match &self.field {
            Some(name) => schema.require(name)?,
            None if schema.open || schema.position("image").is_some() => schema.require("image")?,
            None => only_array(schema)?,
        };
        let input = &schema.fields[index];
        let to = self.dtype.0;
        if input.kind == Kind::Volume {
            return Ok(feedline_ops_volume::bind_cast(self, schema, position, index, to));
        }
        let advice = match input.kind {
            Kind::EncodedImage => "put DecodeImage() before it",
            _ => "name another with field=",
        };
        check_type(input.dtype.is_some() || input.kind == Kind::Unknown, input, "numbers", advice)?;
        let mut output = input.clone();
        output.dtype = Some(to);
        let was_image = input.kind == Kind::Image || input.depth != Depth::Declared;
        output.depth =
            if was_image && to != DType::U8 { Depth::Converted } else { Depth::Declared };
        output.kind = match input.shape.as_deref() {
            Some(_) if input.kind == Kind::Mask => Kind::Mask,
            Some(shape) => Field::array_kind(to, shape),
            None => Kind::Unknown,
        };
        Ok(Binding::Field { field: index, output, kernel: Box::new(Convert(to)) })
    }
}

struct Convert(DType);

impl Kernel for Convert {
    fn run(&self, input: View<'_>, _: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let input = expect_array(input)?;
        convert(input.dtype, input.bytes, self.0, output.claim(self.0, input.shape)?)
    }
}
