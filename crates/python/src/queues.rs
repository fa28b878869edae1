//! Worker processes that each iterate their own copy of a dataset.

use std::time::Instant;

use feedline::Error;
use feedline_executors::process::{self, QueuesPosition, Turn};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;

use crate::arrays::ndarray;
use crate::errors::OrRaise;
use crate::process_pool::{self, WorkerProcesses};
use crate::waiting::POLL_INTERVAL;

#[pyclass(frozen, module = "feedline._native")]
pub struct WorkerQueues(process::WorkerQueues);

#[pymethods]
impl WorkerQueues {
    #[new]
    fn new(
        py: Python<'_>,
        workers: usize,
        depth: usize,
        in_order: bool,
        earlier: Option<&Self>,
    ) -> PyResult<Self> {
        process::WorkerQueues::new(workers, depth, in_order, earlier.map(|earlier| &earlier.0))
            .or_raise(py)
            .map(Self)
    }

    fn begin(&self, epoch: u64, taken: Vec<u64>, turn: usize) {
        self.0.begin(epoch, QueuesPosition { taken, turn });
    }

    /// A worker's number, with its payload or its exception; or `None` after `timeout`.
    /// It raises StopIteration when all have ended. `notify` is as in `Feed::next`.
    fn next<'py>(
        &self,
        notify: &Bound<'py, PyAny>,
        timeout: f64,
    ) -> PyResult<Option<(usize, Bound<'py, PyAny>)>> {
        let py = notify.py();
        let started = Instant::now();
        loop {
            let mut warnings = Vec::new();
            self.0.take_reports(&mut warnings);
            let pool = process_pool::if_vacant(Some(&(self.0.process_pool().clone() as _)));
            process_pool::notify(notify, warnings, pool)?;
            match self.0.take() {
                Turn::Ready(worker, Ok(payload)) => {
                    let parts = payload.into_iter().map(|part| ndarray(py, part));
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
                Turn::Pending => py.detach(|| self.0.wait(POLL_INTERVAL)),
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
