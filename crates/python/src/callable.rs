//! Python callables as steps, run on the engine's threads.

use feedline::{Call, Fault, Sample};
use feedline_cache::Objects;
use feedline_core::{Callable, Object};
use pyo3::exceptions::{PyException, PyImportError, PyMemoryError, PyNameError, PyOSError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyWeakrefReference};
use pyo3::{IntoPyObjectExt, intern};

use crate::cache::PythonObjects;
use crate::from_python;
use crate::isolation::mark_engine_thread;
use crate::shutdown::{call_or_park, hosting};
use crate::to_python::Output;

/// A `feedline._callables.Callback`.
pub struct PythonCallable {
    /// Weak, because the collector cannot see references from Rust, and a callable often leads
    /// back to its own loader. The Python dataset holds the strong one.
    callback: Py<PyWeakrefReference>,
    name: String,
    random: bool,
    is_source: bool,
}

impl PythonCallable {
    pub fn new(callback: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            callback: PyWeakrefReference::new(callback)?.unbind(),
            name: callback.getattr(intern!(callback.py(), "name"))?.extract()?,
            random: callback.getattr(intern!(callback.py(), "random"))?.extract()?,
            is_source: callback.getattr(intern!(callback.py(), "is_source"))?.extract()?,
        })
    }

    fn ask<T>(&self, name: &str, read: fn(Bound<'_, PyAny>) -> Option<T>) -> Option<T> {
        Python::try_attach(|py| read(self.callback.bind(py).upgrade()?.getattr(name).ok()?))?
    }

    fn call_attached(&self, py: Python<'_>, sample: Sample, call: Call) -> Result<Sample, Fault> {
        let ours = |error: PyErr| Fault::fatal(error.to_string()).caused_by(error);
        let callback =
            self.callback.bind(py).upgrade().ok_or_else(|| Fault::fatal("its dataset is gone"))?;
        let fields = Output::numpy(py).and_then(|output| output.sample(sample)).map_err(ours)?;
        let seed = (!call.forbids_rng).then_some(call.seed).into_bound_py_any(py).map_err(ours)?;
        let opaque = call.feeds_callable.into_bound_py_any(py).map_err(ours)?;
        let result =
            call_or_park(&callback, [fields.as_any(), &seed, &opaque]).map_err(|error| {
                if is_about_the_sample(py, &error) {
                    Fault::bad_data(error.to_string()).caused_by(error)
                } else {
                    ours(error)
                }
            })?;
        let fields = result.cast::<PyDict>().map_err(|_| {
            let kind = result.get_type().name().map_or("?".into(), |name| name.to_string());
            Fault::fatal(format!("it must return a dict of fields, but returned {kind}"))
        })?;
        from_python::sample(fields, call.feeds_callable).map_err(ours)
    }
}

impl Callable for PythonCallable {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_random(&self) -> bool {
        self.random
    }

    fn identity(&self) -> Option<String> {
        self.ask("identity", |identity| identity.extract().ok())
    }

    fn may_be_cached(&self) -> bool {
        self.ask("may_be_cached", |answer| answer.extract().ok()).unwrap_or(false)
    }

    fn is_source(&self) -> bool {
        self.is_source
    }

    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault> {
        Python::try_attach(|py| self.call_attached(py, sample, call))
            .unwrap_or_else(|| Err(Fault::fatal("Python is shutting down")))
    }

    fn serialize(&self, object: &Object) -> Option<Vec<u8>> {
        PythonObjects.flatten(object).ok()
    }

    /// One thread state for the thread's whole life, so that `threading.local` values last.
    fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        mark_engine_thread();
        hosting(|| Python::try_attach(|py| py.detach(work)));
    }
}

/// Whether another sample could fare better. Otherwise the machine or the program is at fault.
fn is_about_the_sample(py: Python<'_>, error: &PyErr) -> bool {
    use libc::{EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, ENOTCONN, ESTALE};
    let errno = error
        .value(py)
        .cast::<PyOSError>()
        .ok()
        .and_then(|os| os.getattr("errno").ok()?.extract().ok());
    static MISFIT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let misfit = MISFIT.import(py, "feedline._callables", "Misfit");
    error.is_instance_of::<PyException>(py)
        && !misfit.is_ok_and(|class| error.is_instance(py, class))
        && !error.is_instance_of::<PyMemoryError>(py)
        && !error.is_instance_of::<PyImportError>(py)
        && !error.get_type(py).is(py.get_type::<PyNameError>())
        && !matches!(errno, Some(EIO | EMFILE | ENFILE | ENOMEM | ENOSPC | ENOTCONN | ESTALE))
}
