//! Synthetic files for benchmarking a store, and a source that reads them without the page cache.

mod uncached;
mod write;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::{Access, Block, Fault, Field, Kind, Result, Schema, Source, Summary, Value};
use feedline_format_core::tfrecord_framing::tfrecord_data;
use feedline_store::sharded::{Cursor, Loaded, Shard, Sharded, bytes_value, cut_into_blocks};
use feedline_store::{Object, Stores};

pub use self::uncached::Uncached;
pub use self::write::{Container, MadeFile};

/// A file of equally long records.
struct Records {
    object: Object,
    file: MadeFile,
    reader: Arc<Uncached>,
}

/// The records of `files` as they are stored, in the field `record`.
pub fn source(
    files: &[(MadeFile, Object)],
    reader: &Arc<Uncached>,
    stores: &Stores,
) -> Result<Arc<dyn Source>> {
    let shard = |(file, object): &(MadeFile, Object)| -> Box<dyn Shard> {
        Box::new(Records { object: object.clone(), file: file.clone(), reader: reader.clone() })
    };
    let shards = files.iter().map(shard).collect();
    let schema = Schema::new(vec![Field::new("record", Kind::Bytes)]);
    let summary = Summary::new("synthetic", "synthetic records".into(), 0);
    let identity = (summary.location.clone(), String::new());
    Ok(Arc::new(Sharded::new(shards, None, schema, summary, identity, stores)?))
}

impl Records {
    fn offset(&self, row: u64) -> u64 {
        row * (self.object.size / self.file.records)
    }
}

impl Shard for Records {
    fn object(&self) -> Option<&Object> {
        Some(&self.object)
    }

    fn rows(&self) -> u64 {
        self.file.records
    }

    fn access(&self) -> Access {
        if self.file.records == 1 { Access::Direct } else { Access::Blocks }
    }

    fn blocks(&self) -> Vec<Block> {
        cut_into_blocks(self.rows(), false, |row| self.offset(row))
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        Some(self.offset(rows.end - rows.start))
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let range = self.offset(rows.start)..self.offset(rows.end);
        self.reader.read(&self.object, range).map(Loaded::Bytes)
    }

    fn parse(
        &self,
        bytes: &Bytes,
        first: u64,
        row: u64,
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let record =
            bytes.slice(self.offset(row - first) as usize..self.offset(row + 1 - first) as usize);
        if self.file.container == Container::TfRecord {
            tfrecord_data(&record)?;
        }
        values.push(bytes_value(&record, || record.clone())?);
        Ok(())
    }
}
