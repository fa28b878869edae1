//! The fast path for local folders of images and volumes, whose readers take a whole folder.
//! This module decides cheaply whether a folder's layout needs a full listing instead.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use feedline_core::{Error, Result, Source};
use feedline_formats::volumes::is_volume;
use feedline_formats::{Format, registry};
use feedline_store::listing::{is_litter, is_table, readable};
use feedline_store::{Stores, find};

use super::{declared, media, metadata, needs_folder, splits};
use crate::OpenOptions;

/// The top folder of a dataset with splits has fewer entries than this.
const MAX_TOP_ENTRIES: usize = 64;
/// The number of paths that are sampled to find splits below the top level.
const SAMPLED_PATHS: u64 = 32;

/// How to open a local folder.
pub enum Route {
    /// As it is.
    Whole,
    /// By one subfolder. If that lacks some classes, with the classes of all splits.
    Split(PathBuf, Option<Vec<String>>),
    /// From a full listing, as in a bucket.
    Listed,
}

pub fn route(stores: &Stores, format: Format, root: &Path, options: &OpenOptions) -> Result<Route> {
    match format {
        _ if !root.is_dir() && options.chooses_split() => Err(needs_folder()),
        _ if !root.is_dir() || options.patterns.is_some() => Ok(Route::Whole),
        Format::ImageFolder => route_images(stores, root, options),
        _ => route_volumes(stores, root, options),
    }
}

/// The names of the subfolders, or `None` if the folder has more than `max_entries` entries.
fn subfolders(folder: &Path, max_entries: usize) -> Option<BTreeSet<String>> {
    let mut entries = fs::read_dir(folder).ok()?;
    let mut names = BTreeSet::new();
    for entry in entries.by_ref().take(max_entries) {
        let entry = entry.ok()?;
        let kind = entry.file_type().ok()?;
        let is_folder = kind.is_dir() || kind.is_symlink() && entry.path().is_dir();
        if is_folder && !is_litter(&entry.file_name()) {
            names.insert(entry.file_name().into_string().ok()?);
        }
    }
    entries.next().is_none().then_some(names)
}

fn has_metadata(folder: &Path, options: &OpenOptions) -> bool {
    options.classes.is_none() && metadata::NAMES.iter().any(|name| folder.join(name).exists())
}

fn route_images(stores: &Stores, root: &Path, options: &OpenOptions) -> Result<Route> {
    if options.config.is_some()
        || has_metadata(root, options)
        || declared::exist(&stores.address(root)?)?
    {
        return Ok(Route::Listed);
    }
    let otherwise = if options.split.is_some() { Route::Listed } else { Route::Whole };
    let folders = Vec::from_iter(subfolders(root, MAX_TOP_ENTRIES).unwrap_or_default());
    let paths: Vec<String> = folders.iter().map(|name| format!("{name}/")).collect();
    let detected = splits::detect(&Vec::from_iter(paths.iter().map(String::as_str)), true);
    if !detected.is_certain || media::are_classes(folders.iter().map(String::as_str), options) {
        return Ok(otherwise);
    }
    let classes_of = |split: &splits::Split| {
        let [at] = split.files[..] else { return None };
        let classes = subfolders(&root.join(&folders[at]), usize::MAX)?;
        let is_class = |name: &String| !splits::is_generic(name) && *name != folders[at];
        // One subfolder is too few to tell without the files.
        (classes.len() != 1 && classes.iter().all(is_class)).then_some(classes)
    };
    let Some(classes) = detected.splits.iter().map(classes_of).collect::<Option<Vec<_>>>() else {
        return Ok(Route::Listed);
    };
    let Some(chosen) = splits::choose(&detected.splits, options, &readable(root))? else {
        return Ok(otherwise);
    };
    let folder = &folders[chosen.files[0]];
    let chosen_classes = classes_of(chosen).unwrap_or_default();
    let entries = || fs::read_dir(root).into_iter().flatten().flatten();
    let has_table = || entries().any(|entry| is_table(entry.file_name().as_ref()));
    if classes.len() == 1 || has_metadata(&root.join(folder), options) || has_table() {
        return Ok(Route::Listed);
    }
    let mut union = BTreeSet::new();
    for (split, names) in detected.splits.iter().zip(&classes) {
        let parent = root.join(&folders[split.files[0]]);
        let is_class = |name: &&String| {
            let is_in_all = classes.iter().all(|all| all.is_empty() || all.contains(*name));
            is_in_all || !media::is_empty_folder(&parent.join(name))
        };
        union.extend(names.iter().filter(is_class).cloned());
    }
    let lacks_classes = !chosen_classes.is_empty() && chosen_classes != union;
    Ok(Route::Split(folder.into(), lacks_classes.then(|| union.into_iter().collect())))
}

/// Each volume's header will be read anyway, so a listing adds little.
fn route_volumes(stores: &Stores, root: &Path, options: &OpenOptions) -> Result<Route> {
    let found = find(stores, &[root.to_owned()], false, &options.progress)?;
    let has_scans =
        found.objects.iter().any(|object| registry::by_name(&object.name) == Some(Format::Volumes));
    match media::split_folder(found, |name| is_volume(name.as_ref()), options)? {
        Some(folder) if folder.as_os_str().is_empty() => Ok(Route::Whole),
        Some(folder) => Ok(Route::Split(folder, None)),
        // Files such as train.npy hold rows.
        None if !has_scans && options.format.is_none() => Ok(Route::Listed),
        None => Err(Error::Source(format!(
            "{}: that split's volumes have no folder of their own; name them with patterns= in \
             place of split=",
            readable(root)
        ))),
    }
}

/// Whether an opened image folder turns out to need a full listing, given its `tables`.
pub fn needs_listing(images: &dyn Source, tables: &[String], options: &OpenOptions) -> bool {
    let tables: Vec<&str> = tables.iter().map(String::as_str).collect();
    if options.classes.is_some() {
        return false;
    }
    if tables.iter().any(|name| metadata::is_metadata(name)) || media::are_splits(&tables, options)
    {
        return true;
    }
    let last = images.rows().saturating_sub(1);
    let count = SAMPLED_PATHS.min(images.rows());
    let row = |at: u64| at * last / (count - 1).max(1);
    let paths: Vec<String> = (0..count).map(|at| images.key(row(at))).collect();
    splits::detect(&Vec::from_iter(paths.iter().map(String::as_str)), true).is_certain
}

/// Rejects classes that are merely the folders of the images that a table describes.
pub fn check_labels(images: &dyn Source, tables: &[String], options: &OpenOptions) -> Result<()> {
    let Some(table) = tables.iter().min() else { return Ok(()) };
    let classes = images.schema().fields.iter().find_map(|field| field.classes.as_deref());
    let location = &images.summary().location;
    media::refuse_spurious_labels(location, table, classes.unwrap_or_default(), options)
}
