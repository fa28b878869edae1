//! The three ways to compare samples, behind one interface.

use feedline_core::{Error, Kind, Result, Sample, Step, Value, ensure};
use feedline_dataset::Dataset;
use feedline_io::packed::stored_len;
use feedline_ops::{DecodeImage, Resize};
use xxhash_rust::xxh3::xxh3_128;

use super::image::{self, Images};
use super::settings::{DedupMethod, Settings};
use super::text::{self, Texts};
use super::{DedupOptions, Signature, field};
use crate::pack::spill;
use crate::samples::{ObjectConverter, blame, probed_schema, unsupported};

const THRESHOLD: f64 = 0.8;
const DISTANCE: u32 = 6;

enum How {
    Exact,
    Text(Box<Texts>),
    Image(Box<Images>),
}

/// A dataset as `sign` takes it.
pub struct Prepared {
    /// Here images are decoded and shrunk.
    pub read: Dataset,
    plain: Dataset,
}

pub struct Comparer {
    how: How,
    pub settings: Settings,
    converter: ObjectConverter,
}

/// `dataset` with the image `field` decoded and then given to `resize`.
pub fn resized(dataset: &Dataset, field: &str, resize: Resize) -> Result<Dataset> {
    let mut schema = probed_schema(dataset)?;
    let at = schema.require(field)?;
    let decode = (!matches!(schema.fields[at].kind, Kind::Image | Kind::Mask))
        .then(|| DecodeImage::new().field(field.to_owned()).into());
    // Only this field is wanted, and a leading underscore keeps annotations from moving with it.
    let others = schema.fields.iter().map(|other| &*other.name).filter(|&name| name != field);
    let hidden: Vec<(&str, String)> = others.map(|name| (name, format!("_{name}"))).collect();
    let hidden: Vec<(&str, &str)> = hidden.iter().map(|(old, new)| (*old, &**new)).collect();
    dataset
        .rename(&hidden)?
        .map(decode.into_iter().chain([Step::from(resize.field(field.to_owned()))]))
}

impl Comparer {
    pub fn new(dataset: &Dataset, options: &DedupOptions) -> Result<Self> {
        let (method, field) = field::choose(&probed_schema(dataset)?, options)?;
        ensure(options.threshold.is_none() || method == DedupMethod::Text, || {
            "threshold is only for the method text".into()
        })?;
        ensure(options.distance.is_none() || method == DedupMethod::Image, || {
            "distance is only for the method image".into()
        })?;
        let threshold = options.threshold.unwrap_or(THRESHOLD);
        let distance = options.distance.unwrap_or(DISTANCE);
        ensure((0.3..=1.0).contains(&threshold), || "threshold must be from 0.3 to 1".into())?;
        ensure(distance <= 10, || "distance must be from 0 to 10".into())?;
        let is_field_given = options.field.is_some();
        let settings = Settings { method, field, is_field_given, threshold, distance };
        Ok(Self::with(settings, options.converter.clone()))
    }

    pub fn with(settings: Settings, converter: ObjectConverter) -> Self {
        let how = match settings.method {
            DedupMethod::Exact => How::Exact,
            DedupMethod::Text => How::Text(Box::new(Texts::new(settings.threshold))),
            DedupMethod::Image => How::Image(Box::new(Images::new(settings.distance))),
        };
        Self { how, settings, converter }
    }

    pub fn prepare(&self, dataset: &Dataset) -> Result<Prepared> {
        let is_random_op = |step: &&Step| matches!(step, Step::Op(_)) && step.is_random();
        if let Some(op) = dataset.pipeline.transforms().find(is_random_op) {
            let problem = format!("{} is random, so copies would differ; leave it out", op.name());
            return Err(Error::Argument(problem));
        }
        let read = match (&self.how, &self.settings.field) {
            (How::Image(_), Some(field)) => {
                resized(dataset, field, Resize::new([image::SIDE as u32; 2]))?
            }
            _ => dataset.clone(),
        };
        Ok(Prepared { read, plain: dataset.clone() })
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

    /// A stored sketch as `similarity` takes it.
    pub fn ready(&self, sketch: Vec<u8>) -> Vec<u8> {
        if matches!(self.how, How::Text(_)) { text::sorted(&sketch) } else { sketch }
    }

    /// How alike two sketches are, if they are of duplicates.
    pub fn similarity(&self, a: &[u8], b: &[u8]) -> Option<f64> {
        match &self.how {
            How::Exact => (a == b).then_some(1.0),
            How::Text(texts) => {
                Some(text::jaccard(a, b)).filter(|&similarity| similarity >= texts.threshold)
            }
            How::Image(_) => image::similarity(a, b),
        }
    }

    pub fn is_compared(&self, name: &str) -> bool {
        self.settings.field.as_ref().is_none_or(|field| field == name)
    }

    pub fn sample(&self, dataset: &Dataset, index: u64) -> Result<Sample> {
        self.converter.sample(dataset, index, |name| self.is_compared(name))
    }

    /// A hash of the compared values. `None` if all are missing.
    fn content_hash(&self, dataset: &Dataset, index: u64) -> Result<Option<u128>> {
        let sample = self.sample(dataset, index)?;
        let mut bytes = Vec::new();
        let mut fields: Vec<_> = sample.iter().map(|(name, value)| (&**name, value)).collect();
        fields.retain(|(name, value)| self.is_compared(name) && !matches!(value, Value::Null));
        fields.sort_unstable_by_key(|&(name, _)| name);
        for (name, value) in fields.iter().filter(|(_, value)| value.as_array().is_none()) {
            stored_len(value).map_err(|what| unsupported(dataset, index, name, what))?;
        }
        spill::flatten("", fields.iter().copied(), &mut bytes);
        Ok((!fields.is_empty()).then(|| xxh3_128(&bytes)))
    }

    /// `None` if the value is missing, which is a duplicate of nothing.
    pub fn sign(
        &self,
        Prepared { read, plain }: &Prepared,
        index: u64,
    ) -> Result<Option<Signature>> {
        let exact = |keys: &dyn Fn(u64) -> Vec<u64>| {
            let hash = self.content_hash(plain, index)?;
            Ok(hash.map(|hash| Signature {
                keys: keys(hash as u64),
                sketch: hash.to_le_bytes().into(),
            }))
        };
        let field = self.settings.field.as_deref().unwrap_or_default();
        match &self.how {
            How::Exact => exact(&|hash| vec![hash]),
            How::Text(texts) => match self.sample(read, index)?.get(field) {
                None | Some(Value::Null) => Ok(None),
                Some(Value::Text(text)) => Ok(Some(texts.sign(text))),
                Some(Value::Bytes(bytes)) if let Ok(text) = str::from_utf8(bytes) => {
                    Ok(Some(texts.sign(text)))
                }
                _ => Err(blame(read, index, "dedup", "its value is not text".into())),
            },
            How::Image(images) => match self.sample(read, index) {
                Ok(sample) => {
                    let signed =
                        sample.get(field).and_then(|pixels| images.sign(pixels.as_array()?));
                    signed
                        .map_or_else(|| exact(&|hash| images.keys(hash)), |signed| Ok(Some(signed)))
                }
                Err(Error::Sample(error))
                    if error.op != "read"
                        && matches!(self.content_hash(plain, index), Ok(None)) =>
                {
                    Ok(None)
                }
                Err(error) => Err(error),
            },
        }
    }
}
