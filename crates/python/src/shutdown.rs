//! Detaches the engine's threads from the interpreter before it exits.
//!
//! Before 3.14, Python ends a thread that wants the GIL during shutdown by unwinding its stack.
//! That aborts the process if it meets the engine's `catch_unwind`, or C++ code such as torch's.

use std::ffi::c_ulong;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

/// Most calls end by themselves within this.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
/// A call that even an exception has not ended by then is considered permanently blocked.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(3);

/// Worker threads that have a Python thread state.
static HOSTED: AtomicUsize = AtomicUsize::new(0);

/// The threads that are inside a callable. It is locked only under the GIL, so never at a fork.
fn calling(_: Python<'_>) -> MutexGuard<'static, Vec<c_ulong>> {
    static CALLING: Mutex<Vec<c_ulong>> = Mutex::new(Vec::new());
    CALLING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts the thread as hosted while `work` runs.
pub fn hosting<T>(work: impl FnOnce() -> T) {
    HOSTED.fetch_add(1, Ordering::SeqCst);
    work();
    HOSTED.fetch_sub(1, Ordering::SeqCst);
}

unsafe extern "C-unwind" {
    fn PyObject_CallFunctionObjArgs(callable: *mut PyObject, ...) -> *mut PyObject;
    safe fn PyThread_get_thread_ident() -> c_ulong;
}

/// Calls `function`, and parks the thread forever if the interpreter ends meanwhile.
pub fn call_or_park<'py>(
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
    let py = function.py();
    let [a, b, c] = arguments.map(Bound::as_ptr);
    let this_thread = PyThread_get_thread_ident();
    calling(py).push(this_thread);
    let guard = ParkOnUnwind;
    // SAFETY: the thread is attached, the objects are alive, and the list ends with a null.
    let result = unsafe {
        PyObject_CallFunctionObjArgs(function.as_ptr(), a, b, c, ptr::null_mut::<PyObject>())
    };
    mem::forget(guard);
    let mut threads = calling(py);
    if let Some(at) = threads.iter().position(|&thread| thread == this_thread) {
        threads.swap_remove(at);
    }
    drop(threads);
    // SAFETY: the result is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

/// Waits for stopped workers to leave the interpreter, and raises SystemExit in those that remain.
#[pyfunction]
pub fn evict_threads(py: Python<'_>) -> PyResult<()> {
    let started = Instant::now();
    let wait = |limit: Duration| {
        while started.elapsed() < limit
            && (HOSTED.load(Ordering::SeqCst) > 0 || !calling(py).is_empty())
        {
            py.detach(|| thread::sleep(Duration::from_millis(1)));
            py.check_signals()?;
        }
        Ok(())
    };
    wait(GRACE_PERIOD)?;
    let lingering = calling(py).clone();
    for thread in lingering {
        // SAFETY: this thread is attached, and Python ignores a thread that it does not know.
        unsafe { ffi::PyThreadState_SetAsyncExc(thread as _, ffi::PyExc_SystemExit) };
    }
    wait(EVICTION_TIMEOUT)
}

/// A forked child has none of its parent's threads.
#[pyfunction]
pub fn forget_threads(py: Python<'_>) {
    HOSTED.store(0, Ordering::SeqCst);
    calling(py).clear();
}
