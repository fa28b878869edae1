//! A job's tasks on other machines, as `feedline.ray` carries them.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use feedline::{Error, Result};
use feedline_curate::{Elsewhere, Executor, Reveal};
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
    width: usize,
}

/// The way to the helpers of `tasks`, unless that is `None`.
pub fn elsewhere(py: Python<'_>, tasks: Option<Py<PyAny>>) -> PyResult<Elsewhere> {
    let Some(object) = tasks else { return Ok(Elsewhere::default()) };
    let width = object.getattr(py, "width")?.extract(py)?;
    Ok(Elsewhere(Some(Arc::new(Tasks { object, width }))))
}

/// What `call` gives, with an exception as its message alone.
pub fn attached<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    let called = Python::try_attach(|py| {
        call(py).map_err(|error| Error::Resources(error.value(py).to_string()))
    });
    called.unwrap_or_else(|| Err(Error::Stopped("Python is shutting down".into())))
}

impl Executor for Tasks {
    fn width(&self) -> usize {
        self.width
    }

    fn blind_to(&self, path: &Path) -> Result<Option<String>> {
        attached(|py| self.object.call_method1(py, "blind_to", (path.as_os_str(),))?.extract(py))
    }

    fn warn(&self, message: &str) {
        let _ = attached(|py| self.object.call_method1(py, "warn", (message,)));
    }

    fn begin(&self, errand: Vec<u8>) -> Result<()> {
        attached(|py| self.object.call_method1(py, "begin", (errand,)).map(drop))
    }

    fn run(&self, task: Vec<u8>) -> Result<Vec<u8>> {
        attached(|py| {
            Ok(self
                .object
                .bind(py)
                .call_method1("run", (task,))?
                .cast::<PyBytes>()?
                .as_bytes()
                .to_vec())
        })
    }
}

#[pyclass(frozen, module = "feedline._native")]
pub struct Helper(feedline_curate::Helper);

#[pymethods]
impl Helper {
    #[new]
    fn new(datasets: Vec<Py<Dataset>>, place: String) -> Self {
        let datasets = datasets.iter().map(|dataset| dataset.get().0.clone()).collect();
        Self(feedline_curate::Helper::new(datasets, Reveal(Some(revealed)), place, encode_cause))
    }

    fn knows(&self, number: u64) -> bool {
        self.0.knows(number)
    }

    fn answer(&self, py: Python<'_>, number: u64, errand: &[u8], task: &[u8]) -> Vec<u8> {
        py.detach(|| self.0.answer((number, errand), task))
    }
}

/// The datasets that a command line opens.
#[pyfunction]
pub fn command_datasets(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<Vec<Dataset>> {
    let datasets = py.detach(|| feedline::cli::datasets(arguments)).or_raise(py)?;
    Ok(datasets.into_iter().map(Dataset).collect())
}
