//! Counters, histograms and spans of a running loader. The `report` crate interprets them.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "few of its items are public to users, and those have docs")]

mod executors;
pub mod gpu;
mod histogram;
mod recorder;
mod spans;
mod stages;
mod thumbnails;
mod timeline;

pub use executors::{ActorStats, ProcessStats, RemoteStats};
pub use gpu::GpuStats;
pub use histogram::{DurationHistogram, Percentiles};
pub use recorder::{Metrics, MetricsRecorder, Observation, Task};
pub use spans::{Activity, FIRST_ACTOR_TRACK};
pub use stages::{Front, Stage, StageKind};
pub use thumbnails::{MAX_PICTURES, Picture};
pub use timeline::{Counters, Levels, Point};
