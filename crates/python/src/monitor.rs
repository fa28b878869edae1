//! A loader's measurements, and the parts of them that only Python can take.

use std::path::PathBuf;
use std::sync::Arc;

use feedline::Error;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::from_python::borrow_array;

#[pyclass(frozen, module = "feedline._native")]
pub struct Monitor(pub Arc<feedline_report::Monitor>);

#[pymethods]
impl Monitor {
    #[new]
    fn new(py: Python<'_>, options: &str) -> PyResult<Self> {
        let options =
            serde_json::from_str(options).map_err(|error| Error::Argument(error.to_string()));
        Ok(Self(feedline_report::Monitor::new(options.or_raise(py)?)))
    }

    fn watch_others(&self, workers: usize) {
        self.0.watch_others(workers);
    }

    fn begin_pass(&self, epoch: u64) {
        self.0.begin_pass(epoch);
    }

    fn begin_wait(&self) {
        self.0.begin_wait();
    }

    fn end_wait(&self, failure: Option<String>) {
        self.0.end_wait(failure);
    }

    fn record_yield(&self, samples: u64, waited: f64) {
        self.0.record_yield(samples, waited);
    }

    fn add_aside(&self, seconds: f64) {
        self.0.add_aside(seconds);
    }

    fn add_transfer(&self, seconds: f64) {
        self.0.add_transfer(seconds);
    }

    fn show(&self, images: &Bound<'_, PyAny>) -> PyResult<()> {
        borrow_array(images)?.iter().for_each(|images| self.0.show(images.view()));
        Ok(())
    }

    fn stalled_seconds(&self) -> f64 {
        self.0.stalled_seconds()
    }

    fn stats(&self) -> String {
        serde_json::json!(self.0.stats()).to_string()
    }

    fn explain(&self) -> String {
        self.0.explain()
    }

    fn write_report(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.write_report(&path)).or_raise(py)
    }

    fn write_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.write_trace(&path)).or_raise(py)
    }

    fn metrics_port(&self) -> Option<u16> {
        self.0.metrics_port()
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.take_warnings()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
