//! Opens a packed dataset: chooses the revision, the copy to read it from, and the matching samples.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Fault, Result, parallel};
use feedline_format_core::condition::{Comparison, Condition};
use feedline_format_core::scalar::Scalar;
use feedline_formats::registry;
use feedline_packed::{Folder, Index, Manifest, OWN, Packed, ShardEntry, partition_of, unfinished};
use feedline_store::{Places, Replicas, Stores, is_pattern};

use crate::OpenOptions;
use crate::open::Part;

/// The latest revision at `path`, if a packed dataset is there.
fn latest(path: &Path, folder: &Folder, is_alone: bool) -> Result<Option<u64>> {
    let text = path.to_string_lossy();
    let is_named_as_a_file = registry::by_name(&text).is_some();
    match folder.0.local() {
        Some(path) if path.join(OWN).is_dir() => {
            folder.latest()?.map(Some).ok_or_else(|| unfinished(&folder.place()))
        }
        Some(_) => Ok(None),
        None if text.contains('?') => Ok(None),
        // A bucket's folder may be called train.parquet, but a list of such names is treated as files.
        None if is_named_as_a_file && !(is_alone && folder.0.can_list()) => Ok(None),
        None if folder.0.can_list() && folder.0.object(String::new())?.is_some() => Ok(None),
        None => match folder.latest() {
            Err(Error::NotFound(_)) => Ok(None),
            latest => latest,
        },
    }
}

/// The manifest of the first copy that has one, with a note if that is a mirror. `None` if the data
/// is not packed.
pub fn find_manifest(
    places: &Places,
    revision: Option<u64>,
    is_alone: bool,
) -> Result<Option<(Manifest, Option<String>)>> {
    let read = |(path, stores): &(PathBuf, Arc<Stores>)| {
        if is_pattern(path) {
            return Ok(None);
        }
        let folder = Folder(stores.address(path)?);
        let Some(latest) = latest(path, &folder, is_alone)? else { return Ok(None) };
        if revision.is_none() {
            folder.refuse_lost_after(latest)?;
        }
        folder.read(revision.or(Some(latest))).map(|manifest| Some((manifest, folder.place())))
    };
    let mut failure = match read(&places.all[0]) {
        Ok(Some((manifest, _))) => return Ok(Some((manifest, None))),
        Ok(None) => None,
        Err(error) => Some(error),
    };
    let why = failure.as_ref().map_or("it has none".into(), Error::to_string);
    for mirror in places.all[1..].iter().map(read) {
        match mirror {
            Ok(Some((manifest, location))) => {
                let revision = manifest.revision;
                let note = format!(
                    "the manifest is that of revision {revision} at {location}, since {why}"
                );
                return Ok(Some((manifest, Some(note))));
            }
            // The source is down, and a mirror may have files that are not packed.
            Ok(None) => failure = failure.filter(|error| !matches!(error, Error::Source(_))),
            Err(_) => {}
        }
    }
    failure.map_or(Ok(None), Err)
}

fn matches_all(comparisons: &[Comparison], value: &Scalar) -> bool {
    comparisons.iter().all(|comparison| comparison.matches(value))
}

fn may_match(manifest: &Manifest, shard: &ShardEntry, comparisons: &[Comparison]) -> bool {
    match (shard.bounds(), manifest.partitions) {
        (Some([min, max]), _) => comparisons.iter().all(|each| each.may_match_within(&min, &max)),
        (_, Some(count)) => comparisons.iter().filter_map(Comparison::choices).all(|choices| {
            choices.iter().any(|choice| Some(partition_of(choice.hash(), count)) == shard.partition)
        }),
        _ if comparisons.is_empty() => true,
        _ => shard.values.iter().any(|value| matches_all(comparisons, &Scalar::from_json(value))),
    }
}

/// The rows of `shards` that may satisfy `comparisons` on the partitioning field, and whether all
/// of them certainly do. A value that is stored only as a hash cannot be compared.
fn matching_rows(
    replicas: &Arc<Replicas>,
    shards: &[&ShardEntry],
    comparisons: &[Comparison],
) -> Result<(Vec<u64>, bool), Fault> {
    let is_hash = |value: &Scalar| matches!(value, Scalar::Digest(_));
    let test = |value: &Scalar| (!is_hash(value)).then(|| matches_all(comparisons, value));
    let by_shard = parallel::map(shards, |shard| {
        Ok(Index::new(replicas, shard).measures()?.values.iter().map(test).collect())
    });
    let by_shard: Vec<Vec<_>> = by_shard.into_iter().collect::<Result<_, Fault>>()?;
    let results = || by_shard.iter().flatten();
    let rows =
        results().zip(0..).filter_map(|(is_match, row)| is_match.unwrap_or(true).then_some(row));
    Ok((rows.collect(), results().all(Option::is_some)))
}

pub fn open(
    places: &Places,
    manifest: Manifest,
    options: &OpenOptions,
    notes: Vec<String>,
) -> Result<Part> {
    let roots = places.all.iter().map(|(path, stores)| stores.address(path));
    let replicas = places.replicas(roots.collect::<Result<_>>()?)?;
    let location = replicas.first().place();
    let format = manifest.format.as_read();
    if options.grows() || options.format.is_some_and(|given| given != format) {
        return Err(Error::Argument(format!(
            "{location} is a packed {} dataset, which takes no other format, nor watch or follow; \
             open it again to see a new revision",
            format.name()
        )));
    }
    options.check_for(format)?;
    let condition = options.for_reading().condition()?.fitted(&manifest.schema())?;
    let (on_partition, mut remaining): (Vec<_>, Vec<_>) =
        condition.0.into_iter().partition(|each| Some(&*each.field) == manifest.by.field());
    let is_wanted = |&number: &usize| may_match(&manifest, &manifest.shards[number], &on_partition);
    let numbers: Vec<usize> = (0..manifest.shards.len()).filter(is_wanted).collect();
    let mut rows = None;
    if !on_partition.is_empty() {
        let shards: Vec<_> = numbers.iter().map(|&number| &manifest.shards[number]).collect();
        let (matching, is_exact) = matching_rows(&replicas, &shards, &on_partition)
            .map_err(|fault| Error::Source(format!("{location}: {}", fault.reason())))?;
        rows = Some(matching);
        if !is_exact {
            remaining.extend(on_partition);
        }
    }
    let open = |columns: Option<&[String]>, notes| -> Result<Arc<dyn feedline_core::Source>> {
        let stores = (&replicas, places.stores());
        Ok(Arc::new(Packed::new(manifest.clone(), &numbers, columns, stores, notes)?))
    };
    let mut part = Part { source: open(options.columns.as_deref(), notes)?, rows, test: None };
    if !remaining.is_empty() {
        let remaining = Condition(remaining);
        part.test = Some((open(Some(&remaining.fields()), Vec::new())?, remaining));
    }
    Ok(part)
}
