//! Telling the versions of a file apart.

use std::time::SystemTime;

use feedline_core::Fault;

/// The metadata that identifies one version of a file.
#[derive(Clone, Copy)]
pub struct Stat {
    pub size: u64,
    /// A hash of its ETag or its timestamps, if the store reports any.
    pub tag: Option<u64>,
    /// For a local file, its inode and a hash of its modification time.
    pub written: (u64, u64),
    pub modified: SystemTime,
    pub supports_ranges: bool,
}

impl Stat {
    pub fn new(size: u64, tag: Option<u64>) -> Self {
        Self { size, tag, written: (0, 0), modified: SystemTime::UNIX_EPOCH, supports_ranges: true }
    }
}

/// The error for a file that is no longer the version that was opened.
pub fn replaced() -> Fault {
    Fault::fatal("it was replaced, changed or deleted since the dataset was opened; open it again")
}
