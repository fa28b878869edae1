//! State that a forked child must not share with its parent: locks, threads and connections.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A value that is initialised on first use in each process. A child leaks its parent's.
///
/// One thread may create the value and another drop it, so sharing requires `T: Send` too:
///
/// ```compile_fail,E0277
/// fn shared(_: &impl Sync) {}
/// shared(&feedline_sys::PerProcess::<std::sync::MutexGuard<'static, u8>>::new());
/// ```
///
/// ```
/// fn shared(_: &impl Sync) {}
/// shared(&feedline_sys::PerProcess::<std::sync::Mutex<u8>>::new());
/// ```
pub struct PerProcess<T> {
    /// The count of forks when the value was created, and the value.
    latest: AtomicPtr<(u64, T)>,
    owns: PhantomData<T>,
}

// SAFETY: threads share `&T`, and the thread that drops the value need not have created it.
unsafe impl<T: Send + Sync> Sync for PerProcess<T> {}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerProcess<T> {
    /// No process has a value yet.
    pub const fn new() -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    /// This process's value. Two threads may both run `init`.
    pub fn get_or_make(&self, init: impl FnOnce() -> T) -> &T {
        let seen = self.latest.load(Acquire);
        let forks = FORKS.load(Relaxed);
        // SAFETY: a value that was stored is only freed with `self`.
        if let Some((forks_then, value)) = unsafe { seen.as_ref() }
            && *forks_then == forks
        {
            return value;
        }
        count_forks();
        let new = Box::into_raw(Box::new((forks, init())));
        // SAFETY: as above. If another thread was first, no one else has seen `new`.
        unsafe {
            let stored = self.latest.compare_exchange(seen, new, AcqRel, Acquire);
            match stored {
                Ok(_) => &(*new).1,
                Err(first) => {
                    drop(Box::from_raw(new));
                    &(*first).1
                }
            }
        }
    }

    /// This process's value.
    pub fn get(&self) -> &T
    where
        T: Default,
    {
        self.get_or_make(T::default)
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let latest = *self.latest.get_mut();
        // SAFETY: it is null or came from a box, which nothing borrows any more.
        unsafe {
            if latest.as_ref().is_some_and(|(forks, _)| *forks == FORKS.load(Relaxed)) {
                drop(Box::from_raw(latest));
            }
        }
    }
}

fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handler only touches an atomic.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
}
