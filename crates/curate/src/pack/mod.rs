//! Writing a dataset as shards, and maintaining them.
//!
//! A pack scans the samples, plans the shards, writes each in a task of its own, and commits.

mod balance;
mod draft;
mod entry;
mod gc;
mod home;
mod input;
mod keep;
mod options;
mod parity;
mod partition;
mod reshard;
mod scan;
mod skew;
pub(crate) mod spill;
mod verify;

use std::path::Path;

use feedline_core::{Access, Error, Kind, Result, Step, ensure};
use feedline_dataset::Dataset;
use feedline_io::packed::{Manifest, OWN, Partitioning};
use serde::Serialize;

use self::draft::Draft;
pub use self::draft::WriteSpec;
use self::entry::Entry;
pub use self::gc::{GcOptions, GcReport, gc};
use self::home::{PackedFolder, writers};
use self::input::{Input, InputSpec};
pub use self::options::PackOptions;
use self::options::{SHARD_SIZE, count_for};
pub use self::parity::ParitySpec;
use self::partition::{bytes, partition};
pub use self::reshard::{ReshardOptions, ReshardReport, reshard};
use self::scan::Scan;
pub use self::scan::ScanSpec;
pub use self::skew::Skew;
use self::spill::SpillOrder;
pub use self::verify::{Damage, VerifyOptions, VerifyReport, VerifySpec, verify};
use crate::job::Id;
use crate::samples::{Skipped, check_outside};

const MAX_SKEW: f64 = 1.5;
const MAX_APPENDED: u64 = 16;
/// A longer compressed stream is spilled, or each shard would unpack it from its start.
const MAX_RUN: u64 = 64 << 20;
/// The samples that are measured to guess the bytes of all.
const SAMPLED: u64 = 64;

/// The result of [`pack`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PackReport {
    /// The destination.
    pub path: String,
    /// The revision that it has now.
    pub revision: u64,
    /// The samples of that revision.
    pub samples: u64,
    /// Those of them that are new.
    pub added: u64,
    /// The bad samples that were left out.
    pub skipped: u64,
    /// What was wrong with the first 100 of those.
    pub reasons: Vec<String>,
    /// The revision's shards.
    pub shards: usize,
    /// The bytes of their files.
    pub bytes: u64,
    /// How even they are.
    pub skew: Skew,
    /// Whether an append has rewritten shards.
    pub rebalanced: bool,
    /// The tasks that an interrupted run had done.
    pub resumed_tasks: u64,
    /// The shards' files, from the destination.
    pub files: Vec<String>,
}

#[derive(Default)]
struct Added {
    samples: u64,
    skipped: Skipped,
    rebalanced: bool,
}

/// Writes `dataset` to the folder or URL `destination`, as shards under a manifest.
///
/// If it is interrupted, the same call resumes it.
pub fn pack(
    dataset: &Dataset,
    destination: impl AsRef<Path>,
    options: &PackOptions,
) -> Result<PackReport> {
    let home = PackedFolder::new(destination.as_ref(), &options.storage)?;
    check_steps(dataset)?;
    check_outside(dataset, &home.folder.0)?;
    let start = options.start(base(&home, options)?, dataset.metadata().splits())?;
    let key_field = options.key.clone().or(start.key_field.clone());
    for field in [start.by.field(), key_field.as_deref()].into_iter().flatten() {
        dataset.schema().clone().require(field)?;
    }
    let key_prefix = options.key_prefix.clone();
    let spec = InputSpec { shards: None, key_field, key_prefix, skips_bad: options.skip_bad };
    let input = Input { dataset: dataset.clone(), converter: options.converter.clone(), spec };
    if !dataset.schema().open && start.shards.is_empty() {
        options.adopt(&mut start.clone(), input.declared())?;
    }
    let version = dataset.scanner().results_version(&options.progress)?;
    let id = Id::new(version, ("pack", options.settings(), start.writer));
    let mut added = Added::default();
    let made =
        Draft::make(&home, start.clone(), (id, &options.progress, &options.cluster), |draft| {
            added = add(draft, &input, options)?;
            Ok(added.samples > 0)
        })?;
    let (manifest, resumed_tasks) = made.unwrap_or((start, 0));
    if manifest.shards.is_empty() {
        let first = added.skipped.reasons.first().map(|why| format!(" that is not bad; {why}"));
        let first = first.unwrap_or_default();
        return Err(Error::BadData(format!("there is no sample to pack{first}")));
    }
    Ok(PackReport {
        path: home.folder.place(),
        revision: manifest.revision,
        samples: manifest.samples(),
        added: added.samples,
        skipped: added.skipped.count,
        reasons: added.skipped.reasons,
        shards: manifest.shards.len(),
        bytes: manifest.data_files().map(|file| file.bytes).sum(),
        skew: Skew::of(&manifest.sizes()),
        rebalanced: added.rebalanced,
        resumed_tasks,
        files: manifest.data_files().map(|file| file.path.clone()).collect(),
    })
}

/// A folder of videos gives only their paths, since a clip needs just a part of each.
fn check_videos_are_read(dataset: &Dataset) -> Result<()> {
    let has_videos =
        dataset.sources().any(|own| matches!(own.format, "video_folder" | "frame_folder"));
    let has_paths =
        dataset.schema().fields.iter().any(|field| matches!(field.kind, Kind::Text | Kind::Frames));
    let has_only_paths = has_videos && has_paths && dataset.pipeline.transforms().next().is_none();
    ensure(!has_only_paths, || {
        "the shards would hold only the videos' paths; apply ReadFile first (--op ReadFile)".into()
    })
}

fn check_steps(dataset: &Dataset) -> Result<()> {
    dataset.batching().refuse_batch_ops("pack")?;
    dataset.scanner().check_memory("pack", 0)?;
    check_videos_are_read(dataset)?;
    let is_source = |step: &Step| matches!(step, Step::Callable(callable) if callable.is_source());
    let Some(step) =
        dataset.pipeline.transforms().find(|step| step.is_random() && !is_source(step))
    else {
        return Ok(());
    };
    let name = step.name();
    Err(Error::Argument(match step {
        Step::Callable(_) => format!(
            "{name} counts as random, and pack keeps one result for ever; if that depends on the \
             sample alone, wrap it in fl.pure({name})"
        ),
        _ => {
            format!("{name} is random, and pack keeps one result for ever; apply it when training")
        }
    }))
}

/// The revision to append to. Anything else in the destination is refused.
fn base(home: &PackedFolder, options: &PackOptions) -> Result<Option<Manifest>> {
    let folder = &home.folder;
    let place = home.folder.place();
    ensure(folder.0.local().is_some() || folder.0.can_list(), || {
        format!("{place} is on a web server, which cannot be written to")
    })?;
    ensure(folder.0.object(String::new())?.is_none(), || {
        format!("{place} is a file, not a folder")
    })?;
    let mut above = folder.0.local().into_iter().flat_map(Path::ancestors).skip(1);
    if let Some(outer) = above.find(|path| path.join(OWN).is_dir()) {
        return Err(Error::Argument(format!(
            "{place} lies within the packed dataset {}; choose another folder",
            outer.display()
        )));
    }
    if let Some(latest) = folder.latest()? {
        ensure(options.append, || {
            format!("{place} holds a packed dataset; append to it, or choose another folder")
        })?;
        return folder.read(Some(latest)).map(Some);
    }
    let files = home.list(&options.progress)?;
    match writers(&files, None).iter().position(Option::is_none).map(|at| &files[at]) {
        // Another writer has committed meanwhile.
        Some(_) if folder.has(1)? => Err(folder.overtaken(1)),
        Some(file) => Err(Error::Argument(format!(
            "{place} holds other data, such as {}; choose a new or empty folder",
            file.name
        ))),
        None => Ok(None),
    }
}

/// The bytes of all samples, going by a few.
fn estimate(input: &Input, manifest: &Manifest) -> Result<u64> {
    let len = input.dataset.len();
    let mut sum = 0;
    let mut count = 0;
    // Blocks are costly to load, and a compressed stream can only be read from its start.
    let has_blocks = input.dataset.storage().profile().access == Access::Blocks;
    let step = if has_blocks { 1 } else { len.div_ceil(SAMPLED).max(1) };
    for index in (0..len).step_by(step as usize).take(SAMPLED as usize) {
        let entry = input
            .sample(index)
            .and_then(|(key, sample)| input.measure(manifest, index, &key, &sample));
        if let Some(entry) = Skipped::default().tolerate(entry, true)? {
            sum += u64::from(entry.weight);
            count += 1;
        }
    }
    Ok((sum / count.max(1)).saturating_mul(len))
}

/// The scan, and whether it has spilled the samples.
fn scan(draft: &Draft<'_>, input: &Input, shards: Option<u64>) -> Result<(Scan, bool)> {
    let manifest = &draft.manifest;
    let storage = input.dataset.storage().profile();
    if let Some(scan) = input.listed(manifest) {
        return Ok((scan?, false));
    }
    let is_scattered = manifest.by != Partitioning::Size || !storage.is_in_order;
    let is_spilled = input.dataset.pipeline.transforms().next().is_some()
        || storage.longest_run > MAX_RUN
        || storage.access >= Access::Ranges && is_scattered;
    let count = match (&manifest.by, manifest.partitions.or(shards)) {
        (Partitioning::Hash(_), None) if is_spilled => {
            Some(count_for(estimate(input, manifest)?, manifest.shard_size)?)
        }
        (Partitioning::Hash(_), count) => count,
        _ => None,
    };
    let order = count.map_or(SpillOrder::Value, SpillOrder::Partition);
    Ok((input.scan(draft, is_spilled.then_some(&order))?, is_spilled))
}

fn add(draft: &mut Draft<'_>, input: &Input, options: &PackOptions) -> Result<Added> {
    let (Scan { entries, columns, skipped }, is_spilled) = scan(draft, input, options.shards)?;
    let mut added = Added { samples: entries.len() as u64, skipped, rebalanced: false };
    if entries.is_empty() {
        return Ok(added);
    }
    options.adopt(&mut draft.manifest, columns)?;
    draft.manifest.by.field().map(|field| draft.manifest.schema().require(field)).transpose()?;
    check_keys(draft, input, &entries)?;
    let manifest = &mut draft.manifest;
    let all = entries.iter().collect::<Vec<_>>();
    let is_first = manifest.shards.is_empty();
    let given = manifest.partitions.or(options.shards);
    if manifest.shard_size_is_derived && given.is_none() {
        // A few small shards at first must not make thousands of a large append.
        let least = bytes(&all) / (manifest.shards.len() as u64).max(MAX_APPENDED);
        manifest.shard_size = manifest.shard_size.max(least.min(SHARD_SIZE));
    }
    let count = given.map_or_else(|| count_for(bytes(&all), manifest.shard_size), Ok)?;
    if is_first && options.shards.is_some() {
        manifest.shard_size = bytes(&all).div_ceil(count.min(all.len() as u64));
        manifest.shard_size_is_derived = true;
    }
    manifest.partitions = matches!(manifest.by, Partitioning::Hash(_)).then_some(count);
    let plan = partition(&manifest.by, &all, count)?;
    let written = draft.write(&plan, Some(input).filter(|_| !is_spilled))?;
    draft.manifest.shards.extend(written);
    drop((plan, all));
    drop(entries);
    added.rebalanced =
        !is_first && reshard::rebalance(draft, options.max_skew.unwrap_or(MAX_SKEW))?;
    Ok(added)
}

/// Refuses a key that two samples have, be they new or in the dataset.
fn check_keys(draft: &Draft<'_>, input: &Input, entries: &[Entry]) -> Result<()> {
    let manifest = &draft.manifest;
    let old = draft.manifest.samples();
    let known = draft.home.indexes(&manifest.shards, |index| index.hashes())?.into_iter().flatten();
    let mut all: Vec<(u64, u64)> = known.zip(0..).collect();
    all.extend(entries.iter().map(|entry| (entry.hash, old + entry.index)));
    all.sort_unstable();
    let equal = all.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    let mut twins: Vec<(u64, u64)> = equal.map(|pair| (pair[1].1, pair[0].1)).collect();
    twins.sort_unstable();
    let packed = draft.home.dataset(manifest, &(0..manifest.shards.len()).collect::<Vec<_>>())?;
    let describe = |at: u64| match at.checked_sub(old) {
        Some(index) => Ok((input.sample(index)?.0, input.dataset.samples().location(index))),
        None => Ok::<_, Error>((packed.key(at)?, "a sample that is in the dataset".into())),
    };
    for &(later, earlier) in twins.iter().filter(|(later, _)| *later >= old) {
        let (key, place) = describe(later)?;
        let (its_key, its_place) = describe(earlier)?;
        if key == its_key {
            let advice = if earlier < old {
                "give key or key_prefix"
            } else {
                "give key, or append each part with its own key_prefix"
            };
            return Err(Error::BadData(format!(
                "keys collide: {key:?} is that of {place} and of {its_place} (repeated keys: {}); \
                 if these are different samples, {advice}",
                twins.len()
            )));
        }
    }
    Ok(())
}
