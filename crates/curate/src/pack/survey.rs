//! The pass before the plan: each sample's key, weight and value, and the type of each field.

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Kind, Result, Sample, Value};
use feedline_dataset::Dataset;
use feedline_io::packed::{
    Column, Manifest, Partitioning, Scalar, Type, stays_inside, stored_len, weight,
};
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::errands::{InputRecipe, Surveying};
use super::spill::{SpillOrder, Spiller, Spilling, Spot};
use crate::job::Job;
use crate::samples::{Reveal, Skipped, blame, unfit};

const MAX_KEY: usize = 4096;
/// Values lie in memory and in the indexes. Of a longer one, a hash partition keeps only the hash.
const MAX_HASHED: usize = 64;
const MAX_VALUE: usize = 1024;

/// What the plan knows of a sample.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub index: u64,
    /// That of its key.
    pub hash: u64,
    pub weight: u32,
    /// It is there if the partitioning has a field.
    pub value: Option<Box<Scalar>>,
    /// Where it lies, if the samples were spilled.
    pub spot: Spot,
}

impl Entry {
    pub fn value(&self) -> &Scalar {
        self.value.as_deref().unwrap_or(&Scalar::Null)
    }

    /// What decides its hash partition.
    pub fn partition_hash(&self) -> u64 {
        self.value.as_deref().map_or(self.hash, Scalar::hash)
    }
}

/// The samples that are to be written, with their keys.
pub struct Input {
    pub dataset: Dataset,
    /// The numbers of the destination's own shards, if the samples are theirs.
    pub shards: Option<Vec<usize>>,
    pub key_field: Option<String>,
    pub key_prefix: String,
    pub reveal: Reveal,
    pub skips_bad: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    /// In the end they are in the order of their indices.
    pub entries: Vec<Entry>,
    pub columns: Vec<Column>,
    pub skipped: Skipped,
}

impl Input {
    pub fn plain(dataset: Dataset) -> Self {
        let (shards, key_field, key_prefix, reveal, skips_bad) = Default::default();
        Self { dataset, shards, key_field, key_prefix, reveal, skips_bad }
    }

    fn try_key(&self, index: u64, own: &str) -> Result<String> {
        let key = format!("{}{own}", self.key_prefix);
        let problem = match () {
            () if key.len() > MAX_KEY => "is longer than 4096 bytes",
            () if key.is_empty() || key.contains('\0') => "is empty or has a zero byte",
            () if !stays_inside(&key) => "would lead out of the destination as a path",
            () => return Ok(key),
        };
        let shown = &key[..key.floor_char_boundary(200)];
        let place = self.dataset.location(index);
        Err(Error::BadData(format!(
            "the key {shown:?} of {place} {problem}; name another field with key"
        )))
    }

    pub fn sample(&self, index: u64) -> Result<(String, Sample)> {
        let sample = self.reveal.sample(&self.dataset, index, |_| true)?;
        let own = match &self.key_field {
            None => self.dataset.key(index)?,
            Some(field) => match sample.get(field).and_then(Scalar::of) {
                Some(key @ (Scalar::Text(_) | Scalar::Integer(_))) => key.to_string(),
                _ => {
                    return Err(blame(
                        &self.dataset,
                        index,
                        "pack",
                        format!("its {field:?} is no string or whole number, and cannot be a key"),
                    ));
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
            stored_len(value).map_err(|what| unfit(&self.dataset, index, name, what))
        });
        let lens = lens.collect::<Result<Vec<_>>>()?;
        self.entry(
            manifest,
            index,
            key,
            &lens,
            manifest.by.field().map(|field| sample.get(field).unwrap_or(&Value::Null)),
        )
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
        Err(Error::BadData(format!(
            "{} has changed meanwhile; run it again",
            self.dataset.location(entry.index)
        )))
    }

    fn entry(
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
                self.dataset.location(index)
            ))),
        };
        let weight = weight(manifest.format, key, lens.iter().copied());
        Ok(Entry {
            index,
            hash: hash_bytes(key.as_bytes()),
            weight: weight.map_err(|reason| blame(&self.dataset, index, "pack", reason))?,
            value: value.map(scalar).transpose()?,
            spot: Spot::default(),
        })
    }

    /// The survey of image files as they are, for which their listing is enough.
    pub fn listed(&self, manifest: &Manifest) -> Option<Result<Survey>> {
        let dataset = &self.dataset;
        let fields = &self.dataset.schema().fields;
        let is_listed = |name: &str| dataset.listed(0, name).is_some();
        let are_files = dataset.sources().all(|source| source.format == "image_folder")
            && fields
                .iter()
                .all(|field| field.kind == Kind::EncodedImage || is_listed(&field.name))
            && manifest.by.field().is_none_or(is_listed)
            && dataset.steps().next().is_none();
        let entry = |index| {
            let len = |name| {
                dataset
                    .listed(index, name)
                    .map(|own| own.bytes.len() as u64)
                    .or(dataset.stored_size(index))
            };
            let lens: Vec<u64> = fields.iter().map(|field| len(&field.name).unwrap_or(0)).collect();
            let value = manifest.by.field().and_then(|name| dataset.listed(index, name));
            let value = value.map(|view| view.to_array().map(Value::Array)).transpose()?;
            self.entry(
                manifest,
                index,
                &self.try_key(index, &dataset.key(index)?)?,
                &lens,
                value.as_ref(),
            )
        };
        (are_files && self.key_field.is_none() && !self.skips_bad).then(|| {
            let entries = (0..dataset.len()).map(entry).collect::<Result<_>>()?;
            Ok(Survey { entries, columns: self.declared(), ..Survey::default() })
        })
    }

    /// Reads the samples at `indices`.
    pub fn survey_part(
        &self,
        job: &Job,
        manifest: &Manifest,
        spilling: Option<Spilling<'_>>,
        indices: &[u64],
    ) -> Result<Survey> {
        let mut part = Survey { columns: self.declared(), ..Survey::default() };
        let mut spiller = spilling.map(Spiller::new);
        for &index in indices {
            job.step(1)?;
            let read = self.sample(index).and_then(|(key, sample)| {
                Ok((self.measure(manifest, index, &key, &sample)?, key, sample))
            });
            let Some((entry, key, sample)) = part.skipped.sift(read, self.skips_bad)? else {
                continue;
            };
            part.see(&sample);
            part.entries.push(entry);
            spiller.iter_mut().try_for_each(|own| own.push(&key, &sample, &mut part.entries))?;
        }
        spiller.iter_mut().try_for_each(|own| own.flush(&mut part.entries))?;
        Ok(part)
    }

    /// Reads every sample. With an `order`, they are spilled.
    pub fn survey(&self, draft: &Draft<'_>, order: Option<&SpillOrder>) -> Result<Survey> {
        let job = &draft.job;
        let spilling = order.map(|order| (&draft.scratch, order));
        let courier = job.courier(|| Surveying {
            revision: draft.revision(),
            input: InputRecipe::of(self),
            order: order.cloned(),
        })?;
        let task = |_, indices: &[u64]| match &courier {
            Some(courier) => courier.run(&indices.into(), indices.len() as u64),
            None => self.survey_part(job, &draft.manifest, spilling, indices),
        };
        let mut whole = Survey { columns: self.declared(), ..Survey::default() };
        job.scan("reading", &self.dataset, task, |part| whole.merge(part))?;
        whole.entries.sort_unstable_by_key(|entry| entry.index);
        // A callable hides which field the classes are of.
        let is_label = |column: &&mut Column| {
            column.name == "label" && matches!(column.kind, Type::Numbers { .. })
        };
        if let Some(label) =
            whole.columns.iter_mut().find(is_label).filter(|_| self.dataset.schema().open)
        {
            label.classes = self.dataset.classes().map(Into::into);
        }
        Ok(whole)
    }
}

impl Survey {
    /// `hint` is where it probably is. One that is new was missing in all samples so far.
    fn column(&mut self, name: &str, hint: usize) -> &mut Column {
        let usual = self.columns.get(hint).is_some_and(|own| own.name == name).then_some(hint);
        match usual.or_else(|| self.columns.iter().position(|own| own.name == name)) {
            Some(at) => &mut self.columns[at],
            None => self.columns.push_mut(Column {
                name: name.into(),
                nullable: !self.entries.is_empty(),
                ..Column::default()
            }),
        }
    }

    fn see(&mut self, sample: &Sample) {
        for (at, (name, value)) in sample.iter().enumerate() {
            self.column(name, at).see(value);
        }
        if sample.iter().count() < self.columns.len() {
            self.columns.iter_mut().for_each(|own| own.nullable |= sample.get(&own.name).is_none());
        }
    }

    fn merge(&mut self, other: Self) {
        for own in self.columns.iter_mut().filter(|_| !other.entries.is_empty()) {
            own.nullable |= other.columns.iter().all(|theirs| theirs.name != own.name);
        }
        for (at, column) in other.columns.into_iter().enumerate() {
            self.column(&column.name, at).merge(column);
        }
        self.entries.extend(other.entries);
        self.skipped.merge(other.skipped);
    }
}
