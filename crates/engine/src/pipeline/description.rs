//! What must go along with a sample whose schema only the sample itself can tell.

use feedline_core::{DType, Field, Kind, Name, Schema, Value};
use serde::{Deserialize, Serialize};

/// A field's kind, type, shape and `channels_last`.
#[derive(Serialize, Deserialize)]
pub struct Description(Kind, Option<DType>, Option<Vec<Option<usize>>>, bool);

impl Description {
    pub fn all_of(schema: &Schema) -> Vec<Self> {
        let describe =
            |field: &Field| Self(field.kind, field.dtype, field.shape.clone(), field.channels_last);
        schema.fields.iter().map(describe).collect()
    }

    /// The schema of `fields`, which were so `described`.
    pub fn schema(fields: &[(Name, Value)], described: Vec<Self>) -> Schema {
        let field = |((name, _), description): (&(Name, Value), Self)| {
            let mut field = Field::new(name.clone(), description.0);
            Self(_, field.dtype, field.shape, field.channels_last) = description;
            field
        };
        Schema::new(fields.iter().zip(described).map(field).collect())
    }
}
