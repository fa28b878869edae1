//! What the dispatcher knows of an actor, or of the local threads.

use std::collections::{BTreeMap, BTreeSet};

use crate::SeqNo;

/// A call whose answer comes from another node costs some milliseconds on each side.
const REQUEST_SECONDS: f64 = 0.25;
const MAX_ROWS_PER_THREAD: usize = 1024;
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// While one is being loaded, the other is on its way or being read.
pub const MAX_REQUESTS_IN_FLIGHT: usize = 2;

/// A request that has not been answered.
pub struct Flight {
    /// It is empty if they are no longer wanted.
    pub seqs: Vec<SeqNo>,
    pub indices: Vec<u64>,
    pub sent: f64,
    pub is_reissued: bool,
}

#[derive(Default)]
pub struct Member {
    pub name: u64,
    pub threads: usize,
    pub queue: BTreeSet<SeqNo>,
    pub flights: BTreeMap<u64, Flight>,
    /// The rows of a whole request.
    pub chunk: usize,
    /// One thread's seconds for a row, and the seconds that a request is away.
    pub row_seconds: Option<f64>,
    pub latency: Option<f64>,
    answers: u64,
    /// Whether it has a request that is far overdue.
    pub is_late: bool,
    /// Since when it has been late, or much slower than the others.
    pub lags_since: Option<f64>,
    /// The share of recent time in which it had nothing to do, and others too much.
    pub idle: f64,
}

impl Member {
    pub fn new(name: u64, threads: usize) -> Self {
        Self { name, threads, chunk: threads.max(1), ..Self::default() }
    }

    pub fn forget_rows(&mut self) {
        self.queue.clear();
        for flight in self.flights.values_mut() {
            flight.seqs.clear();
        }
    }

    pub fn has_room(&self) -> bool {
        self.flights.len() < if self.lags_since.is_some() { 1 } else { MAX_REQUESTS_IN_FLIGHT }
    }

    /// A request of this many `rows` has taken `work`, and was away for `latency`.
    pub fn learn(&mut self, work: f64, rows: usize, latency: f64) {
        self.answers += 1;
        let blend = |old: Option<f64>, new: f64| {
            // The first ones have paid for connections and imports. A great change is no chance.
            let old = old.filter(|_| self.answers > MAX_REQUESTS_IN_FLIGHT as u64).unwrap_or(new);
            Some(old + (new - old) * if new > 2.0 * old || old > 2.0 * new { 0.5 } else { 0.2 })
        };
        self.row_seconds = blend(self.row_seconds, work / rows.max(1) as f64);
        self.latency = blend(self.latency, latency);
    }

    /// The rows that it makes in a second, as far as that is known.
    pub fn rate(&self) -> f64 {
        self.row_seconds.map_or(0.0, |row_seconds| self.threads as f64 / row_seconds.max(1e-7))
    }

    pub fn resize(&mut self, row_bytes: Option<usize>, max: usize) {
        let by_time =
            ((REQUEST_SECONDS * self.rate()) as usize).min(MAX_ROWS_PER_THREAD * self.threads);
        let by_size = MAX_REQUEST_BYTES / row_bytes.unwrap_or(0).max(1);
        self.chunk = by_time.min(by_size).max(self.threads).min(max).max(1);
    }
}
