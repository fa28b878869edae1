//! Statistics of a loader's Ray actors and worker processes.

use serde::Serialize;

/// A loader's actors. Totals include actors that have exited, and prefetched samples.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RemoteStats {
    /// The running actors.
    pub actors: Vec<ActorStats>,
    /// How many more actors have been requested.
    pub starting: usize,
    /// The maximum number of actors.
    pub max: usize,
    /// How many have started.
    pub added: u64,
    /// How many were released because they were not needed.
    pub released: u64,
    /// How many died, hung or kept failing.
    pub lost: u64,
    /// Samples loaded by actors.
    pub samples: u64,
    /// Samples loaded by the loader's own threads.
    pub local_samples: u64,
    /// The share of the dataset assigned to those threads.
    pub local_share: f64,
    /// Samples that were lost with an actor, and loaded again.
    pub redone: u64,
    /// The samples that were issued a second time, because their actor was late.
    pub reissued: u64,
    /// Samples that were reassigned because their owner had fallen behind.
    pub taken_over: u64,
    /// Samples that failed on an actor, and were retried locally.
    pub failed: u64,
    /// The bytes that actors have sent.
    pub received_bytes: u64,
    /// The bytes that they have fetched from servers. `io` counts these too.
    pub fetched_bytes: u64,
    /// The bytes of received samples that are waiting for their batch.
    pub waiting_bytes: usize,
    /// The part of `memory` that is reserved for waiting and in-flight samples.
    pub budget: usize,
}

/// One actor.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ActorStats {
    /// An id that is unique among all the loader's past and present actors.
    pub number: u32,
    /// Its node's id.
    pub node: String,
    /// Its node's address.
    pub address: String,
    /// Its process id on that node.
    pub pid: u32,
    /// Its threads.
    pub threads: usize,
    /// The share of the dataset assigned to it.
    pub share: f64,
    /// The samples that it has loaded.
    pub samples: u64,
    /// One thread's time per sample.
    pub seconds_per_sample: f64,
    /// The utilisation of its threads since it started.
    pub busy: f64,
    /// The bytes that it has fetched from servers.
    pub fetched_bytes: u64,
    /// Its cache's hit rate, or `None` before the first lookup.
    pub cache_hit_rate: Option<f64>,
}

/// A loader's worker processes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessStats {
    /// The ids of the running processes.
    pub pids: Vec<u32>,
    /// How many have died and been replaced.
    pub deaths: u64,
    /// The size of the shared memory, including batches that the caller still holds.
    pub shared_bytes: usize,
}
