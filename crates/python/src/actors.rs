//! Both ends of a loader's Ray actors. `feedline.ray` starts them and delivers their messages.

use std::sync::Arc;

use feedline::{Array, Fault};
use feedline_core::Object;
use feedline_executors::actors::{self, Command, Id, Whereabouts};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arrays::{borrow_array, byte_array};
use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::to_python::pickle;

/// The loader's side.
#[pyclass(frozen, module = "feedline._native")]
pub struct Dispatch(pub actors::Dispatch);

/// A command's name, its actor, and for a request its number and bytes.
type CommandTuple = (&'static str, Id, u64, Vec<u8>);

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

    /// Waits for commands. Returns `None` once the loader is closed.
    fn commands(&self, py: Python<'_>) -> Option<Vec<CommandTuple>> {
        let convert = |command| match command {
            Command::Start(id) => ("start", id, 0, Vec::new()),
            Command::End(id, excludes) => {
                (if excludes { "exclude" } else { "end" }, id, 0, Vec::new())
            }
            Command::Ask(id, number, request) => ("request", id, number, request),
        };
        py.detach(|| self.0.commands()).map(|commands| commands.into_iter().map(convert).collect())
    }

    fn join(&self, py: Python<'_>, id: Id, node: String, address: String, pid: u32) {
        py.detach(|| self.0.join(id, Whereabouts { node, address, pid }));
    }

    fn lose(&self, py: Python<'_>, id: Id, reason: String) {
        py.detach(|| self.0.lose(id, reason));
    }

    fn renew(&self, py: Python<'_>) {
        py.detach(|| self.0.renew());
    }

    fn abandon(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.abandon(reason));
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
        let encode = |object: &Object| {
            Python::attach(|py| pickle(self.dump.bind(py), object))
                .map_err(|error| Fault::fatal(format!("it cannot be pickled: {error}")))
        };
        byte_array(py, py.detach(|| self.server.answer(request, &encode)).or_raise(py)?)
    }
}
