//! Iterating over an array of any element type as numbers.

use feedline_core::{ArrayView, DType};

#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

pub fn numbers(array: ArrayView<'_>) -> impl ExactSizeIterator<Item = Number> {
    fn read<T: bytemuck::Pod>(bytes: &[u8]) -> T {
        bytemuck::pod_read_unaligned(bytes)
    }
    array.bytes.chunks_exact(array.dtype.size()).map(move |bytes| match array.dtype {
        DType::F16 => Number::Float(read::<half::f16>(bytes).into()),
        DType::BF16 => Number::Float(read::<half::bf16>(bytes).into()),
        DType::F32 => Number::Float(read::<f32>(bytes).into()),
        DType::F64 => Number::Float(read(bytes)),
        DType::I8 => Number::Integer(read::<i8>(bytes).into()),
        DType::I16 => Number::Integer(read::<i16>(bytes).into()),
        DType::I32 => Number::Integer(read::<i32>(bytes).into()),
        DType::I64 => Number::Integer(read::<i64>(bytes).into()),
        _ => Number::Integer(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | i128::from(byte))),
    })
}
