//! Worker processes that each iterate their own copy of a dataset.

use std::time::Instant;

use feedline::{Error, Value};
use feedline_executors::process::{self, QueuesPosition, Turn};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::process_pool::{self, WorkerProcesses};
use crate::to_python::Output;
use crate::waiting::SLICE;

#[pyclass(frozen, module = "feedline._native")]
pub struct WorkerQueues(process::WorkerQueues);

#[pymethods]
impl WorkerQueues {
    #[new]
    fn new(py: Python<'_>, workers: usize, depth: usize, in_order: bool) -> PyResult<Self> {
        process::WorkerQueues::new(workers, depth, in_order).or_raise(py).map(Self)
    }

    fn begin(&self, epoch: u64, taken: Vec<u64>, turn: usize) {
        self.0.begin(epoch, QueuesPosition { taken, turn });
    }

    /// A worker's number, with its parcel or its exception; or `None` after `timeout`.
    /// It raises StopIteration when all have ended. `tell` is as for a feed.
    fn next<'py>(
        &self,
        tell: &Bound<'py, PyAny>,
        timeout: f64,
    ) -> PyResult<Option<(usize, Bound<'py, PyAny>)>> {
        let py = tell.py();
        let started = Instant::now();
        let mut reports = Vec::new();
        loop {
            self.0.take_reports(&mut reports);
            let process_pool = process_pool::if_short(Some(&(self.0.process_pool().clone() as _)));
            if !reports.is_empty() || process_pool.is_some() {
                tell.call1((std::mem::take(&mut reports), process_pool))?;
            }
            match self.0.take() {
                Turn::Ready(worker, Ok(payload)) => {
                    let output = Output::numpy(py)?;
                    let parts = payload.into_iter().map(|part| output.value(Value::Array(part)));
                    let parts = parts.collect::<PyResult<Vec<_>>>()?;
                    return Ok(Some((worker, parts.into_bound_py_any(py)?)));
                }
                Turn::Ready(worker, Err(fault)) => {
                    let error = fault.in_op("__iter__").at(0, String::new(), "its stream".into());
                    let error = Err::<(), _>(Error::from(error)).or_raise(py).unwrap_err();
                    return Ok(Some((worker, error.into_bound_py_any(py)?)));
                }
                Turn::Ended => return Err(PyStopIteration::new_err(())),
                Turn::Pending if started.elapsed().as_secs_f64() >= timeout => return Ok(None),
                Turn::Pending => py.detach(|| self.0.wait(SLICE)),
            }
            py.check_signals()?;
        }
    }

    fn process_pool(&self) -> WorkerProcesses {
        WorkerProcesses(self.0.process_pool().clone())
    }

    fn stats(&self) -> String {
        serde_json::json!(self.0.stats()).to_string()
    }

    fn close(&self) {
        self.0.close();
    }
}
