//! What a user says of a cache.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::{Error, Result};

use crate::Objects;

/// Where a cache keeps its samples, and for how long. The default keeps them in memory.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CacheOptions {
    /// The bytes in memory. By default this rank's share of a quarter of all, or none beside a disk.
    pub memory: Option<u64>,
    /// A folder on a local disk. With only `disk`, it is the user's cache folder.
    pub dir: Option<PathBuf>,
    /// The bytes for all datasets in that folder. By default half of what is free.
    pub disk: Option<u64>,
    /// A folder that other machines use too. It is asked after the local one.
    pub shared: Option<PathBuf>,
    /// The bytes for all datasets in the shared folder. By default half of what is free.
    pub shared_size: Option<u64>,
    /// What is older is made again.
    pub ttl: Option<Duration>,
    /// Names the data. What was kept under another name is not used.
    pub version: Option<String>,
    /// Whether random steps may come before the cache. Their draws are then the same in every epoch.
    pub allow_random: bool,
    /// How to keep the objects of the user's language.
    #[doc(hidden)]
    pub objects: Option<Arc<dyn Objects>>,
}

impl CacheOptions {
    /// Whether the user answers for data whose changes cannot be seen.
    #[doc(hidden)]
    pub fn vouches(&self) -> bool {
        self.version.is_some() || self.ttl.is_some()
    }

    pub(crate) fn has_disk(&self, is_automatic: bool) -> bool {
        self.disk.map_or(self.dir.is_some() || is_automatic, |bytes| bytes > 0)
    }

    pub(crate) fn check(&self, is_automatic: bool) -> Result<()> {
        let is_url = |path: &&PathBuf| path.to_string_lossy().contains("://");
        let problem = if self.ttl == Some(Duration::ZERO) {
            "ttl must be above 0; leave it out to keep samples for ever"
        } else if self.dir.iter().chain(&self.shared).any(|path| is_url(&path)) {
            "dir and shared must be folders, not URLs"
        } else if self.shared_size.is_some() && self.shared.is_none() {
            "shared_size needs shared=, the folder that it is for"
        } else if self.shared.is_some() && self.shared == self.dir {
            "dir and shared are the same folder; give only one of them"
        } else if self.memory == Some(0) && !self.has_disk(is_automatic) && self.shared.is_none() {
            "with no memory and no disk it could keep nothing; give memory=, dir= or disk="
        } else {
            return Ok(());
        };
        Err(Error::Argument(format!("cache: {problem}")))
    }
}
