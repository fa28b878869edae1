//! Parsing JSON as Python does, and converting it to sample values.

use feedline_core::{DType, Fault, Field, Value};
use feedline_store::file::check_size;
use serde_json::Value as Json;

use crate::records::index::as_text;
use crate::schema_scan::Guess;

/// Python writes these numbers, which JSON lacks. They are parsed as strings with a prefix.
const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
const NON_FINITE_PREFIX: &str = "\u{fdd0}";

/// Float64 represents every integer up to this exactly.
pub const MAX_EXACT_INTEGER: u64 = 1 << f64::MANTISSA_DIGITS;

/// The approximate size of a parsed value, and the extra size of a list or a dict.
const VALUE_BYTES: u64 = 80;
const CONTAINER_BYTES: u64 = 320;
const MAX_PARSED_BYTES: u64 = 512 << 20;

/// Estimates the memory that `json` takes once parsed, if that exceeds `limit`.
pub fn memory_if_above(json: &[u8], limit: u64) -> Option<u64> {
    if json.len() as u64 <= limit / (VALUE_BYTES + CONTAINER_BYTES) {
        return None;
    }
    let mut memory = 0;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b':' if !in_string => memory += VALUE_BYTES,
            b'[' | b'{' if !in_string => memory += VALUE_BYTES + CONTAINER_BYTES,
            _ => {}
        }
    }
    (memory > limit).then_some(memory)
}

pub fn parse_json(bytes: &[u8]) -> Result<Json, Fault> {
    let memory = memory_if_above(bytes, MAX_PARSED_BYTES).unwrap_or(0);
    check_size("its JSON, once parsed,", memory, MAX_PARSED_BYTES)?;
    let text = as_text(bytes)?.trim_start_matches('\u{feff}');
    let reparse = || serde_json::from_str(&with_numbers_quoted(text));
    match serde_json::from_str(text) {
        Ok(json) if may_be_rounded(&json) => Ok(reparse().unwrap_or(json)),
        Ok(json) => Ok(json),
        Err(error) => reparse().map_err(|_| {
            let reason = error.to_string().replace(" at line 1 column ", " at column ");
            Fault::bad_data(format!("it is not valid JSON: {reason}"))
        }),
    }
}

/// The parser turns an integer beyond 64 bits into a float.
fn may_be_rounded(json: &Json) -> bool {
    match json {
        Json::Number(number) if number.is_f64() => {
            number.as_f64().is_some_and(|float| float.abs() >= i64::MAX as f64)
        }
        Json::Array(items) => items.iter().any(may_be_rounded),
        Json::Object(items) => items.values().any(may_be_rounded),
        _ => false,
    }
}

fn is_oversized_integer(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_integer && token.parse::<i64>().is_err() && token.parse::<u64>().is_err()
}

/// Quotes NaN, the infinities and integers beyond 64 bits in `text`.
fn with_numbers_quoted(mut text: &str) -> String {
    let is_in_token = |ch: char| ch.is_ascii_alphanumeric() || "+-.".contains(ch);
    let mut quoted = String::new();
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(ch) = text.chars().next() {
        if !in_string && is_in_token(ch) {
            let len = text.find(|ch| !is_in_token(ch)).unwrap_or(text.len());
            let token = &text[..len];
            text = &text[len..];
            if NON_FINITE.contains(&token) {
                quoted.extend(["\"", NON_FINITE_PREFIX, token, "\""]);
            } else if is_oversized_integer(token) {
                quoted.extend(["\"", token, "\""]);
            } else {
                quoted.push_str(token);
            }
            continue;
        }
        in_string ^= ch == '"' && !is_escaped;
        is_escaped = ch == '\\' && !is_escaped;
        quoted.push(ch);
        text = &text[ch.len_utf8()..];
    }
    quoted
}

/// Whether `json`, or an item of it, is an integer that float64 may round.
pub fn has_large_integer(json: &Json) -> bool {
    let is_large =
        |json: &Json| json.as_i64().is_some_and(|it| it.unsigned_abs() > MAX_EXACT_INTEGER);
    json.as_array().map_or_else(|| is_large(json), |items| items.iter().any(is_large))
}

fn as_float(json: &Json) -> Option<f64> {
    json.as_f64().or_else(|| json.as_str()?.strip_prefix(NON_FINITE_PREFIX)?.parse().ok())
}

fn number_type(json: &Json) -> Option<DType> {
    match json {
        Json::Number(number) if number.is_i64() => Some(DType::I64),
        Json::Number(number) if number.is_u64() => Some(DType::U64),
        _ => as_float(json).map(|_| DType::F64),
    }
}

pub fn guess(json: &Json) -> Guess {
    match json {
        Json::Null => Guess::Nothing,
        Json::Bool(_) => Guess::scalar(DType::Bool),
        _ if let Some(dtype) = number_type(json) => Guess::scalar(dtype),
        Json::Array(items) if items.is_empty() => Guess::EmptyList,
        Json::Array(items) => {
            let widest =
                items.iter().try_fold(DType::I64, |widest, item| match number_type(item)? {
                    DType::I64 => Some(widest),
                    dtype => Some(dtype).filter(|&dtype| dtype == DType::F64),
                });
            widest.map_or(Guess::Nested, |dtype| Guess::Numbers(dtype, vec![Some(items.len())]))
        }
        Json::Object(_) => Guess::Nested,
        _ => Guess::Text,
    }
}

/// Converts `json` to the value that Python's `json` module would return.
pub fn json_value(json: Json) -> Result<Value, Fault> {
    Ok(match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => Value::flag(flag)?,
        _ if let Some(integer) = json.as_i64() => Value::scalar(integer)?,
        _ if let Some(integer) = json.as_u64() => Value::scalar(integer)?,
        _ if let Some(float) = as_float(&json) => Value::scalar(float)?,
        Json::Number(number) => Value::Text(number.to_string()),
        Json::String(text) => Value::Text(text),
        Json::Array(items) => {
            Value::List(items.into_iter().map(json_value).collect::<Result<_, _>>()?)
        }
        Json::Object(items) => {
            let items = items.into_iter().map(|(name, item)| Ok((name, json_value(item)?)));
            Value::Map(items.collect::<Result<_, Fault>>()?)
        }
    })
}

/// Converts `json` to its column's type: a number list becomes an array, and integers may widen.
pub fn column_value(json: Json, field: &Field) -> Result<Value, Fault> {
    let (items, shape) = match &json {
        Json::Array(items) => (&items[..], &[items.len()][..]),
        scalar => (std::slice::from_ref(scalar), &[][..]),
    };
    let value = match field.dtype {
        Some(DType::I64) => {
            let integers: Option<Vec<_>> = items.iter().map(Json::as_i64).collect();
            integers.map(|all| Value::array(&all, shape))
        }
        Some(DType::F64) => {
            let floats: Option<Vec<_>> = items.iter().map(as_float).collect();
            floats.map(|all| Value::array(&all, shape))
        }
        _ => None,
    };
    value.map_or_else(|| json_value(json), |value| Ok(value?))
}
