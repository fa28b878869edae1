//! What is known about a sample's fields before any sample is loaded.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::display::printable;
use crate::{DType, Error, FileAccess, Name, Result, Sample, Shape, Value};

/// The fields that, by their name, have one entry for each row of `boxes`.
pub const PER_OBJECT: [&str; 4] = ["labels", "masks", "iscrowd", "area"];

/// The label of a token or a box that is only padding. torch's losses skip it.
pub const IGNORED_LABEL: i64 = -100;

/// What a field means, which decides the ops that apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// The bytes of an image file.
    EncodedImage,
    /// Pixels: height × width, or height × width × channels.
    Image,
    /// Rows of (left, top, right, bottom), in an image's pixels.
    Boxes,
    /// A number for each pixel of an image, in the last two axes.
    Mask,
    /// A list of a video's frames, each a path or the bytes of an image file.
    Frames,
    /// A waveform, whose last axis is time.
    Audio,
    /// Token ids.
    Tokens,
    /// Numbers on a grid in space, such as a CT scan or its labels.
    Volume,
    /// Any other numbers.
    Array,
    /// Raw bytes.
    Bytes,
    /// A string.
    Text,
    /// A list, a dict or an opaque value.
    Object,
    /// Returned by a callable, and so not known until it runs.
    Unknown,
}

/// Where the element type of a field's pixels comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Depth {
    /// Every sample has the field's type.
    #[default]
    Declared,
    /// Each sample has the type of its file. The field's type, uint8, is only the most likely one.
    OfFile,
    /// An op converted them, so their type no longer says which value is white.
    Converted,
}

/// The description of one field.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Field {
    /// The field's name.
    pub name: Name,
    /// What the field means.
    pub kind: Kind,
    /// The element type of an image or array.
    pub dtype: Option<DType>,
    /// The dimensions of an image or array. `None` is one that varies among samples.
    pub shape: Option<Vec<Option<usize>>>,
    /// Whether the value may be missing.
    pub nullable: bool,
    /// For a label, the name of each class by number.
    pub classes: Option<Arc<[String]>>,
    /// For a volume, whether any axes beyond its three in space come last, as in a NIfTI file.
    pub channels_last: bool,
    /// For a waveform or a spectrogram, the elements of its last axis per second.
    pub rate: Option<f64>,
    /// Where the element type of its pixels comes from.
    pub depth: Depth,
}

impl Field {
    /// A field that is not an array.
    pub fn new(name: impl Into<Name>, kind: Kind) -> Self {
        Self {
            name: name.into(),
            kind,
            dtype: None,
            shape: None,
            nullable: false,
            classes: None,
            channels_last: false,
            rate: None,
            depth: Depth::Declared,
        }
    }

    /// An array field of `kind`. A dimension that varies is `None`.
    pub fn ragged(
        name: impl Into<Name>,
        kind: Kind,
        dtype: DType,
        shape: &[Option<usize>],
    ) -> Self {
        Self { dtype: Some(dtype), shape: Some(shape.into()), ..Self::new(name, kind) }
    }

    /// An array field, which counts as an image if it looks like one.
    pub fn array(name: impl Into<Name>, dtype: DType, shape: &[usize]) -> Self {
        let shape: Vec<_> = shape.iter().copied().map(Some).collect();
        let kind = Self::array_kind(dtype, &shape);
        Self { dtype: Some(dtype), shape: Some(shape), ..Self::new(name, kind) }
    }

    /// The kind that an array of this type and shape is taken for.
    pub fn array_kind(dtype: DType, shape: &[Option<usize>]) -> Kind {
        match (dtype, shape) {
            (DType::U8, [_, _] | [_, _, Some(1..=4)]) => Kind::Image,
            _ => Kind::Array,
        }
    }

    /// The field that describes `value` exactly.
    pub fn of(name: impl Into<Name>, value: &Value) -> Self {
        match value {
            Value::Array(array) => Self::array(name, array.dtype(), array.shape()),
            Value::Stored(array) => Self::array(name, array.dtype(), array.shape()),
            Value::Bytes(_) => Self::new(name, Kind::Bytes),
            Value::Text(_) => Self::new(name, Kind::Text),
            Value::Null | Value::List(_) | Value::Map(_) | Value::Object(_) => {
                Self::new(name, Kind::Object)
            }
        }
    }

    /// The field that describes the values of both; `None` if they differ in type or rank.
    pub fn common_with(mut self, other: &Field) -> Option<Field> {
        self.nullable |= other.nullable;
        self.rate = self.rate.filter(|_| self.rate == other.rate);
        if other.depth == Depth::OfFile {
            self.depth = Depth::OfFile;
        }
        if self.kind == Kind::Volume && other.kind == Kind::Volume {
            return Some(self.volume_in_common(other));
        }
        let is_bytes = |kind| matches!(kind, Kind::Bytes | Kind::EncodedImage);
        match (self.dtype, &mut self.shape, &other.shape) {
            (Some(dtype), Some(ours), Some(theirs))
                if other.dtype == Some(dtype) && ours.len() == theirs.len() =>
            {
                let differing = ours.iter_mut().zip(theirs).filter(|(a, b)| *a != *b);
                differing.for_each(|(dim, _)| *dim = None);
                if self.kind != other.kind || matches!(self.kind, Kind::Image | Kind::Array) {
                    self.kind = Self::array_kind(dtype, ours);
                }
                Some(self)
            }
            (_, None, None) if self.kind == other.kind => Some(self),
            (None, ours, theirs) if self.kind == other.kind && ours == theirs => Some(self),
            _ if is_bytes(self.kind) && is_bytes(other.kind) => {
                Some(Self { kind: Kind::Bytes, ..self })
            }
            _ => None,
        }
    }

    /// Scanners differ, so volumes of several types and ranks may share a field.
    fn volume_in_common(mut self, other: &Field) -> Field {
        self.dtype = self.dtype.filter(|_| self.dtype == other.dtype);
        self.channels_last |= other.channels_last;
        let shapes = self.shape.zip(other.shape.as_ref()).filter(|(a, b)| a.len() == b.len());
        self.shape = shapes.map(|(ours, theirs)| {
            ours.iter().zip(theirs).map(|(a, b)| a.filter(|_| a == b)).collect()
        });
        self
    }

    /// The type and shape, if every sample has the same.
    pub fn fixed_layout(&self) -> Option<(DType, Shape)> {
        self.likely_layout().filter(|_| self.depth != Depth::OfFile)
    }

    /// Like `fixed_layout`, but assumes that no image file has more than 8 bits.
    pub fn likely_layout(&self) -> Option<(DType, Shape)> {
        let dtype = self.dtype.filter(|_| !self.nullable)?;
        Some((dtype, self.shape.as_ref()?.iter().copied().collect::<Option<_>>()?))
    }

    /// The field's type in words, such as `uint8[?, ?, 3]`.
    pub fn type_name(&self) -> String {
        let dimension = |dim: &Option<usize>| dim.map_or("?".into(), |dim| dim.to_string());
        match (self.kind, self.dtype, &self.shape) {
            (_, Some(dtype), Some(shape)) if !shape.is_empty() => {
                format!("{dtype}[{}]", shape.iter().map(dimension).collect::<Vec<_>>().join(", "))
            }
            (_, Some(dtype), _) => dtype.to_string(),
            (Kind::EncodedImage, ..) => "encoded image".into(),
            (Kind::Frames, ..) => "frames".into(),
            (Kind::Volume, ..) => "volume".into(),
            (Kind::Bytes, ..) => "bytes".into(),
            (Kind::Text, ..) => "text".into(),
            (Kind::Object, ..) => "object".into(),
            _ => "unknown".into(),
        }
    }
}

/// The fields that every sample has, in order. It prints as `{image: uint8[?, ?, 3], label:
/// int64}`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Schema {
    /// The known fields.
    pub fields: Vec<Field>,
    /// Whether there may be other fields, as after a callable.
    pub open: bool,
    /// Reads the files whose paths are in its fields.
    pub home: FileAccess,
}

impl Schema {
    /// Exactly these fields.
    pub fn new(fields: Vec<Field>) -> Self {
        Self { fields, ..Self::default() }
    }

    /// Fields of which nothing is known.
    pub fn unknown() -> Self {
        Self { open: true, ..Self::default() }
    }

    /// The schema that describes `sample` exactly.
    pub fn of(sample: &Sample) -> Self {
        Self::new(sample.iter().map(|(name, value)| Field::of(name.clone(), value)).collect())
    }

    /// The position of the field called `name`.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|field| &*field.name == name)
    }

    /// The position of the field called `name`. An open schema assumes that it exists, and adds it.
    pub fn require(&mut self, name: &str) -> Result<usize> {
        match self.position(name) {
            Some(position) => Ok(position),
            None if self.open => {
                self.fields.push(Field::new(name, Kind::Unknown));
                Ok(self.fields.len() - 1)
            }
            None => {
                Err(Error::Argument(format!("there is no field {name:?}; the fields are {self}")))
            }
        }
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |field: &Field| format!("{}: {}", field.name, field.type_name());
        let mut fields: Vec<String> = self.fields.iter().map(describe).collect();
        if self.open {
            fields.push("...".into());
        }
        write!(f, "{{{}}}", printable(&fields.join(", ")))
    }
}
