//! Samples that are made on other machines, by actors that the caller starts and speaks to.
//!
//! The plan stays with the loader. An actor is sent indices and draws, and answers with samples
//! that lack only their last, widening steps. A local thread runs those into the batch.

mod dealer;
mod holder;
mod ring;
mod roster;
mod server;
mod slots;
mod staffing;
mod stats;
mod wire;

use feedline_core::{Access, Error, Result};
use serde::Deserialize;

pub(crate) use self::dealer::{Dealer, LOCAL, Locality, Sample, Situation, Terms};
pub use self::dealer::{Id, MOST_FLIGHTS};
pub(crate) use self::holder::{Held, Holder, Holding};
pub use self::roster::{Command, Whereabouts};
pub(crate) use self::roster::{Parting, Roster};
pub use self::server::Server;
pub(crate) use self::slots::Slots;
pub(crate) use self::staffing::Period;
pub use self::stats::{ActorStats, RemoteStats};
pub(crate) use self::wire::{Reply, Request};
use crate::Dataset;
pub use crate::workers::Dispatch;

/// An actor's lane in a trace is its number plus this.
pub(crate) const FIRST_LANE: u32 = 1 << 20;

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

/// How a loader works with them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub options: ClusterOptions,
    pub holding: Holding,
    /// How many rows the local threads read ahead.
    pub reach: usize,
    /// Whether those take a share of the samples.
    pub works_here: bool,
    /// The bytes for samples between the actors and their batches.
    pub memory: usize,
}

impl Locality {
    pub(crate) fn of(dataset: &Dataset) -> Self {
        match dataset.access() {
            _ if !dataset.caches().is_empty() => Self::Cached,
            Access::Direct | Access::Objects => Self::Free,
            Access::Ranges | Access::Blocks => Self::Blocks,
        }
    }
}

impl Dataset {
    /// Fails unless another machine that opens the same dataset is sure to have the same samples.
    #[doc(hidden)]
    pub fn check_shareable(&self) -> Result<()> {
        let problem = if self.grows() {
            "each machine would see a dataset that grows at another moment; leave out watch and follow"
        } else if self.sources().any(|source| source.has_query) {
            "each machine would read its own snapshot of a query; pack the query on one machine first"
        } else {
            return Ok(());
        };
        Err(Error::Argument(format!("executor: {problem}")))
    }

    /// The local files and folders that it reads.
    #[doc(hidden)]
    pub fn local_paths(&self) -> Vec<String> {
        let places = self.sources().flat_map(|source| source.location.split(" + "));
        let there = |place: &str| {
            // That of a pattern is not itself a file.
            let path = std::path::Path::new(place).ancestors().find(|path| path.exists());
            Some(path.filter(|path| path.is_absolute())?.to_str()?.to_owned())
        };
        places.filter_map(there).collect()
    }

    /// A hash of what could differ where the same recipe is opened: the rows, and the ops' files.
    #[doc(hidden)]
    pub fn likeness(&self) -> u64 {
        let own = self.fingerprint();
        let versions =
            self.pipeline.branches().flat_map(|branch| branch.op_versions()).map(u64::from);
        [own.keys, own.sizes, own.selection]
            .into_iter()
            .chain(versions)
            .fold(self.len(), feedline_core::seed::combine)
    }
}
