//! Telling the versions of a file apart.

use feedline_core::Fault;

/// What tells the versions of a file apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub size: u64,
    /// A hash of its ETag or its times, if the store gives any.
    pub tag: Option<u64>,
    /// For a local file, its number and a hash of the time of its last write.
    pub written: (u64, u64),
    pub takes_ranges: bool,
}

/// The error for a file that is no longer the version that was opened.
pub fn replaced() -> Fault {
    Fault::fatal("it was replaced, changed or deleted since the dataset was opened; open it again")
}
