//! The pass before the plan, which finds each sample's entry and each field's type.

use feedline_core::{Kind, Result, Sample, Value};
use feedline_io::packed::{Column, Manifest, Type};
use serde::{Deserialize, Serialize};

use super::draft::{Draft, DraftSpec};
use super::entry::Entry;
use super::input::{Input, InputSpec};
use super::spill::{SpillOrder, Spiller, Spilling};
use crate::job::Job;
use crate::remote::{Handler, JobInputs, TaskSpec, from_text};
use crate::samples::Skipped;

#[derive(Default, Serialize, Deserialize)]
pub struct Scan {
    /// In the end they are in the order of their indices.
    pub entries: Vec<Entry>,
    pub columns: Vec<Column>,
    pub skipped: Skipped,
}

impl Input {
    /// The scan of image files as they are, for which their listing is enough.
    pub fn listed(&self, manifest: &Manifest) -> Option<Result<Scan>> {
        let dataset = &self.dataset;
        let fields = &self.dataset.schema().fields;
        let is_listed = |name: &str| dataset.samples().column_value(0, name).is_some();
        let are_files = dataset.sources().all(|source| source.format == "image_folder")
            && fields
                .iter()
                .all(|field| field.kind == Kind::EncodedImage || is_listed(&field.name))
            && manifest.by.field().is_none_or(is_listed)
            && dataset.pipeline.transforms().next().is_none();
        let entry = |index| {
            let listed_len = |name| {
                dataset.samples().column_value(index, name).map(|view| view.bytes.len() as u64)
            };
            let len = |name| listed_len(name).or(dataset.samples().stored_size(index));
            let lens: Vec<u64> = fields.iter().map(|field| len(&field.name).unwrap_or(0)).collect();
            let value =
                manifest.by.field().and_then(|name| dataset.samples().column_value(index, name));
            let value = value.map(|view| view.to_array().map(Value::Array)).transpose()?;
            let key = self.try_key(index, &dataset.key(index)?)?;
            self.entry(manifest, index, &key, &lens, value.as_ref())
        };
        (are_files && self.spec.key_field.is_none() && !self.spec.skips_bad).then(|| {
            let entries = (0..dataset.len()).map(entry).collect::<Result<_>>()?;
            Ok(Scan { entries, columns: self.declared(), ..Scan::default() })
        })
    }

    /// Reads the samples at `indices`.
    pub fn scan_partition(
        &self,
        job: &Job,
        manifest: &Manifest,
        spilling: Option<Spilling<'_>>,
        indices: &[u64],
    ) -> Result<Scan> {
        let mut part = Scan { columns: self.declared(), ..Scan::default() };
        let mut spiller = spilling.map(Spiller::new);
        for &index in indices {
            job.advance(1)?;
            let read = self.sample(index).and_then(|(key, sample)| {
                Ok((self.measure(manifest, index, &key, &sample)?, key, sample))
            });
            let Some((entry, key, sample)) = part.skipped.tolerate(read, self.spec.skips_bad)?
            else {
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
    pub fn scan(&self, draft: &Draft<'_>, order: Option<&SpillOrder>) -> Result<Scan> {
        let job = &draft.job;
        let spilling = order.map(|order| (&draft.scratch, order));
        let spec =
            || ScanSpec { draft: draft.spec(), input: self.spec.clone(), order: order.cloned() };
        let remote = job.remote(spec)?;
        let task = |_, indices: &[u64]| match &remote {
            Some(remote) => remote.run(&indices.into(), indices.len() as u64),
            None => self.scan_partition(job, &draft.manifest, spilling, indices),
        };
        let mut whole = Scan { columns: self.declared(), ..Scan::default() };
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

impl Scan {
    /// `guess` is where it probably is. One that is new was missing in all samples so far.
    fn column(&mut self, name: &str, guess: usize) -> &mut Column {
        let usual = self.columns.get(guess).is_some_and(|own| own.name == name).then_some(guess);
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

#[derive(Serialize, Deserialize)]
pub struct ScanSpec {
    draft: DraftSpec,
    input: InputSpec,
    order: Option<SpillOrder>,
}

impl TaskSpec for ScanSpec {
    const NAME: &'static str = "scan";
    type Task = Vec<u64>;
    type Output = Scan;

    fn prepare(self, inputs: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let manifest = from_text(&self.draft.manifest);
        let home = self.draft.home.open()?;
        let scratch = home.folder.0.join(self.draft.scratch);
        let input = self.input.open(inputs, &home, &manifest)?;
        Ok(Box::new(move |indices, job| {
            let _pins = input.dataset.storage().pin_each(indices.iter().copied());
            let spilling = self.order.as_ref().map(|order| (&scratch, order));
            input.scan_partition(job, &manifest, spilling, &indices)
        }))
    }
}
