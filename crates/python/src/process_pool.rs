//! The process pool, whose vacant slots `feedline._processes` fills.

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

    /// Takes ownership of the descriptor `socket`.
    fn fill(&self, number: usize, socket: i32, pid: Option<i32>) -> PyResult<()> {
        // SAFETY: the caller has detached the descriptor from its Python socket.
        Ok(self.0.fill(number, unsafe { UnixStream::from_raw_fd(socket) }, pid)?)
    }

    fn dismiss(&self) {
        self.0.dismiss();
    }
}

/// The pool, if it has a vacant slot.
pub fn if_vacant(pool: Option<&Arc<dyn ProcessPool>>) -> Option<WorkerProcesses> {
    let pool = pool.filter(|pool| !pool.vacancies().is_empty())?;
    process::WorkerProcesses::of(pool).map(WorkerProcesses)
}

/// Calls `callback` with the warnings and the pool to fill, if there is either.
pub fn notify(
    callback: &Bound<'_, PyAny>,
    warnings: Vec<String>,
    pool: Option<WorkerProcesses>,
) -> PyResult<()> {
    if !warnings.is_empty() || pool.is_some() {
        callback.call1((warnings, pool))?;
    }
    Ok(())
}
