//! Datasets, and the engine that turns them into batches. It knows traits, not codecs or formats.

mod batch;
#[doc(hidden)]
pub mod cluster;
mod dataset;
mod feed;
mod job;
mod loader;
#[doc(hidden)]
mod machine;
mod measure;
mod pipeline;
#[doc(hidden)]
pub mod process;
mod report;
mod scheduler;
mod workers;

use feedline_core::lock;

pub use batch::{Batch, Pad, Side, Values};
pub use cluster::{ActorStats, RemoteStats};
pub use dataset::{
    Dataset, Exhausted, Grouping, MixOptions, SequenceOptions, SplitOptions, new_cache,
};
#[doc(hidden)]
pub use dataset::{Portions, Storage};
#[doc(hidden)]
pub use feed::{Feed, FeedOptions};
#[doc(hidden)]
pub use feedline_cache::{JOB_LOCK, JOB_MAGIC, is_job_folder};
#[doc(hidden)]
pub use job::{Draws, Listed};
pub use loader::{
    Batches, BlockShuffle, Buckets, Budget, Loader, LoaderOptions, Lookup, Notice, OnError, Pass,
    Poll, Relisted, Relisting, Shuffle,
};
#[doc(hidden)]
pub use machine::{allowed_memory, default_memory, free_bytes, workers as worker_count};
pub use measure::gpu::GpuStats;
#[doc(hidden)]
pub use measure::{Front, Monitor, MonitorOptions};
pub use measure::{Percentiles, StageKind};
pub use report::{
    Bottleneck, IoStats, MachineStats, MemoryStats, ProcessStats, QueueStats, Remedy, ShardStats,
    SlowSampleStats, SlowStats, StageStats, Stats, TransferStats, TuningStats, Verdict,
};
#[doc(hidden)]
pub use report::{
    FORMAT_VERSION as REPORT_VERSION, embedded_json, html, response as http_response,
    table as explain_table, tiers as explain_tiers, verdict_lines,
};
#[doc(hidden)]
pub use workers::{Placement, callables_are_thread_safe};
pub use workers::{Straggler, Waiter};
