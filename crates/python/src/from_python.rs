//! Converts Python objects to values, once `feedline._values` has turned tensors into NumPy arrays.

use std::sync::Arc;

use feedline::{Array, Buffer, Column, DType, Sample, Value};
use feedline_core::Object;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::arrays::{borrow_array, copy_of};
use crate::errors::OrRaise;
use crate::to_python::Stored;

/// A list may contain itself.
const MAX_DEPTH: usize = 64;

/// A callable's result. With `opaque`, every value stays the Python object that it is.
pub fn sample(fields: &Bound<'_, PyDict>, opaque: bool) -> PyResult<Sample> {
    let field = |(name, object): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
        let value = if opaque { None } else { native_value(&object)? };
        let value = value.unwrap_or_else(|| Value::Object(Arc::new(object.unbind())));
        let text = name.extract::<&str>().map_err(|_| {
            PyTypeError::new_err(format!("the fields' names must be strings, not {name:?}"))
        })?;
        Ok((text.into(), value))
    };
    fields.iter().map(field).collect()
}

/// An array is copied, since the callable may write to it again for its next sample.
fn native_value(object: &Bound<'_, PyAny>) -> PyResult<Option<Value>> {
    let scalar = |dtype, bytes: &[u8]| {
        Buffer::copy_of(bytes).map(|buffer| Value::Array(Array::from_buffer(dtype, &[], buffer)))
    };
    let value = if object.is_none() {
        Some(Ok(Value::Null))
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Some(scalar(DType::Bool, &[flag.is_true().into()]))
    } else if let Ok(integer) = object.cast::<PyInt>() {
        integer.extract::<i64>().ok().map(|integer| scalar(DType::I64, &integer.to_ne_bytes()))
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Some(scalar(DType::F64, &float.value().to_ne_bytes()))
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Some(Buffer::copy_of(bytes.as_bytes()).map(Value::Bytes))
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_str().ok().map(|text| Ok(Value::Text(text.to_owned())))
    } else {
        borrow_array(object)?.map(|array| {
            let buffer = copy_of(object.py(), array.bytes())?;
            Ok(Value::Array(Array::from_buffer(array.dtype(), array.shape(), buffer)))
        })
    };
    value.transpose().or_raise(object.py())
}

/// One argument of `from_arrays`: an array, or a list with a value for each row.
pub fn column(object: &Bound<'_, PyAny>) -> PyResult<Column> {
    if let Some(array) = borrow_array(object)? {
        return Ok(Column::Array(array));
    }
    let rows: Vec<Bound<'_, PyAny>> = object.extract()?;
    let gaps: Vec<bool> = rows.iter().map(|row| row.is_none()).collect();
    // A missing value gets a placeholder that costs no memory, so the column keeps its type.
    let filler = rows.iter().find(|row| !row.is_none()).map(|row| match row {
        _ if row.is_instance_of::<PyString>() => PyString::new(object.py(), "").into_any(),
        _ if row.is_instance_of::<PyBytes>() => PyBytes::new(object.py(), b"").into_any(),
        _ => row.clone(),
    });
    let filled = || rows.iter().map(|row| filler.as_ref().filter(|_| row.is_none()).unwrap_or(row));
    let bytes = |row: &Bound<'_, PyAny>| Some(row.cast::<PyBytes>().ok()?.as_bytes().to_vec());
    let column = if let Some(texts) = filled().map(|row| row.extract().ok()).collect() {
        Column::Text(texts)
    } else if let Some(bytes) = filled().map(bytes).collect() {
        Column::Bytes(bytes)
    } else if let Some(arrays) = filled().map(borrow_array).collect::<PyResult<_>>()? {
        Column::Ragged(arrays)
    } else {
        let objects = rows.into_iter().map(|row| Arc::new(Stored(row.unbind())) as _);
        return Ok(Column::Objects(objects.collect()));
    };
    Ok(if gaps.contains(&true) { Column::WithGaps(Box::new(column), gaps) } else { column })
}

/// Converts a sample's Python object to native values. The error names what cannot be converted.
pub fn revealed(object: &Object) -> Result<Value, String> {
    let object = object.downcast_ref::<Stored>().map(|stored| &stored.0).or(object.downcast_ref());
    let converter = |py: Python<'_>| plain_value(object.ok_or("an opaque object")?.bind(py), 0);
    Python::try_attach(converter)
        .unwrap_or_else(|| Err("an object of a Python that has ended".into()))
}

fn plain_value(object: &Bound<'_, PyAny>, depth: usize) -> Result<Value, String> {
    static NATIVE_FORM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    if depth > MAX_DEPTH {
        return Err("lists or dicts that are too deep".into());
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let entry = |(name, item): (Bound<'_, PyAny>, _)| {
            let name = name.extract().map_err(|_| format!("a dict with the key {name:?}"))?;
            Ok((name, plain_value(&item, depth + 1)?))
        };
        return dict.iter().map(entry).collect::<Result<_, _>>().map(Value::Map);
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let items: Vec<Bound<'_, PyAny>> = object.extract().map_err(|e: PyErr| e.to_string())?;
        let values = items.iter().map(|item| plain_value(item, depth + 1));
        return values.collect::<Result<_, _>>().map(Value::List);
    }
    let unsigned = || object.cast::<PyInt>().ok()?.extract::<u64>().ok();
    let native = || match native_value(object)? {
        None if let Some(large) = unsigned() => Value::scalar(large).map(Some).or_raise(py),
        None => {
            let native_form = NATIVE_FORM.import(py, "feedline._values", "native_form")?;
            native_value(&native_form.call1((object,))?)
        }
        known => Ok(known),
    };
    let kind = || match object.get_type().name().map(|name| name.to_string()).as_deref() {
        Ok("int") => "an integer beyond 64 bits".into(),
        Ok("str") => "a string that is not valid Unicode".into(),
        name => format!("a {}", name.unwrap_or("foreign object")),
    };
    native().map_err(|error| error.to_string())?.ok_or_else(kind)
}
