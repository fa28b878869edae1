//! Lossless promotion to one numeric type, for a column whose type differs between shards.

use feedline_core::{DType, Fault};

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64)
}

/// The type for numbers of both types, if there is one. Only a 64-bit integer may not fit it.
pub fn common_type(a: DType, b: DType) -> Option<DType> {
    if a == b {
        return Some(a);
    }
    if a == DType::Bool || b == DType::Bool {
        return None;
    }
    if a.is_float() == b.is_float() && is_signed(a) == is_signed(b) && a.size() != b.size() {
        return Some(if a.size() > b.size() { a } else { b });
    }
    Some(if a.is_float() || b.is_float() { DType::F64 } else { DType::I64 })
}

/// `integer` as a float64, unless that would round it.
pub fn exact_float(integer: i128) -> Option<f64> {
    Some(integer as f64).filter(|&float| float as i128 == integer)
}

/// The error for an `integer` that `dtype` cannot represent.
pub fn inexact(integer: &str, dtype: DType) -> Fault {
    Fault::bad_data(format!(
        "the integer {integer} does not fit {dtype}, which is its column's type; store the column as \
         int64, uint64 or text in every shard, or leave it out with columns=[...]"
    ))
}

/// Numbers that were converted to another type.
pub struct Promoted {
    pub bytes: Vec<u8>,
    /// The position and the value of each integer that did not fit, in order.
    pub inexact: Vec<(usize, i128)>,
}

/// Converts the elements in `bytes` to a type that [`common_type`] returned for `from`.
pub fn promote(bytes: &[u8], from: DType, to: DType) -> Promoted {
    let mut output = Vec::with_capacity(bytes.len() / from.size() * to.size());
    let mut inexact = Vec::new();
    for (at, element) in bytes.chunks_exact(from.size()).enumerate() {
        if from.is_float() {
            let float = from.read_f32(element);
            match to {
                DType::F32 => output.extend(float.to_le_bytes()),
                _ => output.extend(f64::from(float).to_le_bytes()),
            }
            continue;
        }
        let is_negative = is_signed(from) && element[element.len() - 1] >= 0x80;
        let mut wide = [if is_negative { 0xff } else { 0 }; 16];
        wide[..element.len()].copy_from_slice(element);
        let integer = i128::from_le_bytes(wide);
        let fits = if to == DType::F64 {
            output.extend((integer as f64).to_le_bytes());
            exact_float(integer).is_some()
        } else {
            output.extend(&wide[..to.size()]);
            to != DType::I64 || i64::try_from(integer).is_ok()
        };
        if !fits {
            inexact.push((at, integer));
        }
    }
    Promoted { bytes: output, inexact }
}
