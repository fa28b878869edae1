//! What a loader has done, and where the time went.

use std::collections::BTreeMap;

use feedline_cache::CacheStats;
use serde::Serialize;

use super::Verdict;
use crate::cluster::RemoteStats;
use crate::measure::gpu::GpuStats;
use crate::measure::{Percentiles, StageKind};
use crate::workers::Straggler;

/// Totals since the loader was made. Times are wall-clock seconds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The current epoch.
    pub epoch: u64,
    /// Batches handed over.
    pub batches: u64,
    /// Valid samples handed over.
    pub samples: u64,
    /// Stand-ins handed over: padding and replacements.
    pub stand_ins: u64,
    /// Bad samples that were replaced.
    pub errors: u64,
    /// The messages of the latest of those.
    pub recent_errors: Vec<String>,
    /// The time from the start of each pass to its latest batch.
    pub seconds: f64,
    /// The part of that which the caller spent waiting for batches.
    pub wait_seconds: f64,
    /// The share of `seconds` in which the caller waited neither for a batch nor for its transfer.
    pub utilisation: f64,
    /// The caller's wait for one batch.
    pub wait: Percentiles,
    /// The caller's wait for the copy of batches to their device.
    pub transfer: TransferStats,
    /// Valid samples over `seconds`.
    pub samples_per_second: f64,
    /// The wait for the first batch of the latest pass.
    pub first_batch_seconds: Option<f64>,
    /// Worker threads or processes.
    pub workers: usize,
    /// The most that there have been.
    pub peak_workers: usize,
    /// Slow samples, and what was done about them.
    pub slow: SlowStats,
    /// Finished batches that wait to be handed over.
    pub ready_batches: usize,
    /// The workers' time, by stage in pipeline order.
    pub stages: Vec<StageStats>,
    /// The workers' time for one sample.
    pub sample_seconds: Percentiles,
    /// The ten samples that took longest, with the slowest first.
    pub slowest_samples: Vec<SlowSampleStats>,
    /// Likewise the shards, by their time for a sample.
    pub slowest_shards: Vec<ShardStats>,
    /// How much waits between the stages.
    pub queues: QueueStats,
    /// What the tuner has arrived at, beside `workers`.
    pub tuning: TuningStats,
    /// How often each path was taken, such as `images_decoded_in_part`.
    pub events: BTreeMap<&'static str, u64>,
    /// Batch memory.
    pub memory: MemoryStats,
    /// Requests, and what was read ahead.
    pub io: IoStats,
    /// Hits, misses and bytes by tier, if the dataset has a cache.
    pub cache: Option<CacheStats>,
    /// The worker processes, if samples are made in any.
    #[doc(hidden)]
    pub processes: Option<ProcessStats>,
    /// The actors, if samples are made on any.
    #[doc(hidden)]
    pub remote: Option<RemoteStats>,
    /// The share of the cache's lookups that were hits, once there have been any.
    pub cache_hit_rate: Option<f64>,
    /// Cores, memory and GPUs.
    pub machine: MachineStats,
    /// What limits the loop, once it has taken a batch.
    pub verdict: Option<Verdict>,
}

/// What the dataset has asked of its storage since the loader was made.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct IoStats {
    /// Requests to servers, retries and hedges included.
    pub requests: u64,
    /// The bytes that they brought.
    pub bytes: u64,
    /// Requests that repeated or resumed a failed one.
    pub retries: u64,
    /// Requests that doubled a slow one.
    pub hedges: u64,
    /// Reads that one copy failed and a mirror served.
    pub failovers: u64,
    /// Blocks and ranges that were loaded, from servers or from local files.
    pub loads: u64,
    /// Those of them that were not read ahead, so that a worker waited for the whole load.
    pub unplanned_loads: u64,
    /// The time that all loads took, summed.
    pub load_seconds: f64,
    /// The part of `memory` that is set aside for them.
    pub read_ahead_budget: u64,
    /// The bytes of those that are in memory or on their way.
    pub read_ahead: u64,
    /// The most that there have been.
    pub read_ahead_peak: u64,
}

/// A loader's worker processes.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProcessStats {
    /// Those that are running.
    pub pids: Vec<u32>,
    /// How many have died and been replaced.
    pub deaths: u64,
    /// The memory that is shared with them, with the batches that the caller holds.
    pub shared_bytes: usize,
}

/// Slow samples, and what was done about them. Prefetched samples count too.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SlowStats {
    /// The seconds past which a sample counts as slow: a running percentile.
    pub threshold_seconds: Option<f64>,
    /// The samples that did.
    pub samples: u64,
    /// The samples that were predicted to be slow, and started before their turn.
    pub started_early: u64,
    /// The samples that went into a later batch than their own.
    pub overtaken: u64,
    /// The most batches by which one did.
    pub largest_slip: u64,
    /// The samples that ran so long that the watchdog took note.
    pub stragglers: u64,
    /// Those of them that are still running.
    pub running_stragglers: Vec<Straggler>,
    /// The samples that were given up after `timeout`.
    pub timeouts: u64,
    /// The threads that are still stuck in those.
    pub stuck_threads: usize,
}

/// The time of one stage: `read`, an op, a callable or `collate`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StageStats {
    /// The stage's name.
    pub name: String,
    /// What it does.
    pub kind: StageKind,
    /// Its time, summed over the workers. An image's fused pass counts towards its last op.
    pub seconds: f64,
    /// That time over the samples made.
    pub microseconds_per_sample: f64,
    /// The share of that time in which it waited for something other than a core. It is sampled.
    pub blocked: f64,
    /// Its time for one sample. Samples that are made as a chunk each count with its mean.
    pub latency: Percentiles,
}

/// Batch memory, in bytes. Batches that the caller holds are not counted.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The limit on `prefetched`, `idle` and `jpeg_indexes` together.
    pub budget: usize,
    /// In batches that are being filled or wait to be handed over.
    pub prefetched: usize,
    /// In buffers that wait to be used again.
    pub idle: usize,
    /// In the indexes by which JPEGs are decoded again.
    pub jpeg_indexes: usize,
    /// The most that `prefetched` has been.
    pub peak: usize,
    /// How many buffers were allocated.
    pub buffers_allocated: u64,
    /// How many times a buffer was used again instead.
    pub buffers_reused: u64,
}

/// The caller's wait for the copy of batches to their device.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TransferStats {
    /// For all batches.
    pub seconds: f64,
    /// For one.
    pub latency: Percentiles,
}

/// One of the samples that took longest.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SlowSampleStats {
    /// Its index in the dataset.
    pub index: u64,
    /// Its key.
    pub key: String,
    /// The longest that it has taken.
    pub seconds: f64,
    /// The stage that it spent most of that in.
    pub stage: String,
}

/// A shard, or a whole source that has none.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShardStats {
    /// Its path from the dataset's root, or the source's place.
    pub name: String,
    /// The samples of it that were timed by themselves, or else loaded.
    pub samples: u64,
    /// The workers' time for one of them, plus its part of the time that loading took.
    pub seconds_per_sample: f64,
}

/// How much waits between the stages.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct QueueStats {
    /// The loads that wait for their turn.
    pub loads: usize,
    /// The workers that have work.
    pub busy_workers: usize,
    /// The batches that are being filled or are finished.
    pub open_batches: u64,
    /// How many workers had work when a batch was handed over, on average.
    pub mean_busy_workers: f64,
    /// How many other batches were ready then, on average.
    pub mean_ready_batches: f64,
}

/// What the tuner has arrived at.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TuningStats {
    /// The loads that may be under way at once, if anything is loaded ahead.
    pub requests: Option<usize>,
    /// The samples that a worker takes at a time.
    pub chunk_rows: usize,
    /// The batches that may be open or waiting.
    pub prefetch_batches: usize,
}

/// What the process uses of its machine.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MachineStats {
    /// This rank's share of the cores.
    pub cores: usize,
    /// How many the process and its workers have kept busy of late.
    pub busy_cores: f64,
    /// The bytes of this process that are in RAM, where the system tells.
    pub resident_bytes: Option<u64>,
    /// The GPUs that it may use.
    pub gpus: Vec<GpuStats>,
    /// Why there are none.
    pub gpu_note: Option<String>,
}
