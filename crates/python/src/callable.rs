//! Python callables as transforms, which run on the engine's threads.

use feedline::{Call, Fault, Sample};
use feedline_cache::Objects;
use feedline_core::{Callable, Object};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyException, PyImportError, PyMemoryError, PyNameError, PyOSError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyWeakrefReference};
use rustix::io::Errno;

use crate::cache::PythonObjects;
use crate::errors::fatal;
use crate::from_python;
use crate::isolation::set_engine_thread;
use crate::shutdown::{call_or_park, hosting};
use crate::to_python::Output;

/// These come from the machine, and not from a sample.
const SYSTEM_ERRORS: [Errno; 7] = {
    use Errno as E;
    [E::IO, E::MFILE, E::NFILE, E::NOMEM, E::NOSPC, E::NOTCONN, E::STALE]
};

/// A `feedline._callables.Callback`.
pub struct PythonCallable {
    /// Weak, because the collector cannot see references from Rust, and a callable often leads
    /// back to its own loader. The Python dataset has the strong reference.
    callback: Py<PyWeakrefReference>,
    name: String,
    random: bool,
    is_source: bool,
}

impl PythonCallable {
    pub fn new(callback: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            callback: PyWeakrefReference::new(callback)?.unbind(),
            name: callback.getattr("name")?.extract()?,
            random: callback.getattr("random")?.extract()?,
            is_source: callback.getattr("is_source")?.extract()?,
        })
    }

    fn attribute<T>(&self, name: &str, read: fn(Bound<'_, PyAny>) -> Option<T>) -> Option<T> {
        Python::try_attach(|py| read(self.callback.bind(py).upgrade()?.getattr(name).ok()?))?
    }

    fn call_attached(&self, py: Python<'_>, sample: Sample, call: Call) -> Result<Sample, Fault> {
        let callback =
            self.callback.bind(py).upgrade().ok_or_else(|| Fault::fatal("its dataset is gone"))?;
        let fields = Output::numpy(py).and_then(|output| output.sample(sample)).map_err(fatal)?;
        let seed = (!call.forbids_rng).then_some(call.seed).into_bound_py_any(py).map_err(fatal)?;
        let opaque = call.feeds_callable.into_bound_py_any(py).map_err(fatal)?;
        let fault = |error: PyErr| match is_bad_data(py, &error) {
            true => Fault::bad_data(error.to_string()).caused_by(error),
            false => fatal(error),
        };
        let result = call_or_park(&callback, [fields.as_any(), &seed, &opaque]).map_err(fault)?;
        let fields = result.cast::<PyDict>().map_err(|_| {
            let kind = result.get_type().name().map_or("?".into(), |name| name.to_string());
            Fault::fatal(format!("it must return a dict of fields, but returned {kind}"))
        })?;
        from_python::sample(fields, call.feeds_callable).map_err(fatal)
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
        self.attribute("identity", |identity| identity.extract().ok())
    }

    fn may_be_cached(&self) -> bool {
        self.attribute("may_be_cached", |answer| answer.extract().ok()).unwrap_or(false)
    }

    fn is_source(&self) -> bool {
        self.is_source
    }

    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault> {
        Python::try_attach(|py| self.call_attached(py, sample, call))
            .unwrap_or_else(|| Err(Fault::fatal("Python is shutting down")))
    }

    fn prefetch(&self, rows: &[u64]) {
        // The calls for the rows meet any error again, and report it for the right one.
        Python::try_attach(|py| {
            let callback = self.callback.bind(py).upgrade();
            callback.map(|callback| callback.call_method1("prefetch", (rows,)).is_ok())
        });
    }

    fn serialize(&self, object: &Object) -> Option<Vec<u8>> {
        PythonObjects.flatten(object).ok()
    }

    /// One thread state for the thread's whole life, so that `threading.local` values persist.
    fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        set_engine_thread();
        hosting(|| Python::try_attach(|py| py.detach(work)));
    }
}

/// Whether the sample is at fault, so that another may succeed.
fn is_bad_data(py: Python<'_>, error: &PyErr) -> bool {
    let os_error = error.value(py).cast::<PyOSError>().ok();
    let errno = os_error.and_then(|error| error.getattr("errno").ok()?.extract().ok());
    static USAGE_ERROR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let usage_error = USAGE_ERROR.import(py, "feedline._callables", "UsageError");
    error.is_instance_of::<PyException>(py)
        && !usage_error.is_ok_and(|class| error.is_instance(py, class))
        && !error.is_instance_of::<PyMemoryError>(py)
        && !error.is_instance_of::<PyImportError>(py)
        && !error.get_type(py).is(py.get_type::<PyNameError>())
        && !SYSTEM_ERRORS.iter().any(|system| errno == Some(system.raw_os_error()))
}
