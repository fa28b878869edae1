//! The options that a packed dataset is written with: shard format, compression and partitioning.

use std::fmt;
use std::str::FromStr;

use feedline_core::{Error, Result, ensure};
use feedline_formats::Format;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The format of the shards that `pack` writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ShardFormat {
    /// WebDataset.
    #[default]
    #[serde(alias = "webdataset")]
    Tar,
    /// Parquet.
    Parquet,
    /// Arrow IPC files.
    Arrow,
    /// TFRecord files of Examples.
    TfRecord,
}

/// How shards are compressed. Each format allows the codecs that its other readers support.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compression {
    /// For tar, Parquet and TFRecord.
    Gzip,
    /// For tar, Parquet and Arrow.
    Zstd,
    /// For Parquet and Arrow.
    Lz4,
    /// For Parquet.
    Snappy,
}

/// How samples are assigned to shards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Partitioning {
    /// In order, so that all shards get the same number of bytes.
    #[default]
    Size,
    /// A consistent hash of a field, or of the key.
    Hash(Option<String>),
    /// The range that a field's value lies in.
    Range(String),
    /// A table of a field's values.
    Directory(String),
}

impl ShardFormat {
    pub(crate) fn is_tabular(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }

    /// The format that reads one of its shards as a plain file.
    #[doc(hidden)]
    pub fn as_read(self) -> Format {
        match self {
            Self::Tar => Format::WebDataset,
            Self::Parquet => Format::Parquet,
            Self::Arrow => Format::Arrow,
            Self::TfRecord => Format::TfRecord,
        }
    }

    /// The name that `from_str` parses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::Parquet => "parquet",
            Self::Arrow => "arrow",
            Self::TfRecord => "tfrecord",
        }
    }

    /// Fails if this format does not support `compression`.
    pub fn check(self, compression: Option<Compression>) -> Result<()> {
        use Compression::{Gzip, Lz4, Snappy, Zstd};
        let known: &[Compression] = match self {
            Self::Tar => &[Gzip, Zstd],
            Self::Parquet => &[Gzip, Zstd, Lz4, Snappy],
            Self::Arrow => &[Zstd, Lz4],
            Self::TfRecord => &[Gzip],
        };
        ensure(compression.is_none_or(|given| known.contains(&given)), || {
            let subject = format!("the compression of {} shards", self.name());
            format!("{subject} must be one of {}, not {}", json!(known), json!(compression))
        })
    }

    pub(super) fn ending(self, compression: Option<Compression>) -> String {
        let outer = match compression.filter(|_| !self.is_tabular()) {
            Some(Compression::Gzip) => ".gz",
            Some(_) => ".zst",
            None => "",
        };
        format!(".{}{outer}", self.name())
    }
}

fn by_name<T: serde::de::DeserializeOwned>(name: &str, option: &str, known: &str) -> Result<T> {
    serde_json::from_value(name.into())
        .map_err(|_| Error::Argument(format!("{option} must be {known}, not {name:?}")))
}

impl FromStr for ShardFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        by_name(name, "format", "tar, parquet, arrow or tfrecord")
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        by_name(name, "compression", "gzip, zstd, lz4 or snappy")
    }
}

impl Partitioning {
    /// The field that it partitions by.
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Size => None,
            Self::Hash(field) => field.as_deref(),
            Self::Range(field) | Self::Directory(field) => Some(field),
        }
    }
}

impl FromStr for Partitioning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let forms = "size, hash, hash:FIELD, range:FIELD or directory:FIELD";
        Ok(match text.split_once(':').filter(|(_, field)| !field.is_empty()) {
            None if text == "size" => Self::Size,
            None if text == "hash" => Self::Hash(None),
            Some(("hash", field)) => Self::Hash(Some(field.into())),
            Some(("range", field)) => Self::Range(field.into()),
            Some(("directory", field)) => Self::Directory(field.into()),
            _ => return Err(Error::Argument(format!("by must be {forms}, not {text:?}"))),
        })
    }
}

impl fmt::Display for Partitioning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Size => "size",
            Self::Hash(_) => "hash",
            Self::Range(_) => "range",
            Self::Directory(_) => "directory",
        })?;
        self.field().map_or(Ok(()), |field| write!(f, ":{field}"))
    }
}

impl From<Partitioning> for String {
    fn from(by: Partitioning) -> Self {
        by.to_string()
    }
}

impl TryFrom<String> for Partitioning {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// The partition of `hash` among `count`: Lamping and Veach's jump consistent hash. With one more
/// partition, a sample either stays or goes to the new one.
pub fn partition_of(hash: u64, count: u64) -> u64 {
    let mut state = hash;
    let mut partition = 0;
    let mut next = 0;
    while next < count {
        partition = next;
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        next = ((partition + 1) << 31) / ((state >> 33) + 1);
    }
    partition
}
