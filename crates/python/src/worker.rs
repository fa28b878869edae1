//! Runs the engine's serving loop inside a Python worker process.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use feedline::{Buffer, Fault};
use feedline_core::{Cause, Meter, Object};
use feedline_executors::process::{self, Host, Items, Payload, RowOrder, Service};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::{borrow_array, byte_array};
use crate::dataset::Dataset;
use crate::errors::{OrRaise, fatal};
use crate::to_python::pickle;

/// The worker's link to its loader.
#[pyclass(frozen, module = "feedline._native")]
pub struct Parent(process::Parent);

#[pymethods]
impl Parent {
    /// Takes ownership of both descriptors.
    #[new]
    fn new(py: Python<'_>, socket: i32, memory: i32, pid: i32) -> PyResult<Self> {
        // SAFETY: the caller has duplicated the descriptor for this call.
        let socket = unsafe { UnixStream::from_raw_fd(socket) };
        // SAFETY: as above.
        let memory = unsafe { File::from_raw_fd(memory) };
        let parent = py.detach(|| process::Parent::connect(socket, memory, pid)).or_raise(py)?;
        crate::pillow::reset_measurements();
        Ok(Self(parent))
    }

    /// Loads the samples of `dataset`. `receive` is called with each row's key.
    fn serve_samples(&self, py: Python<'_>, dataset: &Dataset, receive: Py<PyAny>) {
        let host = Handler(receive);
        py.detach(|| self.0.serve(Service::Samples(&dataset.0), &host));
    }

    /// Loads and collates items with the methods of `handler`.
    fn serve_items(&self, py: Python<'_>, handler: Py<PyAny>) {
        let host = Handler(handler);
        py.detach(|| self.0.serve(Service::Items(&host), &host));
    }

    /// An array of `len` bytes that reaches the loader without a copy.
    fn allocate<'py>(&self, py: Python<'py>, len: usize) -> PyResult<Bound<'py, PyAny>> {
        byte_array(py, self.0.allocate(len).or_raise(py)?)
    }

    fn begin(&self, py: Python<'_>, first: usize, end: usize) -> PyResult<()> {
        self.0.begin(first..end).or_raise(py)
    }
}

/// Makes this process exit when the process `pid` exits or closes `socket`, which this now owns.
#[pyfunction]
pub fn watch_parent(socket: i32, pid: i32) -> PyResult<()> {
    // SAFETY: the caller has duplicated the descriptor for this call.
    feedline_sys::orphan::watch(unsafe { UnixStream::from_raw_fd(socket) }, pid)?;
    Ok(())
}

struct Handler(Py<PyAny>);

fn byte_arrays(py: Python<'_>, buffers: Vec<Buffer>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    buffers.into_iter().map(|buffer| byte_array(py, buffer)).collect()
}

fn key<'py>(py: Python<'py>, row: &RowOrder) -> Option<Bound<'py, PyBytes>> {
    row.key.as_ref().map(|key| PyBytes::new(py, key))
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
        let part = |part| Ok(borrow_array(part)?.expect("a payload consists of arrays"));
        parts.iter().map(part).collect()
    }
}

impl Items for Handler {
    fn item(&self, row: RowOrder) -> Result<Payload, Fault> {
        Python::attach(|py| self.payload(py, "item", (row.index, key(py, &row), row.rng_root)))
            .map_err(fatal)
    }

    fn collate(
        &self,
        rows: Vec<(RowOrder, Vec<Buffer>)>,
        columns: Vec<Buffer>,
    ) -> Result<Payload, Fault> {
        Python::attach(|py| {
            let row = |(row, parts): (RowOrder, Vec<Buffer>)| {
                let parts = (!parts.is_empty()).then(|| byte_arrays(py, parts)).transpose()?;
                Ok((row.index, key(py, &row), row.rng_root, parts))
            };
            let rows = rows.into_iter().map(row).collect::<PyResult<Vec<_>>>()?;
            self.payload(py, "collate", (rows, byte_arrays(py, columns)?))
        })
        .map_err(fatal)
    }

    fn next(&self, epoch: u64, number: u64) -> Result<Payload, Fault> {
        Python::attach(|py| self.payload(py, "next", (epoch, number))).map_err(fatal)
    }
}

/// Pickles the exception behind a fault, so that another process can raise it.
pub fn encode_cause(cause: &Cause) -> Option<Vec<u8>> {
    let error = cause.downcast_ref::<PyErr>()?;
    Python::attach(|py| {
        let pickling = py.import("feedline._pickling").ok()?;
        let bytes = pickling.call_method1("dump_exception", (error.clone_ref(py),)).ok()?;
        Some(bytes.cast::<PyBytes>().ok()?.as_bytes().to_vec())
    })
}

impl Host for Handler {
    fn encode_object(&self, object: &Object) -> Result<Vec<u8>, Fault> {
        Python::attach(|py| {
            pickle(&py.import("feedline._pickling")?.getattr("dump_object")?, object)
        })
        .map_err(|error| {
            let advice = "a value must be picklable to leave a worker process";
            Fault::fatal(format!("{advice}, but {error}")).caused_by(error)
        })
    }

    fn encode_cause(&self, cause: &Cause) -> Option<Vec<u8>> {
        encode_cause(cause)
    }

    fn receive(&self, index: u64, key: &[u8]) -> Result<(), Fault> {
        Python::attach(|py| self.0.call1(py, (index, key)).map(drop)).map_err(fatal)
    }

    /// Attaching drops the references that were released without the GIL.
    fn settle(&self, meter: &mut Meter) {
        Python::attach(|_| ());
        crate::pillow::take_measurements(meter);
    }
}
