//! Serialises a sample as an entry: a header with its fields, and one part for each large value.

mod stored;

use std::sync::Arc;
use std::time::Duration;

use feedline_core::{Array, Buffer, DType, Fault, Name, Scratch, Value, byte_len};
use feedline_sys::shared_region::random_id;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use xxhash_rust::xxh3::Xxh3;

use self::stored::CachedArray;
use crate::entry::Creation;
use crate::hit::Hit;
use crate::lookup::Claim;
use crate::options::Objects;
use crate::tier::EntryData;

/// Smaller values are stored inline, in the header.
const MIN_PART_BYTES: usize = 4 << 10;

#[derive(Serialize, Deserialize)]
enum Data {
    Inline(ByteBuf),
    Part(usize),
}

#[derive(Serialize, Deserialize)]
enum Node {
    Null,
    Array(DType, Vec<usize>, Data),
    Bytes(Data),
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
    Object(ByteBuf),
}

#[derive(Serialize, Deserialize)]
struct Header {
    fields: Vec<(String, Node)>,
    note: ByteBuf,
}

/// A sample that is ready to be stored. It borrows its large values.
pub struct Packed<'a> {
    header: Vec<u8>,
    large: Vec<&'a [u8]>,
}

/// A sample that was read from an entry.
pub struct Unpacked {
    /// Its large arrays are read only as far as they are needed.
    pub fields: Vec<(Name, Value)>,
    /// The caller's metadata, which was stored with the fields.
    pub note: Vec<u8>,
}

struct Packer<'a, 'b> {
    large: Vec<&'a [u8]>,
    objects: Option<&'b dyn Objects>,
}

impl<'a> Packer<'a, '_> {
    fn data(&mut self, bytes: &'a [u8]) -> Data {
        if bytes.len() < MIN_PART_BYTES {
            return Data::Inline(ByteBuf::from(bytes));
        }
        self.large.push(bytes);
        Data::Part(self.large.len())
    }

    fn node(&mut self, value: &'a Value) -> Result<Node, String> {
        Ok(match (value, self.objects) {
            (Value::Null, _) => Node::Null,
            (Value::Array(array), _) => {
                Node::Array(array.dtype(), array.shape().to_vec(), self.data(array.bytes()))
            }
            (Value::Bytes(bytes), _) => Node::Bytes(self.data(bytes)),
            (Value::Text(text), _) => Node::Text(text.clone()),
            (Value::List(items), _) => {
                Node::List(items.iter().map(|item| self.node(item)).collect::<Result<_, _>>()?)
            }
            (Value::Map(items), _) => {
                let items = items.iter().map(|(name, item)| Ok((name.clone(), self.node(item)?)));
                Node::Map(items.collect::<Result<_, String>>()?)
            }
            (Value::Object(object), Some(objects)) => Node::Object(objects.flatten(object)?.into()),
            _ => return Err("an opaque object".into()),
        })
    }
}

/// A hash of the values of an entry with these `parts`. The caller's metadata is left out.
fn digest(parts: &[&[u8]]) -> u128 {
    let mut hasher = Xxh3::new();
    if let Some((header, large)) = parts.split_first() {
        let fields = postcard::take_from_bytes::<Vec<(String, Node)>>(header);
        let note = fields.map_or(0, |(_, note)| note.len());
        hasher.update(&header[..header.len() - note]);
        for part in large {
            hasher.update(&part.len().to_le_bytes());
            hasher.update(part);
        }
    }
    hasher.digest128()
}

impl<'a> Packed<'a> {
    /// Serialises `fields`, and the caller's metadata in `note`. The error says which field cannot
    /// be stored.
    pub fn new(
        fields: impl Iterator<Item = (&'a Name, &'a Value)>,
        note: Vec<u8>,
        objects: Option<&dyn Objects>,
    ) -> Result<Self, String> {
        let mut packer = Packer { large: Vec::new(), objects };
        let fields = fields.map(|(name, value)| match packer.node(value) {
            Ok(node) => Ok((name.to_string(), node)),
            Err(what) => Err(format!(
                "the field {name:?} holds {what}, but only arrays, tensors, images, numbers, \
                 strings, bytes, and lists, tuples and dicts of those can be cached"
            )),
        });
        let header = Header { fields: fields.collect::<Result<_, _>>()?, note: note.into() };
        let header = postcard::to_stdvec(&header).map_err(|error| error.to_string())?;
        Ok(Self { header, large: packer.large })
    }

    fn parts(&self) -> Vec<&[u8]> {
        std::iter::once(&self.header[..]).chain(self.large.iter().copied()).collect()
    }

    /// A hash of its values.
    pub fn digest(&self) -> u128 {
        digest(&self.parts())
    }

    /// Its approximate size in a tier.
    pub fn bytes(&self) -> u64 {
        self.parts().iter().map(|part| 64 + part.len() as u64).sum::<u64>() + 64
    }

    /// Copies it into a hit that is in no tier, as if it had taken `cost` to compute.
    pub fn to_hit(&self, cost: Duration) -> Result<Arc<Hit>, Fault> {
        let parts = self.parts().into_iter().map(Buffer::copy_of).collect::<Result<_, _>>()?;
        let data = EntryData::Owned(Creation { time: 0, cost }, parts);
        Ok(Arc::new(Hit::new(data, random_id(), None)))
    }
}

impl Claim {
    /// Stores the sample in the tiers that have space.
    pub fn store(self, sample: &Packed<'_>) {
        let cost = self.started.elapsed();
        self.store_parts(&sample.parts(), cost);
    }

    /// Stores a copy from [`Packed::to_hit`].
    pub fn store_copy(self, copy: &Hit) {
        let parts: Vec<_> = (0..).map_while(|part| copy.in_place(part)).collect();
        self.store_parts(&parts, copy.creation().cost);
    }
}

impl Hit {
    /// The [`Packed::digest`] of the sample that was stored.
    pub fn digest(&self) -> Result<u128, Fault> {
        let parts = self.copy_all()?;
        Ok(digest(&parts.iter().map(|part| &part[..]).collect::<Vec<_>>()))
    }

    /// Deserialises the sample. After an error, either the hit has failed or memory has run out.
    pub fn unpack(
        self: &Arc<Self>,
        objects: Option<&dyn Objects>,
        scratch: &mut Scratch,
    ) -> Result<Unpacked, Fault> {
        let mut bytes = vec![0; self.len(0).unwrap_or(0)];
        self.read(0, 0, &mut bytes)?;
        let Header { fields, note } = postcard::from_bytes(&bytes).map_err(|_| self.fail(true))?;
        let field = |(name, node): (String, Node)| {
            let value = match node {
                Node::Array(dtype, shape, Data::Part(part))
                    if self.len(part) == Some(byte_len(dtype, &shape)) =>
                {
                    Value::Stored(Box::new(CachedArray { hit: self.clone(), part, dtype, shape }))
                }
                Node::Bytes(Data::Part(part)) => Value::Bytes(self.copy(part, scratch.take(0)?)?),
                node => self.value(node, objects)?,
            };
            Ok((name.into(), value))
        };
        let fields = fields.into_iter().map(field).collect::<Result<_, Fault>>()?;
        Ok(Unpacked { fields, note: note.into_vec() })
    }

    fn value(&self, node: Node, objects: Option<&dyn Objects>) -> Result<Value, Fault> {
        let buffer = |data| match data {
            Data::Inline(bytes) => Ok(Buffer::copy_of(&bytes)?),
            Data::Part(part) => self.copy(part, Buffer::default()),
        };
        Ok(match node {
            Node::Null => Value::Null,
            Node::Array(dtype, shape, data) => {
                let bytes = buffer(data)?;
                if bytes.len() != byte_len(dtype, &shape) {
                    return Err(self.fail(true).into());
                }
                Value::Array(Array::from_buffer(dtype, &shape, bytes))
            }
            Node::Bytes(data) => Value::Bytes(buffer(data)?),
            Node::Text(text) => Value::Text(text),
            Node::List(items) => {
                let items = items.into_iter().map(|item| self.value(item, objects));
                Value::List(items.collect::<Result<_, _>>()?)
            }
            Node::Map(items) => {
                let items =
                    items.into_iter().map(|(name, item)| Ok((name, self.value(item, objects)?)));
                Value::Map(items.collect::<Result<_, Fault>>()?)
            }
            Node::Object(bytes) => {
                let object = objects.and_then(|objects| objects.revive(&bytes));
                Value::Object(object.ok_or_else(|| self.fail(true))?)
            }
        })
    }
}
