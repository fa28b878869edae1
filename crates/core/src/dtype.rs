//! Element types, named as NumPy names them.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A Rust type that arrays can hold.
pub trait Element: sealed::Sealed + Send + Sync {
    /// The [`DType`] of `Self`.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $rust:ty),*) => {
        /// The type of an array's elements, in the machine's byte order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            /// One byte, 0 or 1.
            #[serde(rename = "bool")]
            Bool,
            $(#[doc = $name] #[serde(rename = $name)] $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[DType::Bool, $(DType::$variant),*];

            /// NumPy's name for the type.
            pub fn name(self) -> &'static str {
                match self {
                    DType::Bool => "bool",
                    $(DType::$variant => $name,)*
                }
            }

            /// Bytes in one element.
            #[inline]
            pub fn size(self) -> usize {
                match self {
                    DType::Bool => 1,
                    $(DType::$variant => size_of::<$rust>(),)*
                }
            }
        }

        $(impl sealed::Sealed for $rust {})*

        $(impl Element for $rust {
            const DTYPE: DType = DType::$variant;
        })*
    };
}

dtypes!(
    U8 "uint8" u8, I8 "int8" i8, U16 "uint16" u16, I16 "int16" i16,
    U32 "uint32" u32, I32 "int32" i32, U64 "uint64" u64, I64 "int64" i64,
    F16 "float16" f16, BF16 "bfloat16" bf16, F32 "float32" f32, F64 "float64" f64
);

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.iter().copied().find(|dtype| dtype.name() == name);
        known.ok_or_else(|| Error::Argument(format!("dtype cannot be {name}")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DType {
    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
    }

    /// The value of a white pixel, as torchvision defines it: the largest integer, or 1.
    pub fn white(self) -> f64 {
        let bits = 8 * self.size() as u32;
        match self {
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => (u64::MAX >> (64 - bits)) as f64,
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => (i64::MAX >> (64 - bits)) as f64,
            DType::Bool | DType::F16 | DType::BF16 | DType::F32 | DType::F64 => 1.0,
        }
    }

    /// The bytes of an element with `value`, or `None` if an integer type cannot represent it.
    pub fn element(self, value: f64) -> Option<Vec<u8>> {
        fn whole<T: TryFrom<i128> + bytemuck::Pod>(value: f64) -> Option<Vec<u8>> {
            let own = T::try_from(value as i128).ok().filter(|_| value.fract() == 0.0)?;
            Some(bytemuck::bytes_of(&own).into())
        }
        match self {
            DType::Bool => whole::<u8>(value).filter(|_| value <= 1.0),
            DType::U8 => whole::<u8>(value),
            DType::I8 => whole::<i8>(value),
            DType::U16 => whole::<u16>(value),
            DType::I16 => whole::<i16>(value),
            DType::U32 => whole::<u32>(value),
            DType::I32 => whole::<i32>(value),
            DType::U64 => whole::<u64>(value),
            DType::I64 => whole::<i64>(value),
            DType::F16 => Some(f16::from_f64(value).to_ne_bytes().into()),
            DType::BF16 => Some(bf16::from_f64(value).to_ne_bytes().into()),
            DType::F32 => Some((value as f32).to_ne_bytes().into()),
            DType::F64 => Some(value.to_ne_bytes().into()),
        }
    }

    /// The first element in `bytes`, rounded to an f32.
    pub fn read_f32(self, bytes: &[u8]) -> f32 {
        fn own<T: bytemuck::Pod>(bytes: &[u8]) -> T {
            bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
        }
        match self {
            DType::Bool | DType::U8 => bytes[0].into(),
            DType::I8 => own::<i8>(bytes).into(),
            DType::U16 => own::<u16>(bytes).into(),
            DType::I16 => own::<i16>(bytes).into(),
            DType::U32 => own::<u32>(bytes) as f32,
            DType::I32 => own::<i32>(bytes) as f32,
            DType::U64 => own::<u64>(bytes) as f32,
            DType::I64 => own::<i64>(bytes) as f32,
            DType::F16 => own::<f16>(bytes).into(),
            DType::BF16 => own::<bf16>(bytes).into(),
            DType::F32 => own(bytes),
            DType::F64 => own::<f64>(bytes) as f32,
        }
    }
}
