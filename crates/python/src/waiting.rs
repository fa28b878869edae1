//! Waits without the GIL, in intervals short enough for Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use feedline::{Error, Progress};
use feedline_engine::Waiter;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::isolation::set_engine_thread;

pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits one interval for a batch. The time to reacquire the GIL shows whether it is contended.
pub fn for_batch(py: Python<'_>, waiter: &Waiter) {
    let woke = py.detach(|| {
        waiter.wait(POLL_INTERVAL);
        Instant::now()
    });
    waiter.add_gil_wait(woke.elapsed());
}

/// Calls `attempt` without the GIL until it returns a value, or a signal handler raises.
fn until<T: Send>(py: Python<'_>, mut attempt: impl FnMut() -> Option<T> + Send) -> PyResult<T> {
    loop {
        if let Some(result) = py.detach(&mut attempt) {
            return Ok(result);
        }
        py.check_signals()?;
    }
}

/// Runs `work` on a new thread. If a signal handler raises, it is cancelled, not waited for.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(Progress) -> feedline::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let progress = Progress::default();
    let job_progress = progress.clone();
    thread::Builder::new().name("feedline-task".into()).spawn(move || {
        set_engine_thread();
        drop(sender.send(work(job_progress)));
    })?;
    let result = until(py, move || match receiver.recv_timeout(POLL_INTERVAL) {
        Ok(result) => Some(result),
        Err(RecvTimeoutError::Timeout) => None,
        Err(RecvTimeoutError::Disconnected) => {
            Some(Err(Error::Stopped("the task panicked".into())))
        }
    });
    progress.cancel();
    result?.or_raise(py)
}
