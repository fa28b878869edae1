//! Datasets whose samples are files of any kinds, paired by name with `patterns=`.

mod content;
mod shard;
mod volumes;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Field, Progress, Result, Schema, Source, Summary};
use feedline_format_core::patterns::{Groups, Patterns};
use feedline_formats::Format;
use feedline_store::listing::note;
use feedline_store::sharded::{Shard, Sharded};
use feedline_store::{Address, Object, Origin, Places, Replicas, Stores, is_pattern};

use self::content::Content;
use self::shard::Paired;
use crate::file_set::first_available;
use crate::{OpenOptions, detect};

/// A folder, and the files in it that the patterns could match.
struct Folder {
    root: Address,
    /// The folder and its mirrors, if it has any.
    replicas: Option<Arc<Replicas>>,
    /// Sorted by name.
    files: Vec<Object>,
}

/// The paired files at `paths`, or `None` if another format reads them.
pub fn open(
    stores: &Arc<Stores>,
    paths: &[PathBuf],
    options: &OpenOptions,
) -> Result<Option<Arc<dyn Source>>> {
    let Some(given) = &options.patterns else { return Ok(None) };
    if options.format == Some(Format::Volumes) {
        return Ok(None);
    }
    if options.grows() {
        let message = "files that patterns= pairs cannot be watched or followed";
        return Err(Error::Argument(message.into()));
    }
    if let Some(format) = options.format {
        options.check_for(format)?;
        return Err(Error::Argument(format!(
            "patterns= reads each file by its extension; leave out format={:?}",
            format.name()
        )));
    }
    let patterns = Patterns::new(given)?;
    let mut summary = Summary::new("paired", String::new(), 0);
    let list = |path: &PathBuf| Folder::list(path, stores, &patterns, options, &mut summary.notes);
    let folders = paths.iter().map(list).collect::<Result<Vec<_>>>()?;
    if folders.iter().all(|folder| folder.has_only_local_volumes(&patterns)) {
        return Ok(None);
    }
    // Of the options of other formats, only those of text apply.
    options.check_for(Format::Text)?;

    let mut fields = None::<Vec<Field>>;
    let mut shards = Vec::<Box<dyn Shard>>::new();
    let mut reading = format!("paired {given:?} {:?}", options.encoding);
    for folder in &folders {
        let samples = folder.samples(&patterns, options, &mut summary.notes)?;
        let (folder_fields, shard) = Paired::new(folder, &samples, &patterns, options)?;
        reading += &shard.reading();
        shards.push(Box::new(shard));
        fields = Some(match fields {
            None => folder_fields,
            Some(earlier) => common_fields(earlier, &folder_fields).ok_or_else(|| {
                let [first, other] = [&folders[0], folder].map(|folder| folder.root.place());
                Error::Source(format!(
                    "the patterns match other kinds of files in {other} than in {first}"
                ))
            })?,
        });
    }
    let roots: Vec<Address> = folders.iter().map(|folder| folder.root.clone()).collect();
    let location = roots.iter().map(Address::place).collect::<Vec<_>>().join(" + ");
    let has_server = folders[0].replicas.as_ref().is_some_and(|copies| copies.any_is_remote());
    let origin = Origin::files(stores, roots[0].clone(), roots).with_remote_mirror(has_server);
    let mut schema = Schema::new(fields.unwrap_or_default());
    schema.home = origin.home();
    summary.location = location.clone();
    Ok(Some(Arc::new(Sharded::new(shards, None, schema, summary, (location, reading), stores)?)))
}

fn common_fields(ours: Vec<Field>, theirs: &[Field]) -> Option<Vec<Field>> {
    if ours.len() != theirs.len() {
        return None;
    }
    ours.into_iter().zip(theirs).map(|(ours, theirs)| ours.common_with(theirs)).collect()
}

/// The files in the folders of `root` that `patterns` name. Other folders are not listed.
fn list_files(root: &Address, patterns: &Patterns, progress: &Progress) -> Result<Vec<Object>> {
    let is_local = root.local().is_some();
    if !root.can_list() {
        return Err(match root.local() {
            Some(path) if !path.exists() => {
                Error::NotFound(format!("{} does not exist; check the path", root.place()))
            }
            _ => Error::Argument(format!(
                "patterns= requires a folder on a disk or in a bucket, and {} is not one",
                root.place()
            )),
        });
    }
    let mut depths = BTreeMap::<&str, usize>::new();
    for (folder, depth) in patterns.folders() {
        let known = depths.entry(folder).or_default();
        *known = depth.max(*known);
    }
    let mut files = Vec::new();
    for (&folder, &depth) in &depths {
        let address = if folder.is_empty() { root.clone() } else { root.join(folder) };
        // A bucket is always listed to any depth.
        let is_covered = depths.keys().any(|&other| other != folder && folder.starts_with(other));
        if !address.can_list() || is_covered && !is_local {
            continue;
        }
        for mut file in address.list(depth, progress)? {
            file.name.insert_str(0, folder);
            files.push(file);
        }
    }
    files.retain(|file| !detect::is_unfinished(&file.name));
    files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    files.dedup_by(|a, b| a.name == b.name);
    Ok(files)
}

impl Folder {
    /// Lists `path`, or else the first of its mirrors that can be listed.
    fn list(
        path: &Path,
        stores: &Arc<Stores>,
        patterns: &Patterns,
        options: &OpenOptions,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        if is_pattern(path) {
            return Err(Error::Argument(
                "with patterns=, open a folder and not a glob; put the wildcards in the patterns"
                    .into(),
            ));
        }
        let places = Places::new(path, stores, &options.mirrors)?;
        let roots = places.all.iter().map(|(path, stores)| stores.address(path));
        let roots = roots.collect::<Result<Vec<_>>>()?;
        let replicas = (roots.len() > 1).then(|| places.replicas(roots.clone())).transpose()?;
        let list = |root: &Address, _: &mut _| list_files(root, patterns, &options.progress);
        let (at, files) = first_available(&roots, Address::place, notes, list)?;
        Ok(Self { root: roots[at].clone(), replicas, files })
    }

    /// Whether the volumes format reads it. That format ignores sidecars, such as BIDS's .json.
    fn has_only_local_volumes(&self, patterns: &Patterns) -> bool {
        if self.root.local().is_none() || self.replicas.is_some() {
            return false;
        }
        let mut has_volume = vec![false; patterns.fields.len()];
        for file in &self.files {
            let Some(&(field, _)) = patterns.roles(&file.name).first() else { continue };
            match Content::of(&file.name) {
                Content::Array | Content::Volume => has_volume[field] = true,
                Content::Image | Content::Audio | Content::Video => return false,
                Content::Text | Content::Json | Content::Bytes => {}
            }
        }
        has_volume.into_iter().all(|has| has)
    }

    /// Each sample's key and files.
    fn samples(
        &self,
        patterns: &Patterns,
        options: &OpenOptions,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(String, Vec<&Object>)>> {
        let location = self.root.place();
        let names: Vec<&str> = self.files.iter().map(|file| file.name.as_str()).collect();
        let root = location.trim_end_matches('/');
        let mut groups = Groups::new(root, &patterns.fields, &names, |name| patterns.roles(name))?;
        let is_unmatched = |&field: &usize| {
            groups.complete.is_empty() && groups.incomplete.iter().all(|it| it[field].is_none())
        };
        if let Some(field) = (0..patterns.fields.len()).find(is_unmatched) {
            return Err(self.no_match(patterns.text(field), &groups.others, &options.progress));
        }
        // YOLO's tools write the names of the classes beside the labels.
        let is_sidecar = |&file: &usize| {
            let name = names[file].rsplit('/').next().unwrap_or_default();
            name == "classes.txt" || detect::is_readme(name)
        };
        groups.incomplete.retain(|group| !group.iter().flatten().all(is_sidecar));
        notes.extend(groups.check_complete(Some(patterns), options.skip_incomplete, "samples")?);
        if groups.complete.is_empty() {
            return Err(self.no_match(patterns.text(0), &groups.others, &options.progress));
        }

        // Other kinds of files, and other folders, were left out on purpose.
        let folder_and_kind = |file: usize| {
            (names[file].rsplit_once('/').map(|(folder, _)| folder), Content::of(names[file]))
        };
        let used = groups.complete.iter().flat_map(|(_, files)| files);
        let used: HashSet<_> = used.map(|&file| folder_and_kind(file)).collect();
        let others = groups.others.iter().copied();
        let others =
            others.filter(|file| !is_sidecar(file) && used.contains(&folder_and_kind(*file)));
        notes.extend(note("files that match no pattern were skipped", &groups.skipped(others)));

        let objects = |files: Vec<usize>| files.into_iter().map(|file| &self.files[file]).collect();
        Ok(groups.complete.into_iter().map(|(key, files)| (key, objects(files))).collect())
    }

    fn no_match(&self, pattern: &str, unmatched: &[usize], progress: &Progress) -> Error {
        let location = self.root.place();
        let example = match unmatched.first() {
            Some(&file) => Some(self.files[file].name.clone()),
            None => match self.root.list(usize::MAX, progress) {
                Ok(all) => all.into_iter().map(|file| file.name).min(),
                Err(error) => return error,
            },
        };
        match example {
            Some(example) => Error::Source(format!(
                "no file in {location} matches {pattern:?}; a pattern is for a path such as {example}"
            )),
            None => {
                Error::NotFound(format!("{location} does not exist, or is empty; check the path"))
            }
        }
    }
}
