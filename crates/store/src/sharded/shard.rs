//! The `Shard` trait, through which a format describes and loads one of its files.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Buffer, Fault, Fingerprint, Provenance, Table, Value,
};
use serde::{Deserialize, Serialize};

use crate::{Address, Object};

/// Fewer bytes are quicker to copy than to share.
const MIN_SHARED_BYTES: usize = 4 << 10;

/// The state that one load leaves for the next of its run, such as a decoder.
pub type Cursor = Option<Box<dyn Any + Send>>;

/// Some rows in memory.
#[derive(Clone)]
pub enum Loaded {
    /// As they are stored, for [`Shard::parse`].
    Bytes(Bytes),
    Table(Arc<dyn Table>),
}

pub trait Shard: Send + Sync {
    /// The file, if the shard is one. The following methods derive their defaults from it.
    fn object(&self) -> Option<&Object> {
        None
    }

    /// Its path from the dataset's root.
    fn name(&self) -> &str {
        self.object().map_or("", |object| &object.name)
    }

    fn size(&self) -> u64 {
        self.object().map_or(0, |object| object.size)
    }

    fn is_remote(&self) -> bool {
        self.object().is_some_and(Object::is_remote)
    }

    /// Whether it consists of remote files, whose bytes a cache can keep.
    fn has_remote_files(&self) -> bool {
        self.object().is_some_and(Object::is_remote)
    }

    /// Where to find `row`, for error messages.
    fn locate(&self, row: u64) -> String {
        format!("row {row} of {}", self.object().map(Object::place).unwrap_or_default())
    }

    fn fingerprint(&self) -> Fingerprint {
        let keys = combine(hash_bytes(self.name().as_bytes()), self.rows());
        Fingerprint { keys, sizes: self.size(), selection: 0 }
    }

    /// Whether `provenance` shows every change of a row.
    fn is_versioned(&self) -> bool {
        self.object().is_some_and(|object| object.version().is_some())
    }

    /// `None` if its file is known to have changed, which reading it will report.
    fn provenance(&self, row: u64) -> Option<Provenance> {
        let (id, stamp) = match (self.object(), self.key(row)) {
            (Some(object), _) if !object.is_remote() && object.open().is_err() => return None,
            (Some(object), _) => (combine(object.provenance().id, row), object.provenance().stamp),
            (None, Some(key)) => (hash_bytes(key), 0),
            (None, None) => (row, combine(self.fingerprint().keys, self.fingerprint().sizes)),
        };
        Some(Provenance { id, stamp, listed: 0 })
    }

    fn rows(&self) -> u64;

    fn access(&self) -> Access;

    fn blocks(&self) -> Vec<Block>;

    /// The bytes of `rows`. It must be known unless only whole blocks can be loaded.
    fn span(&self, _rows: Range<u64>) -> Option<u64> {
        None
    }

    /// The row's key, if the format stores keys.
    fn key(&self, _row: u64) -> Option<&[u8]> {
        None
    }

    /// The file that loading `row` reads whole, if each row has its own.
    fn own_file(&self, _row: u64) -> Option<Address> {
        None
    }

    /// Whether only `field` contains files, and `read_paths` can return their paths instead.
    fn has_paths(&self, _field: usize) -> bool {
        false
    }

    /// Appends the row's values, with a path for `ReadFile` in place of its file's bytes.
    fn read_paths(&self, _row: u64, _values: &mut Vec<Value>) -> Result<(), Fault> {
        Err(Fault::fatal("the source has no paths"))
    }

    /// A file that `row` is read from.
    fn file_of(&self, row: u64) -> Option<Address> {
        self.own_file(row).or_else(|| Some(self.object()?.address.clone()))
    }

    /// Loads `rows`. A `cursor` is from the same run, and has not passed them.
    fn load(&self, rows: Range<u64>, cursor: &mut Cursor) -> Result<Loaded, Fault>;

    /// Appends the values of `row`, from `bytes` that were loaded from row `first` on.
    fn parse(&self, _: &Bytes, _first: u64, _row: u64, _: &mut Vec<Value>) -> Result<(), Fault> {
        unreachable!("this shard loads tables")
    }

    /// Whether it is resident, or loads tables of many rows.
    fn is_tabular(&self) -> bool {
        false
    }

    /// All rows, if they need no loading.
    fn resident(&self) -> Option<Arc<dyn Table>> {
        None
    }

    /// As [`feedline_core::Columnar::token_count`].
    fn token_count(&self, _row: u64) -> Option<u64> {
        None
    }

    fn copy_tokens(&self, _row: u64, _start: u64, _output: &mut [i64]) -> Result<(), Fault> {
        unreachable!("this shard counts no tokens")
    }

    /// All rows of a field, if the index has them.
    fn column(&self, _field: usize) -> Option<ArrayView<'_>> {
        None
    }
}

/// The sum of `counts` up to and including each.
pub fn running_sums(counts: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    counts.scan(0, |sum, count| {
        *sum += count;
        Some(*sum)
    })
}

/// Divides `rows` rows into blocks of about [`Block::BYTES`]. `end_of` returns the bytes before a
/// row.
pub fn cut_into_blocks(rows: u64, continues: bool, end_of: impl Fn(u64) -> u64) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut first = 0;
    while first < rows {
        let mut low = first + 1;
        let mut high = rows;
        while low < high {
            let middle = low.midpoint(high);
            if end_of(middle) - end_of(first) < Block::BYTES {
                low = middle + 1
            } else {
                high = middle
            }
        }
        let bytes = end_of(low) - end_of(first);
        blocks.push(Block { rows: low - first, bytes, continues: continues && first > 0 });
        first = low;
    }
    blocks
}

/// `part` as a value. Unless it is small, `share` provides it without a copy.
pub fn bytes_value<T: AsRef<[u8]> + Send + Sync + 'static>(
    part: &[u8],
    share: impl FnOnce() -> T,
) -> Result<Value, Fault> {
    if part.len() < MIN_SHARED_BYTES {
        return Ok(Value::Bytes(Buffer::copy_of(part)?));
    }
    Ok(Value::Bytes(Buffer::sharing(Arc::new(share()))))
}

/// Many short strings, with four bytes of overhead each.
#[derive(Default, Serialize, Deserialize)]
pub struct Texts {
    bytes: Vec<u8>,
    /// The low bits of each one's end, and the number of each one at which they wrap around.
    ends: Vec<u32>,
    wraps: Vec<usize>,
}

impl Texts {
    pub fn push(&mut self, text: &[u8]) {
        self.bytes.extend_from_slice(text);
        if self.bytes.len() >> 32 > self.wraps.len() {
            self.wraps.push(self.ends.len());
        }
        self.ends.push(self.bytes.len() as u32);
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, at: usize) -> Option<&[u8]> {
        let end = |at: usize| {
            let high = self.wraps.partition_point(|&wrap| wrap <= at);
            Some(high << 32 | *self.ends.get(at)? as usize)
        };
        Some(&self.bytes[at.checked_sub(1).map_or(Some(0), end)?..end(at)?])
    }

    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.ends.shrink_to_fit();
    }
}
