//! The field types that are sent or stored with a sample whose schema is only known at run time.

use feedline_core::{DType, Field, Kind, Name, Schema, Value};
use serde::{Deserialize, Serialize};

/// A field's kind, type, shape and `channels_last`.
#[derive(Serialize, Deserialize)]
pub struct Description(Kind, Option<DType>, Option<Vec<Option<usize>>>, bool);

impl Description {
    pub(crate) fn all_of(schema: &Schema) -> Vec<Self> {
        let describe =
            |field: &Field| Self(field.kind, field.dtype, field.shape.clone(), field.channels_last);
        schema.fields.iter().map(describe).collect()
    }

    /// The schema of `fields`, from their descriptions.
    pub(crate) fn schema(fields: &[(Name, Value)], described: Vec<Self>) -> Schema {
        let field =
            |((name, _), Self(kind, dtype, shape, channels_last)): (&(Name, Value), Self)| {
                let mut field = Field::new(name.clone(), kind);
                field.dtype = dtype;
                field.shape = shape;
                field.channels_last = channels_last;
                field
            };
        Schema::new(fields.iter().zip(described).map(field).collect())
    }
}
