//! The elements of an array of any type, as numbers and back.

use feedline_core::{Array, ArrayView, Buffer, DType, Fault, Value, byte_len};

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

/// The array of `shape` whose elements are `bytes`.
pub fn shaped(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Value, Fault> {
    if bytes.len() != byte_len(dtype, shape) {
        return Err(super::misfit());
    }
    Ok(Value::Array(Array::from_buffer(dtype, shape, Buffer::copy_of(bytes)?)))
}

/// The array that `numbers` came from.
pub fn array_of(
    dtype: DType,
    shape: &[usize],
    numbers: impl Iterator<Item = Number>,
) -> Result<Value, Fault> {
    let mut bytes = Vec::new();
    for number in numbers {
        match (number, dtype) {
            (Number::Float(float), DType::F16) => {
                bytes.extend(half::f16::from_f64(float).to_le_bytes())
            }
            (Number::Float(float), DType::F32) => bytes.extend((float as f32).to_le_bytes()),
            (Number::Float(float), _) => bytes.extend(float.to_le_bytes()),
            (Number::Integer(integer), _) => bytes.extend(&integer.to_le_bytes()[..dtype.size()]),
        }
    }
    shaped(dtype, shape, &bytes)
}
