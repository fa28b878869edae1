//! A sample as an Example in a TFRecord.
//!
//! Integers are an int64 list and float32 a float list. Arrays of uint8, and the floats that an
//! Example lacks, are one string of their bytes. An array of two or more axes has `NAME/shape` too.

use bytes::Bytes;
use feedline_core::{DType, Error, Fault, Result, Value};
use feedline_format_core::numbers::{Number, numbers};
use feedline_format_core::tfrecord_framing::{tfrecord_checksum, tfrecord_data};
use feedline_formats::tfrecord::{Example, Feature};
use feedline_store::sharded::bytes_value;

use super::numbers::{array_of, shaped};
use super::{KEY_FIELD, json, text, type_mismatch};
use crate::{Column, Type};

const BYTES_LIST: u8 = 1;
const FLOAT_LIST: u8 = 2;
const INT64_LIST: u8 = 3;

fn shape_name(column: &Column) -> Option<String> {
    let has_axes = matches!(&column.kind, Type::Numbers { shape, .. } if shape.len() > 1);
    has_axes.then(|| format!("{}/shape", column.name))
}

/// Refuses a field whose name is that of another field's shape.
pub fn check(columns: &[Column]) -> Result<()> {
    let is_taken = |name: &String| columns.iter().any(|column| column.name == *name);
    let Some(name) = columns.iter().filter_map(shape_name).find(is_taken) else { return Ok(()) };
    Err(Error::Argument(format!(
        "a TFRecord needs the name {name:?} for a shape; rename that field"
    )))
}

fn varint(mut number: u64, into: &mut Vec<u8>) {
    while number >= 0x80 {
        into.push(number as u8 | 0x80);
        number >>= 7;
    }
    into.push(number as u8);
}

fn varints(numbers: impl Iterator<Item = u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for number in numbers {
        varint(number, &mut bytes);
    }
    bytes
}

/// The encoded size of a field with `len` bytes of content.
fn field_len(len: usize) -> usize {
    1 + (len.max(1).ilog2() as usize / 7 + 1) + len
}

fn begin(field: u8, len: usize, into: &mut Vec<u8>) {
    into.push(field << 3 | 2);
    varint(len as u64, into);
}

/// Adds an entry of the map of features. All three lists are a single field when packed.
fn feature(name: &str, list: u8, packed: &[u8], into: &mut Vec<u8>) {
    let inner = field_len(packed.len());
    begin(1, field_len(name.len()) + field_len(field_len(inner)), into);
    begin(1, name.len(), into);
    into.extend(name.as_bytes());
    begin(2, field_len(inner), into);
    begin(list, inner, into);
    begin(1, packed.len(), into);
    into.extend(packed);
}

fn add(column: &Column, value: &Value, into: &mut Vec<u8>) {
    let name = &column.name;
    match value {
        Value::Null => {}
        _ if column.kind.is_nested() => {
            feature(name, BYTES_LIST, json::write(value).as_bytes(), into)
        }
        Value::Text(text) => feature(name, BYTES_LIST, text.as_bytes(), into),
        Value::Bytes(bytes) => feature(name, BYTES_LIST, bytes, into),
        Value::Array(array) => {
            match (array.dtype(), array.shape()) {
                (DType::F32, _) => feature(name, FLOAT_LIST, array.bytes(), into),
                (DType::F16 | DType::F64, _) | (DType::U8, [_, ..]) => {
                    feature(name, BYTES_LIST, array.bytes(), into)
                }
                _ => {
                    let integers = numbers(array.view()).filter_map(|number| match number {
                        Number::Integer(integer) => Some(integer as u64),
                        Number::Float(_) => None,
                    });
                    feature(name, INT64_LIST, &varints(integers), into)
                }
            }
            if let Some(name) = shape_name(column) {
                let shape = varints(array.shape().iter().map(|&len| len as u64));
                feature(&name, INT64_LIST, &shape, into);
            }
        }
        other => unreachable!("{other:?} is nested"),
    }
}

/// `features` is scratch space.
pub fn write<'a>(
    key: &str,
    fields: impl Iterator<Item = (&'a Column, &'a Value)>,
    features: &mut Vec<u8>,
    sink: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    features.clear();
    feature(KEY_FIELD, BYTES_LIST, key.as_bytes(), features);
    for (column, value) in fields {
        add(column, value, features);
    }
    let mut start = Vec::new();
    begin(1, features.len(), &mut start);
    let len = ((start.len() + features.len()) as u64).to_le_bytes();
    let sums = [tfrecord_checksum(&[&len]), tfrecord_checksum(&[&start, features])];
    [&len[..], &sums[0], &start, features, &sums[1]].into_iter().try_for_each(sink)
}

pub fn read(record: &Bytes, columns: &[Column]) -> Result<Vec<Value>, Fault> {
    let Example { features, .. } = Example::read(tfrecord_data(record)?)?;
    let find = |name: &str| {
        features.iter().find(|(found_name, _)| *found_name == name).map(|(_, found)| found)
    };
    let value = |column: &Column| {
        let Some(feature) = find(&column.name) else { return Ok(Value::Null) };
        let string = || match feature {
            Feature::Bytes(all) if let [only] = all[..] => Ok(only),
            _ => Err(type_mismatch()),
        };
        let (dtype, rank) = match &column.kind {
            Type::Numbers { dtype, shape } => (*dtype, shape.len()),
            Type::Text => return text(string()?),
            Type::Bytes | Type::Image => {
                return string().and_then(|bytes| bytes_value(bytes, || record.slice_ref(bytes)));
            }
            _ => return json::read(string()?),
        };
        let shape = match shape_name(column).map(|name| find(&name)) {
            Some(Some(Feature::Integers(shape))) => shape.iter().map(|&len| len as usize).collect(),
            Some(_) => return Err(type_mismatch()),
            None => vec![string().map_or(feature.len(), |bytes| bytes.len() / dtype.size()); rank],
        };
        match feature {
            Feature::Floats(all) => shaped(dtype, &shape, bytemuck::cast_slice(all)),
            Feature::Integers(all) => {
                array_of(dtype, &shape, all.iter().map(|&integer| Number::Integer(integer.into())))
            }
            _ => shaped(dtype, &shape, string()?),
        }
    };
    columns.iter().map(value).collect()
}
