//! Finding an op's field, and reaching a sample's fields from a joint kernel.

use feedline_core::{DType, Error, Fault, Field, Fields, Result, Schema, Sink, Value};

/// The field called `wanted`; or else the first of `usual` that exists; or else the only one that
/// `suits`.
pub fn find_field(
    schema: &mut Schema,
    wanted: Option<&str>,
    usual: &[&str],
    suits: impl Fn(&Field) -> bool,
) -> Result<usize> {
    let named = usual.iter().copied().find(|name| schema.position(name).is_some());
    if let Some(name) = wanted.or(named) {
        return schema.require(name);
    }
    let mut suitable = (0..schema.fields.len()).filter(|&at| suits(&schema.fields[at]));
    match (suitable.next(), suitable.next()) {
        (Some(only), None) => Ok(only),
        _ if schema.open => schema.require(usual[0]),
        _ => Err(Error::Argument(format!(
            "it is not clear which field of {schema} is meant; pass field="
        ))),
    }
}

/// Removes a field's value, and reads it if it is still in a file.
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
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        self.0.claim(self.1, dtype, shape)
    }
}
