//! The header of NumPy's .npy format, versions 1 to 3.

use std::io::Read;

use feedline_core::{DType, Fault, Shape};
use feedline_store::file::stream_fault;

use crate::array_header::{Header, wrong_format};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit is far lower.
const MAX_HEADER_BYTES: usize = 1 << 20;
/// The limit of NumPy 1.
const MAX_AXES: usize = 32;

pub fn read_npy_header(file: &mut dyn Read) -> Result<Header, Fault> {
    let mut head = Vec::new();
    file.take(8).read_to_end(&mut head).map_err(stream_fault)?;
    if !MAGIC.starts_with(&head[..head.len().min(MAGIC.len())]) {
        return Err(wrong_format(head, file, "a .npy file"));
    }
    let mut read = |len: usize| {
        let mut bytes = vec![0; len];
        file.read_exact(&mut bytes).map(|()| bytes).map_err(stream_fault)
    };
    let len_bytes = match head.strip_prefix(MAGIC).filter(|version| version.len() == 2) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some(version) => {
            return Err(Fault::bad_data(format!(".npy version {version:?} is not supported")));
        }
        None => return Err(Fault::bad_data("it is truncated")),
    };
    let len = read(len_bytes)?.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    let damaged = || Fault::bad_data("its .npy header is damaged");
    let text = read(Some(len).filter(|&len| len <= MAX_HEADER_BYTES).ok_or_else(damaged)?)?;
    let text = String::from_utf8_lossy(&text).replace('"', "'");

    let (stored, swapped) = element_type(value_of(&text, "descr").ok_or_else(damaged)?)?;
    let fortran_order = match value_of(&text, "fortran_order") {
        Some(value) if value.starts_with("True") => true,
        Some(value) if value.starts_with("False") => false,
        _ => return Err(damaged()),
    };
    let shape = value_of(&text, "shape").and_then(shape).ok_or_else(damaged)?;
    let offset = (8 + len_bytes + len) as u64;
    Ok(Header {
        stored,
        swapped,
        shape,
        fortran_order,
        offset,
        scaling: None,
        spacing: None,
        placement: None,
    })
}

/// The rest of the header's Python dict, starting at the value of `key`.
fn value_of<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    Some(text.split_once(&format!("'{key}'"))?.1.trim_start().strip_prefix(':')?.trim_start())
}

fn shape(value: &str) -> Option<Shape> {
    let dims = value.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    // Python 2 wrote an L after long integers.
    let dims =
        dims.filter(|dim| !dim.is_empty()).map(|dim| dim.trim_end_matches('L').parse::<u32>());
    let shape: Shape = dims.map(|dim| Some(dim.ok()? as usize)).collect::<Option<_>>()?;
    (shape.len() <= MAX_AXES).then_some(shape)
}

fn element_type(value: &str) -> Result<(DType, bool), Fault> {
    let Some((descr, _)) = value.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) else {
        return Err(Fault::bad_data(
            "it holds records (a structured array), which are not supported; save each field by \
             itself with numpy.savez",
        ));
    };
    let dtype = match descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" => DType::Bool,
        "u1" => DType::U8,
        "i1" => DType::I8,
        "u2" => DType::U16,
        "i2" => DType::I16,
        "u4" => DType::U32,
        "i4" => DType::I32,
        "u8" => DType::U64,
        "i8" => DType::I64,
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        code if code.starts_with('O') => {
            return Err(Fault::bad_data(
                "it is an object array, which is pickled, and Feedline never unpickles data; \
                 save it as an array of numbers",
            ));
        }
        _ => {
            return Err(Fault::bad_data(format!(
                "its type {descr:?} is no integer, float or bool of at most 64 bits, and is not \
                 supported; convert numbers with astype, and store text as Parquet or JSON Lines"
            )));
        }
    };
    let foreign = if cfg!(target_endian = "little") { '>' } else { '<' };
    Ok((dtype, descr.starts_with(foreign) && dtype.size() > 1))
}
