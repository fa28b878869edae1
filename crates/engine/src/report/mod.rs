//! What a loader says of itself: figures, and the same in words.

mod explain;
mod stats;

pub use self::explain::{distinct, engine, limit, reading, steps, table, time};
pub use self::stats::{
    Delivered, IoStats, MemoryStats, ProcessStats, SlowStats, StageStats, Stats,
};
