//! The threads that serve this process's connections.

use std::{future, thread};

use feedline_sys::PerProcess;
use tokio::runtime::{Builder, Runtime};

/// More threads than this only pay beyond about 50 Gbit/s.
const MOST_NETWORK_THREADS: usize = 8;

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
