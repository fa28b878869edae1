//! `feedline inspect`: what a dataset holds, without decoding it.

use std::fmt;

use feedline_core::units::format_bytes;
use serde::Serialize;

use super::data::Arguments;
use crate::cli::Outcome;
use crate::{DType, Dataset, Kind, Result, Skew};

/// More would bury the rest of the report. The JSON has all.
const CLASSES_SHOWN: usize = 10;

#[derive(Serialize)]
pub struct Report {
    path: String,
    format: &'static str,
    samples: u64,
    bytes: u64,
    revision: Option<u64>,
    partitioning: Option<String>,
    skew: Option<Skew>,
    schema: Vec<FieldReport>,
    classes: Vec<Class>,
    notes: Vec<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct FieldReport {
    name: String,
    kind: Kind,
    dtype: Option<DType>,
    shape: Option<Vec<Option<usize>>>,
    #[serde(skip)]
    type_name: String,
}

#[derive(Serialize)]
struct Class {
    label: i64,
    name: String,
    /// In shards, the labels could only be counted by reading them all.
    samples: Option<u64>,
}

pub fn run(arguments: Arguments) -> Result<Report> {
    let dataset = arguments.open(false)?;
    let mut sources = dataset.sources().cloned();
    let mut source = sources.next().unwrap_or_default();
    for other in sources {
        source.location += &format!(", {}", other.location);
        source.bytes += other.bytes;
        source.shard_sizes.extend(other.shard_sizes);
        source.revision = None;
        source.partitioning = None;
        source.notes.extend(other.notes);
        source.problems.extend(other.problems);
    }
    let schema = dataset.schema().fields.iter().map(|field| FieldReport {
        name: field.name.to_string(),
        kind: field.kind,
        dtype: field.dtype,
        shape: field.shape.clone(),
        type_name: field.type_name(),
    });
    Ok(Report {
        path: source.location,
        format: source.format,
        samples: dataset.len(),
        bytes: source.bytes,
        revision: source.revision,
        partitioning: source.partitioning,
        skew: (!source.shard_sizes.is_empty()).then(|| Skew::of(&source.shard_sizes)),
        schema: schema.collect(),
        classes: classes(&dataset),
        notes: source.notes,
        problems: source.problems,
    })
}

/// Every named class, and every label that occurs.
fn classes(dataset: &Dataset) -> Vec<Class> {
    let names = dataset.classes().unwrap_or_default();
    let counted = dataset.metadata().label_counts("label");
    let are_counted = counted.is_some();
    let mut counts = counted.unwrap_or_default();
    for label in 0..names.len() as i64 {
        counts.entry(label).or_default();
    }
    let name = |label: i64| names.get(label as usize).cloned().unwrap_or_else(|| label.to_string());
    let class =
        |(label, count)| Class { label, name: name(label), samples: are_counted.then_some(count) };
    counts.into_iter().map(class).collect()
}

impl Outcome for Report {
    fn has_problems(&self) -> bool {
        !self.problems.is_empty()
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let mut line = |title: &str, text: &dyn fmt::Display| writeln!(f, "{title:9}{text}");
        line("path", &self.path)?;
        line("format", &self.format)?;
        line("samples", &self.samples)?;
        line("bytes", &format_args!("{} ({})", self.bytes, format_bytes(self.bytes)))?;
        if let Some((revision, by)) = self.revision.zip(self.partitioning.as_ref()) {
            line("packed", &format_args!("revision {revision}, by {by}"))?;
        }
        self.skew.iter().try_for_each(|skew| line("shards", skew))?;
        for (number, field) in self.schema.iter().enumerate() {
            let title = if number == 0 { "schema" } else { "" };
            line(title, &format_args!("{}: {}", field.name, field.type_name))?;
        }
        let sizes = || self.classes.iter().filter_map(|class| class.samples);
        match (sizes().min(), sizes().max(), self.classes.len()) {
            (Some(least), Some(most), count) if least < most => {
                line("classes", &format_args!("{count}, with {least} to {most} samples each"))?;
            }
            (Some(each), _, count) => {
                line("classes", &format_args!("{count}, each of size {each}"))?
            }
            (.., 0) => line("classes", &"none")?,
            (.., count) => line("classes", &count)?,
        }
        for Class { label, name, samples } in self.classes.iter().take(CLASSES_SHOWN) {
            let name = if *name == label.to_string() { String::new() } else { format!(" {name}") };
            let samples = samples.map(|count| format!(": {count}")).unwrap_or_default();
            line("", &format_args!("{label}{name}{samples}"))?;
        }
        if let Some(more @ 1..) = self.classes.len().checked_sub(CLASSES_SHOWN) {
            line("", &format_args!("and {more} more; --json lists all"))?;
        }
        self.notes.iter().try_for_each(|note| line("note", note))?;
        self.problems.iter().try_for_each(|problem| line("problem", problem))
    }
}
