//! A value that is fetched when it is first needed.

use std::sync::{Mutex, OnceLock};

use feedline_core::lock;
use feedline_sys::PerProcess;

/// One thread makes it while the others wait. A failure is not kept, and a fork inherits no wait.
pub struct Lazy<T> {
    value: OnceLock<T>,
    turn: PerProcess<Mutex<()>>,
}

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), turn: PerProcess::new() }
    }
}

impl<T> Lazy<T> {
    pub fn peek(&self) -> Option<&T> {
        self.value.get()
    }

    pub fn get<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        if let Some(value) = self.value.get() {
            return Ok(value);
        }
        let _turn = lock(self.turn.get());
        match self.value.get() {
            Some(value) => Ok(value),
            None => make().map(|made| self.value.get_or_init(|| made)),
        }
    }
}
