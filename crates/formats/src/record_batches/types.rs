//! Mapping Arrow types and Hugging Face features to fields.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields, Schema};
use feedline_core::DType;
use feedline_format_core::schema_scan::Guess;
use feedline_format_core::schema_scan::promotion::common_type;
use serde_json::Value as Json;

/// The element type of a column of scalars. Times stay as counts of their unit.
pub fn number_type(kind: &DataType) -> Option<DType> {
    use DataType as T;
    Some(match kind {
        T::Boolean => DType::Bool,
        T::Int8 => DType::I8,
        T::Int16 => DType::I16,
        T::Int32 | T::Date32 | T::Time32(_) => DType::I32,
        T::Int64 | T::Date64 | T::Time64(_) | T::Timestamp(..) | T::Duration(_) => DType::I64,
        T::UInt8 => DType::U8,
        T::UInt16 => DType::U16,
        T::UInt32 => DType::U32,
        T::UInt64 => DType::U64,
        T::Float16 => DType::F16,
        T::Float32 => DType::F32,
        T::Decimal32(_, ..=0)
        | T::Decimal64(_, ..=0)
        | T::Decimal128(_, ..=0)
        | T::Decimal256(_, ..=0) => DType::I64,
        T::Float64
        | T::Decimal32(..)
        | T::Decimal64(..)
        | T::Decimal128(..)
        | T::Decimal256(..) => DType::F64,
        _ => return None,
    })
}

/// The type and shape of a value that is a fixed number of numbers.
fn fixed_layout(kind: &DataType) -> Option<(DType, Vec<usize>)> {
    let DataType::FixedSizeList(item, len) = kind else {
        return Some((number_type(kind)?, Vec::new()));
    };
    let (dtype, inner) = fixed_layout(item.data_type())?;
    Some((dtype, [&[usize::try_from(*len).ok()?], &inner[..]].concat()))
}

/// Whether a struct is Hugging Face's `{bytes, path}` form of an image or another file.
pub fn is_file(fields: &Fields) -> bool {
    let has = |name, wanted: Guess| {
        fields.find(name).is_some_and(|(_, field)| {
            [wanted, Guess::Nothing].contains(&of_type(field.data_type()))
        })
    };
    fields.len() == 2 && has("bytes", Guess::Bytes) && has("path", Guess::Text)
}

fn of_type(kind: &DataType) -> Guess {
    use DataType as T;
    if let Some((dtype, shape)) = fixed_layout(kind) {
        return Guess::array(dtype, &shape);
    }
    let unsupported = |inner: &DataType| {
        Some(of_type(inner)).filter(|guess| matches!(guess, Guess::Unsupported(_)))
    };
    match kind {
        T::Null => Guess::Nothing,
        T::Utf8 | T::LargeUtf8 | T::Utf8View => Guess::Text,
        T::Binary | T::LargeBinary | T::BinaryView | T::FixedSizeBinary(_) => Guess::Bytes,
        T::Dictionary(_, values) => of_type(values),
        T::List(item) | T::LargeList(item)
            if let Some((dtype, inner)) = fixed_layout(item.data_type()) =>
        {
            let shape = std::iter::once(None).chain(inner.into_iter().map(Some));
            Guess::Numbers(dtype, shape.collect())
        }
        T::List(item) | T::LargeList(item) if item.data_type().is_null() => Guess::EmptyList,
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) | T::Map(item, _) => {
            unsupported(item.data_type()).unwrap_or(Guess::Nested)
        }
        T::Struct(fields) if is_file(fields) => Guess::Bytes,
        T::Struct(fields) => {
            fields.iter().find_map(|field| unsupported(field.data_type())).unwrap_or(Guess::Nested)
        }
        other => Guess::Unsupported(other.to_string()),
    }
}

/// Whether values of the two types mean the same, however they are encoded.
pub fn are_compatible(a: &DataType, b: &DataType) -> bool {
    use DataType as T;
    let item = |kind: &DataType| match kind {
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) => Some(item.clone()),
        _ => None,
    };
    match (a, b) {
        (T::Null, _) | (_, T::Null) | (T::Map(..), T::Map(..)) => true,
        (T::Dictionary(_, values), other) | (other, T::Dictionary(_, values)) => {
            are_compatible(values, other)
        }
        (T::Timestamp(a, _), T::Timestamp(b, _)) => a == b,
        _ if a.is_temporal() || b.is_temporal() => a == b,
        _ if let Some((a, b)) = item(a).zip(item(b)) => {
            are_compatible(a.data_type(), b.data_type())
        }
        (T::Struct(a), T::Struct(b)) => {
            let agrees = |field: &Arc<Field>| {
                b.find(field.name())
                    .is_none_or(|(_, twin)| are_compatible(field.data_type(), twin.data_type()))
            };
            is_file(a) == is_file(b) && a.iter().all(agrees)
        }
        _ if let Some((a, b)) = number_type(a).zip(number_type(b)) => common_type(a, b).is_some(),
        _ => of_type(a) == of_type(b) && a.is_nested() == b.is_nested(),
    }
}

/// The shape of Arrow's fixed-shape tensor, if `field` is one in row-major order.
pub fn tensor_shape(field: &Field) -> Option<Vec<usize>> {
    field.extension_type_name().filter(|&name| name == "arrow.fixed_shape_tensor")?;
    let about: Json = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    let shape: Vec<usize> = serde_json::from_value(about["shape"].clone()).ok()?;
    let order: Vec<usize> =
        serde_json::from_value(about["permutation"].clone()).unwrap_or_default();
    let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len))?;
    (order.is_sorted() && fixed_layout(field.data_type())?.1 == [count]).then_some(shape)
}

/// Each column's Hugging Face feature, if `datasets` wrote the file.
pub fn features(schema: &Schema) -> Json {
    let text = schema.metadata().get("huggingface");
    let about = text.and_then(|text| serde_json::from_str::<Json>(text).ok());
    about.map(|about| about["info"]["features"].clone()).unwrap_or_default()
}

pub fn guess(field: &Field, features: &Json) -> Guess {
    match (of_type(field.data_type()), tensor_shape(field)) {
        (Guess::Bytes, _) if features[field.name()]["_type"] == "Image" => Guess::Image,
        (Guess::Numbers(dtype, _), Some(shape)) => Guess::array(dtype, &shape),
        (guess, _) => guess,
    }
}

pub fn classes(features: &Json, name: &str) -> Option<Arc<[String]>> {
    let feature = Some(&features[name]).filter(|feature| feature["_type"] == "ClassLabel")?;
    serde_json::from_value::<Vec<String>>(feature["names"].clone()).ok().map(Into::into)
}

/// `field` with strings and bytes that point into their pages, so that decoding copies none.
pub fn with_views(field: &Arc<Field>) -> Arc<Field> {
    let kind = match field.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        // A chunk whose dictionary overflowed would otherwise get a copy of each repeated value.
        DataType::Dictionary(_, values) => match **values {
            DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
            DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
            _ => return field.clone(),
        },
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(with_views).collect()),
        DataType::List(item) => DataType::List(with_views(item)),
        DataType::LargeList(item) => DataType::LargeList(with_views(item)),
        DataType::FixedSizeList(item, len) => DataType::FixedSizeList(with_views(item), *len),
        DataType::Map(entries, is_sorted) => DataType::Map(with_views(entries), *is_sorted),
        _ => return field.clone(),
    };
    Arc::new(Field::clone(field).with_data_type(kind))
}
