//! The interface between the engine and the places that samples come from.
//!
//! A [`Source`] needs five methods. What else it can do, it offers through [`Capabilities`].

mod blocks;
mod capabilities;
mod growth;
mod provenance;
mod shards;

pub use self::blocks::{Access, Block, BlockPin, Gathered, Table, Traffic};
pub use self::capabilities::{
    BlockStorage, Cacheable, Capabilities, Columnar, FileBacked, KeyIndex,
};
pub use self::growth::Growth;
pub use self::provenance::{ByteCache, CacheConstraints, Fetch, Identity, Provenance};
pub use self::shards::{LoadLimit, Shards};
use crate::seed::{combine, hash_bytes};
use crate::{Error, Fault, Name, Result, Schema, Scratch, Value};

/// Rows that can be read in any order, from any thread.
///
/// The number of rows, their keys and their order never change once the source is open.
pub trait Source: Send + Sync {
    /// The number of rows.
    fn rows(&self) -> u64;

    /// The fields of every row.
    fn schema(&self) -> &Schema;

    /// A name for the row that survives moving the data. It seeds the row's random parameters.
    fn key(&self, row: u64) -> String;

    /// Appends the row's values to `values`, in the schema's order.
    fn read(&self, row: u64, values: &mut Vec<Value>, scratch: &mut Scratch) -> Result<(), Fault>;

    /// Hashes of the keys and sizes, by which a checkpoint recognises the data. They never depend on
    /// the root folder or on modification times.
    ///
    /// The default visits every row, so override it for a large source.
    fn fingerprint(&self) -> Fingerprint {
        let rows = 0..self.rows();
        Fingerprint {
            keys: rows.clone().map(|row| self.key_hash(row)).fold(0, combine),
            sizes: rows.filter_map(|row| self.size(row)).fold(0, combine),
            selection: 0,
        }
    }

    /// A description for messages and reports.
    fn summary(&self) -> &Summary;

    /// A hash that depends on the key alone. Override it if building the key is slow.
    fn key_hash(&self, row: u64) -> u64 {
        hash_bytes(self.key(row).as_bytes())
    }

    /// Where to find the row, for error messages.
    fn location(&self, row: u64) -> String {
        format!("{} in {}", self.key(row), self.summary().location)
    }

    /// The bytes of the row's data, if rows differ in size and it is known without reading.
    fn size(&self, _row: u64) -> Option<u64> {
        None
    }

    /// The optional traits that it implements.
    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities::default()
    }
}

/// Identifies a dataset for resuming. It has several parts so that an error can say what differs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// A hash of the keys, in order.
    pub keys: u64,
    /// A hash of the records' sizes, in order.
    pub sizes: u64,
    /// A hash of the selections, splits and mixes that were applied.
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

/// A description of a source, for messages and reports.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The format's name, as `open` takes it.
    pub format: &'static str,
    /// The path or URL of the data.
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
    /// What was skipped or looks odd.
    pub notes: Vec<String>,
    /// Rows that are known to be bad without reading them.
    pub problems: Vec<String>,
    /// Whether its rows come from a query, directly or through other sources.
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
    /// The error for a source that builds labels from tokens, if `shift_labels` is missing.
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
    /// A summary of `bytes` bytes of records at `location`, in the named `format`.
    pub fn new(format: &'static str, location: String, bytes: u64) -> Self {
        Self { format, location, bytes, ..Self::default() }
    }
}
