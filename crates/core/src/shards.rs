//! The shards of a source, for measuring their loads and tuning how many are under way.

/// The files, or parts of a query, that a source's rows lie in.
pub trait Shards {
    /// How many there are.
    fn count(&self) -> usize;

    /// A shard's path from the dataset's root.
    fn name(&self, shard: usize) -> String;

    /// The seconds that loading a shard's blocks has taken, and the rows that they had.
    fn loaded(&self, shard: usize) -> (f64, u64);

    /// The state of the loads, if rows are loaded ahead.
    fn flight(&self) -> Option<Flight>;

    /// Lets so many loads be under way, within the bounds of its [`Flight`].
    fn allow(&self, loads: usize);
}

/// How many loads may be under way at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flight {
    /// The present limit.
    pub limit: usize,
    /// How far that may be raised. It is the same if the user has fixed it.
    pub most: usize,
    /// The loads that wait for their turn.
    pub queued: usize,
    /// Whether the user has fixed the limit.
    pub is_fixed: bool,
}
