//! `feedline inspect`: what a dataset holds, without decoding it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use feedline_core::units::format_bytes;
use indicatif::{ProgressBar, ProgressState, ProgressStyle};
use serde::Serialize;

use crate::{DType, Dataset, Format, Kind, OpenOptions, Progress, Result};

/// More would bury the rest of the report. The JSON has all.
const CLASSES_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// An image folder, a folder of volumes, or an IDX file
    data: PathBuf,
    /// image_folder, volumes or idx, if it should not be detected
    #[arg(long)]
    format: Option<Format>,
    /// Image folders: the extensions of samples, separated by commas
    #[arg(long, value_delimiter = ',')]
    extensions: Option<Vec<String>>,
    /// IDX: the labels file, if its name does not follow from the images file's
    #[arg(long)]
    labels: Option<PathBuf>,
    /// Volumes: a field and the pattern of its files, such as image='*/ct.nii'; once for each field
    #[arg(long, value_name = "FIELD=PATTERN", value_parser = field_and_pattern)]
    pattern: Option<Vec<(String, String)>>,
    /// Volumes: leave out the cases that lack a file
    #[arg(long)]
    skip_incomplete: bool,
}

fn field_and_pattern(text: &str) -> Result<(String, String), &'static str> {
    let (field, pattern) = text.split_once('=').ok_or("write FIELD=PATTERN")?;
    Ok((field.into(), pattern.into()))
}

#[derive(Serialize)]
pub struct Report {
    path: String,
    format: &'static str,
    samples: u64,
    bytes: u64,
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
    samples: u64,
}

pub fn run(arguments: Arguments) -> Result<Report> {
    let mut options = OpenOptions::default();
    (options.format, options.extensions, options.labels) =
        (arguments.format, arguments.extensions, arguments.labels);
    (options.patterns, options.skip_incomplete) = (arguments.pattern, arguments.skip_incomplete);
    let spinner = spinner(options.progress.clone());
    let opened = crate::open_with(&arguments.data, &options);
    spinner.finish_and_clear();
    let dataset = opened?;
    let source = dataset.sources().next().cloned().unwrap_or_default();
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
        schema: schema.collect(),
        classes: classes(&dataset),
        notes: source.notes,
        problems: source.problems,
    })
}

/// It draws only if standard error is a terminal.
fn spinner(progress: Progress) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} opening: {files} files found");
    let files = move |_: &ProgressState, to: &mut dyn fmt::Write| {
        let _ = write!(to, "{}", progress.files());
    };
    let style = style.expect("the template is valid").with_key("files", files);
    let spinner = ProgressBar::new_spinner().with_style(style);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Every named class, and every label that occurs.
fn classes(dataset: &Dataset) -> Vec<Class> {
    let names = dataset.classes().unwrap_or_default();
    let mut counts = dataset.label_counts("label").unwrap_or_default();
    for label in 0..names.len() as i64 {
        counts.entry(label).or_default();
    }
    let name = |label: i64| names.get(label as usize).cloned().unwrap_or_else(|| label.to_string());
    counts.into_iter().map(|(label, samples)| Class { label, name: name(label), samples }).collect()
}

impl Report {
    pub fn has_problems(&self) -> bool {
        !self.problems.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |title: &str, text: &dyn fmt::Display| writeln!(f, "{title:9}{text}");
        line("path", &self.path)?;
        line("format", &self.format)?;
        line("samples", &self.samples)?;
        line("bytes", &format_args!("{} ({})", self.bytes, format_bytes(self.bytes)))?;
        for (number, field) in self.schema.iter().enumerate() {
            let title = if number == 0 { "schema" } else { "" };
            line(title, &format_args!("{}: {}", field.name, field.type_name))?;
        }
        let sizes = || self.classes.iter().map(|class| class.samples);
        match (sizes().min(), sizes().max(), self.classes.len()) {
            (Some(least), Some(most), count) if least < most => {
                line("classes", &format_args!("{count}, with {least} to {most} samples each"))?;
            }
            (Some(each), _, count) => {
                line("classes", &format_args!("{count}, each of size {each}"))?
            }
            _ => line("classes", &"none")?,
        }
        for Class { label, name, samples } in self.classes.iter().take(CLASSES_SHOWN) {
            let name = if *name == label.to_string() { String::new() } else { format!(" {name}") };
            line("", &format_args!("{label}{name}: {samples}"))?;
        }
        if let Some(more @ 1..) = self.classes.len().checked_sub(CLASSES_SHOWN) {
            line("", &format_args!("and {more} more; --json lists all"))?;
        }
        self.notes.iter().try_for_each(|note| line("note", note))?;
        self.problems.iter().try_for_each(|problem| line("problem", problem))
    }
}
