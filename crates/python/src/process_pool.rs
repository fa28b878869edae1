//! The places of worker processes, which `feedline._processes` fills.

use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use feedline_engine::workers::ProcessPool;
use feedline_executors::process;
use pyo3::prelude::*;

#[pyclass(frozen, module = "feedline._native")]
pub struct WorkerProcesses(pub Arc<process::WorkerProcesses>);

#[pymethods]
impl WorkerProcesses {
    fn vacancies(&self) -> Vec<usize> {
        self.0.vacancies()
    }

    /// The descriptor of the shared memory.
    fn memory(&self) -> i32 {
        self.0.arena().descriptor().as_raw_fd()
    }

    /// Takes over the descriptor `socket`.
    fn fill(&self, number: usize, socket: i32, pid: Option<i32>) -> PyResult<()> {
        // SAFETY: the caller has detached the descriptor from its Python socket.
        Ok(self.0.fill(number, unsafe { UnixStream::from_raw_fd(socket) }, pid)?)
    }

    fn dismiss(&self) {
        self.0.dismiss();
    }
}

/// The fleet, if it has a place to fill.
pub fn if_short(process_pool: Option<&Arc<dyn ProcessPool>>) -> Option<WorkerProcesses> {
    process_pool
        .filter(|process_pool| !process_pool.vacancies().is_empty())
        .and_then(process::WorkerProcesses::of)
        .map(WorkerProcesses)
}
