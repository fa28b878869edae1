//! The places of worker processes, which `feedline._processes` fills.

use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use feedline_engine::process;
use pyo3::prelude::*;

#[pyclass(frozen, module = "feedline._native")]
pub struct Fleet(pub Arc<process::Fleet>);

#[pymethods]
impl Fleet {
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
pub fn if_short(fleet: Option<&Arc<process::Fleet>>) -> Option<Fleet> {
    fleet.filter(|fleet| !fleet.vacancies().is_empty()).cloned().map(Fleet)
}
