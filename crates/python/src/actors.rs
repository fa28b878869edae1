//! A loader's actors, as `feedline.ray` starts them and carries their messages.

use std::sync::Arc;

use feedline::{Array, Fault, Value};
use feedline_core::Object;
use feedline_executors::actors::{self, Command, Id, Whereabouts};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::from_python::borrow_array;
use crate::to_python::Output;
use crate::worker::as_array;

/// The loader's side.
#[pyclass(frozen, module = "feedline._native")]
pub struct Dispatch(pub actors::Dispatch);

/// A command's name, its actor, and for `ask` the request's number and bytes.
type Spelled = (&'static str, Id, u64, Vec<u8>);

struct Bytes(Array);

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

#[pymethods]
impl Dispatch {
    #[classattr]
    const MAX_REQUESTS: usize = actors::MAX_REQUESTS_IN_FLIGHT;

    /// Waits for commands. It gives `None` once the loader is closed.
    fn commands(&self, py: Python<'_>) -> Option<Vec<Spelled>> {
        let spell = |command| match command {
            Command::Start(id) => ("start", id, 0, Vec::new()),
            Command::End(id, shuns) => (if shuns { "shun" } else { "end" }, id, 0, Vec::new()),
            Command::Ask(id, number, request) => ("ask", id, number, request),
        };
        py.detach(|| self.0.commands()).map(|commands| commands.into_iter().map(spell).collect())
    }

    fn join(&self, py: Python<'_>, id: Id, node: String, address: String, pid: u32) {
        py.detach(|| self.0.join(id, Whereabouts { node, address, pid }));
    }

    fn lose(&self, py: Python<'_>, id: Id, why: String) {
        py.detach(|| self.0.lose(id, why));
    }

    fn renew(&self, py: Python<'_>) {
        py.detach(|| self.0.renew());
    }

    fn abandon(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.abandon(why));
    }

    /// `reply` is kept, and not copied, for as long as any of its samples waits.
    fn answer(&self, id: Id, number: u64, reply: &Bound<'_, PyAny>) -> PyResult<()> {
        let array =
            borrow_array(reply)?.ok_or_else(|| PyTypeError::new_err("a reply is an array"))?;
        let bytes: feedline_core::SharedBytes = Arc::new(Bytes(array));
        reply.py().detach(|| self.0.answer(id, number, &bytes));
        Ok(())
    }
}

/// An actor's side.
#[pyclass(frozen, module = "feedline._native")]
pub struct Server {
    server: actors::Server,
    /// Pickles the values that are not native.
    dump: Py<PyAny>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python<'_>, dataset: &Dataset, threads: usize, dump: Py<PyAny>) -> PyResult<Self> {
        let server = py.detach(|| actors::Server::new(dataset.0.clone(), threads)).or_raise(py)?;
        Ok(Self { server, dump })
    }

    fn answer<'py>(&self, py: Python<'py>, request: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        let dump = |py: Python<'_>, object: &Object| {
            let bytes = self
                .dump
                .bind(py)
                .call1((Output::numpy(py)?.value(Value::Object(object.clone()))?,))?;
            Ok::<_, PyErr>(bytes.cast::<PyBytes>()?.as_bytes().to_vec())
        };
        let encode = |object: &Object| {
            Python::attach(|py| dump(py, object))
                .map_err(|error| Fault::fatal(format!("it cannot be pickled: {error}")))
        };
        as_array(py, py.detach(|| self.server.answer(request, &encode)).or_raise(py)?)
    }
}
