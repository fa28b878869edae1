//! Inside a worker process: Python as the host of the engine's serving loop.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use feedline::{Array, Buffer, DType, Fault, Value};
use feedline_core::{Cause, Object};
use feedline_executors::process::{self, Host, Items, Payload, RowOrder, Service};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::from_python::borrow_array;
use crate::to_python::Output;

/// The worker's link to its loader.
#[pyclass(frozen, module = "feedline._native")]
pub struct Parent(process::Parent);

#[pymethods]
impl Parent {
    /// Takes over both descriptors.
    #[new]
    fn new(py: Python<'_>, socket: i32, memory: i32, pid: i32) -> PyResult<Self> {
        // SAFETY: the caller has made these descriptors for this call.
        let ends = unsafe { (UnixStream::from_raw_fd(socket), File::from_raw_fd(memory)) };
        py.detach(|| process::Parent::connect(ends.0, ends.1, pid)).or_raise(py).map(Self)
    }

    /// Makes the samples of `dataset`. `receive` is given each listed key.
    fn serve_samples(&self, py: Python<'_>, dataset: &Dataset, receive: Py<PyAny>) {
        let host = Handler(receive);
        py.detach(|| self.0.serve(Service::Samples(&dataset.0), &host));
    }

    /// Makes and collates items by the methods of `handler`.
    fn serve_items(&self, py: Python<'_>, handler: Py<PyAny>) {
        let host = Handler(handler);
        py.detach(|| self.0.serve(Service::Items(&host), &host));
    }

    /// An array of `len` bytes that reaches the loader without a copy.
    fn allocate<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyAny>> {
        as_array(py, self.0.allocate(len).or_raise(py)?)
    }

    fn begin(&self, py: Python<'_>, row: Option<usize>) -> PyResult<()> {
        self.0.begin(row).or_raise(py)
    }
}

/// From here on, this process exits if the process `pid` does, or hangs up `socket`, which it takes over.
#[pyfunction]
pub fn watch_parent(socket: i32, pid: i32) -> PyResult<()> {
    // SAFETY: the caller has made the descriptor for this call.
    feedline_sys::orphan::watch(unsafe { UnixStream::from_raw_fd(socket) }, pid)?;
    Ok(())
}

struct Handler(Py<PyAny>);

pub fn as_array(py: Python<'_>, bytes: Buffer) -> PyResult<Bound<'_, PyAny>> {
    Output::numpy(py)?.value(Value::Array(Array::from_buffer(DType::U8, &[bytes.len()], bytes)))
}

fn as_arrays(py: Python<'_>, buffers: Vec<Buffer>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    buffers.into_iter().map(|buffer| as_array(py, buffer)).collect()
}

fn key<'py>(py: Python<'py>, row: &RowOrder) -> Option<Bound<'py, PyBytes>> {
    row.key.as_ref().map(|key| PyBytes::new(py, key))
}

fn fault(error: PyErr) -> Fault {
    Fault::fatal(error.to_string()).caused_by(error)
}

impl Handler {
    fn payload<'py>(
        &self,
        py: Python<'py>,
        method: &str,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<Payload> {
        let parts: Vec<Bound<'_, PyAny>> =
            self.0.bind(py).call_method1(method, arguments)?.extract()?;
        let part = |part| Ok(borrow_array(part)?.expect("a parcel holds plain arrays"));
        parts.iter().map(part).collect()
    }
}

impl Items for Handler {
    fn item(&self, row: RowOrder) -> Result<Payload, Fault> {
        Python::attach(|py| self.payload(py, "item", (row.index, key(py, &row), row.rng_root)))
            .map_err(fault)
    }

    fn collate(
        &self,
        rows: Vec<(RowOrder, Vec<Buffer>)>,
        columns: Vec<Buffer>,
    ) -> Result<Payload, Fault> {
        Python::attach(|py| {
            let row = |(row, parts): (RowOrder, Vec<Buffer>)| {
                let parts = (!parts.is_empty()).then(|| as_arrays(py, parts)).transpose()?;
                Ok((row.index, key(py, &row), row.rng_root, parts))
            };
            let rows = rows.into_iter().map(row).collect::<PyResult<Vec<_>>>()?;
            self.payload(py, "collate", (rows, as_arrays(py, columns)?))
        })
        .map_err(fault)
    }

    fn next(&self, epoch: u64, number: u64) -> Result<Payload, Fault> {
        Python::attach(|py| self.payload(py, "next", (epoch, number))).map_err(fault)
    }
}

fn encode(py: Python<'_>, function: &str, object: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let bytes = py.import("feedline._parcels")?.call_method1(function, (object,))?;
    Ok(bytes.cast::<PyBytes>()?.as_bytes().to_vec())
}

/// The exception behind a fault, in a form that another process can raise.
pub fn encode_cause(cause: &Cause) -> Option<Vec<u8>> {
    let error = cause.downcast_ref::<PyErr>()?;
    Python::attach(|py| {
        encode(py, "dump_exception", error.clone_ref(py).into_value(py).bind(py)).ok()
    })
}

impl Host for Handler {
    fn encode_object(&self, object: &Object) -> Result<Vec<u8>, Fault> {
        let encoded = Python::attach(|py| {
            encode(py, "dump_object", &Output::numpy(py)?.value(Value::Object(object.clone()))?)
        });
        encoded.map_err(|error| {
            let advice = "a value must be picklable to leave a worker process";
            Fault::fatal(format!("{advice}, but {error}")).caused_by(error)
        })
    }

    fn encode_cause(&self, cause: &Cause) -> Option<Vec<u8>> {
        encode_cause(cause)
    }

    fn receive(&self, index: u64, key: &[u8]) -> Result<(), Fault> {
        Python::attach(|py| self.0.call1(py, (index, key)).map(drop)).map_err(fault)
    }

    /// Attaching drops the references that were let go of without the GIL.
    fn settle(&self) {
        Python::attach(|_| ());
    }
}
