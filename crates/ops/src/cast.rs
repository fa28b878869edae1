//! Changing an array's element type.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use feedline_core::{
    Binding, Context, DType, Depth, Error, Fault, Field, Kernel, Kind, Place, Result, Schema, Sink,
    View,
};
use half::{bf16, f16};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::define::{Behaviour, define_op, ensure};

/// The type that [`Cast`] converts to. Any [`DType`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CastType(DType);

impl From<DType> for CastType {
    fn from(dtype: DType) -> Self {
        Self(dtype)
    }
}

impl JsonSchema for CastType {
    fn schema_name() -> Cow<'static, str> {
        "DType".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string", "enum": DType::ALL})
    }
}

define_op! {
    /// Converts an array to another element type, without scaling, as NumPy's `astype` does.
    ///
    /// A float that does not fit an integer type becomes the nearest that does, and NaN becomes 0.
    Cast(
        /// The new element type.
        dtype: CastType,
    ) {
        /// The field to convert. By default `image`, or else the only array.
        field: Option<String> = None,
    }
}

impl Behaviour for Cast {
    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        let position = match &self.field {
            Some(name) => schema.require(name)?,
            None => default_field(schema)?,
        };
        let (input, to) = (&schema.fields[position], self.dtype.0);
        if input.kind == Kind::Volume {
            return Ok(crate::volume::bind_cast(self, schema, place, position, to));
        }
        ensure(input.dtype.is_some() || input.kind == Kind::Unknown, || {
            let advice = match input.kind {
                Kind::EncodedImage => "put DecodeImage() before it",
                _ => "name another with field=",
            };
            format!("it needs numbers, but {:?} is {}; {advice}", input.name, input.type_name())
        })?;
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
        Ok(Binding::Field { field: position, output, kernel: Box::new(Convert(to)) })
    }
}

fn default_field(schema: &mut Schema) -> Result<usize> {
    if schema.open || schema.position("image").is_some() {
        return schema.require("image");
    }
    let mut arrays = (0..schema.fields.len()).filter(|&at| schema.fields[at].dtype.is_some());
    match (arrays.next(), arrays.next()) {
        (Some(only), None) => Ok(only),
        _ => Err(Error::Argument(format!("say with field= which of {schema} to convert"))),
    }
}

/// Any element, without loss. It is optimised away between `get` and `put`.
#[derive(Clone, Copy)]
enum Number {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

trait Scalar: Pod {
    fn get(self) -> Number;
    fn put(number: Number) -> Self;
}

macro_rules! scalars {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl Scalar for $type {
            #[inline(always)]
            fn get(self) -> Number {
                Number::$variant(self.into())
            }

            #[inline(always)]
            fn put(number: Number) -> Self {
                match number {
                    Number::Signed(value) => value as Self,
                    Number::Unsigned(value) => value as Self,
                    Number::Float(value) => value as Self,
                }
            }
        }
    )*)*};
}

scalars!(Signed: u8, i8, u16, i16, u32, i32, i64; Unsigned: u64; Float: f32, f64;);

macro_rules! half_scalars {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            #[inline(always)]
            fn get(self) -> Number {
                self.to_f32().get()
            }

            /// Through float32 on every CPU, as torch does it.
            #[inline(always)]
            fn put(number: Number) -> Self {
                Self::from_f32(f32::put(number))
            }
        }
    )*};
}

half_scalars!(f16, bf16);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Flag(u8);

impl Scalar for Flag {
    #[inline(always)]
    fn get(self) -> Number {
        Number::Signed((self.0 != 0).into())
    }

    #[inline(always)]
    fn put(number: Number) -> Self {
        Flag((f64::put(number) != 0.0).into())
    }
}

/// Evaluates `$body` with `$alias` standing for the Rust type of `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $alias:ident, $body:expr) => {
        with_type!($dtype, $alias, $body, Bool Flag, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32,
            I32 i32, U64 u64, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $alias:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $alias = $type;
                $body
            })*
            other => Err(Fault::fatal(format!("{other} cannot be converted"))),
        }
    };
}

struct Convert(DType);

impl Kernel for Convert {
    fn run(&self, input: View<'_>, _: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let View::Array(input) = input else { return Err(Fault::fatal("the field is no array")) };
        convert(input.dtype, input.bytes, self.0, output.claim(self.0, input.shape)?)
    }
}

/// Converts the elements of `input` into those of `output`. Both must be aligned.
#[inline]
pub fn convert(from: DType, input: &[u8], to: DType, output: &mut [u8]) -> Result<(), Fault> {
    if output.is_empty() {
        return Ok(());
    }
    with_type!(
        from,
        From,
        with_type!(to, To, {
            convert_as::<From, To>(cast_slice(input), cast_slice_mut(output));
            Ok(())
        })
    )
}

fn convert_as<From: Scalar, To: Scalar>(input: &[From], output: &mut [To]) {
    output.iter_mut().zip(input).for_each(|(to, from)| *to = To::put(from.get()));
}
