//! State that a forked child must not share with its parent: locks, threads and connections.

use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{future, ptr, thread};

use tokio::runtime::{Builder, Runtime};

/// More threads than this only pay beyond about 50 Gbit/s.
const MOST_NETWORK_THREADS: usize = 8;

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A value that is made on first use in each process. A child leaks its parent's.
pub struct PerProcess<T> {
    /// The count of forks when the value was made, and the value.
    latest: AtomicPtr<(u64, T)>,
    owns: PhantomData<T>,
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    pub fn get_or_make(&self, make: impl FnOnce() -> T) -> &T {
        let (seen, forks) = (self.latest.load(Acquire), FORKS.load(Relaxed));
        // SAFETY: a value that was stored is only freed with `self`.
        if let Some((made, value)) = unsafe { seen.as_ref() }
            && *made == forks
        {
            return value;
        }
        count_forks();
        let new = Box::into_raw(Box::new((forks, make())));
        // SAFETY: as above. If another thread was first, no one else has seen `new`.
        unsafe {
            let stored = self.latest.compare_exchange(seen, new, AcqRel, Acquire);
            &(*stored.map_or_else(|first| (drop(Box::from_raw(new)), first).1, |_| new)).1
        }
    }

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
            if latest.as_ref().is_some_and(|(made, _)| *made == FORKS.load(Relaxed)) {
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

#[allow(
    deprecated,
    reason = "ring builds with a C compiler alone, which the other provider may not"
)]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Waits for `work` on the calling thread, while this process's network threads serve it.
pub fn block_on<T>(work: impl future::Future<Output = T>) -> T {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    let start = || {
        // It fails if the program has chosen a provider already, which then serves as well.
        let _ = cryptography().install_default();
        let threads = thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads.min(MOST_NETWORK_THREADS)).thread_name("feedline-net");
        builder.enable_all().build().expect("the system has threads for the network")
    };
    RUNTIME.get_or_make(start).block_on(work)
}
