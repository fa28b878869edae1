//! What a loader says of itself: figures, a verdict, and both as words, a page, a trace and metrics.

mod charts;
mod explain;
mod figures;
mod files;
pub mod html;
mod metrics;
mod outputs;
mod page;
mod server;
mod stats;
mod trace;
mod verdict;

pub use self::explain::{
    actors, caching, distinct, engine, findings, reading, steps, table, tiers, verdict_lines,
};
pub use self::files::{FORMAT_VERSION, embedded_json, write_report, write_trace};
pub use self::outputs::Outputs;
pub use self::server::response;
pub use self::stats::{
    IoStats, MachineStats, MemoryStats, ProcessStats, QueueStats, ShardStats, SlowSampleStats,
    SlowStats, StageStats, Stats, TransferStats, TuningStats,
};
pub use self::verdict::{Bottleneck, Remedy, Verdict};
