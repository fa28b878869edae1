//! The three ways to compare samples, behind one interface.

use std::str::FromStr;

use feedline_core::{Error, Field, Kind, Result, Sample, Schema, Step, Value};
use feedline_engine::Dataset;
use feedline_io::packed::stored_len;
use feedline_ops::{DecodeImage, Resize};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::image::{self, Images};
use super::text::{self, Texts};
use super::{DedupOptions, Signature};
use crate::pack::{ensure, spill};
use crate::samples::{Reveal, blame, unfit};

const THRESHOLD: f64 = 0.8;
const DISTANCE: u32 = 6;
/// The names that a table's main text goes by.
const TEXT_NAMES: [&str; 4] = ["text", "txt", "content", "document"];

/// What counts as a duplicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// The same bytes.
    Exact,
    /// Nearly the same words.
    Text,
    /// The same picture, however it is encoded and sized.
    Image,
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        serde_json::from_value(name.into()).map_err(|_| {
            Error::Argument(format!("method must be exact, text or image, not {name:?}"))
        })
    }
}

enum How {
    Exact,
    Text(Box<Texts>),
    Image(Box<Images>),
}

pub struct Comparer {
    how: How,
    pub method: Method,
    /// `None` stands for all.
    pub field: Option<String>,
    reveal: Reveal,
}

pub fn is_image(field: &Field) -> bool {
    matches!(field.kind, Kind::EncodedImage | Kind::Image)
}

/// The field that is the sample, as opposed to its labels.
fn content(schema: &Schema, method: Option<Method>) -> Option<&Field> {
    let only = |wanted: &dyn Fn(&Field) -> bool| {
        let mut fields = schema.fields.iter().filter(|field| wanted(field));
        fields.next().filter(|_| fields.next().is_none())
    };
    let image =
        only(&is_image).or(only(&|field| field.kind == Kind::Bytes && &*field.name == "image"));
    let text = only(&|field| field.kind == Kind::Text && TEXT_NAMES.contains(&&*field.name));
    match method {
        Some(Method::Image) => image.or(only(&|field| field.kind == Kind::Bytes)),
        Some(Method::Text) => text.or(only(&|field| field.kind == Kind::Text)),
        _ => image.or(text).or(only(&|_| true)),
    }
}

/// The schema, read off the first sample if a callable hides it.
pub fn known_schema(dataset: &Dataset) -> Result<Schema> {
    match dataset.schema().open && !dataset.is_empty() {
        true => Ok(Schema::of(&dataset.sample(0, 0, 0)?)),
        false => Ok(dataset.schema().clone()),
    }
}

/// `dataset` with the image `field` decoded and then given to `resize`.
pub fn resized(dataset: &Dataset, field: &str, resize: Resize) -> Result<Dataset> {
    let mut schema = known_schema(dataset)?;
    let at = schema.require(field)?;
    let decode = (schema.fields[at].kind != Kind::Image)
        .then(|| DecodeImage::new().field(field.to_owned()).into());
    dataset.map(decode.into_iter().chain([Step::from(resize.field(field.to_owned()))]))
}

impl Comparer {
    pub fn new(dataset: &Dataset, options: &DedupOptions) -> Result<Self> {
        let mut schema = known_schema(dataset)?;
        let given = options.field.as_ref().map(|name| schema.require(name)).transpose()?;
        let field = given.map(|at| &schema.fields[at]).or(content(&schema, options.method));
        let method = options.method.unwrap_or(match field {
            Some(field)
                if is_image(field) || field.kind == Kind::Bytes && &*field.name == "image" =>
            {
                Method::Image
            }
            Some(field) if field.kind == Kind::Text => Method::Text,
            _ => Method::Exact,
        });
        ensure(field.is_some() || method == Method::Exact, || {
            format!("it cannot be told which field of {schema} to compare; name it with field")
        })?;
        let is_text = |field: &Field| matches!(field.kind, Kind::Text | Kind::Bytes | Kind::Object);
        ensure(method != Method::Text || field.is_some_and(is_text), || {
            format!("the field must be text, in {schema}")
        })?;
        ensure(options.threshold.is_none() || method == Method::Text, || {
            "threshold is only for the method text".into()
        })?;
        ensure(options.distance.is_none() || method == Method::Image, || {
            "distance is only for the method image".into()
        })?;
        let (threshold, distance) =
            (options.threshold.unwrap_or(THRESHOLD), options.distance.unwrap_or(DISTANCE));
        ensure((0.3..=1.0).contains(&threshold), || "threshold must be from 0.3 to 1".into())?;
        ensure(distance <= 10, || "distance must be from 0 to 10".into())?;
        let how = match method {
            Method::Exact => How::Exact,
            Method::Text => How::Text(Box::new(Texts::new(threshold))),
            Method::Image => How::Image(Box::new(Images::new(distance))),
        };
        Ok(Self {
            how,
            method,
            field: field.map(|field| field.name.to_string()),
            reveal: options.reveal.clone(),
        })
    }

    /// `dataset` as `sign` takes it.
    pub fn prepare(&self, dataset: &Dataset) -> Result<Dataset> {
        match (&self.how, &self.field) {
            (How::Image(_), Some(field)) => {
                resized(dataset, field, Resize::new([image::SIDE as u32; 2]))
            }
            (_, Some(field)) if !dataset.is_empty() => {
                known_schema(dataset)?.require(field).map(|_| dataset.clone())
            }
            _ => Ok(dataset.clone()),
        }
    }

    pub fn bands(&self) -> usize {
        match &self.how {
            How::Exact => 1,
            How::Text(texts) => texts.bands(),
            How::Image(images) => images.bands(),
        }
    }

    /// Whether two keys of `band` are in one bucket.
    pub fn share_bucket(&self, band: usize, a: u64, b: u64) -> bool {
        (a ^ b).leading_zeros()
            >= if let How::Image(images) = &self.how { images.width(band) } else { 64 }
    }

    /// Whether two keys of one bucket are candidates.
    #[inline]
    pub fn are_near(&self, a: u64, b: u64) -> bool {
        (a ^ b).count_ones() <= if let How::Image(images) = &self.how { images.distance } else { 0 }
    }

    /// A stored sketch as `likeness` takes it.
    pub fn ready(&self, sketch: Vec<u8>) -> Vec<u8> {
        if matches!(self.how, How::Text(_)) { text::sorted(&sketch) } else { sketch }
    }

    /// How alike two sketches are, if they are of duplicates.
    pub fn likeness(&self, a: &[u8], b: &[u8]) -> Option<f64> {
        match &self.how {
            How::Exact => (a == b).then_some(1.0),
            How::Text(texts) => {
                Some(text::jaccard(a, b)).filter(|&similarity| similarity >= texts.threshold)
            }
            How::Image(_) => image::likeness(a, b),
        }
    }

    pub fn is_compared(&self, name: &str) -> bool {
        self.field.as_ref().is_none_or(|field| field == name)
    }

    pub fn sample(&self, dataset: &Dataset, index: u64) -> Result<Sample> {
        self.reveal.sample(dataset, index, |name| self.is_compared(name))
    }

    /// `None` if the value is missing, which is a duplicate of nothing.
    pub fn sign(&self, dataset: &Dataset, index: u64) -> Result<Option<Signature>> {
        let sample = self.sample(dataset, index)?;
        let value = self.field.as_ref().map(|field| sample.get(field).unwrap_or(&Value::Null));
        Ok(Some(match (&self.how, value) {
            (_, Some(Value::Null)) => return Ok(None),
            (How::Exact, _) => {
                let mut fields: Vec<_> =
                    sample.iter().map(|(name, value)| (&**name, value)).collect();
                fields.retain(|(name, _)| self.is_compared(name));
                fields.sort_unstable_by_key(|&(name, _)| name);
                for (name, value) in fields.iter().filter(|(_, value)| value.as_array().is_none()) {
                    stored_len(value).map_err(|what| unfit(dataset, index, name, what))?;
                }
                let mut bytes = Vec::new();
                spill::flatten("", fields.into_iter(), &mut bytes);
                let hash = xxh3_128(&bytes);
                Signature { keys: vec![hash as u64], sketch: hash.to_le_bytes().into() }
            }
            (How::Text(texts), Some(Value::Text(text))) => texts.sign(text),
            (How::Text(texts), Some(Value::Bytes(bytes)))
                if let Ok(text) = str::from_utf8(bytes) =>
            {
                texts.sign(text)
            }
            (How::Image(images), Some(Value::Array(pixels))) => images.sign(pixels.bytes()),
            _ => return Err(blame(dataset, index, "dedup", "its value is no text".into())),
        }))
    }
}
