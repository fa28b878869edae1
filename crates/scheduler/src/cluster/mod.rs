//! Which remote actor loads which sample, and how many actors there should be. This too is plain
//! state: the caller carries out its commands, and reports what came of them.

mod autoscaler;
mod dispatcher;
mod membership;
mod ring;
mod slots;

use feedline_cache::CacheStats;
use feedline_core::{Access, Traffic};
use feedline_dataset::Dataset;
use serde::{Deserialize, Serialize};

pub use self::autoscaler::Period;
pub use self::dispatcher::{
    Dispatcher, Id, LOCAL, Locality, MAX_REQUESTS_IN_FLIGHT, Sample, Situation, Terms,
};
pub use self::membership::{Command, Membership, Parting, Whereabouts};
pub use self::slots::Slots;

/// The actors that a loader may have.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct ClusterOptions {
    /// The fewest.
    pub least: usize,
    /// The most.
    pub most: usize,
    /// The threads of each.
    pub threads: usize,
    /// How long the loop must not have waited before any go.
    pub idle_seconds: f64,
    /// The most that the transport can hold for this loader.
    pub most_bytes: u64,
}

/// What an actor has done since it started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub traffic: Traffic,
    pub cache: Option<CacheStats>,
}

impl Locality {
    pub fn of(dataset: &Dataset) -> Self {
        match dataset.storage().access() {
            _ if !dataset.caching().caches().is_empty() => Self::Cached,
            Access::Direct | Access::Objects => Self::Free,
            Access::Ranges | Access::Blocks => Self::Blocks,
        }
    }
}
