//! Finding the samples that repeat others, without comparing all pairs.
//!
//! Each sample gets a key in each of several bands, and a sketch. Samples whose keys agree in any
//! band are candidates, and their sketches decide. Keys, sketches and pairs lie on disk.

mod clusters;
mod field;
mod image;
mod levels;
mod matching;
mod method;
mod page;
mod selection;
mod settings;
mod signatures;
mod text;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use feedline_core::machine::default_memory;
use feedline_core::seed::combine;
use feedline_core::units::format_bytes;
use feedline_core::{Error, Progress, Result, cache_folder, ensure};
use feedline_dataset::Dataset;
use feedline_io::{Address, Object, StorageOptions, Stores, Upload, write_error};
use feedline_report::html;
use serde::Serialize;
use serde_json::json;

use self::clusters::Duplicate;
pub use self::matching::MatchSpec;
use self::matching::Matching;
use self::method::Comparer;
pub use self::selection::Selection;
pub use self::settings::DedupMethod;
use self::settings::Settings;
pub use self::signatures::SignSpec;
use self::signatures::Signatures;
use crate::Cluster;
use crate::job::{Id, Job, sweep, unreadable};
use crate::samples::{ObjectConverter, check_outside};

const CLUSTERS: &str = "clusters.jsonl";
const SELECTION: &str = "selection.json";
const PAGE: &str = "report.html";
const SCRATCH: &str = ".feedline-dedup-";
const CLUSTERS_VERSION: u32 = 1;
/// It rises when samples are signed differently, so that no earlier journal is used.
const SIGNATURE_VERSION: u32 = 2;
/// What stays in memory for each sample, if all are duplicates, and what a thread takes to hash.
const SAMPLE_BYTES: u64 = 28;
const THREAD_BYTES: u64 = 64_000_000;

/// What a sample is compared by.
struct Signature {
    /// One for each band.
    keys: Vec<u64>,
    sketch: Vec<u8>,
}

/// The options of [`dedup`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DedupOptions {
    /// By default the one that suits the field.
    pub method: Option<DedupMethod>,
    /// The field to compare. By default the image, or else the main text, or else all fields.
    pub field: Option<String>,
    /// Text: the least Jaccard similarity of the sets of word 5-grams. By default 0.8.
    pub threshold: Option<f64>,
    /// Images: the most bits in which the 64-bit perceptual hashes differ. By default 6.
    pub distance: Option<u32>,
    /// If it is there, only the samples that repeat one of this dataset are found.
    pub against: Option<Dataset>,
    /// The limit in bytes. By default a quarter of the machine's.
    pub memory: Option<u64>,
    /// A local folder for what does not fit. By default the output's, if that is local.
    pub scratch: Option<PathBuf>,
    /// Whether bad samples are counted and kept uncompared, instead of failing.
    pub skip_bad: bool,
    /// Credentials and settings for the output's store.
    pub storage: StorageOptions,
    /// Shows how far the job is, and can cancel it.
    pub progress: Progress,
    #[doc(hidden)]
    pub cluster: Cluster,
    #[doc(hidden)]
    pub converter: ObjectConverter,
}

/// The result of [`dedup`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DedupReport {
    /// How samples were compared.
    pub method: DedupMethod,
    /// By which field. `None` stands for all.
    pub field: Option<String>,
    /// All samples of the source.
    pub samples: u64,
    /// Those of the other dataset, if there is one.
    pub against: Option<u64>,
    /// The samples that the selection drops.
    pub duplicates: u64,
    /// The samples that those repeat.
    pub clusters: u64,
    /// The bad samples that could not be compared.
    pub skipped: u64,
    /// What was wrong with the first 100 of those.
    pub reasons: Vec<String>,
    /// The file with a line for each cluster.
    pub clusters_file: String,
    /// The file that [`Selection::read`] takes.
    pub selection: String,
    /// The HTML page.
    pub page: String,
    /// The tasks that an interrupted run had done.
    pub resumed_tasks: u64,
}

impl DedupReport {
    /// The findings in one sentence.
    pub fn summary(&self) -> String {
        let Self { duplicates, samples, clusters, .. } = self;
        let repeated = match self.against {
            Some(others) => format!("{clusters} of the other dataset's {others}"),
            None => format!("{clusters} others"),
        };
        let field = self.field.as_ref().map_or("all fields".into(), |name| format!("{name:?}"));
        let method = format!("{:?}", self.method).to_lowercase();
        format!(
            "{duplicates} of {samples} samples repeat {repeated}, by the method {method} on {field}"
        )
    }
}

/// Samples are numbered from the other dataset on, so that its own are the ones that are kept.
struct Numbering<'a> {
    source: &'a Dataset,
    other: Option<&'a Dataset>,
}

impl Numbering<'_> {
    fn all(&self) -> impl Iterator<Item = &Dataset> {
        self.other.into_iter().chain([self.source])
    }

    fn sample(&self, number: u32) -> (&Dataset, u64) {
        match self.other {
            Some(other) if u64::from(number) < other.len() => (other, number.into()),
            other => (self.source, u64::from(number) - other.map_or(0, Dataset::len)),
        }
    }
}

/// Finds the samples of `dataset` that repeat an earlier one, and writes the clusters, a selection
/// without them and a page to the folder or URL `destination`.
///
/// If it is interrupted, the same call resumes it.
pub fn dedup(
    dataset: &Dataset,
    destination: impl AsRef<Path>,
    options: &DedupOptions,
) -> Result<DedupReport> {
    dataset.scanner().check_memory("dedup", 0)?;
    let comparer = Comparer::new(dataset, options)?;
    let align = |other| field::align(dataset, other, &comparer.settings);
    let other = options.against.as_ref().map(align).transpose()?;
    let numbering = Numbering { source: dataset, other: other.as_ref() };
    let destination = Stores::new(options.storage.clone()).address(destination.as_ref())?;
    numbering.all().try_for_each(|own| check_outside(own, &destination))?;
    check_output(&destination, &options.progress)?;
    let prepared = numbering.all().map(|own| comparer.prepare(own)).collect::<Result<Vec<_>>>()?;
    let samples = numbering.all().map(Dataset::len).sum();
    let spare = spare_memory(samples, options.memory)?;
    let threads = feedline_core::machine::workers(None)?.clamp(1, (spare / THREAD_BYTES) as usize);
    let parts = matching::parts(samples, threads, spare / 2);
    let versions = prepared.iter().map(|it| it.read.scanner().results_version(&options.progress));
    let versions = versions.collect::<Result<Vec<_>>>()?;
    let Settings { method, field, .. } = &comparer.settings;
    let settings = (method, field, options.threshold, options.distance, options.skip_bad, parts);
    let version = versions.into_iter().try_fold(0, |hash, own| Some(combine(hash, own?)));
    let id = Id::new(version, ("dedup", SIGNATURE_VERSION, settings));
    let parent = scratch_parent(&destination, options)?;
    let scratch = Stores::default().address(&parent.join(format!("{SCRATCH}{:016x}", id.hash)))?;
    let mut job = Job::at(&scratch, id, &options.progress)?;
    job.threads = threads;
    job.cluster = options.cluster.clone();
    let work = || {
        let mut signatures = Signatures::default();
        for (at, own) in prepared.iter().enumerate() {
            let is_other = at + 1 < prepared.len();
            signatures.add(&job, &scratch, (&comparer, own), is_other, options.skip_bad)?;
        }
        let boundary = numbering.other.map(|other| other.len() as u32);
        let matching = Matching { comparer: &comparer, signatures: &signatures, boundary };
        let duplicates =
            clusters::find(&job, &matching, &matching.run(&job, &scratch, parts)?, spare / 4)?;
        let skipped = signatures.skipped.count;
        let reasons = std::mem::take(&mut signatures.skipped.reasons);
        drop(signatures);
        let [clusters_file, selection, page] =
            [CLUSTERS, SELECTION, PAGE].map(|name| destination.join(name).place());
        let report = DedupReport {
            method: comparer.settings.method,
            field: comparer.settings.field.clone(),
            samples: dataset.len(),
            against: numbering.other.map(Dataset::len),
            duplicates: duplicates.len() as u64,
            clusters: 0,
            skipped,
            reasons,
            clusters_file,
            selection,
            page,
            resumed_tasks: job.resumed(),
        };
        publish(&destination, report, (&comparer, &numbering), duplicates, &options.progress)
    };
    let report = work();
    if report.is_ok() || !id.is_resumable {
        let _ = scratch.remove_folder();
    }
    // Other jobs' work is of no use once this output is there, unless they only share the folder.
    let is_own = report.is_ok() && destination.local() == Some(&parent);
    sweep(&parent, SCRATCH, if is_own { Duration::ZERO } else { crate::job::MAX_JOURNAL_AGE });
    report
}

/// What is left of `memory` for the tasks.
fn spare_memory(samples: u64, memory: Option<u64>) -> Result<u64> {
    ensure(samples <= u32::MAX.into(), || {
        format!("{samples} samples are above the limit of 2^32 - 1")
    })?;
    let least = samples * SAMPLE_BYTES + THREAD_BYTES;
    let memory = memory.unwrap_or((default_memory() as u64).max(least));
    ensure(memory >= least, || {
        format!("memory must be at least {} for {samples} samples", format_bytes(least + 99_999))
    })?;
    Ok(memory - samples * SAMPLE_BYTES)
}

fn scratch_parent(destination: &Address, options: &DedupOptions) -> Result<PathBuf> {
    let given = options.scratch.as_deref().or(destination.local()).map(Path::to_owned);
    let folder = given.map_or_else(|| cache_folder("jobs"), Ok);
    let folder = folder.map_err(|error| {
        Error::Source(format!("there is no folder for scratch files ({error}); give scratch"))
    })?;
    let address = Stores::default().address(&folder).ok();
    let local = address.and_then(|address| address.local().map(Path::to_owned));
    local.ok_or_else(|| Error::Argument("scratch must be a local folder".into()))
}

/// The results of an earlier run may be replaced, but nothing else may be there.
fn check_output(destination: &Address, progress: &Progress) -> Result<()> {
    let place = destination.place();
    ensure(destination.object(String::new())?.is_none(), || {
        format!("{place} is a file, not a folder")
    })?;
    let is_new = destination.local().is_some_and(|path| !path.exists());
    let files = if is_new { Vec::new() } else { destination.list(usize::MAX, progress)? };
    for file in &files {
        ensure(is_result(file)?, || {
            format!("{place} holds other data, such as {}; choose a new or empty folder", file.name)
        })?;
    }
    Ok(())
}

/// Whether `file` has the name of a result, and begins as this job writes it.
fn is_result(file: &Object) -> Result<bool> {
    let page = html::page_start(page::TITLE);
    let starts: &[&str] = match &*file.name {
        CLUSTERS if file.size == 0 => return Ok(true),
        CLUSTERS => &[r#"{"version":1,"kept":{"index":"#, r#"{"version":1,"against":{"index":"#],
        SELECTION => &[r#"{"version":1,"samples":"#],
        PAGE => &[&page],
        _ => return Ok(false),
    };
    let found = file.read(0..file.size.min(page.len() as u64)).map_err(unreadable(file))?;
    Ok(starts.iter().any(|start| found.starts_with(start.as_bytes())))
}

fn write_cluster(
    numbering: &Numbering<'_>,
    cluster: &[Duplicate],
    file: &mut Upload,
) -> Result<()> {
    let named = |number| {
        let (dataset, index) = numbering.sample(number);
        Ok::<_, Error>(json!({"index": index, "key": dataset.key(index)?}))
    };
    let role = if numbering.other.is_some() { "against" } else { "kept" };
    let mut text = format!(
        "{{\"version\":{CLUSTERS_VERSION},\"{role}\":{},\"duplicates\":[",
        named(cluster[0].kept)?
    );
    for (at, duplicate) in cluster.iter().enumerate() {
        let mut member = named(duplicate.number)?;
        member["similarity"] = ((f64::from(duplicate.similarity) * 1e4).round() / 1e4).into();
        text += &format!("{member}{}", if at + 1 < cluster.len() { "," } else { "]}\n" });
        file.add(std::mem::take(&mut text).as_bytes())?;
    }
    Ok(())
}

fn publish(
    destination: &Address,
    mut report: DedupReport,
    (comparer, numbering): (&Comparer, &Numbering<'_>),
    mut duplicates: Vec<Duplicate>,
    progress: &Progress,
) -> Result<DedupReport> {
    progress.begin("writing", "duplicates", report.duplicates);
    let [mut clusters, mut page, mut selection] = [
        destination.join(CLUSTERS).upload(destination)?,
        destination.join(PAGE).upload(destination)?,
        destination.join(SELECTION).upload(destination)?,
    ];
    let dropped = duplicates.iter().map(|own| numbering.sample(own.number).1).collect();
    let written =
        serde_json::to_writer(&mut selection, &Selection::without(numbering.source, dropped)?);
    written.map_err(Into::into).and_then(|()| writeln!(selection)).map_err(write_error)?;
    duplicates.sort_unstable_by_key(|own| (own.kept, own.number));
    for cluster in duplicates.chunk_by(|a, b| a.kept == b.kept) {
        progress.check().and_then(|()| write_cluster(numbering, cluster, &mut clusters))?;
        progress.count_samples(cluster.len() as u64);
        report.clusters += 1;
    }
    page.add(page::render(&report, comparer, numbering, &duplicates)?.as_bytes())?;
    // Hours may have passed since the first look.
    check_output(destination, progress)?;
    [clusters, page, selection].into_iter().try_for_each(Upload::finish).map(|()| report)
}
