//! The options of a cache.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::{Error, Object, Result};

/// Where a cache stores its samples, and for how long. By default it stores them in memory.
///
/// ```
/// # use feedline_cache::CacheOptions;
/// let mut options = CacheOptions::default();
/// options.dir = Some("/scratch/feedline".into());
/// options.disk = Some(200 << 30);
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CacheOptions {
    /// The budget in memory, in bytes. The default is this rank's share of a quarter of all memory,
    /// or 0 if there is a disk tier.
    pub memory: Option<u64>,
    /// A folder on a local disk. If only `disk` is given, it is the user's cache folder.
    pub dir: Option<PathBuf>,
    /// The budget for all datasets in that folder, in bytes. The default is half of the free space.
    pub disk: Option<u64>,
    /// A folder that other machines use too. It is searched after the local one.
    pub shared: Option<PathBuf>,
    /// The budget for all datasets in the shared folder, in bytes. The default is half of the free
    /// space.
    pub shared_size: Option<u64>,
    /// The age at which an entry expires and is recomputed.
    pub ttl: Option<Duration>,
    /// A name for this version of the data. Entries of other versions are not used.
    pub version: Option<String>,
    /// Whether random transforms may come before the cache. Their random parameters are then the
    /// same in every epoch.
    pub allow_random: bool,
    /// How to store the objects of the user's language.
    #[doc(hidden)]
    pub objects: Option<Arc<dyn Objects>>,
}

impl CacheOptions {
    /// Whether the user takes responsibility for data whose changes cannot be detected.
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
            "ttl must be above 0; leave it out to keep samples forever"
        } else if self.dir.iter().chain(&self.shared).any(|path| is_url(&path)) {
            "dir and shared must be folders, not URLs"
        } else if self.shared_size.is_some() && self.shared.is_none() {
            "shared_size requires shared=, the folder that it limits"
        } else if self.shared.is_some() && self.shared == self.dir {
            "dir and shared are the same folder; pass only one of them"
        } else if self.memory == Some(0) && !self.has_disk(is_automatic) && self.shared.is_none() {
            "with memory=0 and no disk, nothing could be stored; pass memory=, dir= or disk="
        } else {
            return Ok(());
        };
        Err(Error::Argument(format!("cache: {problem}")))
    }
}

/// Serialises the objects of the user's language. It must never run stored code.
pub trait Objects: std::fmt::Debug + Send + Sync {
    /// Serialises `object`. The error names the value that cannot be stored.
    fn flatten(&self, object: &Object) -> Result<Vec<u8>, String>;

    /// Deserialises an object. Returns `None` if the bytes are not from `flatten`.
    fn revive(&self, bytes: &[u8]) -> Option<Object>;

    /// An equal object that user code can change without changing `object`, if there is one.
    fn copy(&self, object: &Object) -> Option<Object> {
        self.revive(&self.flatten(object).ok()?)
    }
}
