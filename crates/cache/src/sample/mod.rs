//! A sample as an entry: an outline of its fields, and its large values as parts of their own.

mod stored;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::{Array, Buffer, DType, Fault, Name, Object, Spares, Value, byte_len};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use xxhash_rust::xxh3::Xxh3;

use self::stored::CachedArray;
use crate::entry::Making;
use crate::hit::Held;
use crate::{Claim, Hit};

/// Fewer bytes lie in the outline.
const LEAST_APART: usize = 4 << 10;

/// Turns the objects of the user's language into bytes and back. It must never run stored code.
pub trait Objects: fmt::Debug + Send + Sync {
    /// Otherwise it names what it cannot store.
    fn flatten(&self, object: &Object) -> Result<Vec<u8>, String>;

    /// `None` if the bytes are not from `flatten`.
    fn revive(&self, bytes: &[u8]) -> Option<Object>;

    /// An equal object that user code can change without changing `object`, if there is one.
    fn copy(&self, object: &Object) -> Option<Object> {
        self.revive(&self.flatten(object).ok()?)
    }
}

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
struct Outline {
    fields: Vec<(String, Node)>,
    note: ByteBuf,
}

/// A sample that is ready to be stored. It borrows its large values.
pub struct Packed<'a> {
    outline: Vec<u8>,
    large: Vec<&'a [u8]>,
}

/// What an entry holds.
pub struct Unpacked {
    /// Its large arrays are read only as far as they are needed.
    pub fields: Vec<(Name, Value)>,
    /// What was packed with them.
    pub note: Vec<u8>,
}

struct Packer<'a, 'b> {
    large: Vec<&'a [u8]>,
    objects: Option<&'b dyn Objects>,
}

impl<'a> Packer<'a, '_> {
    fn data(&mut self, bytes: &'a [u8]) -> Data {
        if bytes.len() < LEAST_APART {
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

/// A hash of the values of an entry with these `parts`. Its note is left out.
fn digest(parts: &[&[u8]]) -> u128 {
    let mut hasher = Xxh3::new();
    if let Some((outline, large)) = parts.split_first() {
        let fields = postcard::take_from_bytes::<Vec<(String, Node)>>(outline);
        let note = fields.map_or(0, |(_, note)| note.len());
        hasher.update(&outline[..outline.len() - note]);
        for part in large {
            hasher.update(&part.len().to_le_bytes());
            hasher.update(part);
        }
    }
    hasher.digest128()
}

impl<'a> Packed<'a> {
    /// Otherwise it says which field cannot be stored.
    pub fn new(
        fields: impl Iterator<Item = (&'a Name, &'a Value)>,
        note: Vec<u8>,
        objects: Option<&dyn Objects>,
    ) -> Result<Self, String> {
        let mut packer = Packer { large: Vec::new(), objects };
        let fields = fields.map(|(name, value)| match packer.node(value) {
            Ok(node) => Ok((name.to_string(), node)),
            Err(what) => Err(format!(
                "the field {name:?} holds {what}, and only arrays, tensors, images, numbers, \
                 strings, bytes, and lists, tuples and dicts of those are stored"
            )),
        });
        let outline = Outline { fields: fields.collect::<Result<_, _>>()?, note: note.into() };
        let outline = postcard::to_stdvec(&outline).map_err(|error| error.to_string())?;
        Ok(Self { outline, large: packer.large })
    }

    fn parts(&self) -> Vec<&[u8]> {
        std::iter::once(&self.outline[..]).chain(self.large.iter().copied()).collect()
    }

    /// A hash of its values.
    pub fn digest(&self) -> u128 {
        digest(&self.parts())
    }

    /// About the bytes that it takes in a tier.
    pub fn bytes(&self) -> u64 {
        self.parts().iter().map(|part| 64 + part.len() as u64).sum::<u64>() + 64
    }

    /// A copy that is in no tier, and whose making took `cost`.
    pub fn to_hit(&self, cost: Duration) -> Result<Arc<Hit>, Fault> {
        let parts = self.parts().into_iter().map(Buffer::copy_of).collect::<Result<_, _>>()?;
        Ok(Arc::new(Hit::new(
            Held::Loose(Making { time: 0, cost }, parts),
            crate::nameless::fresh_id(),
            None,
        )))
    }
}

impl Claim {
    /// Stores the sample wherever there is room.
    pub fn store(self, sample: &Packed<'_>) {
        let cost = self.started.elapsed();
        self.fulfil(&sample.parts(), cost);
    }

    /// Stores what [`Packed::to_hit`] gave.
    pub fn store_copy(self, copy: &Hit) {
        let parts: Vec<_> =
            (0..).map_while(|part| copy.len(part).and_then(|_| copy.in_place(part))).collect();
        self.fulfil(&parts, copy.making().cost);
    }
}

impl Hit {
    /// The [`Packed::digest`] of the sample that was stored.
    pub fn digest(&self) -> Result<u128, Fault> {
        let parts = self.copy_all()?;
        Ok(digest(&parts.iter().map(|part| &part[..]).collect::<Vec<_>>()))
    }

    /// The sample. If this fails, the hit has failed or there was no memory.
    pub fn unpack(
        self: &Arc<Self>,
        objects: Option<&dyn Objects>,
        spares: &mut Spares,
    ) -> Result<Unpacked, Fault> {
        let mut bytes = vec![0; self.len(0).unwrap_or(0)];
        self.read(0, 0, &mut bytes)?;
        let Outline { fields, note } = postcard::from_bytes(&bytes).map_err(|_| self.fail(true))?;
        let field = |(name, node): (String, Node)| {
            let value = match node {
                Node::Array(dtype, shape, Data::Part(part))
                    if self.len(part) == Some(byte_len(dtype, &shape)) =>
                {
                    Value::Stored(Box::new(CachedArray { hit: self.clone(), part, dtype, shape }))
                }
                Node::Bytes(Data::Part(part)) => Value::Bytes(self.copy(part, spares.take(0)?)?),
                node => self.value(node, objects)?,
            };
            Ok((name.into(), value))
        };
        Ok(Unpacked {
            fields: fields.into_iter().map(field).collect::<Result<_, Fault>>()?,
            note: note.into_vec(),
        })
    }

    fn value(&self, node: Node, objects: Option<&dyn Objects>) -> Result<Value, Fault> {
        let buffer = |data| match data {
            Data::Inline(bytes) => Ok(Buffer::copy_of(&bytes)?),
            Data::Part(part) => self.copy(part, Buffer::default()),
        };
        Ok(match node {
            Node::Null => Value::Null,
            Node::Array(dtype, shape, data) => {
                let bytes =
                    Some(buffer(data)?).filter(|bytes| bytes.len() == byte_len(dtype, &shape));
                Value::Array(Array::from_buffer(
                    dtype,
                    &shape,
                    bytes.ok_or_else(|| self.fail(true))?,
                ))
            }
            Node::Bytes(data) => Value::Bytes(buffer(data)?),
            Node::Text(text) => Value::Text(text),
            Node::List(items) => Value::List(
                items
                    .into_iter()
                    .map(|item| self.value(item, objects))
                    .collect::<Result<_, _>>()?,
            ),
            Node::Map(items) => {
                let items =
                    items.into_iter().map(|(name, item)| Ok((name, self.value(item, objects)?)));
                Value::Map(items.collect::<Result<_, Fault>>()?)
            }
            Node::Object(bytes) => Value::Object(
                objects
                    .and_then(|objects| objects.revive(&bytes))
                    .ok_or_else(|| self.fail(true))?,
            ),
        })
    }
}
