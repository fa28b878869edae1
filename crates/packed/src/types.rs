//! The types of packed fields. One type serves all shards, so that they share a schema.

use feedline_core::{DType, Field, Kind, Value};
use feedline_format_core::schema_scan::{Guess, has_layout};
use serde::{Deserialize, Serialize};

/// Deeper values, and dicts with more names, are stored as JSON.
const MAX_DEPTH: usize = 16;
const MAX_NAMES: usize = 256;

/// Any value, at any depth, may also be null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Type {
    #[default]
    Null,
    Numbers {
        dtype: DType,
        /// `None` is a dimension that varies.
        shape: Vec<Option<usize>>,
    },
    Text,
    Bytes,
    Image,
    List(Box<Type>),
    Struct(Vec<(String, Type)>),
    /// Values of several types.
    Any,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Type,
    pub nullable: bool,
    pub classes: Option<Vec<String>>,
    /// For a volume, whether its channels come last.
    pub volume_channels_last: Option<bool>,
}

impl Type {
    fn of(value: &Value, depth: usize) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Array(array) => Self::Numbers {
                dtype: array.dtype(),
                shape: array.shape().iter().copied().map(Some).collect(),
            },
            Value::Text(_) => Self::Text,
            Value::Bytes(bytes) if depth == 0 && Guess::of_bytes(bytes) == Guess::Image => {
                Self::Image
            }
            Value::Bytes(_) => Self::Bytes,
            Value::List(items) if depth < MAX_DEPTH => {
                let each = items.iter().map(|item| Self::of(item, depth + 1));
                Self::List(Box::new(each.fold(Self::Null, Self::merged)))
            }
            Value::Map(items) if depth < MAX_DEPTH && is_struct(items) => {
                let part = |(name, item): &(String, _)| (name.clone(), Self::of(item, depth + 1));
                Self::Struct(items.iter().map(part).collect())
            }
            _ => Self::Any,
        }
    }

    /// The narrowest type that includes the values of both.
    pub fn merged(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, known) | (known, Self::Null) => known,
            (a, b) if a == b => a,
            (Self::Bytes | Self::Image, Self::Bytes | Self::Image) => Self::Bytes,
            (Self::Numbers { dtype, shape }, Self::Numbers { dtype: other, shape: theirs })
                if dtype == other && shape.len() == theirs.len() =>
            {
                let shape = shape.into_iter().zip(theirs).map(|(a, b)| a.filter(|_| a == b));
                Self::Numbers { dtype, shape: shape.collect() }
            }
            (Self::List(a), Self::List(b)) => Self::List(Box::new(a.merged(*b))),
            (Self::Struct(a), Self::Struct(b))
                if a.iter().map(|part| &part.0).eq(b.iter().map(|part| &part.0)) =>
            {
                let parts = a.into_iter().zip(b).map(|((name, a), (_, b))| (name, a.merged(b)));
                Self::Struct(parts.collect())
            }
            _ => Self::Any,
        }
    }

    /// How many of its parts are `Any`, which a table stores as text.
    pub fn mixed_parts(&self) -> usize {
        match self {
            Self::List(item) => item.mixed_parts(),
            Self::Struct(parts) => parts.iter().map(|(_, part)| part.mixed_parts()).sum(),
            other => usize::from(*other == Self::Any),
        }
    }

    /// Whether tar and TFRecord store it as JSON.
    pub fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Struct(_) | Self::Any)
    }
}

/// Parquet has no empty struct, and readers take one of `bytes` and `path` for a file.
fn is_struct(items: &[(String, Value)]) -> bool {
    let count = |wanted: &str| items.iter().filter(|(name, _)| name == wanted).count();
    (1..=MAX_NAMES).contains(&items.len())
        && items.iter().all(|(name, _)| count(name) == 1)
        && !(items.len() == 2 && count("bytes") + count("path") == 2)
}

impl Column {
    /// The column that `field` declares, before any value is seen.
    pub fn declared(field: &Field) -> Self {
        let kind = match (field.kind, field.dtype.zip(field.shape.clone())) {
            (_, Some((dtype, shape))) => Type::Numbers { dtype, shape },
            (Kind::Text, _) => Type::Text,
            (Kind::Bytes, _) => Type::Bytes,
            (Kind::EncodedImage, _) => Type::Image,
            _ => Type::Null,
        };
        Self {
            name: field.name.to_string(),
            kind,
            nullable: field.nullable,
            classes: field.classes.as_deref().map(Into::into),
            volume_channels_last: (field.kind == Kind::Volume).then_some(field.channels_last),
        }
    }

    /// A quick test for values that need no widening. It may miss some.
    fn obviously_fits(&self, value: &Value) -> bool {
        match (&self.kind, value) {
            (_, Value::Null) => self.nullable,
            (Type::Numbers { dtype, shape }, Value::Array(array)) => {
                has_layout(array, *dtype, shape)
            }
            (Type::Bytes | Type::Image, Value::Bytes(_))
            | (Type::Text, Value::Text(_))
            | (Type::Any, _) => true,
            _ => false,
        }
    }

    /// Widens it to include `value`, and returns whether that was needed.
    pub fn see(&mut self, value: &Value) -> bool {
        if self.obviously_fits(value) {
            return false;
        }
        let nullable = matches!(value, Value::Null);
        let kind = self.kind.clone().merged(Type::of(value, 0));
        let is_wider = nullable || kind != self.kind;
        self.kind = kind;
        self.nullable |= nullable;
        is_wider
    }

    pub fn merge(&mut self, other: Self) {
        self.kind = std::mem::take(&mut self.kind).merged(other.kind);
        self.nullable |= other.nullable;
    }

    pub fn in_words(&self) -> String {
        let kind = match &self.kind {
            Type::Null => return "always None".into(),
            nested if nested.is_nested() => serde_json::json!(nested).to_string(),
            _ => self.field().type_name(),
        };
        if self.nullable { format!("{kind} or None") } else { kind }
    }

    pub fn field(&self) -> Field {
        let guess = match &self.kind {
            Type::Numbers { dtype, shape } => Guess::Numbers(*dtype, shape.clone()),
            Type::Text => Guess::Text,
            Type::Bytes => Guess::Bytes,
            Type::Image => Guess::Image,
            _ => Guess::Mixed,
        };
        let mut field = guess.field(&self.name);
        if let Some(channels_last) = self.volume_channels_last {
            field.kind = Kind::Volume;
            field.channels_last = channels_last;
        }
        field.nullable = self.nullable;
        field.classes = self.classes.clone().map(Into::into);
        field
    }
}
