//! Arrays from their stored bytes or numbers.

use feedline_core::{Array, Buffer, DType, Fault, Value, byte_len};
use feedline_format_core::numbers::Number;

/// The array of `shape` whose elements are `bytes`.
pub fn shaped(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Value, Fault> {
    if bytes.len() != byte_len(dtype, shape) {
        return Err(super::type_mismatch());
    }
    Ok(Value::Array(Array::from_buffer(dtype, shape, Buffer::copy_of(bytes)?)))
}

/// Rebuilds the array whose elements were stored as `numbers`.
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
