//! Converts values and batches to Python objects. Memory that is not shared is moved, not copied.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};

use feedline::{Array, Batch, DType, Name, Value, Values};
use feedline_core::{Encoded, Object};
use numpy::PyArray1;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};

use crate::arrays::ndarray;

/// From this size on, a batch of byte strings is more than glibc keeps at first.
const LARGE_BYTES: usize = 4 << 10;

/// glibc returns freed memory to the system until it has seen a large block freed, so each batch
/// of byte strings would fault its pages in again, which more than doubles its cost. This shows it
/// such a block, as any large array would. It changes nothing if the user has set the thresholds.
fn keep_freed_memory() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Ordering::Relaxed) {
        drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20)));
    }
}

/// An object that belongs to a dataset, so the user gets only copies of it.
pub struct Stored(pub Py<PyAny>);

/// Calls `pickler` on `object`, and returns its bytes.
pub fn pickle(pickler: &Bound<'_, PyAny>, object: &Object) -> PyResult<Vec<u8>> {
    let object = Output::numpy(pickler.py())?.value(Value::Object(object.clone()))?;
    Ok(pickler.call1((object,))?.cast::<PyBytes>()?.as_bytes().to_vec())
}

/// A batch's fields, indices and validity, and its first row's position in the epoch.
pub type BatchParts<'py> = (Bound<'py, PyDict>, Bound<'py, PyAny>, Bound<'py, PyAny>, u64);

/// The Python functions that turn NumPy arrays into what the user asked for.
#[derive(FromPyObject)]
pub struct Output<'py> {
    /// `None` for NumPy itself.
    wrap: Option<Bound<'py, PyAny>>,
    /// Takes the bits as int16, since NumPy has no bfloat16 of its own.
    wrap_bfloat16: Bound<'py, PyAny>,
}

impl<'py> Output<'py> {
    pub fn numpy(py: Python<'py>) -> PyResult<Self> {
        static NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        NUMPY.import(py, "feedline._output", "NUMPY")?.extract()
    }

    fn py(&self) -> Python<'py> {
        self.wrap_bfloat16.py()
    }

    pub fn sample(
        &self,
        sample: impl IntoIterator<Item = (impl Deref<Target = str>, Value)>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let fields = PyDict::new(self.py());
        for (name, value) in sample {
            fields.set_item(&*name, self.value(value)?)?;
        }
        Ok(fields)
    }

    pub fn fields(&self, columns: Vec<(Name, Values)>) -> PyResult<Bound<'py, PyDict>> {
        let fields = PyDict::new(self.py());
        for (name, values) in columns {
            let values = match values {
                Values::Stacked(array) => self.array(array)?,
                Values::List(items) => self.list(items)?,
                other => unreachable!("{other:?} has no Python form"),
            };
            fields.set_item(&*name, values)?;
        }
        Ok(fields)
    }

    pub fn batch(&self, batch: Batch) -> PyResult<BatchParts<'py>> {
        let position = batch.position();
        let py = self.py();
        let fields = self.fields(batch.fields)?;
        let indices = batch.indices.into_iter().map(|index| index as i64).collect();
        let indices = self.wrapped(PyArray1::from_vec(py, indices).into_any())?;
        let valid = self.wrapped(PyArray1::from_vec(py, batch.valid).into_any())?;
        Ok((fields, indices, valid, position))
    }

    pub fn value(&self, value: Value) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py();
        match value {
            Value::Array(array) if array.shape().is_empty() => self.scalar(array),
            Value::Array(array) => self.array(array),
            Value::Bytes(bytes) => {
                if bytes.len() >= LARGE_BYTES {
                    keep_freed_memory();
                }
                Ok(PyBytes::new(py, &bytes).into_any())
            }
            Value::Text(text) => text.into_bound_py_any(py),
            Value::Null => Ok(py.None().into_bound(py)),
            Value::List(items) => self.list(items),
            Value::Map(items) => Ok(self.sample(items)?.into_any()),
            Value::Object(ref object) if let Some(Stored(stored)) = object.downcast_ref() => {
                static COPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
                COPY.import(py, "feedline._values", "copy_containers")?.call1((stored,))
            }
            Value::Object(ref object) if let Some(Encoded(bytes)) = object.downcast_ref() => {
                static LOAD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
                LOAD.import(py, "feedline._pickling", "load_object")?.call1((&bytes[..],))
            }
            Value::Object(object) => object.downcast_ref::<Py<PyAny>>().into_bound_py_any(py),
            other => unreachable!("{other:?} has no Python form"),
        }
    }

    fn list(&self, items: Vec<Value>) -> PyResult<Bound<'py, PyAny>> {
        let items: PyResult<Vec<_>> = items.into_iter().map(|item| self.value(item)).collect();
        Ok(PyList::new(self.py(), items?)?.into_any())
    }

    /// Python's own types where they lose nothing on the way back, and NumPy's otherwise.
    fn scalar(&self, array: Array) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py();
        match (array.as_slice::<i64>(), array.as_slice::<f64>(), array.dtype()) {
            (Some(integer), ..) => integer[0].into_bound_py_any(py),
            (_, Some(float), _) => float[0].into_bound_py_any(py),
            (.., DType::Bool) => (array.bytes()[0] != 0).into_bound_py_any(py),
            _ => self.array(array)?.get_item(PyTuple::empty(py)),
        }
    }

    fn array(&self, array: Array) -> PyResult<Bound<'py, PyAny>> {
        let is_bfloat16 = array.dtype() == DType::BF16;
        let array = ndarray(self.py(), array)?;
        if is_bfloat16 { self.wrap_bfloat16.call1((array,)) } else { self.wrapped(array) }
    }

    fn wrapped(&self, array: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        match &self.wrap {
            Some(wrap) => wrap.call1((array,)),
            None => Ok(array),
        }
    }
}
