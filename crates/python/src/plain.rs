//! Serializes built-in values, arrays and tensors without pickle. Nearly all samples are only those.
//!
//! With cold caches, pickling a tuple of one array takes 200 µs, most of it in Python callbacks.

use feedline::{Array, Buffer, DType};
use numpy::{PyArray1, PyReadonlyArray1, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, intern};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::arrays::{borrow_array, descriptor, ndarray};
use crate::errors::OrRaise;

/// Anything deeper may be a cycle, which is left to pickle.
const MAX_DEPTH: usize = 16;

/// A pickle begins with 0x80, which no variant does. Caches store these, so add new ones last.
#[derive(Serialize, Deserialize)]
enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Bytes(ByteBuf),
    Tuple(Vec<Node>),
    List(Vec<Node>),
    Dict(Vec<(Node, Node)>),
    /// Without `bytes`, they are the payload's next part.
    Array {
        is_tensor: bool,
        dtype: DType,
        shape: Vec<usize>,
        bytes: Option<ByteBuf>,
    },
    /// A NumPy scalar, as an array with no dimensions.
    Scalar(Box<Node>),
    /// A PIL image's mode, size and pixels.
    PilImage(String, (u32, u32), ByteBuf),
}

struct Packer<'py> {
    min_out_of_band: usize,
    /// Whether to accept values that pickle would restore more exactly.
    is_lenient: bool,
    tensor: Option<Bound<'py, PyType>>,
    parts: Vec<Bound<'py, PyAny>>,
}

/// Serializes `value` as a header and its large arrays. Returns `None` if it has other types.
#[pyfunction]
pub fn pack_plain<'py>(
    value: &Bound<'py, PyAny>,
    tensor: Option<Bound<'py, PyType>>,
    min_out_of_band: usize,
) -> Option<Vec<Bound<'py, PyAny>>> {
    let mut packer = Packer { min_out_of_band, is_lenient: false, tensor, parts: Vec::new() };
    let header = postcard::to_stdvec(&packer.node(value, 0)?).ok()?;
    packer.parts.insert(0, PyArray1::from_vec(value.py(), header).into_any());
    Some(packer.parts)
}

/// The class `name` of a module, if the program has imported that.
fn loaded_class<'py>(py: Python<'py>, module: &str, name: &str) -> Option<Bound<'py, PyType>> {
    let module = py.import("sys").ok()?.getattr("modules").ok()?.get_item(module).ok()?;
    module.getattr(name).ok()?.cast_into().ok()
}

/// `value` as bytes for a cache. Arrays lose their strides, and images all but their pixels.
pub fn to_bytes(value: &Bound<'_, PyAny>) -> Option<Vec<u8>> {
    let tensor = loaded_class(value.py(), "torch", "Tensor");
    let mut packer =
        Packer { min_out_of_band: usize::MAX, is_lenient: true, tensor, parts: Vec::new() };
    postcard::to_stdvec(&packer.node(value, 0)?).ok()
}

pub fn from_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> Option<Bound<'py, PyAny>> {
    build(py, postcard::from_bytes(bytes).ok()?, &mut std::iter::empty()).ok()
}

impl<'py> Packer<'py> {
    fn is_a(&self, value: &Bound<'py, PyAny>, module: &str, name: &str) -> bool {
        self.is_lenient
            && loaded_class(value.py(), module, name)
                .is_some_and(|class| value.is_instance(&class).unwrap_or(false))
    }

    fn node(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> Option<Node> {
        if depth > MAX_DEPTH {
            return None;
        }
        let mut inner = |item: Bound<'py, PyAny>| self.node(&item, depth + 1);
        Some(if value.is_none() {
            Node::None
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            Node::Bool(flag.is_true())
        } else if let Ok(integer) = value.cast_exact::<PyInt>() {
            Node::Int(integer.extract().ok()?)
        } else if let Ok(float) = value.cast_exact::<PyFloat>() {
            Node::Float(float.value())
        } else if let Ok(text) = value.cast_exact::<PyString>() {
            Node::Text(text.to_str().ok()?.to_owned())
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            Node::Bytes(ByteBuf::from(bytes.as_bytes()))
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            Node::Tuple(tuple.iter().map(inner).collect::<Option<_>>()?)
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            Node::List(list.iter().map(inner).collect::<Option<_>>()?)
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            let entry = |(key, item)| Some((inner(key)?, inner(item)?));
            Node::Dict(dict.iter().map(entry).collect::<Option<_>>()?)
        } else if self.tensor.as_ref().is_some_and(|tensor| value.get_type().is(tensor)) {
            let py = value.py();
            let has_attributes = value.getattr(intern!(py, "__dict__")).ok()?.is_truthy().ok()?;
            // This fails for any tensor that is more than numbers in this process's memory.
            let numbers = value.call_method0(intern!(py, "numpy")).ok()?;
            self.array(&numbers, true).filter(|_| !has_attributes)?
        } else if self.is_a(value, "numpy", "generic") {
            Node::Scalar(Box::new(self.array(&value.call_method0("__array__").ok()?, false)?))
        } else if self.is_a(value, "PIL.Image", "Image") {
            let mode: String = value.getattr("mode").ok()?.extract().ok()?;
            let pixels = value.call_method0("tobytes").ok().filter(|_| !mode.starts_with('P'))?;
            let size = value.getattr("size").ok()?.extract().ok()?;
            Node::PilImage(mode, size, ByteBuf::from(pixels.cast::<PyBytes>().ok()?.as_bytes()))
        } else {
            self.array(value, false)?
        })
    }

    fn array(&mut self, value: &Bound<'py, PyAny>, is_tensor: bool) -> Option<Node> {
        let copied = || {
            let is_array = self.is_lenient && value.is_exact_instance_of::<PyUntypedArray>();
            borrow_array(&is_array.then(|| value.call_method1("copy", ("C",)))?.ok()?).ok()?
        };
        let array = borrow_array(value).ok()?.or_else(copied);
        let array = array.filter(|array| array.dtype() != DType::BF16)?;
        let bytes =
            (array.bytes().len() < self.min_out_of_band).then(|| ByteBuf::from(array.bytes()));
        if bytes.is_none() {
            let flat = value.call_method1(intern!(value.py(), "reshape"), (-1,)).ok()?;
            self.parts.push(viewed_as(&flat, DType::U8).ok()?);
        }
        Some(Node::Array { is_tensor, dtype: array.dtype(), shape: array.shape().to_vec(), bytes })
    }
}

fn viewed_as<'py>(array: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
    array.call_method1(intern!(array.py(), "view"), (descriptor(array.py(), dtype)?,))
}

/// The value of a payload from `pack_plain`. Its large arrays are views of `parts`.
#[pyfunction]
pub fn unpack_plain<'py>(
    header: PyReadonlyArray1<'py, u8>,
    parts: Vec<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let node = postcard::from_bytes(header.as_slice()?).map_err(|_| damaged())?;
    build(header.py(), node, &mut parts.into_iter())
}

fn damaged() -> PyErr {
    PyValueError::new_err("a worker's payload is damaged")
}

fn build<'py>(
    py: Python<'py>,
    node: Node,
    parts: &mut dyn Iterator<Item = Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut inner = |node| build(py, node, parts);
    match node {
        Node::None => py.None().into_bound_py_any(py),
        Node::Bool(flag) => flag.into_bound_py_any(py),
        Node::Int(integer) => integer.into_bound_py_any(py),
        Node::Float(float) => float.into_bound_py_any(py),
        Node::Text(text) => text.into_bound_py_any(py),
        Node::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Node::Tuple(items) => {
            let items = items.into_iter().map(inner).collect::<PyResult<Vec<_>>>()?;
            Ok(PyTuple::new(py, items)?.into_any())
        }
        Node::List(items) => {
            items.into_iter().map(inner).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Node::Dict(entries) => {
            let dict = PyDict::new(py);
            for (key, item) in entries {
                dict.set_item(inner(key)?, inner(item)?)?;
            }
            Ok(dict.into_any())
        }
        Node::Scalar(array) => inner(*array)?.get_item(()),
        Node::PilImage(mode, size, pixels) => py
            .import("PIL.Image")?
            .call_method1("frombytes", (mode, size, PyBytes::new(py, &pixels))),
        Node::Array { is_tensor, dtype, shape, bytes } => {
            let array = match bytes {
                Some(bytes) => {
                    let buffer = Buffer::copy_of(&bytes).or_raise(py)?;
                    ndarray(py, Array::from_buffer(dtype, &shape, buffer))?
                }
                None => viewed_as(&parts.next().ok_or_else(damaged)?, dtype)?
                    .call_method1(intern!(py, "reshape"), (shape,))?,
            };
            static FROM_NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            if is_tensor {
                FROM_NUMPY.import(py, "torch", "from_numpy")?.call1((array,))
            } else {
                Ok(array)
            }
        }
    }
}
