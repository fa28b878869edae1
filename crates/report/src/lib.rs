//! A loader's statistics and bottleneck diagnosis, rendered as text, HTML, a trace or Prometheus
//! metrics.

#![forbid(unsafe_code)]

mod charts;
mod diagnosis;
mod explain;
mod files;
pub mod html;
mod measurements;
mod metrics;
mod monitor;
mod outputs;
mod page;
mod report_file;
mod server;
mod stats;
mod trace;
mod view;

pub use self::diagnosis::{Bottleneck, DEFAULT_SLIP, Diagnosis, Recommendation, Setup};
pub use self::explain::{diagnosis_sections, findings, reading, table, tiers};
pub use self::monitor::{Monitor, MonitorOptions};
pub use self::report_file::{FORMAT_VERSION, embedded_json};
pub use self::server::response;
pub use self::stats::{
    IoStats, MachineStats, MemoryStats, QueueStats, ShardStats, SlowSampleStats, SlowStats,
    StageStats, Stats, Straggler, TransferStats, TuningStats,
};
pub use self::view::EngineView;
