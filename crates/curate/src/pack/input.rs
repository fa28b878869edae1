//! The samples that a pack writes, and their keys, weights and partition values.

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Result, Sample, Value};
use feedline_dataset::Dataset;
use feedline_io::packed::{
    Column, Manifest, Partitioning, Scalar, stays_inside, stored_len, weight,
};
use serde::{Deserialize, Serialize};

use super::entry::{Entry, SpillLocation};
use super::home::PackedFolder;
use crate::remote::JobInputs;
use crate::samples::{ObjectConverter, blame, unsupported};

const MAX_KEY: usize = 4096;
/// Values lie in memory and in the indexes. Of a longer one, a hash partition keeps only the hash.
const MAX_HASHED: usize = 64;
const MAX_VALUE: usize = 1024;

/// The samples that are to be written, with their keys.
pub struct Input {
    pub dataset: Dataset,
    pub converter: ObjectConverter,
    pub spec: InputSpec,
}

impl Input {
    pub fn try_key(&self, index: u64, own: &str) -> Result<String> {
        let key = format!("{}{own}", self.spec.key_prefix);
        let problem = match () {
            () if key.len() > MAX_KEY => "is longer than 4096 bytes",
            () if key.is_empty() || key.contains('\0') => "is empty or has a zero byte",
            () if !stays_inside(&key) => "would lead out of the destination as a path",
            () => return Ok(key),
        };
        let shown = &key[..key.floor_char_boundary(200)];
        let place = self.dataset.samples().location(index);
        Err(Error::BadData(format!(
            "the key {shown:?} of {place} {problem}; name another field with key"
        )))
    }

    pub fn sample(&self, index: u64) -> Result<(String, Sample)> {
        let sample = self.converter.sample(&self.dataset, index, |_| true)?;
        let own = match &self.spec.key_field {
            None => self.dataset.key(index)?,
            Some(field) => match sample.get(field).and_then(Scalar::of) {
                Some(key @ (Scalar::Text(_) | Scalar::Integer(_))) => key.to_string(),
                _ => {
                    let reason = format!(
                        "its {field:?} is not a string or an integer, so it cannot be a key"
                    );
                    return Err(blame(&self.dataset, index, "pack", reason));
                }
            },
        };
        Ok((self.try_key(index, &own)?, sample))
    }

    /// What the schema says, unless a callable has the last word.
    pub fn declared(&self) -> Vec<Column> {
        let schema = self.dataset.schema();
        schema.fields.iter().filter(|_| !schema.open).map(Column::declared).collect()
    }

    /// The entry of a sample that has been read.
    pub fn measure(
        &self,
        manifest: &Manifest,
        index: u64,
        key: &str,
        sample: &Sample,
    ) -> Result<Entry> {
        let present = sample.iter().filter(|(_, value)| !matches!(value, Value::Null));
        let lens = present.map(|(name, value)| {
            stored_len(value).map_err(|what| unsupported(&self.dataset, index, name, what))
        });
        let lens = lens.collect::<Result<Vec<_>>>()?;
        let value = manifest.by.field().map(|field| sample.get(field).unwrap_or(&Value::Null));
        self.entry(manifest, index, key, &lens, value)
    }

    /// A sample that is read a second time must still belong where the plan has put it.
    pub fn check_unchanged(
        &self,
        manifest: &Manifest,
        entry: &Entry,
        key: &str,
        sample: &Sample,
    ) -> Result<()> {
        let now = self.measure(manifest, entry.index, key, sample)?;
        if (now.hash, now.value()) == (entry.hash, entry.value()) {
            return Ok(());
        }
        let location = self.dataset.samples().location(entry.index);
        Err(Error::BadData(format!("{location} has changed meanwhile; run it again")))
    }

    pub fn entry(
        &self,
        manifest: &Manifest,
        index: u64,
        key: &str,
        lens: &[u64],
        value: Option<&Value>,
    ) -> Result<Entry> {
        let scalar = |value| match (Scalar::of(value), &manifest.by) {
            (Some(Scalar::Text(text)), Partitioning::Hash(_)) if text.len() > MAX_HASHED => {
                Ok(Box::new(Scalar::Digest(Scalar::Text(text).hash())))
            }
            (Some(scalar), _) if value.byte_len() <= MAX_VALUE => Ok(Box::new(scalar)),
            _ => Err(Error::Argument(format!(
                "by {} needs one number or string of up to {MAX_VALUE} bytes, which {} does not have there",
                manifest.by,
                self.dataset.samples().location(index)
            ))),
        };
        let weight = weight(manifest.format, key, lens.iter().copied());
        Ok(Entry {
            index,
            hash: hash_bytes(key.as_bytes()),
            weight: weight.map_err(|reason| blame(&self.dataset, index, "pack", reason))?,
            value: value.map(scalar).transpose()?,
            spilled: SpillLocation::default(),
        })
    }
}

/// What a task runner needs to rebuild an [`Input`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputSpec {
    /// The numbers of the destination's own shards, if the samples are theirs.
    pub shards: Option<Vec<usize>>,
    pub key_field: Option<String>,
    pub key_prefix: String,
    pub skips_bad: bool,
}

impl InputSpec {
    pub fn open(
        self,
        inputs: &JobInputs,
        home: &PackedFolder,
        manifest: &Manifest,
    ) -> Result<Input> {
        let dataset = match &self.shards {
            Some(numbers) => home.dataset(manifest, numbers)?,
            None => inputs.dataset(0)?.clone(),
        };
        Ok(Input { dataset, converter: inputs.converter.clone(), spec: self })
    }
}
