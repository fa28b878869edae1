//! The Tokio runtime that serves this process's connections.

use std::{future, thread};

use feedline_sys::PerProcess;
use tokio::runtime::{Builder, Runtime};

/// More threads than this only pay beyond about 50 Gbit/s.
const MAX_NETWORK_THREADS: usize = 8;

#[allow(deprecated, reason = "unlike the other provider, ring builds with a C compiler alone")]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Waits for `work` on the calling thread, while this process's network threads serve it.
pub fn block_on<T>(work: impl future::Future<Output = T>) -> T {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    let start = || {
        // This fails if the program has installed a provider already, which works as well.
        let _ = crypto_provider().install_default();
        let threads = thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads.min(MAX_NETWORK_THREADS)).thread_name("feedline-net");
        builder.enable_all().build().expect("the system has threads for the network")
    };
    RUNTIME.get_or_make(start).block_on(work)
}
