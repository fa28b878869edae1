//! Reading and writing the bytes of a .npy file.

mod header;

use feedline_core::{Array, Buffer, DType, Fault, Shape, Value, byte_len};

pub use self::header::{MAGIC, read_npy_header};
use crate::array_header::Header;

pub fn is_transposed(header: &Header) -> bool {
    header.fortran_order && header.shape.iter().filter(|&&len| len > 1).count() > 1
}

/// Converts `stored` to an array of `shape`, in native byte order and row-major layout.
pub fn tidy(header: &Header, shape: &[usize], stored: &[u8]) -> Result<Array, Fault> {
    let size = header.stored.size();
    let mut buffer = Buffer::copy_of(stored)?;
    if is_transposed(header) {
        let strides: Shape =
            (0..shape.len()).map(|axis| byte_len(header.stored, &shape[axis + 1..])).collect();
        let mut index = vec![0; shape.len()];
        let mut offset = 0;
        for element in stored.chunks_exact(size) {
            buffer[offset..offset + size].copy_from_slice(element);
            for axis in 0..shape.len() {
                index[axis] += 1;
                offset += strides[axis];
                if index[axis] < shape[axis] {
                    break;
                }
                index[axis] = 0;
                offset -= shape[axis] * strides[axis];
            }
        }
    }
    if header.swapped {
        buffer.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    Ok(Array::from_buffer(header.stored, shape, buffer))
}

/// Parses a complete .npy file.
pub fn npy_value(mut file: &[u8]) -> Result<Value, Fault> {
    let header = read_npy_header(&mut file)?;
    let stored = file.get(..header.data_bytes()).ok_or_else(|| header.too_short("it has fewer"))?;
    tidy(&header, &header.shape, stored).map(Value::Array)
}

pub fn npy_header(dtype: DType, shape: &[usize]) -> Vec<u8> {
    let code = if dtype == DType::Bool { "b" } else { &dtype.name()[..1] };
    let shape: String = shape.iter().map(|len| format!("{len},")).collect();
    let size = dtype.size();
    let dict = format!("{{'descr': '<{code}{size}', 'fortran_order': False, 'shape': ({shape})}}");
    let len = (dict.len() + 11).next_multiple_of(64) - 10;
    let padded = format!("{dict:0$}\n", len - 1);
    [b"\x93NUMPY\x01\0", &(len as u16).to_le_bytes()[..], padded.as_bytes()].concat()
}
