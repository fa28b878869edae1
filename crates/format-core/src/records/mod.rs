//! Formats whose records lie one after another. One pass finds where each starts, and what all hold.

pub mod index;
pub mod limits;

use std::io;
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

/// Part of the name of a text file's cached index. Raise it when their layout or meaning changes.
const TEXT_INDEX_VERSION: &str = " v2";

pub trait RecordFormat: Send + Sync + Sized + 'static {
    const NAME: &'static str;
    const IS_TEXT: bool;

    /// What the pass learns of a shard, beside where its records are.
    type Findings: Serialize + DeserializeOwned + Send;

    /// The options that the pass depends on, in any words.
    fn settings(_options: &ReadOptions) -> String {
        String::new()
    }

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Self::Findings, Fault>;

    /// The schema of all shards, which come with their places, and a parser for each.
    fn settle(
        shards: Vec<(String, Self::Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)>;

    /// Appends the values of `fields`. What lies between this record and the next comes with it.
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
    let expansion = opening.expansion();
    let version = if F::IS_TEXT { TEXT_INDEX_VERSION } else { "" };
    let kind = format!(
        "{}{version} {:?} {expansion:?} {}",
        F::NAME,
        options.encoding,
        F::settings(options)
    );
    let long_window = Mutex::new(());
    let build = |object: &Arc<Object>| {
        Index::build::<F>(object, objects.len(), options, expansion, &long_window)
    };
    let indexes =
        index_cache::indexes(objects, &kind, &options.progress, &mut opening.notes, build);
    let mut files = Vec::new();
    let mut findings = Vec::new();
    for (object, Index { mut records, findings: found }) in opening.sound(objects, indexes)? {
        records.tell(&object.name, &mut opening.notes, &mut opening.problems);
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
        cut_into_blocks(self.rows(), !self.records.packing.is_plain(), |row| {
            self.records.starts[row as usize]
        })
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
        if self.records.packing.is_plain() {
            return self.object.read(bytes).map(Loaded::Bytes);
        }
        let (at, mut stream) =
            match cursor.take().and_then(|cursor| cursor.downcast::<(u64, Stream)>().ok()) {
                Some(resumed) => *resumed,
                None => (
                    0,
                    self.records.packing.open(&self.object, self.expansion, &Default::default())?,
                ),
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
        let before = self.bytes_of(first..row);
        let own = self.bytes_of(first..row + 1);
        let record =
            bytes.slice((before.end - before.start) as usize..(own.end - own.start) as usize);
        let known = values.len();
        self.format.parse(&record, &self.fields, values)?;
        self.fields
            .iter()
            .zip(&values[known..])
            .try_for_each(|(field, value)| conform(field, value))
    }
}

/// Batches rely on the schema, which the records that were bad at the first pass had no part in.
fn conform(field: &Field, value: &Value) -> Result<(), Fault> {
    let fits = match (value, field.dtype.zip(field.shape.as_ref())) {
        (Value::Null, _) => field.nullable,
        (Value::Array(array), Some((dtype, shape))) => {
            let agree =
                |(known, own): (&Option<usize>, &usize)| known.is_none_or(|known| known == *own);
            array.dtype() == dtype
                && shape.len() == array.shape().len()
                && shape.iter().zip(array.shape()).all(agree)
        }
        (_, numbers) => numbers.is_none(),
    };
    if fits {
        Ok(())
    } else {
        Err(Fault::bad_data(format!(
            "its {:?} is not {}, as in the other records",
            field.name,
            field.type_name()
        )))
    }
}
