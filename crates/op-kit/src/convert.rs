//! Conversion between element types.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use feedline_core::{DType, Fault};
use half::{bf16, f16};

/// Holds any element without loss. It is optimised away between `get` and `put`.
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

            /// Converts through float32 on every CPU, as torch does.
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

/// Converts the elements of `input` into those of `output`. Both must be aligned.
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
