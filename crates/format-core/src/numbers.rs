//! The elements of an array of any type, as numbers.

use feedline_core::{ArrayView, DType};

#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

pub fn numbers(array: ArrayView<'_>) -> impl ExactSizeIterator<Item = Number> {
    fn own<T: bytemuck::Pod>(bytes: &[u8]) -> T {
        bytemuck::pod_read_unaligned(bytes)
    }
    array.bytes.chunks_exact(array.dtype.size()).map(move |bytes| match array.dtype {
        DType::F16 => Number::Float(own::<half::f16>(bytes).into()),
        DType::BF16 => Number::Float(own::<half::bf16>(bytes).into()),
        DType::F32 => Number::Float(own::<f32>(bytes).into()),
        DType::F64 => Number::Float(own(bytes)),
        DType::I8 => Number::Integer(own::<i8>(bytes).into()),
        DType::I16 => Number::Integer(own::<i16>(bytes).into()),
        DType::I32 => Number::Integer(own::<i32>(bytes).into()),
        DType::I64 => Number::Integer(own::<i64>(bytes).into()),
        _ => Number::Integer(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | i128::from(byte))),
    })
}
