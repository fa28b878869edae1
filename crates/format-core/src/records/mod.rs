//! Formats of consecutive records. One pass finds each record's offset, and infers the schema.

pub mod index;
pub mod limits;

use std::io;
use std::iter::zip;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use feedline_core::{Access, Block, Fault, Field, Result, Schema, Value};
use feedline_store::file::stream_fault;
use feedline_store::sharded::{Cursor, Loaded, Shard, cut_into_blocks};
use feedline_store::{Object, index_cache};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::index::{Index, Input, Records};
use crate::compression::{Expansion, Stream, take_exact};
use crate::opening::{Opened, Opening};
use crate::options::ReadOptions;
use crate::schema_scan::has_layout;

/// Part of the name of a text file's cached index. Increase it when the index format changes.
const TEXT_INDEX_VERSION: &str = " v2";

/// A format of consecutive records. Pass `records::open::<Self>` to `Opener::Shards`.
pub trait RecordFormat: Send + Sync + Sized + 'static {
    /// Part of the cached index's key.
    const NAME: &'static str;
    /// Whether the file is decoded to UTF-8, by its BOM or `encoding=`.
    const IS_TEXT: bool;

    /// What the indexing pass learns about a shard, besides its record offsets.
    type Findings: Serialize + DeserializeOwned + Send;

    /// The options that the index depends on. They become part of its cache key, so also change
    /// the result whenever `scan` changes.
    fn settings(_options: &ReadOptions) -> String {
        String::new()
    }

    /// Pushes each record's start to `records`, and then the end of the last one. Offsets count the
    /// bytes of `input.stream()`. For known columns, return a `SchemaScan::of_table`.
    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Self::Findings, Fault>;

    /// Merges the shards' findings, each with its location, into a schema and one parser per shard.
    /// `schema_scan::settle` merges `SchemaScan`s.
    fn settle(
        shards: Vec<(String, Self::Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)>;

    /// Appends one value for each of `fields`, which are only the requested columns, in their order.
    /// `record` includes any bytes up to the next record.
    fn parse(&self, record: &Bytes, fields: &[Field], values: &mut Vec<Value>)
    -> Result<(), Fault>;
}

struct RecordFile<F> {
    object: Arc<Object>,
    records: Records,
    format: F,
    fields: Arc<[Field]>,
    expansion: Expansion,
}

pub fn open<F: RecordFormat>(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let options = opening.options;
    let expansion = options.expansion();
    let version = if F::IS_TEXT { TEXT_INDEX_VERSION } else { "" };
    let settings = F::settings(options);
    let kind = format!("{}{version} {:?} {expansion:?} {settings}", F::NAME, options.encoding);
    let long_window = Mutex::new(());
    let build =
        |object: &Arc<Object>| Index::build::<F>(object, objects.len(), options, &long_window);
    let indexes =
        index_cache::indexes(objects, &kind, &options.progress, &mut opening.notes, build);
    let mut files = Vec::new();
    let mut findings = Vec::new();
    for (object, Index { mut records, findings: found }) in opening.sound(objects, indexes)? {
        records.finish(&object.name, &mut opening.notes, &mut opening.problems);
        findings.push((object.place(), found));
        files.push((object, records));
    }
    let (schema, formats) = F::settle(findings, opening)?;
    let fields: Arc<[Field]> = schema.fields.clone().into();
    let shards = files.into_iter().zip(formats).map(|((object, records), format)| {
        Box::new(RecordFile { object, records, format, fields: fields.clone(), expansion })
            as Box<dyn Shard>
    });
    Ok((schema, shards.collect()))
}

impl<F> RecordFile<F> {
    fn bytes_of(&self, rows: Range<u64>) -> Range<u64> {
        self.records.starts[rows.start as usize]..self.records.starts[rows.end as usize]
    }
}

impl<F: RecordFormat> Shard for RecordFile<F> {
    fn object(&self) -> Option<&Object> {
        Some(&self.object)
    }

    fn locate(&self, row: u64) -> String {
        format!("{} of {}", self.records.describe(row), self.object.place())
    }

    fn rows(&self) -> u64 {
        self.records.starts.len() as u64 - 1
    }

    fn access(&self) -> Access {
        match (self.records.packing.is_plain(), self.object.is_remote()) {
            (false, _) => Access::Blocks,
            (true, true) => Access::Ranges,
            (true, false) => Access::Direct,
        }
    }

    fn blocks(&self) -> Vec<Block> {
        let is_sequential = !self.records.packing.is_plain();
        cut_into_blocks(self.rows(), is_sequential, |row| self.records.starts[row as usize])
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        let bytes = self.bytes_of(rows);
        Some(bytes.end - bytes.start)
    }

    fn key(&self, row: u64) -> Option<&[u8]> {
        self.records.keys.get(row as usize)
    }

    fn load(&self, rows: Range<u64>, cursor: &mut Cursor) -> Result<Loaded, Fault> {
        let is_last = rows.end == self.rows();
        let bytes = self.bytes_of(rows);
        let codec = &self.records.packing;
        if codec.is_plain() {
            return self.object.read(bytes).map(Loaded::Bytes);
        }
        let resumed = cursor.take().and_then(|cursor| cursor.downcast::<(u64, Stream)>().ok());
        let (at, mut stream) = match resumed {
            Some(resumed) => *resumed,
            None => (0, codec.open(&self.object, self.expansion, &Default::default())?),
        };
        let loaded = take_exact(&mut stream, bytes.start - at, bytes.end - bytes.start)?;
        if is_last {
            // The stream's checksum is at its end.
            io::copy(&mut stream, &mut io::sink()).map_err(stream_fault)?;
        }
        *cursor = Some(Box::new((bytes.end, stream)));
        Ok(Loaded::Bytes(loaded.into()))
    }

    fn parse(
        &self,
        bytes: &Bytes,
        first: u64,
        row: u64,
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let offset = |row| {
            (self.records.starts[row as usize] - self.records.starts[first as usize]) as usize
        };
        let start = values.len();
        self.format.parse(&bytes.slice(offset(row)..offset(row + 1)), &self.fields, values)?;
        zip(&*self.fields, &values[start..]).try_for_each(|(field, value)| conform(field, value))
    }
}

/// Checks a value against the schema. Batches rely on it, but bad records were left out of it.
fn conform(field: &Field, value: &Value) -> Result<(), Fault> {
    let fits = match (value, field.dtype.zip(field.shape.as_ref())) {
        (Value::Null, _) => field.nullable,
        (Value::Array(array), Some((dtype, shape))) => has_layout(array, dtype, shape),
        (_, numbers) => numbers.is_none(),
    };
    if fits {
        return Ok(());
    }
    let name = &field.name;
    let expected = field.type_name();
    Err(Fault::bad_data(format!("its {name:?} is not {expected}, as in the other records")))
}
