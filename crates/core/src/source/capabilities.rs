//! The optional traits of a source, and what applies to a source without them.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Weak;

use super::{
    Access, Block, BlockPin, ByteCache, CacheConstraints, Gathered, Growth, Identity, Provenance,
    Shards, Source, Traffic,
};
use crate::seed::hash_bytes;
use crate::{ArrayView, Fault, Result, Value};

/// The optional traits of a [`Source`]. A wrapper overrides some, and passes on the others.
#[derive(Clone, Copy, Default)]
pub struct Capabilities<'a> {
    /// Its keys are in an index, which may have to be fetched.
    pub keys: Option<&'a dyn KeyIndex>,
    /// It can be read by column.
    pub columnar: Option<&'a dyn Columnar>,
    /// Its rows are in files.
    pub files: Option<&'a dyn FileBacked>,
    /// Its rows are loaded in blocks, or from a server.
    pub storage: Option<&'a dyn BlockStorage>,
    /// It can tell a cache which version of the data it has.
    pub cacheable: Option<&'a dyn Cacheable>,
    /// It gains rows over time.
    pub growth: Option<&'a dyn Growth>,
}

macro_rules! setters {
    ($($method:ident sets $field:ident: $trait:ident,)*) => {$(
        #[doc = concat!("Adds [`", stringify!($trait), "`].")]
        pub fn $method(self, $field: &'a dyn $trait) -> Self {
            Self { $field: Some($field), ..self }
        }
    )*};
}

impl<'a> Capabilities<'a> {
    setters! {
        with_keys sets keys: KeyIndex,
        with_columnar sets columnar: Columnar,
        with_files sets files: FileBacked,
        with_storage sets storage: BlockStorage,
        with_cacheable sets cacheable: Cacheable,
    }
}

/// Keys in an index that is loaded on demand, so that looking one up may block or fail.
pub trait KeyIndex {
    /// The row's key, or the reason why the index cannot be loaded.
    fn try_key(&self, row: u64) -> Result<String>;

    /// The row's key, or another name for the row if the key would have to be fetched.
    fn key_without_fetch(&self, row: u64) -> String;

    /// The first row that has `key`.
    fn find(&self, key: &str) -> Result<Option<u64>>;

    /// Loads the hashes of all keys, so that [`Source::key_hash`] is right from now on.
    fn fetch_key_hashes(&self) -> Result<()>;

    /// [`Source::key_hash`], or the reason why the index cannot be loaded.
    fn try_key_hash(&self, row: u64) -> Result<u64, Fault>;

    /// [`Source::key_hash`], unless it would have to be fetched. It may be called under a lock.
    fn key_hash_without_fetch(&self, row: u64) -> Option<u64>;

    /// The hash of the key's text. Unlike [`Source::key_hash`], it is the same for every format.
    fn key_text_hash(&self, row: u64) -> u64;

    /// How many splits by these keys the rows have already gone through.
    fn splits(&self) -> u64;
}

/// Rows that can be copied by column, without building a sample.
pub trait Columnar {
    /// All rows of a field as one array, if they are in memory that way.
    fn column(&self, _field: usize) -> Option<ArrayView<'_>> {
        None
    }

    /// Whether it supports `gather`.
    fn is_tabular(&self) -> bool {
        false
    }

    /// Adds the table and the position of each of `rows`.
    fn gather(&self, _rows: &[u64], _into: &mut Gathered) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no tables"))
    }

    /// The row's length, if it consists of tokens only and any range of them is quick to read.
    fn token_count(&self, _row: u64) -> Option<u64> {
        None
    }

    /// Fills `output` with the row's tokens from `start` on.
    fn copy_tokens(&self, _row: u64, _start: u64, _output: &mut [i64]) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no tokens"))
    }
}

/// Rows that are read from files.
pub trait FileBacked {
    /// The file on this machine that the row is read from, if there is one.
    fn local_file(&self, _row: u64) -> Option<PathBuf> {
        None
    }

    /// Whether `readahead` has any effect.
    fn supports_readahead(&self) -> bool {
        false
    }

    /// Asks the kernel to start reading the row's file. Returns false if it was in the page cache.
    fn readahead(&self, _row: u64) -> bool {
        false
    }

    /// Whether `field` alone contains files, and `read_paths` can return their paths instead.
    fn has_paths(&self, _field: usize) -> bool {
        false
    }

    /// Appends the row's values, with a path for `ReadFile` in place of its file's bytes.
    fn read_paths(&self, _row: u64, _values: &mut Vec<Value>) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no paths"))
    }

    /// The folder or URL of the file that has `row`, where its relative paths may start.
    fn table_folder(&self, _row: u64) -> Option<&str> {
        None
    }
}

/// Rows that are loaded in blocks or from a server, and so are worth prefetching.
pub trait BlockStorage {
    /// The cost of reading one row by itself.
    fn access(&self) -> Access {
        Access::Direct
    }

    /// Whether the rows come from a server.
    fn is_remote(&self) -> bool {
        false
    }

    /// All rows, in the groups that are cheap to read. Without any, they are cut evenly.
    fn blocks(&self) -> Vec<Block> {
        Vec::new()
    }

    /// Starts loading the ascending `rows` without waiting. They stay in memory while `pins` live.
    fn pin(&self, _rows: &[Range<u64>], _pins: &mut Vec<BlockPin>) {}

    /// Its requests and loads so far.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Its shards, or those of each source that it combines.
    fn shards(&self) -> Vec<&dyn Shards> {
        Vec::new()
    }

    /// The number of the row's shard in the first of `shards`, if it is in just one.
    fn shard_of(&self, _row: u64) -> Option<usize> {
        None
    }

    /// The warnings about its storage since the last call.
    fn take_warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether its rows are in remote files, whose bytes a cache can store unchanged.
    fn has_remote_files(&self) -> bool {
        false
    }

    /// Reads those files through `cache`, for as long as that lives.
    fn cache_bytes_in(&self, _cache: Option<Weak<dyn ByteCache>>) {}
}

/// What a cache needs in order to recognise the data, and to notice that it has changed.
pub trait Cacheable {
    /// Which data it is.
    fn identity(&self) -> Identity;

    /// Which record the row is, and which version. `None` keeps it out of caches.
    fn provenance(&self, row: u64) -> Option<Provenance> {
        Some(Provenance::of_row(row))
    }

    /// A hash of all rows' provenance, if there is a quicker way to it than visiting each.
    fn version(&self) -> Option<u64> {
        None
    }

    /// What it requires of a cache.
    fn constraints(&self) -> CacheConstraints {
        CacheConstraints::default()
    }
}

/// The defaults of a source that lacks a capability.
struct Unsupported;

impl Columnar for Unsupported {}
impl FileBacked for Unsupported {}
impl BlockStorage for Unsupported {}

/// Each capability's methods, with the fallback for a source that lacks it.
#[allow(missing_docs, reason = "the optional traits document them")]
impl dyn Source + '_ {
    pub fn columnar(&self) -> &dyn Columnar {
        self.capabilities().columnar.unwrap_or(&Unsupported)
    }

    pub fn files(&self) -> &dyn FileBacked {
        self.capabilities().files.unwrap_or(&Unsupported)
    }

    pub fn storage(&self) -> &dyn BlockStorage {
        self.capabilities().storage.unwrap_or(&Unsupported)
    }

    pub fn growth(&self) -> Option<&dyn Growth> {
        self.capabilities().growth
    }

    pub fn blocks(&self) -> Vec<Block> {
        let blocks = self.storage().blocks();
        if blocks.is_empty() { Block::even(self.rows(), self.summary().bytes) } else { blocks }
    }

    pub fn try_key(&self, row: u64) -> Result<String> {
        self.capabilities().keys.map_or_else(|| Ok(self.key(row)), |keys| keys.try_key(row))
    }

    pub fn key_without_fetch(&self, row: u64) -> String {
        self.capabilities().keys.map_or_else(|| self.key(row), |keys| keys.key_without_fetch(row))
    }

    pub fn find(&self, key: &str) -> Result<Option<u64>> {
        match self.capabilities().keys {
            Some(keys) => keys.find(key),
            None => Ok((0..self.rows()).find(|&row| self.key(row) == key)),
        }
    }

    pub fn try_key_hash(&self, row: u64) -> Result<u64, Fault> {
        self.capabilities()
            .keys
            .map_or_else(|| Ok(self.key_hash(row)), |keys| keys.try_key_hash(row))
    }

    pub fn key_hash_without_fetch(&self, row: u64) -> Option<u64> {
        match self.capabilities().keys {
            Some(keys) => keys.key_hash_without_fetch(row),
            None => Some(self.key_hash(row)),
        }
    }

    pub fn key_text_hash(&self, row: u64) -> u64 {
        match self.capabilities().keys {
            Some(keys) => keys.key_text_hash(row),
            None => hash_bytes(self.key(row).as_bytes()),
        }
    }

    pub fn identity(&self) -> Identity {
        let unversioned = || Identity {
            place: self.summary().location.clone(),
            reading: self.rows().to_string(),
            is_versioned: false,
        };
        self.capabilities().cacheable.map_or_else(unversioned, Cacheable::identity)
    }

    pub fn provenance(&self, row: u64) -> Option<Provenance> {
        self.capabilities()
            .cacheable
            .map_or(Some(Provenance::of_row(row)), |own| own.provenance(row))
    }

    pub fn constraints(&self) -> CacheConstraints {
        self.capabilities().cacheable.map(Cacheable::constraints).unwrap_or_default()
    }
}
