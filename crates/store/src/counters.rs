//! Counters of a source's requests, retries and loads.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use feedline_core::Traffic;
use feedline_sys::PerProcess;

/// The running totals of a source's [`Traffic`].
#[derive(Default)]
pub struct Counters {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
    pub retries: AtomicU64,
    pub hedges: AtomicU64,
    pub failovers: AtomicU64,
    pub loads: AtomicU64,
    pub unplanned_loads: AtomicU64,
    pub load_nanoseconds: AtomicU64,
    pub loaded_rows: AtomicU64,
    /// Warnings that the user has not seen yet.
    pub warnings: PerProcess<Mutex<Vec<String>>>,
}

impl Counters {
    pub fn traffic(&self) -> Traffic {
        Traffic {
            requests: self.requests.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            retries: self.retries.load(Relaxed),
            hedges: self.hedges.load(Relaxed),
            failovers: self.failovers.load(Relaxed),
            loads: self.loads.load(Relaxed),
            unplanned_loads: self.unplanned_loads.load(Relaxed),
            load_nanoseconds: self.load_nanoseconds.load(Relaxed),
            loaded_rows: self.loaded_rows.load(Relaxed),
        }
    }
}
