//! Zero-copy conversion between NumPy arrays and the engine's arrays.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use feedline::{Array, Buffer, DType};
use feedline_sys::AllocError;
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::OrRaise;

/// A smaller copy takes less time than reacquiring a contended GIL.
const MIN_BYTES_WITHOUT_GIL: usize = 4 << 20;

/// A large copy releases the GIL, or Ctrl-C and the training loop would wait for every worker.
pub fn copy_of(py: Python<'_>, bytes: &[u8]) -> Result<Buffer, AllocError> {
    let copy = || Buffer::copy_of(bytes);
    if bytes.len() < MIN_BYTES_WITHOUT_GIL { copy() } else { py.detach(copy) }
}

/// A NumPy array's memory, kept alive by a reference to the array.
struct Borrowed {
    _array: Py<PyUntypedArray>,
    data: *const u8,
    len: usize,
}

// SAFETY: the memory is only read, and belongs to no thread.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the array is contiguous, and NumPy neither frees nor resizes one that is
        // referenced. `from_arrays` asks its caller not to write to it, and a callable's result
        // is copied before its thread calls again.
        unsafe { std::slice::from_raw_parts(self.data, self.len) }
    }
}

/// Borrows `object`, if it is a contiguous array of numbers or a `Bfloat16` around one.
pub fn borrow_array(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    static BFLOAT16: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    if let Ok(array) = object.cast_exact::<PyUntypedArray>() {
        for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::BF16) {
            if array.dtype().is_equiv_to(&descriptor(py, dtype)?) {
                return borrow_as(array, dtype);
            }
        }
    } else if object.get_type().is(BFLOAT16.import(py, "feedline._values", "Bfloat16")?) {
        return borrow_as(object.getattr("bits")?.cast()?, DType::BF16);
    }
    Ok(None)
}

fn borrow_as(array: &Bound<'_, PyUntypedArray>, dtype: DType) -> PyResult<Option<Array>> {
    if !array.is_c_contiguous() {
        return Ok(None);
    }
    // SAFETY: `array` is a live NumPy array, whose data pointer is only read.
    let data = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };
    let len = array.len() * array.dtype().itemsize();
    let memory = Arc::new(Borrowed { _array: array.clone().unbind(), data: data.cast(), len });
    Array::from_shared(dtype, array.shape(), memory).map(Some).or_raise(array.py())
}

/// The base object of an array. The buffer goes back to its pool when the last view is gone.
#[pyclass(frozen, module = "feedline._native")]
struct Memory {
    _buffer: Buffer,
}

/// NumPy's description of `dtype`, with int16 in place of bfloat16.
pub fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static ALL: PyOnceLock<Vec<Py<PyArrayDescr>>> = PyOnceLock::new();
    let all = ALL.get_or_try_init(py, || {
        let name = |dtype: DType| if dtype == DType::BF16 { "int16" } else { dtype.name() };
        let all = DType::ALL.iter().map(|&dtype| Ok(PyArrayDescr::new(py, name(dtype))?.unbind()));
        all.collect::<PyResult<_>>()
    })?;
    Ok(all[dtype as usize].bind(py).clone())
}

/// A writable array. A source's memory is copied, so that a write cannot change the dataset.
pub fn ndarray(py: Python<'_>, array: Array) -> PyResult<Bound<'_, PyAny>> {
    let descriptor = descriptor(py, array.dtype())?;
    let mut shape: Vec<npy_intp> = array.shape().iter().map(|&dim| dim as npy_intp).collect();
    let buffer =
        array.try_into_buffer().or_else(|shared| copy_of(py, shared.bytes())).or_raise(py)?;
    let data = buffer.address();
    let owner = Bound::new(py, Memory { _buffer: buffer })?;
    // SAFETY: `data` is aligned and long enough for the type and shape, as every Array's is, and
    // does not move until `owner`, which becomes the array's base, is dropped. Both NumPy
    // calls steal the reference that they are given.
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

/// `bytes` as a one-dimensional uint8 array.
pub fn byte_array(py: Python<'_>, bytes: Buffer) -> PyResult<Bound<'_, PyAny>> {
    ndarray(py, Array::from_buffer(DType::U8, &[bytes.len()], bytes))
}
