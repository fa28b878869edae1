//! Files that look like data, but were replaced, deleted or never committed.

use std::collections::{BTreeMap, HashSet};

use feedline_core::{Error, Result, parallel};
use feedline_formats::{Format, registry};
use feedline_store::{Address, Found, Object, TableFormat};

use super::split_name;
use crate::OpenOptions;

/// Where Hadoop's committers keep the output of tasks that have not succeeded.
const STAGING_FOLDERS: [&str; 2] = ["_temporary", "__magic"];

/// Removes uncommitted output, and the results that `datasets` caches beside a saved dataset.
pub fn drop_uncommitted(found: &mut Found) {
    if !found.is_listed {
        return;
    }
    let paths = found.objects.iter().map(|object| split_name(&object.name));
    let saved: HashSet<String> =
        paths.filter(|(_, name)| *name == "state.json").map(|(folder, _)| folder.into()).collect();
    found.objects.retain(|object| {
        let (folder, name) = split_name(&object.name);
        let is_cache =
            name.starts_with("cache-") && name.ends_with(".arrow") && saved.contains(folder);
        !is_cache && !folder.split('/').any(|part| STAGING_FOLDERS.contains(&part))
    });
}

/// Rejects files that a folder or a glob found inside a table with a transaction log.
pub fn refuse_tables(found: &Found, options: &OpenOptions) -> Result<()> {
    if !found.is_listed {
        return Ok(());
    }
    let is_wanted = |object: &&Object| {
        options.format.is_none() || registry::by_name(&object.name) == options.format
    };
    let files: Vec<&Object> = found.objects.iter().filter(is_wanted).collect();
    for (table, format) in &found.tables {
        let folder = format!("{}/", table.trim_end_matches('/'));
        if files.iter().any(|file| file.place().starts_with(&folder)) {
            return Err(refusal(table, *format));
        }
    }
    let probes = candidates(found, &files);
    let has_log = |(folder, format): &(Address, TableFormat)| folder.has_log(*format);
    let is_table = match found.root.local() {
        Some(_) => probes.iter().map(has_log).collect(),
        None => parallel::map(&probes, has_log),
    };
    match probes.iter().zip(is_table).find(|(_, is_table)| *is_table) {
        Some(((folder, format), _)) => Err(refusal(&folder.place(), *format)),
        None => Ok(()),
    }
}

/// The folders that could be a table of `files`, each with the format to look for. A bucket's
/// listing has already shown the tables within it.
fn candidates(found: &Found, files: &[&Object]) -> Vec<(Address, TableFormat)> {
    let has_columnar = files.iter().any(|file| {
        registry::by_name(&file.name) == Some(Format::Parquet)
            || [".orc", ".avro"].iter().any(|extension| file.name.ends_with(extension))
    });
    let mut starts: Vec<Address> =
        found.folders.iter().filter(|folder| folder.local().is_none()).cloned().collect();
    let mut seen = HashSet::new();
    for file in files.iter().filter(|file| !file.is_remote()) {
        if seen.insert(split_name(&file.name).0) {
            // The walk starts with the parent.
            let folder = file.address.parent().resolved();
            starts.push(folder.join("file"));
        }
    }
    // Paimon keeps its files in folders such as `bucket-0`.
    let lists_bucket = files.iter().any(|file| file.name.contains("bucket-"));
    let mut candidates = BTreeMap::new();
    for mut child in starts {
        let mut has_only_partitions = true;
        let mut has_bucket = lists_bucket;
        loop {
            let folder = child.parent();
            let child_place = child.place();
            let location = folder.place();
            if location == child_place {
                break;
            }
            let name = split_name(child_place.trim_end_matches('/')).1;
            has_only_partitions &= name.contains('=') || child.local().is_some();
            has_bucket |= name.starts_with("bucket-");
            let is_possible = |format: &TableFormat| match format {
                TableFormat::Delta | TableFormat::Hudi => has_columnar,
                TableFormat::Iceberg => has_columnar && ["data", "metadata"].contains(&name),
                TableFormat::Paimon => has_columnar && has_bucket,
                TableFormat::SparkSink => has_only_partitions,
            };
            for format in TableFormat::ALL.into_iter().filter(is_possible) {
                candidates.insert((location.clone(), format), (folder.clone(), format));
            }
            child = folder;
        }
    }
    candidates.into_values().collect()
}

fn refusal(table: &str, format: TableFormat) -> Error {
    let (name, fix) = match format {
        TableFormat::Delta => (
            "a Delta Lake table",
            "Read it with the deltalake package. Unless it has deletion vectors or column mapping, \
             you can open its current files: fl.open(DeltaTable(path).file_uris())",
        ),
        TableFormat::Iceberg => (
            "an Apache Iceberg table",
            "Read it with pyiceberg. Unless it has delete files, you can open the list of files \
             that table.scan().plan_files() gives",
        ),
        TableFormat::Hudi => (
            "an Apache Hudi table",
            "Read it with the hudi package or Spark, and write a snapshot as plain Parquet",
        ),
        TableFormat::Paimon => (
            "an Apache Paimon table",
            "Read it with pypaimon or Spark, and write a snapshot as plain Parquet",
        ),
        TableFormat::SparkSink => (
            "the output of Spark Structured Streaming",
            "Read it with Spark, or open the list of files that spark.read.load(path).inputFiles() \
             gives",
        ),
    };
    Error::Source(format!(
        "{} is {name}, which is not supported: only its {} says which files are current, so \
         reading them all would give deleted or repeated rows. {fix}",
        table.trim_end_matches('/'),
        format.log_folder()
    ))
}
