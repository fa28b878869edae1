//! Measuring a loader while it runs. What is made of the figures is in `report`.

mod gallery;
pub mod gpu;
mod journal;
mod monitor;
mod spans;
mod stages;
mod timeline;
mod times;

pub use self::gallery::Picture;
pub use self::journal::{Book, Journal, Levels, Task};
pub use self::monitor::{Front, Monitor, MonitorOptions};
pub use self::spans::Activity;
pub use self::stages::{Stage, StageKind, is_cached_unasked};
pub use self::timeline::{Point, Tally};
pub use self::times::{Percentiles, Times};
