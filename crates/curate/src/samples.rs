//! What the jobs share in reading a dataset: plain values, bad samples, and guarding the source.

use std::path::{Path, PathBuf};

use feedline_core::{Error, Fault, Field, Kind, Object, Result, Sample, Schema, Value};
use feedline_dataset::Dataset;
use feedline_io::Address;
use feedline_io::packed::Column;
use serde::{Deserialize, Serialize};

/// The reasons of this many skipped samples are kept.
const MAX_REASONS: usize = 100;
const PROBED: u64 = 16;

/// Converts a Python object to plain values, or else names its type.
#[derive(Clone, Debug, Default)]
pub struct ObjectConverter(pub Option<Convert>);

type Convert = fn(&Object) -> Result<Value, String>;

impl ObjectConverter {
    /// The sample, without opaque objects in the fields that are `wanted`.
    pub fn sample(
        &self,
        dataset: &Dataset,
        index: u64,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Sample> {
        let sample = dataset.sample(index, 0, 0)?;
        let is_opaque =
            |name: &str, value: &Value| matches!(value, Value::Object(_)) && wanted(name);
        let Some(converter) =
            self.0.as_ref().filter(|_| sample.iter().any(|(name, value)| is_opaque(name, value)))
        else {
            return Ok(sample);
        };
        let plain = sample.into_iter().map(|(name, value)| match value {
            Value::Object(object) if wanted(&name) => match converter(&object) {
                Ok(value) => Ok((name, value)),
                Err(what) => Err(unsupported(dataset, index, &name, &what)),
            },
            value => Ok((name, value)),
        });
        plain.collect()
    }
}

pub fn unsupported(dataset: &Dataset, index: u64, field: &str, what: &str) -> Error {
    Error::Argument(format!(
        "the {field:?} of {} holds {what}; only arrays, numbers, strings, bytes, None, and lists \
         and dicts of those can be taken",
        dataset.samples().location(index)
    ))
}

/// The schema, with what the first samples add to it: the fields that a callable hides, and which
/// bytes are images.
pub fn probed_schema(dataset: &Dataset) -> Result<Schema> {
    let mut schema = dataset.schema().clone();
    let is_vague = |field: &Field| matches!(field.kind, Kind::Bytes | Kind::Unknown);
    if !schema.open && !schema.fields.iter().any(is_vague) {
        return Ok(schema);
    }
    let mut seen = Vec::<Column>::new();
    for index in 0..dataset.len().min(PROBED) {
        let sample = Skipped::default().tolerate(dataset.sample(index, 0, 0), true)?;
        for (name, value) in sample.into_iter().flatten() {
            let column = match seen.iter().position(|column| *column.name == *name) {
                Some(at) => &mut seen[at],
                None => seen.push_mut(Column { name: name.to_string(), ..Column::default() }),
            };
            column.see(&value);
        }
    }
    for probed in seen.iter().map(Column::field) {
        let at = schema.require(&probed.name)?;
        match &mut schema.fields[at] {
            field if field.kind == Kind::Unknown => *field = probed,
            field if is_vague(field) && probed.kind == Kind::EncodedImage => {
                field.kind = probed.kind
            }
            _ => {}
        }
    }
    schema.open &= seen.is_empty();
    Ok(schema)
}

/// The error of a sample that is itself at fault in `job`.
pub fn blame(dataset: &Dataset, index: u64, job: &str, reason: String) -> Error {
    let key = dataset.key(index).unwrap_or_default();
    Fault::bad_data(reason).in_op(job).at(index, key, dataset.samples().location(index)).into()
}

/// The bad samples that were left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Skipped {
    pub count: u64,
    pub reasons: Vec<String>,
}

impl Skipped {
    /// `None` for a bad sample, if those are `tolerated`.
    pub fn tolerate<T>(&mut self, made: Result<T>, tolerated: bool) -> Result<Option<T>> {
        match made {
            Err(Error::Sample(error)) if error.bad_data && tolerated => {
                self.merge(Self { count: 1, reasons: vec![error.to_string()] });
                Ok(None)
            }
            made => made.map(Some),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.reasons.extend(other.reasons.into_iter().take(MAX_REASONS - self.reasons.len()));
    }
}

/// `path` with the links resolved in as much of it as exists.
fn resolved(path: &Path) -> PathBuf {
    let real = |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    path.ancestors().find_map(real).unwrap_or(path.into())
}

/// Refuses to write into a folder that `dataset` was listed from, which would change the dataset.
pub fn check_outside(dataset: &Dataset, destination: &Address) -> Result<()> {
    let place = destination.local().map_or(destination.place().into(), resolved);
    let sources = dataset.sources().filter(|source| source.revision.is_none());
    let mut places = sources
        .map(|source| Path::new(&source.location))
        .filter(|own| own.components().count() > 1);
    match places
        .find(|own| place.starts_with(own) || own.is_absolute() && place.starts_with(resolved(own)))
    {
        Some(source) => Err(Error::Argument(format!(
            "{} lies within the source {}, and would become a part of it; choose another folder",
            destination.place(),
            source.display()
        ))),
        None => Ok(()),
    }
}
