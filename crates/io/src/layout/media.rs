//! Splits and classes of media folders, in which each file is a sample.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_format_core::spec::Category;
use feedline_formats::{Format, registry};
use feedline_store::listing::{is_table, readable};
use feedline_store::{Found, Metadata, Object};

use super::splits::{self, Label, Split};
use super::{common_folder, declared, enter, is_one_folder, keep, metadata, split_name};
use crate::{OpenOptions, detect};

/// The media folder format of `files`, or `None` if they are shards or tables.
pub fn format<'a>(
    files: impl Iterator<Item = &'a Object>,
    options: &OpenOptions,
) -> Option<Format> {
    if let Some(given) = options.format {
        return given.spec().media().map(|_| given);
    }
    if let Some(extensions) = &options.extensions {
        return Some(detect::by_extensions(extensions));
    }
    let data = files.filter(|file| !metadata::is_metadata(&file.name));
    let formats: Vec<Format> = data.filter_map(|file| registry::by_name(&file.name)).collect();
    let count = |format: Format| formats.iter().filter(|it| **it == format).count();
    let images = count(Format::ImageFolder);
    let has_shards =
        registry::in_category(Category::Shards).any(|format| count(format) >= images.max(1));
    detect::commonest_media(count).filter(|_| !has_shards)
}

/// Whether `classes=` says that the folders which look like splits are classes.
pub fn are_classes<'a>(mut folders: impl Iterator<Item = &'a str>, options: &OpenOptions) -> bool {
    let Some(classes) = options.classes.as_ref().filter(|_| options.split.is_none()) else {
        return false;
    };
    let classes: HashSet<&str> = classes.iter().map(String::as_str).collect();
    folders.any(|folder| classes.contains(folder))
}

/// An empty folder is not a class, since a copy in a bucket would not have it.
pub fn is_empty_folder(folder: &Path) -> bool {
    folder.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}

fn first_folder(name: &str) -> Option<&str> {
    Some(name.split_once('/')?.0)
}

/// The splits of the files that satisfy `is_sample`.
fn find_splits(
    found: &Found,
    declared: Option<&[Split]>,
    is_sample: impl Fn(&str) -> bool,
    options: &OpenOptions,
) -> Result<Vec<Split>> {
    let is_sample = |at: &usize| is_sample(&found.objects[*at].name);
    if let Some(declared) = declared {
        let samples_of = |split: &Split| Split {
            name: split.name.clone(),
            files: split.files.iter().copied().filter(is_sample).collect(),
            ..Split::default()
        };
        return Ok(declared.iter().map(samples_of).collect());
    }
    let samples: Vec<usize> = (0..found.objects.len()).filter(is_sample).collect();
    let names: Vec<&str> = samples.iter().map(|&at| found.objects[at].name.as_str()).collect();
    let folders = names.iter().filter_map(|name| first_folder(name));
    if !found.is_one_folder || are_classes(folders, options) {
        return Ok(Vec::new());
    }
    let mut detected = splits::detect(&names, true);
    if !detected.is_certain {
        if options.split.is_none() {
            return Ok(Vec::new());
        }
        // A lone folder with a keyword is a split only if it has subfolders.
        let is_shallow = |&at: &usize| names[at].matches('/').count() < 2;
        let is_flat =
            |split: &Split| split.files.len() < names.len() && split.files.iter().all(is_shallow);
        if let [only] = &detected.splits[..]
            && is_flat(only)
        {
            return Err(Error::Argument(format!(
                "{} has no splits, since {} seems to be a class; leave out split=, or open that \
                 folder itself",
                found.root.place(),
                split_name(names[only.files[0]]).0
            )));
        }
    }
    for at in detected.splits.iter_mut().flat_map(|split| &mut split.files) {
        *at = samples[*at];
    }
    Ok(detected.splits)
}

/// The splits of one listing.
struct Splits<'a> {
    found: &'a Found,
    all: &'a [Split],
}

impl<'a> Splits<'a> {
    fn names(&self, split: &'a Split) -> impl Iterator<Item = &'a str> + use<'a> {
        let objects = &self.found.objects;
        split.files.iter().map(move |&at| objects[at].name.as_str())
    }

    /// The folder that contains all of `split` and nothing of the others.
    fn exclusive_folder(&self, split: &'a Split) -> Option<&'a str> {
        let common_to_split = common_folder(self.names(split));
        let others = || self.all.iter().filter(|other| !std::ptr::eq(*other, split));
        let mut folders =
            common_to_split.match_indices('/').map(|(slash, _)| &common_to_split[..=slash]);
        if self.all.len() == 1 {
            let name = |folder: &'a str| split_name(folder.trim_end_matches('/')).1;
            return folders.find(|folder| splits::is_split_name(name(folder)));
        }
        let is_exclusive = |folder: &&str| {
            let has_keyword = folder.split('/').any(|part| Label::of(part).is_some());
            let mut other_names = others().flat_map(|other| self.names(other));
            (has_keyword || split.keyword.is_none())
                && other_names.all(|name| !name.starts_with(folder))
        };
        folders.find(is_exclusive)
    }

    /// The folder whose subfolders are the classes of `split`.
    fn class_root(&self, split: &'a Split) -> &'a str {
        let common = common_folder(self.all.iter().flat_map(|split| self.names(split)));
        // In `cat/train/1.jpg`, the class comes first.
        let is_next =
            |folder: &&str| folder.matches('/').count() <= common.matches('/').count() + 1;
        let mut root = self.exclusive_folder(split).filter(is_next).unwrap_or(common);
        let common_to_split = common_folder(self.names(split));
        while let Some(next) = common_to_split.get(root.len()..).and_then(first_folder) {
            let parent = split_name(root.trim_end_matches('/')).1;
            if !splits::is_generic(next) && next != parent {
                break;
            }
            root = &common_to_split[..root.len() + next.len() + 1];
        }
        root
    }

    fn classes(&self, split: &'a Split, format: Format) -> BTreeSet<&'a str> {
        let root = self.class_root(split).len();
        let class = |name: &'a str| {
            let (class, rest) = name[root..].split_once('/')?;
            // A video is itself a folder of frames.
            (format != Format::FrameFolder || rest.contains('/')).then_some(class)
        };
        self.names(split).filter_map(class).collect()
    }

    /// The classes of all splits, if the `chosen` one has any.
    fn all_classes(
        &self,
        chosen: &'a Split,
        format: Format,
        is_declared: bool,
        options: &OpenOptions,
    ) -> Result<Option<Vec<String>>> {
        let own = self.classes(chosen, format);
        if own.is_empty() {
            return Ok(None);
        }
        if own.len() > 1 && own.iter().all(|name| splits::is_split_name(name)) {
            return Err(Error::Source(format!(
                "{} has the split {:?} in several folders, {own:?}; open one of them",
                self.found.root.place(),
                chosen.name
            )));
        }
        let mut union = BTreeSet::new();
        for split in self.all {
            let classes = self.classes(split, format);
            // A folder of other files keeps its label, unless a dataset card has left it out.
            if !classes.is_empty() && !is_declared {
                let folder = self.found.root.join(self.class_root(split));
                let subfolders = folder.subfolders(&options.progress)?;
                let names = subfolders.iter().map(|name| readable(name.as_ref()));
                union.extend(names.filter(|name| {
                    let is_empty = || folder.join(name).local().is_some_and(is_empty_folder);
                    classes.contains(name.as_str()) || !is_empty()
                }));
            }
            union.extend(classes.into_iter().map(String::from));
        }
        Ok(Some(union.into_iter().collect()))
    }
}

/// Narrows `found` to the chosen split. `None` means that its tables are the dataset instead.
pub fn choose(
    found: &mut Found,
    format: Format,
    declared: Option<&[Split]>,
    options: &OpenOptions,
    notes: &mut Vec<String>,
) -> Result<Option<Format>> {
    let is_sample = |name: &str| detect::is_data(name, format, options);
    let all = find_splits(found, declared, is_sample, options)?;
    let location = found.root.place();
    let names = || found.objects.iter().map(|object| object.name.as_str());
    let tables: Vec<&str> = names().filter(|name| is_table(name.as_ref())).collect();
    let chosen = splits::choose(&all, options, &location);
    let described = find_metadata(found, declared, chosen.clone().ok().flatten(), options)?;
    if all.is_empty() && described.is_empty() && found.is_one_folder && are_splits(&tables, options)
    {
        found.objects.retain(|object| is_table(object.name.as_ref()));
        return Ok(None);
    }
    let chosen = chosen?;
    if !described.is_empty() && format != Format::FrameFolder {
        let in_split: Option<HashSet<usize>> =
            chosen.map(|split| split.files.iter().copied().collect());
        let is_excluded = |(at, name): &(usize, &str)| {
            in_split.as_ref().is_some_and(|in_split| !in_split.contains(at)) && is_sample(name)
        };
        let excluded = names().enumerate().filter(is_excluded).map(|(_, name)| name.into());
        found.metadata =
            Some(Metadata { tables: described, excluded: Arc::new(excluded.collect()) });
        return Ok(Some(format));
    }
    let table = tables.first().filter(|_| found.is_folder).map(|name| name.to_string());
    if let Some(split) = chosen {
        let splits = Splits { found, all: &all };
        let root = splits.class_root(split).to_owned();
        found.classes = splits.all_classes(split, format, declared.is_some(), options)?;
        keep(found, &split.files);
        enter(found, &root)?;
        found.folders = vec![found.root.clone()];
    }
    let format = detect::choose(found, options, notes)?;
    if let Some(table) = table.filter(|_| format.is_media()) {
        let folders = found.objects.iter().filter_map(|file| first_folder(&file.name));
        let folders = || BTreeSet::from_iter(folders).into_iter().map(String::from).collect();
        let classes = found.classes.clone().unwrap_or_else(folders);
        refuse_spurious_labels(&location, &table, &classes, options)?;
        if chosen.is_some() {
            notes.push(format!(
                "{table} is not read; for the labels in it, open it and use ops.ReadFile"
            ));
        }
    }
    Ok(Some(format))
}

/// Whether the splits are defined by `tables`, rather than by the samples' folders.
pub fn are_splits(tables: &[&str], options: &OpenOptions) -> bool {
    let detected = splits::detect(tables, false);
    let is_divided = detected.is_certain && detected.splits.len() > 1;
    options.format.is_none()
        && options.classes.is_none()
        && (is_divided || options.split.is_some() && !detected.splits.is_empty())
}

/// The metadata files that describe the `chosen` split, or else all samples.
fn find_metadata(
    found: &Found,
    declared: Option<&[Split]>,
    chosen: Option<&Split>,
    options: &OpenOptions,
) -> Result<Vec<String>> {
    let name = |at: &usize| found.objects[*at].name.as_str();
    let is_metadata = |at: &usize| options.classes.is_none() && metadata::is_metadata(name(at));
    let mut tables: Vec<usize> = match declared {
        Some(declared) => {
            let split = splits::choose(declared, options, &found.root.place())?;
            split.iter().flat_map(|split| split.files.iter().copied()).filter(is_metadata).collect()
        }
        None => (0..found.objects.len()).filter(is_metadata).collect(),
    };
    if let Some(split) = chosen.filter(|_| declared.is_none() && !tables.is_empty()) {
        let folders: HashSet<&str> = split.files.iter().map(|at| split_name(name(at)).0).collect();
        let above = folders.iter().flat_map(|folder| {
            folder.match_indices('/').map(|(slash, _)| &folder[..=slash]).chain([""])
        });
        let above: HashSet<&str> = above.collect();
        tables.retain(|at| above.contains(split_name(name(at)).0));
    }
    if let Some(first) = tables.first().filter(|_| options.grows()) {
        return Err(Error::Argument(format!(
            "{} has a {}, and such a folder cannot be watched or followed; watch that file, and \
             read its file_name with ops.ReadFile",
            found.root.place(),
            name(first)
        )));
    }
    Ok(tables.iter().map(|at| name(at).into()).collect())
}

/// Beside a table, folders such as `images/` or `part_1/` are storage rather than classes.
pub fn refuse_spurious_labels(
    location: &str,
    table: &str,
    classes: &[String],
    options: &OpenOptions,
) -> Result<()> {
    let is_spurious = classes.len() == 1 || classes.iter().all(|name| splits::is_generic(name));
    match classes.first().filter(|_| is_spurious && options.classes.is_none()) {
        Some(folder) => Err(Error::Source(format!(
            "{location} has the table {table} beside the folder {folder:?}, which is probably not a \
             class. For the table's labels, open {table} and read its files with ops.ReadFile, or \
             name it metadata.csv, .jsonl or .parquet and give it a file_name column. For the files \
             alone, open their folder; if the folders are classes, pass classes=[...]"
        ))),
        None => Ok(()),
    }
}

/// The subfolder of the chosen split, for formats that only open whole folders. It is empty if
/// there is nothing to choose, and `None` if the split shares its folder with another.
pub fn split_folder(
    mut found: Found,
    is_sample: impl Fn(&str) -> bool,
    options: &OpenOptions,
) -> Result<Option<PathBuf>> {
    if !is_one_folder(&found, options)? {
        return Ok(Some(PathBuf::new()));
    }
    let declared = declared::card_splits(&mut found, options)?;
    let all = find_splits(&found, declared.as_deref(), is_sample, options)?;
    let Some(split) = splits::choose(&all, options, &found.root.place())? else {
        return Ok(Some(found.subfolder));
    };
    let exclusive = Splits { found: &found, all: &all }.exclusive_folder(split);
    let folder = match all.len() {
        1 if !options.chooses_split() => Some(""),
        1 => exclusive.or(Some("")),
        _ => exclusive,
    };
    Ok(folder.map(|folder| found.subfolder.join(folder).components().collect()))
}
