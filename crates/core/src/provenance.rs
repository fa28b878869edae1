//! What a cache must know of a source: which data it is, and which version of each record.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Fault, SharedBytes};

/// Which data a source reads. It stays the same when files are added, changed or deleted.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Where the data lies, without any secret.
    pub place: String,
    /// All else that the values depend on, beside the schema, in any words.
    pub reading: String,
    /// Whether a record's stamp shows every change of it.
    pub is_versioned: bool,
}

/// What the caches within a source's parts, or their steps, ask of a cache after it.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// The age at which a sample must be made again.
    pub ttl: Option<Duration>,
    /// Why it must not be cached at all.
    pub objection: Option<&'static str>,
}

/// Where one record, or one file, comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    /// A hash of which it is.
    pub id: u64,
    /// A hash of its version.
    pub stamp: u64,
    /// A hash of the columns that come from the listing, and may change with other files.
    pub listed: u64,
}

/// Gets a range of a file from its store.
pub type Fetch<'a> = &'a dyn Fn(Range<u64>) -> Result<SharedBytes, Fault>;

/// Keeps the bytes of remote files.
pub trait ByteCache: Send + Sync {
    /// Fills `into` from `start` on, of a file of `size` bytes. What is not kept comes from `fetch`.
    fn read(
        &self,
        file: Provenance,
        size: u64,
        start: u64,
        into: &mut [u8],
        fetch: Fetch<'_>,
    ) -> Result<(), Fault>;
}
