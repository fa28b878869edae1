//! A value that is fetched when it is first needed.

use std::sync::{Mutex, OnceLock};

use feedline_core::lock;
use feedline_sys::PerProcess;

/// One thread loads it while the others wait. Errors are not cached, and a fork inherits no lock.
pub struct Lazy<T> {
    value: OnceLock<T>,
    init_lock: PerProcess<Mutex<()>>,
}

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), init_lock: PerProcess::new() }
    }
}

impl<T> Lazy<T> {
    pub fn peek(&self) -> Option<&T> {
        self.value.get()
    }

    pub fn get<E>(&self, init: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        if let Some(value) = self.value.get() {
            return Ok(value);
        }
        let _guard = lock(self.init_lock.get());
        match self.value.get() {
            Some(value) => Ok(value),
            None => init().map(|value| self.value.get_or_init(|| value)),
        }
    }
}
