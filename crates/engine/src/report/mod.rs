//! What a loader says of itself: figures, and the same in words.

mod explain;
mod stats;

pub use self::explain::{caching, distinct, engine, limit, reading, steps, table, tiers, time};
pub use self::stats::{
    Delivered, IoStats, MemoryStats, ProcessStats, SlowStats, StageStats, Stats,
};
