//! What a cache must know of a source: which data it is, and which version of each record.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Fault, SharedBytes};

/// Which data a source reads. It stays the same when files are added, changed or deleted.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// The location of the data, without any secret.
    pub place: String,
    /// Everything else that the values depend on, besides the schema, in any format.
    pub reading: String,
    /// Whether a record's stamp shows every change of it.
    pub is_versioned: bool,
}

/// What the caches and transforms inside a source, such as a zip, require of a cache after it.
#[derive(Clone, Debug, Default)]
pub struct CacheConstraints {
    /// The age at which a sample must be loaded again.
    pub ttl: Option<Duration>,
    /// Why it must not be cached at all.
    pub objection: Option<&'static str>,
}

/// The identity and version of one record or file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    /// A hash of its identity.
    pub id: u64,
    /// A hash of its version.
    pub stamp: u64,
    /// A hash of the columns that come from the listing, and may change with other files.
    pub listed: u64,
}

impl Provenance {
    /// For a record that is known by its row number alone.
    pub fn of_row(row: u64) -> Self {
        Self { id: row, ..Self::default() }
    }
}

/// Fetches a range of a file from its store.
pub type Fetch<'a> = &'a dyn Fn(Range<u64>) -> Result<SharedBytes, Fault>;

/// Caches the bytes of remote files.
pub trait ByteCache: Send + Sync {
    /// Fills `into` from `start` on, from a file of `size` bytes. What is not cached comes from
    /// `fetch`.
    fn read(
        &self,
        file: Provenance,
        size: u64,
        start: u64,
        into: &mut [u8],
        fetch: Fetch<'_>,
    ) -> Result<(), Fault>;
}
