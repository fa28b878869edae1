//! The shards of a source, for measuring their loads and tuning how many run concurrently.

/// The files, or parts of a query, that contain a source's rows.
pub trait Shards {
    /// How many there are.
    fn count(&self) -> usize;

    /// A shard's path from the dataset's root.
    fn name(&self, shard: usize) -> String;

    /// The seconds spent loading a shard's blocks, and the number of rows loaded.
    fn loaded(&self, shard: usize) -> (f64, u64);

    /// The limit on concurrent loads, if rows are prefetched.
    fn flight(&self) -> Option<LoadLimit>;

    /// Sets the limit on concurrent loads, within the bounds of its [`LoadLimit`].
    fn allow(&self, loads: usize);
}

/// The limit on concurrent loads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoadLimit {
    /// The current limit.
    pub limit: usize,
    /// The maximum that it may be raised to. If the user has fixed the limit, they are equal.
    pub max: usize,
    /// The loads that are waiting to start.
    pub queued: usize,
    /// Whether the user has fixed the limit.
    pub is_fixed: bool,
}
