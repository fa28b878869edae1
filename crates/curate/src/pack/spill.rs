//! Scratch files for samples that are costly to make, or to read in another order than their own.

use std::collections::BTreeMap;
use std::ops::Range;

use feedline_core::seed::hash_bytes;
use feedline_core::{Array, Buffer, DType, Error, Result, Sample, Value, parallel};
use feedline_io::Address;
use feedline_io::packed::{Scalar, partition_of};
use serde::{Deserialize, Serialize};

use super::entry::{Entry, SpillLocation};
use crate::job::{own_file, random, unreadable};

/// A task sorts this many bytes at a time.
const FILE_BYTES: usize = 64 << 20;

/// The order in which spilled samples will be wanted.
#[derive(Clone, Serialize, Deserialize)]
pub enum SpillOrder {
    Value,
    /// By which of this many hash partitions they are in.
    Partition(u64),
    /// By the shard that is given for each index.
    Shard(Vec<u32>),
}

impl SpillOrder {
    fn key(&self, entry: &Entry) -> Scalar {
        match self {
            Self::Value => entry.value().clone(),
            Self::Partition(count) => {
                Scalar::Integer(partition_of(entry.partition_hash(), *count).into())
            }
            Self::Shard(shards) => Scalar::Integer(shards[entry.index as usize].into()),
        }
    }
}

/// Where samples are spilled to, and in which order.
pub type Spilling<'a> = (&'a Address, &'a SpillOrder);

#[derive(Serialize, Deserialize)]
enum Node<'a> {
    Null,
    Array(DType, Vec<usize>, #[serde(with = "serde_bytes")] &'a [u8]),
    Bytes(#[serde(with = "serde_bytes")] &'a [u8]),
    Text(&'a str),
    List(Vec<Node<'a>>),
    Map(Vec<(&'a str, Node<'a>)>),
}

impl<'a> Node<'a> {
    fn of(value: &'a Value) -> Self {
        match value {
            Value::Array(array) => Self::Array(array.dtype(), array.shape().into(), array.bytes()),
            Value::Bytes(bytes) => Self::Bytes(bytes),
            Value::Text(text) => Self::Text(text),
            Value::List(items) => Self::List(items.iter().map(Self::of).collect()),
            Value::Map(items) => {
                Self::Map(items.iter().map(|(name, item)| (&**name, Self::of(item))).collect())
            }
            _ => Self::Null,
        }
    }

    fn value(self) -> Result<Value> {
        Ok(match self {
            Self::Null => Value::Null,
            Self::Array(dtype, shape, bytes) => {
                Value::Array(Array::from_buffer(dtype, &shape, Buffer::copy_of(bytes)?))
            }
            Self::Bytes(bytes) => Value::Bytes(Buffer::copy_of(bytes)?),
            Self::Text(text) => Value::Text(text.into()),
            Self::List(items) => {
                Value::List(items.into_iter().map(Self::value).collect::<Result<_>>()?)
            }
            Self::Map(items) => {
                let item = |(name, node): (&str, Self)| Ok((name.into(), node.value()?));
                Value::Map(items.into_iter().map(item).collect::<Result<_>>()?)
            }
        })
    }
}

/// Appends bytes that are the same just if the values are. They must hold no opaque object.
pub fn flatten<'a>(
    key: &str,
    fields: impl Iterator<Item = (&'a str, &'a Value)>,
    into: &mut Vec<u8>,
) {
    let fields: Vec<_> = fields.map(|(name, value)| (name, Node::of(value))).collect();
    postcard::to_io(&(key, fields), into).expect("a vector takes any bytes");
}

fn file_at(folder: &Address, file: u64) -> Address {
    folder.join(format!("{file:016x}.spill"))
}

pub struct Spiller<'a> {
    to: Spilling<'a>,
    file: u64,
    bytes: Vec<u8>,
    /// The task's entries that are in files already.
    flushed: usize,
}

impl<'a> Spiller<'a> {
    pub fn new(to: Spilling<'a>) -> Self {
        Self { to, file: random(), bytes: Vec::new(), flushed: 0 }
    }

    /// Takes the sample of the last of `entries`.
    pub fn push(&mut self, key: &str, sample: &Sample, entries: &mut [Entry]) -> Result<()> {
        let start = self.bytes.len();
        flatten(key, sample.iter().map(|(name, value)| (&**name, value)), &mut self.bytes);
        self.bytes.extend(hash_bytes(&self.bytes[start..]).to_le_bytes());
        let len = (self.bytes.len() - start) as u32;
        let start = start as u32;
        entries.last_mut().expect("the sample has an entry").spilled =
            SpillLocation { file: self.file, start, len };
        if self.bytes.len() >= FILE_BYTES { self.flush(entries) } else { Ok(()) }
    }

    /// Writes what has been pushed, so that the samples of each shard are neighbours.
    pub fn flush(&mut self, entries: &mut [Entry]) -> Result<()> {
        let (folder, order) = self.to;
        let fresh = &mut entries[self.flushed..];
        if fresh.is_empty() {
            return Ok(());
        }
        fresh.sort_by_cached_key(|entry| order.key(entry));
        let mut file = file_at(folder, self.file).upload(folder)?;
        for Entry { spilled, .. } in fresh {
            let start = file.bytes() as u32;
            file.add(&self.bytes[spilled.range()])?;
            spilled.start = start;
        }
        self.flushed = entries.len();
        self.file = random();
        self.bytes.clear();
        file.finish()
    }
}

/// Passes to `visit` each of `entries` with its key and its sample, in their order.
pub fn read(
    folder: &Address,
    entries: &[&Entry],
    mut visit: impl FnMut(&Entry, String, Sample) -> Result<()>,
) -> Result<()> {
    let mut by_file = BTreeMap::<_, Vec<Range<u64>>>::new();
    for Entry { spilled, .. } in entries {
        let Range { start, end } = spilled.range();
        by_file.entry(spilled.file).or_default().push(start as u64..end as u64);
    }
    let fetch = |(file, ranges): &(_, Vec<_>)| {
        let object = own_file(&file_at(folder, *file))?;
        Ok((*file, object.read_ranges(ranges).map_err(unreadable(&object))?.into_iter()))
    };
    let by_file: Vec<_> = by_file.into_iter().collect();
    let mut records =
        parallel::map(&by_file, fetch).into_iter().collect::<Result<BTreeMap<_, _>>>()?;
    for entry in entries {
        let record =
            records.get_mut(&entry.spilled.file).and_then(Iterator::next).unwrap_or_default();
        let intact = record
            .split_last_chunk()
            .filter(|(body, hash)| hash_bytes(body).to_le_bytes() == **hash);
        let parsed = intact.and_then(|(body, _)| {
            postcard::from_bytes::<(String, Vec<(&str, Node<'_>)>)>(body).ok()
        });
        let (key, fields) = parsed.ok_or_else(|| {
            let place = file_at(folder, entry.spilled.file).place();
            Error::Source(format!(
                "{place} is damaged; run feedline gc --unfinished, and then this again"
            ))
        })?;
        let sample = fields.into_iter().map(|(name, node)| Ok((name.into(), node.value()?)));
        visit(entry, key, sample.collect::<Result<_>>()?)?;
    }
    Ok(())
}
