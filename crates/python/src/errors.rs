//! Converts engine errors to the exceptions of `feedline._errors`.

use feedline::{Error, Fault, SampleError};
use feedline_core::Encoded;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error.into()).unwrap_or_else(|failure| failure))
    }
}

/// A fault that `on_error` cannot hide.
pub fn fatal(error: PyErr) -> Fault {
    Fault::fatal(error.to_string()).caused_by(error)
}

fn exception(py: Python<'_>, error: Error) -> PyResult<PyErr> {
    let class = match &error {
        Error::Argument(_) => "ArgumentError",
        Error::NotFound(_) => "NotFoundError",
        Error::Source(_) | Error::BadData(_) => "SourceError",
        Error::State(_) => "StateError",
        Error::Sample(error) => return sample_exception(py, error),
        _ => "Error",
    };
    let errors = py.import("feedline._errors")?;
    Ok(PyErr::from_value(errors.call_method1(class, (error.to_string(),))?))
}

fn sample_exception(py: Python<'_>, error: &SampleError) -> PyResult<PyErr> {
    let cause = match error.cause.as_deref() {
        Some(cause) if let Some(Encoded(bytes)) = cause.downcast_ref() => {
            let pickling = py.import("feedline._pickling")?;
            Some(PyErr::from_value(pickling.call_method1("load_exception", (&bytes[..],))?))
        }
        cause => cause.and_then(|cause| Some(cause.downcast_ref::<PyErr>()?.clone_ref(py))),
    };
    // KeyboardInterrupt and SystemExit say nothing about the sample.
    if let Some(cause) = cause.as_ref().filter(|cause| !cause.is_instance_of::<PyException>(py)) {
        return Ok(cause.clone_ref(py));
    }
    let arguments = (error.to_string(), &error.key, error.index, &error.op);
    let exception =
        PyErr::from_value(py.import("feedline._errors")?.call_method1("SampleError", arguments)?);
    exception.value(py).setattr("_reason", &error.reason)?;
    exception.set_cause(py, cause);
    Ok(exception)
}
