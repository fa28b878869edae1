//! Which threads may call the user's Python code directly.

use std::cell::Cell;

use pyo3::prelude::*;

thread_local! {
    static IS_ENGINE_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Records that the engine started this thread.
pub fn set_engine_thread() {
    IS_ENGINE_THREAD.set(true);
}

/// Whether this is an engine thread, and callables are not declared thread-safe.
#[pyfunction]
pub fn must_isolate() -> bool {
    IS_ENGINE_THREAD.get() && !feedline_engine::callables_are_thread_safe()
}

/// The thread that has forked is the child's main thread.
#[pyfunction]
pub fn forget_engine_thread() {
    IS_ENGINE_THREAD.set(false);
}
