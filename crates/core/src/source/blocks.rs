//! How a source's rows are laid out in storage, and reading many of them at once.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ArrayView, Fault, Sink, Value};

/// The cost of reading one row by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Only the row is read: it is in memory or in a local file.
    #[default]
    Direct,
    /// One request for each row.
    Objects,
    /// One request, which could also fetch neighbouring rows.
    Ranges,
    /// Its whole block must be fetched and decoded.
    Blocks,
}

/// Consecutive rows that are cheap to read together.
///
/// Saved states point into these, so their rows must depend on the data alone: not on its store,
/// nor on the columns that are requested.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// How many rows. It is never 0.
    pub rows: u64,
    /// The memory that they take when loaded.
    pub bytes: u64,
    /// Whether it is only cheap after the block before it, as in a compressed stream.
    pub continues: bool,
}

impl Block {
    /// The size of a block where a source is free to choose.
    pub const BYTES: u64 = 1 << 20;

    /// `rows` rows of `bytes` in all, cut into even blocks.
    pub fn even(rows: u64, bytes: u64) -> Vec<Block> {
        let count = bytes.div_ceil(Self::BYTES).max(rows.div_ceil(64).min(1024)).min(rows);
        let end = |block: u64| (u128::from(block) * u128::from(rows) / u128::from(count)) as u64;
        let block =
            |at| Block { rows: end(at + 1) - end(at), bytes: bytes / count, continues: false };
        (0..count).map(block).collect()
    }
}

/// Keeps some rows loaded, or loading, until it is dropped.
pub struct BlockPin {
    /// The rows. Pins of the same rows share it.
    pub unit: Arc<dyn Any + Send + Sync>,
    /// The memory that they take.
    pub bytes: u64,
}

/// Rows in memory, by column.
pub trait Table: Send + Sync {
    /// All rows of a field as one array, if they are stored that way.
    fn column(&self, field: usize) -> Option<ArrayView<'_>>;

    /// One field of one row.
    fn value(&self, field: usize, row: usize) -> Result<Value, Fault>;

    /// Writes that value into `output` if it is an array that must be computed. Returns whether it
    /// did.
    fn write(&self, _field: usize, _row: usize, _output: &mut dyn Sink) -> Result<bool, Fault> {
        Ok(false)
    }

    /// Appends all `fields` fields of one row.
    fn row(&self, fields: usize, row: usize, values: &mut Vec<Value>) -> Result<(), Fault> {
        (0..fields).try_for_each(|field| self.value(field, row).map(|value| values.push(value)))
    }

    /// Fails if the values that were read from it may be corrupt.
    fn verify(&self) -> Result<(), Fault> {
        Ok(())
    }
}

/// Where some rows are in memory.
#[derive(Default)]
pub struct Gathered {
    /// The tables that hold them.
    pub tables: Vec<Arc<dyn Table>>,
    /// For each row, the number of its table and its row in that.
    pub places: Vec<(usize, usize)>,
}

/// Counters of a source's requests and loads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Requests to a server, retries and hedges included.
    pub requests: u64,
    /// The bytes received.
    pub bytes: u64,
    /// Requests that repeated or resumed a failed one.
    pub retries: u64,
    /// Hedged requests, which duplicated a slow one.
    pub hedges: u64,
    /// Reads that failed on one mirror and succeeded on another.
    pub failovers: u64,
    /// Blocks and ranges that were loaded.
    pub loads: u64,
    /// The loads that were not prefetched.
    pub unplanned_loads: u64,
    /// The total time of the loads.
    pub load_nanoseconds: u64,
    /// The rows that they loaded.
    pub loaded_rows: u64,
}

impl Traffic {
    /// Combines each counter with that of `other`.
    pub fn merged(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            requests: how(self.requests, other.requests),
            bytes: how(self.bytes, other.bytes),
            retries: how(self.retries, other.retries),
            hedges: how(self.hedges, other.hedges),
            failovers: how(self.failovers, other.failovers),
            loads: how(self.loads, other.loads),
            unplanned_loads: how(self.unplanned_loads, other.unplanned_loads),
            load_nanoseconds: how(self.load_nanoseconds, other.load_nanoseconds),
            loaded_rows: how(self.loaded_rows, other.loaded_rows),
        }
    }
}
