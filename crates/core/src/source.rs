//! The contract between the engine and the places that samples come from.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Weak;

use crate::seed::{combine, hash_bytes};
use crate::{
    Access, ArrayView, Block, ByteCache, Error, Fault, Gathered, Growth, Hold, Identity, Name,
    Provenance, Result, Schema, Shards, Spares, Terms, Traffic, Value,
};

/// Rows that can be read in any order, from any thread.
///
/// The number of rows, their keys and their order never change once the source is open.
pub trait Source: Send + Sync {
    /// The number of rows.
    fn rows(&self) -> u64;

    /// The fields of every row.
    fn schema(&self) -> &Schema;

    /// A name for the row that survives moving the data.
    fn key(&self, row: u64) -> String;

    /// The same, unless the key would have to be fetched and cannot be.
    fn checked_key(&self, row: u64) -> Result<String> {
        Ok(self.key(row))
    }

    /// The same, or another name for the row if its key would have to be asked of a server.
    fn key_at_hand(&self, row: u64) -> String {
        self.key(row)
    }

    /// The first row that has `key`.
    fn find(&self, key: &str) -> Result<Option<u64>> {
        Ok((0..self.rows()).find(|&row| self.key(row) == key))
    }

    /// Fails unless the hashes of keys are right for every row from now on.
    fn fetch_key_hashes(&self) -> Result<()> {
        Ok(())
    }

    /// A hash that depends on the key alone, and is quick enough to seed each sample.
    fn key_hash(&self, row: u64) -> u64 {
        self.key_text_hash(row)
    }

    /// The hash of the key's text, which is alike in every kind of source, as `key_hash` is not.
    fn key_text_hash(&self, row: u64) -> u64 {
        hash_bytes(self.key(row).as_bytes())
    }

    /// How many splits by these keys the rows have come through already.
    fn splits(&self) -> u64 {
        0
    }

    /// `key_hash`, unless it would have to be fetched and cannot be.
    fn checked_key_hash(&self, row: u64) -> Result<u64, Fault> {
        Ok(self.key_hash(row))
    }

    /// The same, unless it would have to be asked of a server. It may be called under a lock.
    fn key_hash_at_hand(&self, row: u64) -> Option<u64> {
        Some(self.key_hash(row))
    }

    /// Where to find the row, for error messages.
    fn location(&self, row: u64) -> String;

    /// The bytes of the row's data, if rows differ in that and it is known without reading.
    fn size(&self, _row: u64) -> Option<u64> {
        None
    }

    /// Appends the row's values to `values`, in the schema's order.
    fn read(&self, row: u64, values: &mut Vec<Value>, spares: &mut Spares) -> Result<(), Fault>;

    /// Whether `field` alone holds files, and `read_paths` can give their paths instead.
    #[doc(hidden)]
    fn has_paths(&self, _field: usize) -> bool {
        false
    }

    /// Appends the row's values, with a path for `ReadFile` in place of its file's bytes.
    #[doc(hidden)]
    fn read_paths(&self, _row: u64, _values: &mut Vec<Value>) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no paths"))
    }

    /// All rows of a field as one array, if they lie in memory that way.
    fn column(&self, _field: usize) -> Option<ArrayView<'_>> {
        None
    }

    /// The row's tokens, if it is nothing else, and any part of them is quick to read.
    fn token_count(&self, _row: u64) -> Option<u64> {
        None
    }

    /// Fills `output` with those, from `start` on.
    fn copy_tokens(&self, _row: u64, _start: u64, _output: &mut [i64]) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no tokens"))
    }

    /// What it takes to read one row by itself.
    fn access(&self) -> Access {
        Access::Direct
    }

    /// Whether the rows come from a server.
    fn is_remote(&self) -> bool {
        false
    }

    /// All rows, in the groups that are cheap to read.
    fn blocks(&self) -> Vec<Block> {
        Block::even(self.rows(), self.summary().bytes)
    }

    /// Starts to load `rows`, which rise, without waiting. They stay while `holds` do.
    fn hold(&self, _rows: &[Range<u64>], _holds: &mut Vec<Hold>) {}

    /// Whether `hint` is of use.
    fn takes_hints(&self) -> bool {
        false
    }

    /// Has the system start to read the row's local file, and says whether it had to.
    fn hint(&self, _row: u64) -> bool {
        false
    }

    /// The file on this machine that the row is read from, if there is one.
    fn local_file(&self, _row: u64) -> Option<PathBuf> {
        None
    }

    /// Whether `gather` is of use.
    fn is_tabular(&self) -> bool {
        false
    }

    /// Adds where each of `rows` lies.
    fn gather(&self, _rows: &[u64], _into: &mut Gathered) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no tables"))
    }

    /// What it has asked of its storage so far.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Its shards, or those of each source that it is made from.
    fn shards(&self) -> Vec<&dyn Shards> {
        Vec::new()
    }

    /// The folder or URL of the file that has `row`, where its relative paths may start.
    #[doc(hidden)]
    fn table_folder(&self, _row: u64) -> Option<&str> {
        None
    }

    /// The number of the row's shard among the first of those, if it lies in just one.
    fn shard_of(&self, _row: u64) -> Option<usize> {
        None
    }

    /// What has happened to its storage since the last call, and is worth a warning.
    fn take_notices(&self) -> Vec<String> {
        Vec::new()
    }

    /// The way to its other versions, if it grows.
    fn growth(&self) -> Option<&dyn Growth> {
        None
    }

    /// Which data it is, for caches.
    fn identity(&self) -> Identity {
        Identity {
            place: self.summary().location.clone(),
            reading: self.rows().to_string(),
            is_versioned: false,
        }
    }

    /// What it asks of a cache.
    fn terms(&self) -> Terms {
        Terms::default()
    }

    /// Which record the row is, and which version. `None` keeps it out of caches.
    fn provenance(&self, row: u64) -> Option<Provenance> {
        Some(Provenance { id: row, ..Provenance::default() })
    }

    /// A hash of all rows' provenance, if there is a quicker way to it than asking for each.
    fn version(&self) -> Option<u64> {
        None
    }

    /// Whether its rows lie in remote files, whose bytes a cache can keep as they are.
    fn has_remote_files(&self) -> bool {
        false
    }

    /// Has the bytes of those files go through `cache`, for as long as that lives.
    fn keep_bytes_in(&self, _cache: Option<Weak<dyn ByteCache>>) {}

    /// Hashes of the keys and sizes; never of the root or of times.
    fn fingerprint(&self) -> Fingerprint;

    /// What the source is, for people.
    fn summary(&self) -> &Summary;
}

/// What makes two datasets the same for resuming, in parts so that a difference can be named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// A hash of the keys, in order.
    pub keys: u64,
    /// A hash of the records' sizes, in order.
    pub sizes: u64,
    /// A hash of the selections made from them.
    pub selection: u64,
}

impl Fingerprint {
    /// The fingerprint of these rows followed by `next`.
    pub fn then(self, next: Self) -> Self {
        Self {
            keys: combine(self.keys, next.keys),
            sizes: combine(self.sizes, next.sizes),
            selection: combine(self.selection, next.selection),
        }
    }
}

/// What a source is, for people.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The format's name, as `open` takes it.
    pub format: &'static str,
    /// Where the data lies.
    pub location: String,
    /// The size of the records.
    pub bytes: u64,
    /// The size of each shard. For a packed dataset it is that before compression, and under a
    /// hash that of each partition.
    pub shard_sizes: Vec<u64>,
    /// The revision of a packed dataset.
    pub revision: Option<u64>,
    /// What a packed dataset is partitioned by.
    pub partitioning: Option<String>,
    /// What was passed over or looks odd.
    pub notes: Vec<String>,
    /// Rows that are known to be bad without reading them.
    pub problems: Vec<String>,
    /// Whether its rows come from a query, be it through other sources.
    #[doc(hidden)]
    pub has_query: bool,
    /// For packed sequences, whether a label is the next token.
    #[doc(hidden)]
    pub shift_labels: Option<bool>,
    /// The fields that were tokenised inside the source, each with its tokenizer's pad id.
    #[doc(hidden)]
    pub pad_ids: Vec<(Name, u32)>,
}

impl Error {
    /// The refusal of a source that makes labels from tokens, and was not told which kind.
    #[doc(hidden)]
    pub fn shift_labels_required() -> Self {
        Error::Argument(
            "shift_labels is required, because the wrong choice trains without any error. Pass \
             shift_labels=False if the model shifts the labels itself, as model(**batch) and the \
             Trainer of transformers do. Pass shift_labels=True if your loss compares each \
             position's logits with the label at that position, as nanoGPT and Megatron do; each \
             label is then the next token. On the command line, the flag is --shift-labels"
                .into(),
        )
    }
}

impl Summary {
    #[doc(hidden)]
    pub fn new(format: &'static str, location: String, bytes: u64) -> Self {
        Self { format, location, bytes, ..Self::default() }
    }
}
