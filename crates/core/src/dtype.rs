//! Element types, named as NumPy names them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A Rust type that arrays can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The element type that stands for `Self`.
    const DTYPE: DType;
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

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DType {
    /// The element that `bytes` start with, as nearly as an f32 can hold it.
    #[doc(hidden)]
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
