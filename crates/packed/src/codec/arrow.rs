//! Values as Arrow and Parquet arrays, and back where the reader returns another form.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, FixedSizeListArray, ListArray,
    NullArray, PrimitiveArray, RecordBatch, StringArray, StructArray, types as t,
};
use arrow_buffer::{MutableBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow_schema::{Field, FieldRef, SchemaRef};
use feedline_core::{Array, DType, Fault, Value};

use super::numbers::shaped;
use super::{KEY_FIELD, json, type_mismatch};
use crate::{Column, Type};

/// How an array is stored in a column.
enum Layout {
    /// As lists of fixed sizes. pyarrow cannot read those from Parquet if one is null.
    Dense(Vec<usize>),
    /// As a list of such, along its first axis.
    Rows(Vec<usize>),
    /// As a struct of `data` and `shape`.
    Flat,
}

impl Layout {
    fn of(shape: &[Option<usize>], nullable: bool) -> Self {
        let fixed = |shape: &[Option<usize>]| -> Option<Vec<usize>> {
            shape.iter().map(|len| len.filter(|&len| len > 0)).collect()
        };
        match fixed(shape) {
            Some(all) if !nullable || all.is_empty() => Self::Dense(all),
            _ => fixed(&shape[1..]).map_or(Self::Flat, Self::Rows),
        }
    }
}

fn field_for(name: &str, array: &ArrayRef) -> FieldRef {
    Arc::new(Field::new(name, array.data_type().clone(), true))
}

fn primitives(dtype: DType, parts: &[&[u8]], nulls: Option<NullBuffer>) -> ArrayRef {
    fn typed<T: ArrowPrimitiveType>(bytes: MutableBuffer, nulls: Option<NullBuffer>) -> ArrayRef {
        Arc::new(PrimitiveArray::<T>::new(ScalarBuffer::from(bytes), nulls))
    }
    let mut bytes = MutableBuffer::new(parts.iter().map(|part| part.len()).sum());
    for part in parts {
        bytes.extend_from_slice(part);
    }
    let build_typed = match dtype {
        DType::Bool => {
            let flags = bytes.iter().map(|&flag| flag != 0).collect();
            return Arc::new(BooleanArray::new(flags, nulls));
        }
        DType::U8 => typed::<t::UInt8Type>,
        DType::I8 => typed::<t::Int8Type>,
        DType::U16 => typed::<t::UInt16Type>,
        DType::I16 => typed::<t::Int16Type>,
        DType::U32 => typed::<t::UInt32Type>,
        DType::I32 => typed::<t::Int32Type>,
        DType::U64 => typed::<t::UInt64Type>,
        DType::I64 => typed::<t::Int64Type>,
        DType::F16 => typed::<t::Float16Type>,
        DType::F32 => typed::<t::Float32Type>,
        DType::F64 => typed::<t::Float64Type>,
        other => unreachable!("{other} is refused before any is written"),
    };
    build_typed(bytes, nulls)
}

fn in_fixed_lists(items: ArrayRef, shape: &[usize]) -> ArrayRef {
    shape.iter().rev().fold(items, |items, &len| {
        Arc::new(FixedSizeListArray::new(field_for("item", &items), len as i32, items, None))
    })
}

fn in_lists(
    items: ArrayRef,
    lens: impl Iterator<Item = usize>,
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    let offsets = OffsetBuffer::from_lengths(lens);
    Arc::new(ListArray::new(field_for("item", &items), offsets, items, nulls))
}

fn in_struct<'a>(
    parts: impl IntoIterator<Item = (&'a str, ArrayRef)>,
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    let (fields, arrays): (Vec<_>, Vec<_>) =
        parts.into_iter().map(|(name, array)| (field_for(name, &array), array)).unzip();
    Arc::new(StructArray::new(fields.into(), arrays, nulls))
}

fn arrays(dtype: DType, layout: Layout, values: &[&Value], nulls: Option<NullBuffer>) -> ArrayRef {
    let each = || values.iter().map(|value| value.as_array());
    let bytes = |missing| each().map(|part| part.map_or(missing, Array::bytes)).collect::<Vec<_>>();
    let shapes = || each().map(|part| part.map_or(&[][..], Array::shape));
    match layout {
        Layout::Dense(shape) => {
            in_fixed_lists(primitives(dtype, &bytes(&[0; 8][..dtype.size()]), nulls), &shape)
        }
        Layout::Rows(shape) => {
            let rows = in_fixed_lists(primitives(dtype, &bytes(&[]), None), &shape);
            in_lists(rows, shapes().map(|shape| shape.first().copied().unwrap_or(0)), nulls)
        }
        Layout::Flat => {
            let parts = bytes(&[]);
            let lens = shapes().flatten().map(|&len| len as i64);
            let counts = parts.iter().map(|part| part.len() / dtype.size());
            let data = in_lists(primitives(dtype, &parts, None), counts, None);
            let lens = Arc::new(PrimitiveArray::<t::Int64Type>::from_iter_values(lens));
            let shape = in_lists(lens, shapes().map(<[usize]>::len), None);
            in_struct([("data", data), ("shape", shape)], nulls)
        }
    }
}

fn build(kind: &Type, nullable: bool, values: &[&Value]) -> ArrayRef {
    let each = || values.iter().copied();
    let is_present = |value: &&Value| !matches!(value, Value::Null);
    let nulls: NullBuffer = values.iter().map(is_present).collect();
    let nulls = Some(nulls).filter(|nulls| nulls.null_count() > 0);
    match kind {
        Type::Null => Arc::new(NullArray::new(values.len())),
        Type::Numbers { dtype, shape } => {
            arrays(*dtype, Layout::of(shape, nullable), values, nulls)
        }
        Type::Text => Arc::new(StringArray::from_iter(
            each().map(|value| if let Value::Text(text) = value { Some(text) } else { None }),
        )),
        Type::Bytes | Type::Image => Arc::new(BinaryArray::from_iter(
            each().map(|value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None }),
        )),
        Type::List(item) => {
            let lists =
                || each().map(|value| if let Value::List(all) = value { &all[..] } else { &[] });
            let items = build(item, true, &lists().flatten().collect::<Vec<_>>());
            in_lists(items, lists().map(<[Value]>::len), nulls)
        }
        Type::Struct(parts) => {
            let parts = parts.iter().enumerate().map(|(at, (name, kind))| {
                let part = each()
                    .map(|value| if let Value::Map(all) = value { &all[at].1 } else { value });
                (name.as_str(), build(kind, true, &part.collect::<Vec<_>>()))
            });
            in_struct(parts, nulls)
        }
        Type::Any => Arc::new(StringArray::from_iter(
            each().map(|value| Some(value).filter(is_present).map(json::write)),
        )),
    }
}

/// The keys, and then a column for each of `fields`, whose values must be of its type.
pub fn batch<'a>(
    keys: impl Iterator<Item = &'a str>,
    fields: impl Iterator<Item = (&'a Column, Vec<&'a Value>)>,
) -> RecordBatch {
    let keys: ArrayRef = Arc::new(StringArray::from_iter_values(keys));
    let columns = fields.map(|(column, values)| {
        (&*column.name, build(&column.kind, column.nullable, &values), true)
    });
    RecordBatch::try_from_iter_with_nullable([(KEY_FIELD, keys, false)].into_iter().chain(columns))
        .expect("the columns are equally long")
}

pub fn schema<'a>(columns: impl Iterator<Item = &'a Column>) -> SchemaRef {
    batch(std::iter::empty(), columns.map(|column| (column, Vec::new()))).schema()
}

/// Rebuilds the written value from what the reader returns.
pub fn restore(kind: &Type, value: Value) -> Result<Value, Fault> {
    match (kind, value) {
        (Type::Any, Value::Text(text)) => json::read(text.as_bytes()),
        (Type::Numbers { dtype, .. }, Value::Map(parts)) => {
            let [(_, Value::Array(data)), (_, Value::Array(shape))] = &parts[..] else {
                return Err(type_mismatch());
            };
            let shape =
                shape.as_slice::<i64>().ok_or_else(type_mismatch)?.iter().map(|&len| len as usize);
            shaped(*dtype, &shape.collect::<Vec<_>>(), data.bytes())
        }
        (Type::List(_), Value::Array(array)) => {
            let items = (0..array.shape()[0]).map(|at| array.row(at).map(Value::Array));
            Ok(Value::List(items.collect::<Result<_, _>>()?))
        }
        (Type::List(kind), Value::List(items)) => {
            let items = items.into_iter().map(|item| restore(kind, item));
            items.collect::<Result<_, _>>().map(Value::List)
        }
        (Type::Struct(kinds), Value::Map(parts)) => {
            let parts = kinds.iter().zip(parts);
            let parts = parts.map(|((_, kind), (name, part))| Ok((name, restore(kind, part)?)));
            parts.collect::<Result<_, _>>().map(Value::Map)
        }
        (_, value) => Ok(value),
    }
}
