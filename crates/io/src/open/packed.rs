//! Opening a packed dataset: which revision, from which copy, and which of its samples.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_format_core::condition::{Comparison, Condition};
use feedline_format_core::scalar::Scalar;
use feedline_formats::registry;
use feedline_packed::Index;
use feedline_packed::{Folder, Manifest, OWN, Packed, ShardEntry, partition_of, unfinished};
use feedline_store::{Places, Replicas, Stores, is_pattern, parallel};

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
        // A bucket's folder may be called train.parquet, but a list of those is taken for files.
        None if is_named_as_a_file && !(is_alone && folder.0.can_list()) => Ok(None),
        None if folder.0.can_list() && folder.0.object(String::new())?.is_some() => Ok(None),
        None => match folder.latest() {
            Err(Error::NotFound(_)) => Ok(None),
            latest => latest,
        },
    }
}

/// The manifest of the first copy that has one, with a note unless that is the source. `None` if
/// the data is not packed.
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
            Ok(Some((manifest, place))) => {
                let revision = manifest.revision;
                let note =
                    format!("the manifest is that of revision {revision} at {place}, since {why}");
                return Ok(Some((manifest, Some(note))));
            }
            // The source is down, and a mirror may have files that are not packed.
            Ok(None) => drop(failure.take_if(|error| matches!(error, Error::Source(_)))),
            Err(_) => {}
        }
    }
    failure.map_or(Ok(None), Err)
}

fn may_match(manifest: &Manifest, shard: &ShardEntry, comparisons: &[Comparison]) -> bool {
    let holds = |value: &Scalar| comparisons.iter().all(|each| each.matches(value));
    match (shard.bounds(), manifest.partitions) {
        (Some([min, max]), _) => comparisons.iter().all(|each| each.may_match_within(&min, &max)),
        (_, Some(count)) => comparisons.iter().filter_map(Comparison::choices).all(|choices| {
            choices.iter().any(|choice| Some(partition_of(choice.hash(), count)) == shard.partition)
        }),
        _ => {
            comparisons.is_empty()
                || shard.values.iter().any(|value| holds(&Scalar::from_json(value)))
        }
    }
}

/// The rows of the shards with `numbers` for which all `comparisons` of the partitioning's field may
/// hold, and whether they surely do.
fn matching_rows(
    (manifest, replicas): (&Manifest, &Arc<Replicas>),
    numbers: &[usize],
    comparisons: &[Comparison],
) -> Result<(Vec<u64>, bool)> {
    let each = parallel::map(numbers, |&number| {
        let values = Index::new(replicas, &manifest.shards[number]).measures()?.values;
        let holds = |value: &Scalar| {
            (!matches!(value, Scalar::Digest(_)))
                .then(|| comparisons.iter().all(|each| each.matches(value)))
        };
        Ok(values.iter().map(holds).collect::<Vec<_>>())
    });
    let each =
        each.into_iter().collect::<Result<Vec<_>, feedline_core::Fault>>().map_err(|fault| {
            Error::Source(format!("{}: {}", replicas.first().place(), fault.reason()))
        })?;
    let verdicts = || each.iter().flatten();
    let rows = verdicts().zip(0..).filter_map(|(holds, row)| holds.unwrap_or(true).then_some(row));
    Ok((rows.collect(), verdicts().all(Option::is_some)))
}

pub fn open(
    places: &Places,
    manifest: Manifest,
    options: &OpenOptions,
    notes: Vec<String>,
) -> Result<Part> {
    let roots = places.all.iter().map(|(path, stores)| stores.address(path));
    let replicas = places.replicas(roots.collect::<Result<_>>()?)?;
    let place = replicas.first().place();
    let format = manifest.format.as_read();
    if options.grows() || options.format.is_some_and(|given| given != format) {
        return Err(Error::Argument(format!(
            "{place} is a packed {} dataset, which takes no other format, nor watch or follow; \
             open it again to see a new revision",
            format.name()
        )));
    }
    options.check_for(format)?;
    let condition = options.for_reading().condition()?.fitted(&manifest.schema())?;
    let (own, mut others): (Vec<_>, Vec<_>) =
        condition.0.into_iter().partition(|each| Some(&*each.field) == manifest.by.field());
    let is_wanted = |&number: &usize| may_match(&manifest, &manifest.shards[number], &own);
    let numbers: Vec<usize> = (0..manifest.shards.len()).filter(is_wanted).collect();
    let rows = (!own.is_empty())
        .then(|| matching_rows((&manifest, &replicas), &numbers, &own))
        .transpose()?;
    if rows.as_ref().is_some_and(|(_, is_sure)| !is_sure) {
        others.extend(own);
    }
    let open = |columns: Option<&[String]>, notes| {
        let packed =
            Packed::new(manifest.clone(), &numbers, columns, (&replicas, places.stores()), notes);
        packed.map(|packed| Arc::new(packed) as _)
    };
    let source = open(options.columns.as_deref(), notes)?;
    let others = Condition(others);
    let judged = (!others.0.is_empty()).then(|| open(Some(&others.fields()), Vec::new()));
    Ok(Part {
        source,
        rows: rows.map(|(rows, _)| rows),
        test: judged.transpose()?.map(|source| (source, others)),
    })
}
