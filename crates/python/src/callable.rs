//! Python callables as steps, run on the engine's threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use feedline::{Call, Fault, Sample};
use feedline_core::Callable;
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefReference};
use pyo3::{IntoPyObjectExt, intern};

use crate::from_python;
use crate::to_python::Output;

/// Worker threads that have a Python thread state.
static HOSTED_THREADS: AtomicUsize = AtomicUsize::new(0);

/// A `feedline._callables.Callback`.
pub struct PythonCallable {
    /// Weak, because the collector cannot see references from Rust, and a callable often leads
    /// back to its own loader. The Python dataset holds the strong one.
    callback: Py<PyWeakrefReference>,
    name: String,
    random: bool,
}

impl PythonCallable {
    pub fn new(callback: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            callback: PyWeakrefReference::new(callback)?.unbind(),
            name: callback.getattr(intern!(callback.py(), "name"))?.extract()?,
            random: callback.getattr(intern!(callback.py(), "random"))?.extract()?,
        })
    }

    fn call_attached(&self, py: Python<'_>, sample: Sample, call: Call) -> Result<Sample, Fault> {
        let ours = |error: PyErr| Fault::fatal(error.to_string()).caused_by(error);
        let callback =
            self.callback.bind(py).upgrade().ok_or_else(|| Fault::fatal("its dataset is gone"))?;
        let fields = Output::numpy(py).and_then(|output| output.sample(sample)).map_err(ours)?;
        let seed = call.seed.into_bound_py_any(py).map_err(ours)?;
        let opaque = call.feeds_callable.into_bound_py_any(py).map_err(ours)?;
        let result =
            call_or_park(&callback, [fields.as_any(), &seed, &opaque]).map_err(|error| {
                let about_the_sample = error.is_instance_of::<PyException>(py)
                    && !error.is_instance_of::<PyMemoryError>(py);
                if about_the_sample {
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

    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault> {
        Python::try_attach(|py| self.call_attached(py, sample, call))
            .unwrap_or_else(|| Err(Fault::fatal("Python is shutting down")))
    }

    /// One thread state for the thread's whole life, so that `threading.local` values last.
    fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        HOSTED_THREADS.fetch_add(1, Ordering::SeqCst);
        Python::try_attach(|py| py.detach(work));
        HOSTED_THREADS.fetch_sub(1, Ordering::SeqCst);
    }
}

unsafe extern "C-unwind" {
    fn PyObject_CallFunctionObjArgs(callable: *mut PyObject, ...) -> *mut PyObject;
}

/// Calls `function`, and parks the thread for good if the interpreter ends meanwhile.
///
/// Before 3.14, Python ends a thread that wants the GIL during shutdown by unwinding its stack.
/// If that reached the engine's `catch_unwind`, the process would abort.
fn call_or_park<'py>(
    function: &Bound<'py, PyAny>,
    arguments: [&Bound<'py, PyAny>; 3],
) -> PyResult<Bound<'py, PyAny>> {
    struct ParkOnUnwind;
    impl Drop for ParkOnUnwind {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }
    let ([a, b, c], guard) = (arguments.map(Bound::as_ptr), ParkOnUnwind);
    // SAFETY: the thread is attached, the objects are alive, and the list ends with a null. The
    // result is a new reference, or null with an exception set.
    unsafe {
        let result =
            PyObject_CallFunctionObjArgs(function.as_ptr(), a, b, c, ptr::null_mut::<PyObject>());
        mem::forget(guard);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// Gives stopped workers up to `seconds` to finish their calls and leave the interpreter.
#[pyfunction]
pub fn wait_for_hosted_threads(py: Python<'_>, seconds: f64) {
    let deadline = Instant::now() + Duration::from_secs_f64(seconds);
    py.detach(|| {
        while HOSTED_THREADS.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

/// A forked child has none of them.
#[pyfunction]
pub fn forget_hosted_threads() {
    HOSTED_THREADS.store(0, Ordering::SeqCst);
}
