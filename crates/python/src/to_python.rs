//! Values as Python objects. Memory that nothing else can see is handed over, not copied.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use feedline::{Array, Batch, Buffer, DType, Name, Sample, Value, Values};
use feedline_core::Encoded;
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArray1, PyArrayDescr, PyArrayDescrMethods};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};

use crate::copying::copy_of;
use crate::errors::OrRaise;
use crate::from_python::Stored;

/// From this size on, a batch of byte strings is more than glibc keeps at first.
const LARGE_BYTES: usize = 4 << 10;

/// glibc gives freed memory back to the system until it has seen a large block freed, so each batch
/// of byte strings would fault its pages in again, which more than doubles its cost. This shows it
/// such a block, as any large array would. It changes nothing if the user has set the thresholds.
fn keep_freed_memory() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Ordering::Relaxed) {
        drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20)));
    }
}

/// The base object of an array. The buffer goes back to its pool when the last view is gone.
#[pyclass(frozen, module = "feedline._native")]
struct Memory {
    _buffer: Buffer,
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

    pub fn sample(&self, sample: Sample) -> PyResult<Bound<'py, PyDict>> {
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
            Value::Map(items) => {
                let dict = PyDict::new(py);
                for (name, item) in items {
                    dict.set_item(name, self.value(item)?)?;
                }
                Ok(dict.into_any())
            }
            Value::Object(ref object) if let Some(Stored(stored)) = object.downcast_ref() => {
                static COPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
                COPY.import(py, "feedline._values", "own_copy")?.call1((stored,))
            }
            Value::Object(ref object) if let Some(Encoded(bytes)) = object.downcast_ref() => {
                static LOAD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
                LOAD.import(py, "feedline._parcels", "load_object")?.call1((&bytes[..],))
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

/// NumPy's description of `dtype`, with int16 standing for bfloat16.
pub fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static ALL: PyOnceLock<Vec<Py<PyArrayDescr>>> = PyOnceLock::new();
    let all = ALL.get_or_try_init(py, || {
        let stored =
            DType::ALL.iter().map(|&dtype| if dtype == DType::BF16 { DType::I16 } else { dtype });
        stored
            .map(|dtype| Ok(PyArrayDescr::new(py, dtype.name())?.unbind()))
            .collect::<PyResult<_>>()
    })?;
    Ok(all[dtype as usize].bind(py).clone())
}

/// A writable array. A source's own memory is copied, so that no write can reach the dataset.
pub fn ndarray(py: Python<'_>, array: Array) -> PyResult<Bound<'_, PyAny>> {
    let descriptor = descriptor(py, array.dtype())?;
    let mut shape: Vec<npy_intp> = array.shape().iter().map(|&dim| dim as npy_intp).collect();
    let buffer =
        array.try_into_buffer().or_else(|shared| copy_of(py, shared.bytes())).or_raise(py)?;
    let data = buffer.address();
    let owner = Bound::new(py, Memory { _buffer: buffer })?;
    // SAFETY: `data` is aligned and long enough for the type and shape, as every Array's is, and
    // stays put until `owner`, which becomes the array's base, is dropped. Both NumPy calls take
    // over the reference that they are given.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_mut_ptr(),
            ptr::null_mut(),
            data.cast(),
            NPY_ARRAY_WRITEABLE,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
