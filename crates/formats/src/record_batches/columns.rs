//! Arrow arrays, converted to a form with fast access to a row's value.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, DecimalType,
};
use arrow_array::{Array as _, ArrayRef};
use arrow_buffer::{ArrowNativeType, Buffer as ArrowBuffer, NullBuffer};
use arrow_schema::DataType;
use feedline_core::{
    Array, ArrayView, Buffer, DType, Fault, Field, FileAccess, Scope, Shape, Value, byte_len,
};
use feedline_format_core::schema_scan::promotion::{common_type, exact_float, inexact, promote};
use feedline_store::sharded::bytes_value;

use super::types::{is_file, number_type, tensor_shape};

pub struct Column {
    nulls: Option<NullBuffer>,
    values: Values,
    /// The rows with an integer that the column's type cannot represent, and its digits.
    inexact: Vec<(usize, String)>,
}

enum Values {
    Nulls,
    /// The first dimension is the row.
    Numbers(DType, Shape, ArrowBuffer),
    Text(ArrayRef),
    Bytes(ArrayRef),
    /// Where each row's items start, and then where the last one's end.
    List(Vec<usize>, Box<Column>),
    Struct(Vec<(String, Column)>),
    /// The entries of a map, each as a list of its key and its value.
    Pairs(Box<[Column; 2]>),
    Dictionary(Vec<usize>, Box<Column>),
    /// The bytes of a file, or else its path.
    File(Box<[Column; 2]>, Arc<NamedFiles>),
}

/// The context for reading the files that a table's structs refer to.
pub struct NamedFiles {
    pub home: FileAccess,
    pub table_folder: Option<String>,
}

/// Keeps an array alive for one of its values.
struct Item(ArrayRef, usize);

impl AsRef<[u8]> for Item {
    fn as_ref(&self) -> &[u8] {
        bytes_at(&self.0, self.1)
    }
}

fn bytes_at(array: &ArrayRef, row: usize) -> &[u8] {
    match array.data_type() {
        DataType::BinaryView => array.as_binary_view().value(row),
        DataType::Binary => array.as_binary::<i32>().value(row),
        DataType::LargeBinary => array.as_binary::<i64>().value(row),
        _ => array.as_fixed_size_binary().value(row),
    }
}

fn text_at(array: &ArrayRef, row: usize) -> &str {
    match array.data_type() {
        DataType::Utf8View => array.as_string_view().value(row),
        DataType::Utf8 => array.as_string::<i32>().value(row),
        _ => array.as_string::<i64>().value(row),
    }
}

/// The total size of some strings or binary values.
fn total_len(array: &ArrayRef, rows: Range<usize>) -> u64 {
    fn between<T: ArrowNativeType>(offsets: &[T], rows: Range<usize>) -> u64 {
        (offsets[rows.end].as_usize() - offsets[rows.start].as_usize()) as u64
    }
    // A view starts with its length.
    let viewed = |views: &[u128]| views.iter().map(|&view| u64::from(view as u32)).sum::<u64>();
    match array.data_type() {
        DataType::Utf8View => viewed(&array.as_string_view().views()[rows]),
        DataType::BinaryView => viewed(&array.as_binary_view().views()[rows]),
        DataType::Utf8 => between(array.as_string::<i32>().value_offsets(), rows),
        DataType::LargeUtf8 => between(array.as_string::<i64>().value_offsets(), rows),
        DataType::Binary => between(array.as_binary::<i32>().value_offsets(), rows),
        DataType::LargeBinary => between(array.as_binary::<i64>().value_offsets(), rows),
        _ => rows.len() as u64 * array.as_fixed_size_binary().value_length() as u64,
    }
}

/// Decimals as int64 if they have no fraction digits, and else as float64. A fraction is parsed from
/// text, so it is rounded once, as by Python's `float`. An integer is exact or in `inexact`.
fn decimals<T: DecimalType<Native: std::fmt::Display>>(
    array: &ArrayRef,
    scale: i8,
    inexact: &mut Vec<(usize, String)>,
) -> ArrowBuffer {
    let zeros = "0".repeat(scale.unsigned_abs().into());
    let convert = |(row, units): (usize, &T::Native)| {
        if scale <= 0 {
            let digits = format!("{units}{zeros}");
            let integer = digits.parse::<i64>();
            if integer.is_err() {
                inexact.push((row, digits));
            }
            return integer.unwrap_or(0) as u64;
        }
        let float: f64 = format!("{units}e-{scale}").parse().unwrap_or(f64::NAN);
        if float.abs() >= (1u64 << f64::MANTISSA_DIGITS) as f64
            && let Some(whole) = units.to_string().strip_suffix(&zeros)
            && whole.parse().ok().and_then(exact_float).is_none()
        {
            inexact.push((row, whole.into()));
        }
        float.to_bits()
    };
    let units = array.as_primitive::<T>().values().iter().enumerate();
    ArrowBuffer::from_vec(units.map(convert).collect::<Vec<u64>>())
}

fn numbers(array: &ArrayRef, dtype: DType, inexact: &mut Vec<(usize, String)>) -> ArrowBuffer {
    match *array.data_type() {
        DataType::Boolean => {
            ArrowBuffer::from_vec(array.as_boolean().values().iter().map(u8::from).collect())
        }
        DataType::Decimal32(_, scale) => decimals::<Decimal32Type>(array, scale, inexact),
        DataType::Decimal64(_, scale) => decimals::<Decimal64Type>(array, scale, inexact),
        DataType::Decimal128(_, scale) => decimals::<Decimal128Type>(array, scale, inexact),
        DataType::Decimal256(_, scale) => decimals::<Decimal256Type>(array, scale, inexact),
        _ => {
            let data = array.to_data();
            data.buffers()[0]
                .slice_with_length(data.offset() * dtype.size(), data.len() * dtype.size())
        }
    }
}

fn offsets<T: ArrowNativeType>(offsets: &[T]) -> Vec<usize> {
    offsets.iter().map(|offset| offset.as_usize()).collect()
}

impl Column {
    pub fn nulls() -> Self {
        Self { nulls: None, values: Values::Nulls, inexact: Vec::new() }
    }

    /// The column for `field`, whose Arrow field in this file is `stored`.
    pub fn of_field(
        array: &ArrayRef,
        stored: &arrow_schema::Field,
        field: &Field,
        home: &Arc<NamedFiles>,
    ) -> Result<Self, Fault> {
        if !field.nullable && array.logical_null_count() > 0 {
            let reason =
                format!("its {:?} has nulls, though the file's null counts are zero", field.name);
            return Err(Fault::bad_data(reason));
        }
        if array.logical_null_count() == array.len() {
            return Ok(Self::nulls());
        }
        let mut column = Self::new(array, home);
        if let Some(dtype) = field.dtype {
            column.promote(dtype);
        }
        if let (Values::Numbers(_, shape, _), Some(inner)) =
            (&mut column.values, tensor_shape(stored))
        {
            *shape = std::iter::once(array.len()).chain(inner).collect();
        }
        Ok(column)
    }

    /// Promotes its numbers to the common type of all shards.
    fn promote(&mut self, to: DType) {
        match &mut self.values {
            Values::Numbers(dtype, shape, bytes)
                if *dtype != to && common_type(*dtype, to) == Some(to) =>
            {
                let promoted = promote(bytes, *dtype, to);
                let width: usize = shape[1..].iter().product();
                let rows = promoted.inexact.iter().map(|(at, n)| (at / width, n.to_string()));
                self.inexact.extend(rows);
                self.inexact.sort_unstable();
                // Arrow's allocations are aligned for any type.
                *bytes = ArrowBuffer::from_slice_ref(&promoted.bytes);
                *dtype = to;
            }
            Values::List(_, items) | Values::Dictionary(_, items) => items.promote(to),
            _ => {}
        }
    }

    /// Fails if any of `rows` has an integer that would be rounded.
    #[inline]
    fn check_exact(&self, rows: Range<usize>, dtype: DType) -> Result<(), Fault> {
        match self.inexact.get(self.inexact.partition_point(|(row, _)| *row < rows.start)) {
            Some((row, integer)) if *row < rows.end => Err(inexact(integer, dtype)),
            _ => Ok(()),
        }
    }

    fn new(array: &ArrayRef, home: &Arc<NamedFiles>) -> Self {
        let mut inexact = Vec::new();
        let inner = |array: &ArrayRef| Self::new(array, home);
        let list = |starts, items: &ArrayRef| Values::List(starts, Box::new(inner(items)));
        let values = match array.data_type() {
            kind if let Some(dtype) = number_type(kind) => {
                let bytes = numbers(array, dtype, &mut inexact);
                Values::Numbers(dtype, [array.len()][..].into(), bytes)
            }
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => {
                Values::Text(array.clone())
            }
            DataType::Binary
            | DataType::LargeBinary
            | DataType::BinaryView
            | DataType::FixedSizeBinary(_) => Values::Bytes(array.clone()),
            DataType::List(_) => {
                list(offsets(array.as_list::<i32>().offsets()), array.as_list::<i32>().values())
            }
            DataType::LargeList(_) => {
                list(offsets(array.as_list::<i64>().offsets()), array.as_list::<i64>().values())
            }
            DataType::FixedSizeList(_, len) => {
                let len = *len as usize;
                let items = inner(array.as_fixed_size_list().values());
                let only_in_null_rows = |nulls: &NullBuffer| {
                    (0..array.len() * len).all(|at| nulls.is_valid(at) || array.is_null(at / len))
                };
                match items.values {
                    Values::Numbers(dtype, shape, bytes)
                        if items.nulls.as_ref().is_none_or(only_in_null_rows) =>
                    {
                        inexact
                            .extend(items.inexact.into_iter().map(|(at, n)| (at / len.max(1), n)));
                        let outer = [array.len(), len];
                        Values::Numbers(
                            dtype,
                            outer.iter().chain(&shape[1..]).copied().collect(),
                            bytes,
                        )
                    }
                    _ => {
                        let starts = (0..=array.len()).map(|row| row * len).collect();
                        Values::List(starts, Box::new(items))
                    }
                }
            }
            DataType::Map(..) => {
                let map = array.as_map();
                let values = Values::Pairs(Box::new([inner(map.keys()), inner(map.values())]));
                Values::List(offsets(map.offsets()), Box::new(Self { values, ..Self::nulls() }))
            }
            DataType::Struct(fields) if is_file(fields) => {
                let part =
                    |name| array.as_struct().column_by_name(name).map_or_else(Self::nulls, inner);
                Values::File(Box::new([part("bytes"), part("path")]), home.clone())
            }
            DataType::Struct(fields) => {
                let names = fields.iter().map(|field| field.name().clone());
                Values::Struct(names.zip(array.as_struct().columns().iter().map(inner)).collect())
            }
            DataType::Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
                let dictionary = array.as_any_dictionary();
                let values = Box::new(inner(dictionary.values()));
                Values::Dictionary(dictionary.normalized_keys(), values)
            }
            _ => Values::Nulls,
        };
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        Self { nulls, values, inexact }
    }

    pub fn dense(&self) -> Option<ArrayView<'_>> {
        self.numbers().filter(|_| self.nulls.is_none() && self.inexact.is_empty())
    }

    fn numbers(&self) -> Option<ArrayView<'_>> {
        let Values::Numbers(dtype, shape, bytes) = &self.values else { return None };
        Some(ArrayView { dtype: *dtype, shape, bytes })
    }

    pub fn value(&self, row: usize) -> Result<Value, Fault> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(Value::Null);
        }
        Ok(match &self.values {
            Values::Nulls => Value::Null,
            Values::Numbers(dtype, shape, bytes) => {
                self.check_exact(row..row + 1, *dtype)?;
                Value::Array(ArrayView { dtype: *dtype, shape, bytes }.row(row).to_array()?)
            }
            Values::Text(array) => Value::Text(text_at(array, row).into()),
            Values::Bytes(array) => bytes_value(bytes_at(array, row), || Item(array.clone(), row))?,
            Values::List(starts, items) => items.list(starts[row]..starts[row + 1])?,
            Values::Struct(parts) => {
                let entries = parts.iter().map(|(name, part)| Ok((name.clone(), part.value(row)?)));
                Value::Map(entries.collect::<Result<_, Fault>>()?)
            }
            Values::Pairs(pair) => Value::List(vec![pair[0].value(row)?, pair[1].value(row)?]),
            Values::Dictionary(keys, values) => values.value(keys[row])?,
            Values::File(parts, named) => match (parts[0].value(row)?, &named.home.0) {
                (Value::Null, Some(files)) if let Value::Text(path) = parts[1].value(row)? => {
                    let reader = files.reader("", &Scope::default())?;
                    let path = reader.locate(&path, named.table_folder.as_deref())?;
                    Value::Bytes(reader.read(&path)?)
                }
                (bytes, _) => bytes,
            },
        })
    }

    /// Estimates the memory that `rows` take once each has a copy of its values. Numbers count
    /// only if they `may_repeat`: otherwise the decoded block is already as large.
    pub fn expanded_size(&self, rows: Range<usize>, may_repeat: bool) -> u64 {
        let size = |part: &Column| part.expanded_size(rows.clone(), may_repeat);
        let each = |bytes: usize| (rows.len() as u64).saturating_mul(bytes as u64);
        match &self.values {
            Values::Numbers(dtype, shape, _) if may_repeat => each(byte_len(*dtype, &shape[1..])),
            Values::Nulls | Values::Numbers(..) => 0,
            Values::Text(array) | Values::Bytes(array) => total_len(array, rows),
            Values::List(starts, items) => {
                let inner = starts[rows.start]..starts[rows.end];
                let values = match (&items.values, &items.nulls) {
                    (Values::Numbers(..), None) => 0,
                    // Only a row with a null among its numbers is a list of values.
                    (Values::Numbers(..), Some(nulls)) => rows
                        .map(|row| starts[row]..starts[row + 1])
                        .filter(|items| items.clone().any(|at| nulls.is_null(at)))
                        .map(|items| items.len())
                        .sum(),
                    _ => inner.len(),
                };
                let overhead = (values as u64).saturating_mul(size_of::<Value>() as u64);
                overhead.saturating_add(items.expanded_size(inner, may_repeat))
            }
            Values::Struct(parts) => parts.iter().fold(0, |sum: u64, (name, part)| {
                sum.saturating_add(size(part)).saturating_add(each(name.len() + size_of::<Value>()))
            }),
            Values::Pairs(parts) | Values::File(parts, _) => {
                size(&parts[0]).saturating_add(size(&parts[1]))
            }
            Values::Dictionary(keys, values) => {
                let size = |key: usize| values.expanded_size(key..key + 1, true);
                // A few values are measured once, and not for each of their rows.
                let count = keys[rows.clone()].iter().max().map_or(0, |last| last + 1);
                let sizes: Vec<u64> = (0..count.min(rows.len())).map(size).collect();
                rows.filter(|&row| self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)))
                    .map(|row| sizes.get(keys[row]).copied().unwrap_or_else(|| size(keys[row])))
                    .fold(0, u64::saturating_add)
            }
        }
    }

    /// A list of numbers becomes an array, unless one of them is null.
    fn list(&self, rows: Range<usize>) -> Result<Value, Fault> {
        let is_whole =
            self.nulls.as_ref().is_none_or(|nulls| rows.clone().all(|row| nulls.is_valid(row)));
        let Some(ArrayView { dtype, shape, bytes }) = self.numbers().filter(|_| is_whole) else {
            return Ok(Value::List(rows.map(|row| self.value(row)).collect::<Result<_, _>>()?));
        };
        self.check_exact(rows.clone(), dtype)?;
        let each = byte_len(dtype, &shape[1..]);
        let shape: Shape = std::iter::once(rows.len()).chain(shape[1..].iter().copied()).collect();
        let buffer = Buffer::copy_of(&bytes[rows.start * each..rows.end * each])?;
        Ok(Value::Array(Array::from_buffer(dtype, &shape, buffer)))
    }
}
