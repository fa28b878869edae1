//! Samples, and the values of their fields.

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;

use crate::{Array, Buffer, Element, Result, StoredArray};

/// A field's name.
pub type Name = Arc<str>;

/// A value that Feedline carries without looking inside, such as a Python object.
pub type Object = Arc<dyn Any + Send + Sync>;

/// One field of one sample.
#[derive(Debug)]
#[non_exhaustive]
pub enum Value {
    /// Numbers of any shape; a scalar has no dimensions.
    Array(Array),
    /// Raw bytes, such as an encoded image.
    Bytes(Buffer),
    /// A string.
    Text(String),
    /// A missing value.
    Null,
    /// Values in order.
    List(Vec<Value>),
    /// Values by name, as in a JSON object or an Arrow struct.
    Map(Vec<(String, Value)>),
    /// Anything else.
    Object(Object),
    /// An array that is still in its file. It is always read before a user can see it.
    Stored(Box<dyn StoredArray>),
}

impl Value {
    /// One number.
    pub fn scalar<T: Element>(number: T) -> Result<Self> {
        Self::array(&[number], &[])
    }

    /// A copy of `numbers`, which must fill `shape`.
    pub fn array<T: Element>(numbers: &[T], shape: &[usize]) -> Result<Self> {
        let buffer = Buffer::copy_of(bytemuck::cast_slice(numbers))?;
        Ok(Value::Array(Array::from_buffer(T::DTYPE, shape, buffer)))
    }

    /// True or false.
    pub fn flag(flag: bool) -> Result<Self> {
        let buffer = Buffer::copy_of(&[flag.into()])?;
        Ok(Value::Array(Array::from_buffer(crate::DType::Bool, &[], buffer)))
    }

    /// The array, if this is one.
    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Value::Array(array) => Some(array),
            _ => None,
        }
    }

    /// The size of its data in bytes. An opaque object counts as 0.
    pub fn byte_len(&self) -> usize {
        match self {
            Value::Array(array) => array.bytes().len(),
            Value::Bytes(bytes) => bytes.len(),
            Value::Text(text) => text.len(),
            Value::List(items) => items.iter().map(Value::byte_len).sum(),
            Value::Map(items) => items.iter().map(|(_, item)| item.byte_len()).sum(),
            Value::Null | Value::Object(_) | Value::Stored(_) => 0,
        }
    }
}

/// One sample: named fields, in order.
///
/// ```
/// # use feedline_core as feedline;
/// use feedline::{Array, Sample, Value};
///
/// let mut sample = Sample::default();
/// sample.set("caption", Value::Text("a cat".into()));
/// sample.set("label", Value::Array(Array::from_vec(vec![3i64], &[])?));
///
/// let label = sample.get("label").and_then(Value::as_array).unwrap();
/// assert_eq!(label.as_slice(), Some(&[3i64][..]));
/// # Ok::<(), feedline::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Sample {
    fields: Vec<(Name, Value)>,
}

impl Sample {
    /// The value of the field called `name`, if there is one.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.iter().find(|(field, _)| &***field == name).map(|(_, value)| value)
    }

    /// Sets the field called `name` to `value`. A new field comes last.
    pub fn set(&mut self, name: impl Into<Name>, value: Value) {
        let name = name.into();
        match self.fields.iter_mut().find(|(field, _)| *field == name) {
            Some((_, old)) => *old = value,
            None => self.fields.push((name, value)),
        }
    }

    /// The fields, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Value)> {
        self.fields.iter().map(|(name, value)| (name, value))
    }
}

impl FromIterator<(Name, Value)> for Sample {
    fn from_iter<I: IntoIterator<Item = (Name, Value)>>(fields: I) -> Self {
        /// With more fields than this, hashing their names is faster than comparing all pairs.
        const FEW: usize = 32;
        let fields = Vec::from_iter(fields);
        let mut sample = Self::default();
        let names = || fields.iter().map(|(name, _)| name);
        let are_distinct = match fields.len() {
            ..=FEW => names().enumerate().all(|(at, name)| names().take(at).all(|own| own != name)),
            len => names().collect::<HashSet<_>>().len() == len,
        };
        if are_distinct {
            return Self { fields };
        }
        fields.into_iter().for_each(|(name, value)| sample.set(name, value));
        sample
    }
}

impl IntoIterator for Sample {
    type Item = (Name, Value);
    type IntoIter = std::vec::IntoIter<(Name, Value)>;

    fn into_iter(self) -> Self::IntoIter {
        self.fields.into_iter()
    }
}
