//! Lossless JSON for any value. A type that JSON lacks is an object with a single `$` name.

use base64::prelude::{BASE64_STANDARD, Engine};
use feedline_core::{Array, Buffer, DType, Fault, Value};
use feedline_format_core::json::json_value;
use feedline_format_core::numbers::{Number, numbers};
use serde_json::{Value as Json, json};

use super::numbers::array_of;
use super::type_mismatch;

const ARRAY: &str = "$array";
const BYTES: &str = "$bytes";
/// A dict that a JSON object could not represent.
const PAIRS: &str = "$pairs";

pub fn write(value: &Value) -> String {
    to_json(value).to_string()
}

pub fn read(text: &[u8]) -> Result<Value, Fault> {
    from_json(serde_json::from_slice(text).map_err(|_| type_mismatch())?)
}

fn number(number: Number) -> Json {
    match number {
        Number::Integer(integer) => serde_json::Number::from_i128(integer).into(),
        Number::Float(float) if float.is_finite() => float.into(),
        Number::Float(float) => float.to_string().into(),
    }
}

fn array(array: &Array) -> Json {
    let data: Vec<Json> = numbers(array.view()).map(number).collect();
    match (array.dtype(), array.shape(), &data[..]) {
        (DType::Bool, [], [only]) => (*only != 0).into(),
        (DType::I64 | DType::F64, [], [only @ Json::Number(_)]) => only.clone(),
        (dtype, shape, _) => json!({ARRAY: {"dtype": dtype, "shape": shape, "data": data}}),
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Text(text) => text.as_str().into(),
        Value::Array(values) => array(values),
        Value::Bytes(bytes) => json!({BYTES: BASE64_STANDARD.encode(bytes)}),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(items) => {
            let pairs = || items.iter().map(|(name, item)| (name.clone(), to_json(item)));
            let object: serde_json::Map<_, _> = pairs().collect();
            let looks_tagged =
                matches!(&items[..], [(only, _)] if [ARRAY, BYTES, PAIRS].contains(&&**only));
            match looks_tagged || object.len() < items.len() {
                true => json!({PAIRS: pairs().collect::<Vec<_>>()}),
                false => object.into(),
            }
        }
        _ => Json::Null,
    }
}

fn tagged(tag: &str, inner: &Json) -> Option<Result<Value, Fault>> {
    fn parsed<T: serde::de::DeserializeOwned>(json: &Json) -> Result<T, Fault> {
        T::deserialize(json).map_err(|_| type_mismatch())
    }
    let number = |json: &Json| match json {
        Json::Number(number) if let Some(integer) = number.as_i128() => Number::Integer(integer),
        Json::String(text) => Number::Float(text.parse().unwrap_or(f64::NAN)),
        _ => Number::Float(json.as_f64().unwrap_or(f64::NAN)),
    };
    let read = || match tag {
        ARRAY => {
            let data = inner["data"].as_array().ok_or_else(type_mismatch)?.iter().map(number);
            array_of(parsed(&inner["dtype"])?, &parsed::<Vec<usize>>(&inner["shape"])?, data)
        }
        BYTES => {
            let bytes =
                BASE64_STANDARD.decode(parsed::<String>(inner)?).map_err(|_| type_mismatch())?;
            Ok(Value::Bytes(Buffer::copy_of(&bytes)?))
        }
        _ => map(parsed::<Vec<(String, Json)>>(inner)?),
    };
    [ARRAY, BYTES, PAIRS].contains(&tag).then(read)
}

fn map(pairs: impl IntoIterator<Item = (String, Json)>) -> Result<Value, Fault> {
    let items = pairs.into_iter().map(|(name, item)| Ok((name, from_json(item)?)));
    items.collect::<Result<_, _>>().map(Value::Map)
}

fn from_json(json: Json) -> Result<Value, Fault> {
    match json {
        Json::String(text) => Ok(Value::Text(text)),
        Json::Array(items) => {
            items.into_iter().map(from_json).collect::<Result<_, _>>().map(Value::List)
        }
        Json::Object(items) => {
            let only = items.iter().next().filter(|_| items.len() == 1);
            only.and_then(|(tag, inner)| tagged(tag, inner)).unwrap_or_else(|| map(items))
        }
        plain => json_value(plain),
    }
}
