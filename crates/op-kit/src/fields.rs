//! Helpers to find an op's field in a schema, and to access a sample's fields from a kernel.

use feedline_core::{
    ArrayView, DType, Error, Fault, Field, Fields, Result, Schema, Sink, Value, View,
};

/// The position of the field `wanted`. By default, that of the first `usual` name that exists, or
/// else of the only field for which `is_suitable` is true.
pub fn find_field(
    schema: &mut Schema,
    wanted: Option<&str>,
    usual: &[&str],
    is_suitable: impl Fn(&Field) -> bool,
) -> Result<usize> {
    let named = usual.iter().copied().find(|name| schema.position(name).is_some());
    if let Some(name) = wanted.or(named) {
        return schema.require(name);
    }
    match only_field(schema, is_suitable) {
        Some(only) => Ok(only),
        None if schema.open => schema.require(usual[0]),
        None => Err(ambiguous(schema)),
    }
}

/// The error for a `field` that is not what the op `needs`. `advice` may be empty.
pub fn wrong_type(field: &Field, needs: &str, advice: &str) -> Error {
    let problem = format!("it needs {needs}, but {:?} is {}", field.name, field.type_name());
    Error::Argument(if advice.is_empty() { problem } else { format!("{problem}; {advice}") })
}

/// Fails with [`wrong_type`] unless `is_suitable`.
pub fn check_type(is_suitable: bool, field: &Field, needs: &str, advice: &str) -> Result<()> {
    if is_suitable { Ok(()) } else { Err(wrong_type(field, needs, advice)) }
}

/// Removes a field's value, and reads it if it is still in a file.
#[inline]
pub fn take_loaded(fields: &mut dyn Fields, field: usize) -> Result<Value, Fault> {
    match fields.take(field)? {
        Value::Stored(stored) => {
            stored.load().map(Value::Array).map_err(|fault| fault.in_op("read"))
        }
        value => Ok(value),
    }
}

/// One field as the output of a kernel.
pub struct FieldSink<'a>(pub &'a mut dyn Fields, pub usize);

impl Sink for FieldSink<'_> {
    #[inline]
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        self.0.claim(self.1, dtype, shape)
    }
}

/// Calls `read` with a field's value, and leaves the value in place.
pub fn peek<T>(
    fields: &mut dyn Fields,
    field: usize,
    read: impl FnOnce(&Value) -> T,
) -> Result<T, Fault> {
    let value = take_loaded(fields, field)?;
    let result = read(&value);
    fields.put(field, value);
    Ok(result)
}

/// The array in a kernel's input.
#[inline]
pub fn expect_array(input: View<'_>) -> Result<ArrayView<'_>, Fault> {
    match input {
        View::Array(array) => Ok(array),
        _ => Err(Fault::fatal("the field is not an array")),
    }
}

/// The position of the only numeric field.
pub fn only_array(schema: &Schema) -> Result<usize> {
    only_field(schema, |field| field.dtype.is_some()).ok_or_else(|| ambiguous(schema))
}

fn only_field(schema: &Schema, is_suitable: impl Fn(&Field) -> bool) -> Option<usize> {
    let mut suitable = (0..schema.fields.len()).filter(|&at| is_suitable(&schema.fields[at]));
    suitable.next().filter(|_| suitable.next().is_none())
}

fn ambiguous(schema: &Schema) -> Error {
    let fields = if schema.open { "the function's result".into() } else { schema.to_string() };
    Error::Argument(format!("it is not clear which field of {fields} is meant; pass field="))
}
