//! The statistics that `Loader::stats` returns.

use std::collections::BTreeMap;

use feedline_cache::CacheStats;
use feedline_telemetry::{GpuStats, Percentiles, ProcessStats, RemoteStats, StageKind};
use serde::Serialize;

use crate::diagnosis::Diagnosis;

/// A loader's totals since it was created. Times are wall-clock seconds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The current epoch.
    pub epoch: u64,
    /// Batches yielded.
    pub batches: u64,
    /// Valid samples yielded.
    pub samples: u64,
    /// Padding and replacement samples yielded.
    pub stand_ins: u64,
    /// Bad samples that were replaced.
    pub errors: u64,
    /// The error messages of the most recent bad samples.
    pub recent_errors: Vec<String>,
    /// The time from the start of each pass to its latest batch, summed over passes.
    pub seconds: f64,
    /// The part of `seconds` that the caller spent waiting for batches.
    pub wait_seconds: f64,
    /// The share of `seconds` in which the caller waited neither for a batch nor for its transfer.
    pub utilisation: f64,
    /// The caller's wait per batch.
    pub wait: Percentiles,
    /// The caller's wait for device transfers.
    pub transfer: TransferStats,
    /// Throughput: valid samples divided by `seconds`.
    pub samples_per_second: f64,
    /// The wait for the first batch of the latest pass.
    pub first_batch_seconds: Option<f64>,
    /// Worker threads or processes.
    pub workers: usize,
    /// The peak number of workers.
    pub peak_workers: usize,
    /// Slow samples, and what was done about them.
    pub slow: SlowStats,
    /// Finished batches that have not been yielded yet.
    pub ready_batches: usize,
    /// The workers' time, by stage in pipeline order.
    pub stages: Vec<StageStats>,
    /// The workers' latency per sample.
    pub sample_seconds: Percentiles,
    /// The ten slowest samples, slowest first.
    pub slowest_samples: Vec<SlowSampleStats>,
    /// The shards with the highest time per sample, slowest first.
    pub slowest_shards: Vec<ShardStats>,
    /// Queue depths.
    pub queues: QueueStats,
    /// The autotuner's current settings, other than `workers`.
    pub tuning: TuningStats,
    /// How often each code path was taken, such as `images_decoded_in_part`.
    pub events: BTreeMap<&'static str, u64>,
    /// The time that Python code spent in native kernels, in place of Pillow's and torchvision's.
    pub accelerated_seconds: f64,
    /// Batch memory.
    pub memory: MemoryStats,
    /// Requests and prefetching.
    pub io: IoStats,
    /// Hits, misses and bytes by tier, if the dataset has a cache.
    pub cache: Option<CacheStats>,
    /// The worker processes, if any are used.
    #[doc(hidden)]
    pub processes: Option<ProcessStats>,
    /// The Ray actors, if any are used.
    #[doc(hidden)]
    pub remote: Option<RemoteStats>,
    /// The cache's hit rate, or `None` before the first lookup.
    pub cache_hit_rate: Option<f64>,
    /// Cores, memory and GPUs.
    pub machine: MachineStats,
    /// The bottleneck diagnosis, or `None` before the first batch.
    pub verdict: Option<Diagnosis>,
}

/// Storage traffic since the loader was created.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct IoStats {
    /// Requests to servers, retries and hedges included.
    pub requests: u64,
    /// Bytes fetched by those requests.
    pub bytes: u64,
    /// Requests that repeated or resumed a failed one.
    pub retries: u64,
    /// Hedged requests, which duplicated a slow one.
    pub hedges: u64,
    /// Reads that failed on one copy and were served by a mirror.
    pub failovers: u64,
    /// Blocks and ranges that were loaded, from servers or from local files.
    pub loads: u64,
    /// Loads that were not prefetched, so that a worker waited for the whole load.
    pub unplanned_loads: u64,
    /// The summed duration of all loads.
    pub load_seconds: f64,
    /// The part of the `memory` budget that is reserved for prefetching.
    pub read_ahead_budget: u64,
    /// Prefetched bytes that are in memory or in flight.
    pub read_ahead: u64,
    /// The peak of `read_ahead`.
    pub read_ahead_peak: u64,
}

/// Slow samples, and what was done about them. Prefetched samples count too.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SlowStats {
    /// The latency above which a sample counts as slow. It is a running percentile.
    pub threshold_seconds: Option<f64>,
    /// Samples that exceeded the threshold.
    pub samples: u64,
    /// Samples that were predicted to be slow, and were started early.
    pub started_early: u64,
    /// Samples that were moved to a later batch.
    pub overtaken: u64,
    /// The largest number of batches by which a sample was delayed.
    pub largest_slip: u64,
    /// Samples that the watchdog flagged as stragglers.
    pub stragglers: u64,
    /// The stragglers that are still running.
    pub running_stragglers: Vec<Straggler>,
    /// Samples that were abandoned after `timeout`.
    pub timeouts: u64,
    /// Threads that are still stuck in abandoned samples.
    pub stuck_threads: usize,
}

/// The time of one stage: `read`, an op, a callable or `collate`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StageStats {
    /// The stage's name.
    pub name: String,
    /// The kind of work that it does.
    pub kind: StageKind,
    /// Its time, summed over the workers. An image's fused pass counts towards its last op.
    pub seconds: f64,
    /// Its mean time per sample.
    pub microseconds_per_sample: f64,
    /// The sampled share of its time spent blocked, not counting waits for a core.
    pub blocked: f64,
    /// Its latency per sample. Samples loaded as one chunk each count with the chunk's mean.
    pub latency: Percentiles,
}

/// Batch memory, in bytes. Batches that the caller holds are not counted.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The limit on `prefetched`, `idle` and `jpeg_indexes` together.
    pub budget: usize,
    /// Batches that are being filled or have not been yielded yet.
    pub prefetched: usize,
    /// Free buffers that are kept for reuse.
    pub idle: usize,
    /// JPEG seek indexes, which speed up later decodes.
    pub jpeg_indexes: usize,
    /// The peak of `prefetched`.
    pub peak: usize,
    /// How many buffers were allocated.
    pub buffers_allocated: u64,
    /// How many times a buffer was reused instead.
    pub buffers_reused: u64,
}

/// The caller's wait for device transfers.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TransferStats {
    /// The total over all batches.
    pub seconds: f64,
    /// The latency per batch.
    pub latency: Percentiles,
}

/// One of the slowest samples.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SlowSampleStats {
    /// Its index in the dataset.
    pub index: u64,
    /// Its key.
    pub key: String,
    /// Its highest latency.
    pub seconds: f64,
    /// The stage in which it spent the most time.
    pub stage: String,
}

/// The load time of one shard, or of a whole source that has no shards.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShardStats {
    /// Its path relative to the dataset's root, or the source's location.
    pub name: String,
    /// How many of its samples were timed individually or, if none were, loaded.
    pub samples: u64,
    /// The workers' time per sample, plus each sample's share of the shard's load time.
    pub seconds_per_sample: f64,
}

/// The depths of the queues between stages.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct QueueStats {
    /// Loads that are queued and have not started.
    pub loads: usize,
    /// Workers that are running a task.
    pub busy_workers: usize,
    /// The batches that are being filled or are finished.
    pub open_batches: u64,
    /// The mean number of busy workers when a batch was yielded.
    pub mean_busy_workers: f64,
    /// The mean number of other ready batches when a batch was yielded.
    pub mean_ready_batches: f64,
}

/// The autotuner's current settings.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TuningStats {
    /// The limit on concurrent loads, if anything is prefetched.
    pub requests: Option<usize>,
    /// The samples that a worker takes at a time.
    pub chunk_rows: usize,
    /// The limit on batches that are being filled or are ready.
    pub prefetch_batches: usize,
}

/// The process's use of the machine.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MachineStats {
    /// This rank's share of the cores.
    pub cores: usize,
    /// How many cores the process and its workers have recently kept busy.
    pub busy_cores: f64,
    /// The resident memory of this process, if the system reports it.
    pub resident_bytes: Option<u64>,
    /// The GPUs visible to this process.
    pub gpus: Vec<GpuStats>,
    /// Why `gpus` is empty, if it is.
    pub gpu_note: Option<String>,
}

impl ShardStats {
    #[doc(hidden)]
    pub fn new(name: String, samples: u64, seconds_per_sample: f64) -> Self {
        Self { name, samples, seconds_per_sample }
    }
}

/// A sample that has been running for far longer than the rest.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Straggler {
    /// The sample's index in the dataset.
    pub index: u64,
    /// The sample's key.
    pub key: String,
    /// The stage that it is in.
    pub stage: String,
    /// How long it has been running.
    pub seconds: f64,
}

impl Straggler {
    #[doc(hidden)]
    pub fn new(index: u64, key: String, stage: String, seconds: f64) -> Self {
        Self { index, key, stage, seconds }
    }
}
