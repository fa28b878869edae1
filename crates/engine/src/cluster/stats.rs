//! What a loader's actors have done.

use serde::Serialize;

/// A loader's actors. Totals include those that are gone, and samples that were prefetched.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RemoteStats {
    /// Those that are at work.
    pub actors: Vec<ActorStats>,
    /// How many more have been asked for.
    pub starting: usize,
    /// The most that there may be.
    pub max: usize,
    /// How many have started.
    pub added: u64,
    /// How many were let go because they were not needed.
    pub released: u64,
    /// How many died, hung or kept failing.
    pub lost: u64,
    /// The samples that actors have made.
    pub samples: u64,
    /// Those that the loader's own threads have.
    pub local_samples: u64,
    /// The share of the dataset that belongs to those threads.
    pub local_share: f64,
    /// The samples that were lost with an actor, and made again.
    pub redone: u64,
    /// The samples that were issued a second time, because their actor was late.
    pub reissued: u64,
    /// The samples that another than their owner took, because that was behind.
    pub taken_over: u64,
    /// The samples that failed on an actor, and were tried again here.
    pub failed: u64,
    /// The bytes that actors have sent.
    pub received_bytes: u64,
    /// The bytes that they have fetched from servers. `io` counts these too.
    pub fetched_bytes: u64,
    /// The bytes of the samples that have arrived, and wait for their batch.
    pub waiting_bytes: usize,
    /// The part of `memory` that is set aside for those, and for those on their way.
    pub budget: usize,
}

/// One actor.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ActorStats {
    /// Its number. No other actor of the loader has had it.
    pub number: u32,
    /// Its node's id.
    pub node: String,
    /// Its node's address.
    pub address: String,
    /// Its process there.
    pub pid: u32,
    /// Its threads.
    pub threads: usize,
    /// The share of the dataset that belongs to it.
    pub share: f64,
    /// The samples that it has made.
    pub samples: u64,
    /// One thread's time for one of them.
    pub seconds_per_sample: f64,
    /// The share of its threads' time since it started in which they had work.
    pub busy: f64,
    /// The bytes that it has fetched from servers.
    pub fetched_bytes: u64,
    /// The share of its cache's lookups that were hits, once there have been any.
    pub cache_hit_rate: Option<f64>,
}
