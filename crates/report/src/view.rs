//! The interface through which reports read a running engine. Every method returns a copy, and none
//! waits for I/O.

use std::collections::HashMap;

use feedline_cache::CacheStats;
use feedline_core::Traffic;
use feedline_telemetry::Stage;

use crate::diagnosis::Setup;
use crate::stats::{ShardStats, Stats};

/// Snapshots of an engine.
pub trait EngineView: Send + Sync {
    /// The counters of the sources and caches.
    fn io_counters(&self) -> (Traffic, CacheStats);

    /// An id that is unique among live pipelines.
    fn pipeline_id(&self) -> usize;

    /// The pipeline's stages, in the order in which they run.
    fn stages(&self) -> Vec<Stage>;

    /// The key of the sample at the engine's `index`, if it is still in range.
    fn key(&self, index: u64) -> Option<String>;

    /// Converts an engine index to the index that users see.
    fn public_index(&self, index: u64) -> u64;

    /// The location of the first source.
    fn location(&self) -> Option<String>;

    /// The sections of `explain()` on the pipeline and the workers.
    fn describe(&self, stats: &Stats) -> Vec<(&'static str, Vec<String>)>;

    /// Fills in the statistics that only the engine has.
    fn add_stats(&self, stats: &mut Stats);

    /// The engine's configuration, for the diagnosis.
    fn setup(&self) -> Setup;

    /// The slowest shards, given the workers' seconds and samples by branch and shard.
    fn slowest_shards(
        &self,
        worked: &HashMap<(usize, Option<usize>), (f64, u64)>,
    ) -> Vec<ShardStats>;
}
