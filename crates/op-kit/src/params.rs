//! Parameter types that several ops share.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};

/// A parameter given as one value or as several, as torchvision takes sizes and means.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum OneOrMany<T> {
    /// One value.
    One(T),
    /// A value for each side, channel or field.
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    #[doc(hidden)]
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        match self {
            OneOrMany::One(value) => std::slice::from_ref(value),
            OneOrMany::Many(values) => values,
        }
    }

    /// The values repeated to fill an array. There must be at least one.
    #[doc(hidden)]
    #[inline]
    pub fn cycled<const N: usize>(&self) -> [T; N]
    where
        T: Copy,
    {
        let values = self.as_slice();
        std::array::from_fn(|index| values[index % values.len()])
    }
}

impl OneOrMany<f64> {
    /// The two numbers as a range, or the range `around` a single one.
    #[doc(hidden)]
    #[inline]
    pub fn range(&self, around: impl FnOnce(f64) -> (f64, f64)) -> (f64, f64) {
        match *self.as_slice() {
            [one] => around(one),
            [low, high] => (low, high),
            _ => (f64::NAN, f64::NAN),
        }
    }
}

macro_rules! from_numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for OneOrMany<$number> {
            fn from(value: $number) -> Self {
                OneOrMany::One(value)
            }
        }

        impl<const N: usize> From<[$number; N]> for OneOrMany<$number> {
            fn from(values: [$number; N]) -> Self {
                OneOrMany::Many(values.into())
            }
        }
    )*};
}

from_numbers!(u8, u32, f64);

impl From<&str> for OneOrMany<String> {
    fn from(name: &str) -> Self {
        OneOrMany::One(name.into())
    }
}

impl<const N: usize> From<[&str; N]> for OneOrMany<String> {
    fn from(names: [&str; N]) -> Self {
        OneOrMany::Many(names.map(Into::into).into())
    }
}

// By hand, because an untagged enum's error would not say what was wrong with the number.
impl<'de, T: DeserializeOwned> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            many @ serde_json::Value::Array(_) => serde_json::from_value(many).map(OneOrMany::Many),
            one => serde_json::from_value(one).map(OneOrMany::One),
        }
        .map_err(D::Error::custom)
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("OneOrMany_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [T::json_schema(generator), Vec::<T>::json_schema(generator)]})
    }
}

/// Gives a parameter type the JSON schema from which its Python annotation is generated.
#[macro_export]
macro_rules! impl_json_schema {
    ($type:ty, $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
