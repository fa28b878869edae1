//! A loader's metrics, including those that only Python can measure.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;

use crate::arguments::from_json;
use crate::arrays::borrow_array;
use crate::errors::OrRaise;

#[pyclass(frozen, module = "feedline._native")]
pub struct Monitor(pub Arc<feedline_report::Monitor>);

#[pymethods]
impl Monitor {
    #[new]
    fn new(py: Python<'_>, options: &str) -> PyResult<Self> {
        Ok(Self(feedline_report::Monitor::new(from_json(py, options)?)))
    }

    fn watch_external_workers(&self, workers: usize) {
        self.0.watch_external_workers(workers);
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

    fn add_source_wait(&self, seconds: f64) {
        self.0.add_source_wait(seconds);
    }

    fn add_transfer(&self, seconds: f64) {
        self.0.add_transfer(seconds);
    }

    fn set_preview(&self, images: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Some(images) = borrow_array(images)? {
            self.0.show(images.view());
        }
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
