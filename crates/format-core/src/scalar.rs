//! The values that samples are partitioned and filtered by.

use std::cmp::Ordering;
use std::fmt;

use feedline_core::Value;
use feedline_core::seed::{combine, hash_bytes};
use feedline_store::listing::readable_bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::numbers::{Number, numbers};

/// Nulls sort first and strings last. A whole number is an `Integer`, whatever its type was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Scalar {
    /// Also NaN.
    #[default]
    Null,
    Integer(i128),
    Float(f64),
    Text(String),
    /// The hash of a string, stored instead of it. Used only for hash partitions.
    Digest(u64),
}

impl Scalar {
    /// `None` unless `value` is a single number, a string or null.
    pub fn of(value: &Value) -> Option<Self> {
        Some(match value {
            Value::Null => Self::Null,
            Value::Text(text) => Self::Text(text.clone()),
            Value::Bytes(bytes) => Self::Text(readable_bytes(bytes)),
            Value::Array(array) if array.shape().is_empty() => {
                match numbers(array.view()).next()? {
                    Number::Integer(integer) => Self::Integer(integer),
                    Number::Float(float) => Self::float(float),
                }
            }
            _ => return None,
        })
    }

    /// Parses an integer, a float, or `true` or `false` in any case.
    pub fn parse_number(text: &str) -> Option<Self> {
        let integer = text.to_lowercase().parse::<bool>().map(i128::from).or(text.parse());
        integer.map(Self::Integer).or(text.parse().map(Self::float)).ok()
    }

    pub fn float(float: f64) -> Self {
        match float {
            _ if float.is_nan() => Self::Null,
            _ if float.fract() == 0.0 && float.abs() < i64::MAX as f64 => {
                Self::Integer(float as i128)
            }
            // JSON has no infinity.
            _ => Self::Float(float.clamp(f64::MIN, f64::MAX)),
        }
    }

    /// This decides a sample's hash partition, so it must never change.
    pub fn hash(&self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Integer(integer) => combine(1, *integer as u64),
            Self::Float(float) => combine(2, float.to_bits()),
            Self::Text(text) => hash_bytes(text.as_bytes()),
            Self::Digest(hash) => *hash,
        }
    }

    pub fn to_json(&self) -> Json {
        match self {
            Self::Null | Self::Digest(_) => Json::Null,
            Self::Integer(integer) => serde_json::Number::from_i128(*integer).into(),
            Self::Float(float) => (*float).into(),
            Self::Text(text) => text.as_str().into(),
        }
    }

    pub fn from_json(json: &Json) -> Self {
        match json {
            Json::Number(number) => match number.as_i128() {
                Some(integer) => Self::Integer(integer),
                None => Self::float(number.as_f64().unwrap_or(f64::NAN)),
            },
            Json::String(text) => Self::Text(text.clone()),
            _ => Self::Null,
        }
    }

    /// Values of the same rank can be compared.
    pub(crate) fn rank(&self) -> u8 {
        match self {
            Self::Null => 0,
            Self::Integer(_) | Self::Float(_) => 1,
            Self::Text(_) => 2,
            Self::Digest(_) => 3,
        }
    }
}

impl Eq for Scalar {}

impl Ord for Scalar {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(b),
            (Self::Float(a), Self::Float(b)) => a.total_cmp(b),
            (Self::Integer(a), Self::Float(b)) => a.cmp(&(b.floor() as i128)).then(Ordering::Less),
            (Self::Float(_), Self::Integer(_)) => other.cmp(self).reverse(),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Digest(a), Self::Digest(b)) => a.cmp(b),
            _ => self.rank().cmp(&other.rank()),
        }
    }
}

impl PartialOrd for Scalar {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            other => other.to_json().fmt(f),
        }
    }
}
