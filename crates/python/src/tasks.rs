//! A job's tasks on other machines, as `feedline.ray` carries them.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use feedline::{Error, Result};
use feedline_curate::{Cluster, Executor, ObjectConverter};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::from_python::revealed;
use crate::worker::encode_cause;

/// A `feedline.ray._tasks.Tasks`.
#[derive(Debug)]
struct Tasks {
    object: Py<PyAny>,
    concurrency: usize,
}

/// The cluster behind `tasks`, unless that is `None`.
pub fn cluster(py: Python<'_>, tasks: Option<Py<PyAny>>) -> PyResult<Cluster> {
    let Some(object) = tasks else { return Ok(Cluster::default()) };
    let concurrency = object.getattr(py, "concurrency")?.extract(py)?;
    Ok(Cluster(Some(Arc::new(Tasks { object, concurrency }))))
}

/// Runs `call` with the GIL. Of an exception, only the message is kept.
pub fn attached<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    let called = Python::try_attach(|py| {
        call(py).map_err(|error| Error::Resources(error.value(py).to_string()))
    });
    called.unwrap_or_else(|| Err(Error::Stopped("Python is shutting down".into())))
}

impl Executor for Tasks {
    fn concurrency(&self) -> usize {
        self.concurrency
    }

    fn blind_to(&self, path: &Path) -> Result<Option<String>> {
        attached(|py| self.object.call_method1(py, "blind_to", (path.as_os_str(),))?.extract(py))
    }

    fn warn(&self, message: &str) {
        let _ = attached(|py| self.object.call_method1(py, "warn", (message,)));
    }

    fn begin(&self, spec: Vec<u8>) -> Result<()> {
        attached(|py| self.object.call_method1(py, "begin", (spec,)).map(drop))
    }

    fn run(&self, task: Vec<u8>) -> Result<Vec<u8>> {
        attached(|py| {
            let answer = self.object.bind(py).call_method1("run", (task,))?;
            Ok(answer.cast::<PyBytes>()?.as_bytes().to_vec())
        })
    }
}

#[pyclass(frozen, module = "feedline._native")]
pub struct TaskRunner(feedline_curate::TaskRunner);

#[pymethods]
impl TaskRunner {
    #[new]
    fn new(datasets: Vec<Py<Dataset>>, node: String) -> Self {
        let datasets = datasets.iter().map(|dataset| dataset.get().0.clone()).collect();
        let converter = ObjectConverter(Some(revealed));
        Self(feedline_curate::TaskRunner::new(datasets, converter, node, encode_cause))
    }

    fn knows(&self, number: u64) -> bool {
        self.0.knows(number)
    }

    fn answer(&self, py: Python<'_>, number: u64, spec: &[u8], task: &[u8]) -> Vec<u8> {
        py.detach(|| self.0.answer(number, spec, task))
    }
}

/// The datasets that a command line opens.
#[pyfunction]
pub fn command_datasets(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<Vec<Dataset>> {
    let datasets = py.detach(|| feedline::cli::datasets(arguments)).or_raise(py)?;
    Ok(datasets.into_iter().map(Dataset).collect())
}
