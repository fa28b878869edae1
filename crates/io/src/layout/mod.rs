//! A folder's layout: which files are current, which split each belongs to, and which fields come
//! from their paths or from a metadata table.

mod declared;
mod hive;
pub mod local;
mod media;
pub mod metadata;
mod splits;
mod stale;

use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::spec::Category;
use feedline_formats::Format;
use feedline_packed::OWN;
use feedline_store::{Found, Object};

use crate::{OpenOptions, detect};

/// Notes and problems beyond this number are only counted.
const MAX_NOTES: usize = 10;

pub use self::media::split_folder;

/// Detects the format of `found`, and narrows it to the current files of the chosen split.
pub fn choose(found: &mut Found, options: &OpenOptions, notes: &mut Vec<String>) -> Result<Format> {
    let is_packed = |name: &str| split_name(name).0.split('/').any(|part| part == OWN);
    if found.objects.is_empty() || found.objects.iter().any(|object| is_packed(&object.name)) {
        return detect::choose(found, options, notes);
    }
    stale::drop_uncommitted(found);
    let has_splits = is_one_folder(found, options)?;
    let declared = if has_splits { declared::card_splits(found, options)? } else { None };
    let is_saved = has_splits && declared.is_none() && declared::enter_saved_split(found, options)?;
    let location = found.root.place();
    let chosen = match &declared {
        Some(all) => splits::choose(all, options, &location)?,
        None => None,
    };
    let format = match chosen {
        Some(split) => media::format(split.files.iter().map(|&at| &found.objects[at]), options),
        None => media::format(found.objects.iter(), options),
    };
    if let Some(format) = format.filter(|_| !is_saved)
        && let Some(format) = media::choose(found, format, declared.as_deref(), options, notes)?
    {
        return Ok(format);
    }
    if let Some(split) = chosen {
        keep(found, &split.files);
    }
    stale::refuse_tables(found, options)?;
    let format = detect::choose(found, options, notes)?;
    if has_splits && declared.is_none() && !is_saved {
        choose_tables(found, options)?;
    }
    Ok(format)
}

/// Indexes `objects`, which are files of `format`, with the fields that their layout adds.
pub fn open(format: Format, objects: Vec<Object>, opening: &mut Opening<'_>) -> Result<Opened> {
    let objects: Vec<Arc<Object>> = objects.into_iter().map(Arc::new).collect();
    let is_media = matches!(format.spec().category, Category::Media(_) | Category::Annotations);
    if !is_media {
        opening.origin.set_tables(objects.iter().map(|object| &object.address));
    }
    let (mut schema, shards) = match (opening.metadata.clone(), opening.classes.clone()) {
        (Some(described), _) => metadata::open(format, &objects, &described, opening),
        (_, Some(classes)) if opening.options.classes.is_none() => {
            let options = ReadOptions { classes: Some(classes), ..opening.options.clone() };
            opening.with_options(&options, |inner| format.open_files(&objects, inner))
        }
        _ if is_media || format == Format::Tokens => format.open_files(&objects, opening),
        _ => hive::open(format, &objects, opening),
    }?;
    schema.home = opening.origin.home();
    shorten(&mut opening.notes);
    shorten(&mut opening.problems);
    Ok((schema, shards))
}

fn shorten(lines: &mut Vec<String>) {
    if let Some(more @ 2..) = lines.len().checked_sub(MAX_NOTES) {
        lines.truncate(MAX_NOTES);
        lines.push(format!("and {more} more like these"));
    }
}

/// Only a single whole folder can have splits.
fn is_one_folder(found: &Found, options: &OpenOptions) -> Result<bool> {
    if options.chooses_split() && !found.is_one_folder {
        return Err(needs_folder());
    }
    Ok(found.is_one_folder)
}

fn needs_folder() -> Error {
    Error::Argument(
        "split= and config= choose within a folder, but a file or a glob names its files itself; \
         open the dataset's folder, or leave them out"
            .into(),
    )
}

fn choose_tables(found: &mut Found, options: &OpenOptions) -> Result<()> {
    let names: Vec<&str> = found.objects.iter().map(|object| object.name.as_str()).collect();
    let mut detected = splits::detect(&names, false);
    if options.split.is_some() {
        let partitions = splits::by_partition(&names);
        if !partitions.is_empty() {
            detected.splits = partitions;
        }
    } else if !detected.is_certain || detected.splits.len() < 2 {
        return Ok(());
    }
    if let Some(split) = splits::choose(&detected.splits, options, &found.root.place())? {
        keep(found, &split.files);
    }
    Ok(())
}

/// Narrows `found` to the files at `positions`, in that order.
fn keep(found: &mut Found, positions: &[usize]) {
    let mut all: Vec<_> = found.objects.drain(..).map(Some).collect();
    found.objects.extend(positions.iter().filter_map(|&at| all[at].take()));
}

/// Narrows `found` to a subfolder, and makes its names relative to that.
fn enter(found: &mut Found, folder: &str) -> Result<()> {
    let folder = folder.trim_end_matches('/');
    if folder.is_empty() {
        return Ok(());
    }
    let prefix = format!("{folder}/");
    found.objects.retain(|object| object.name.starts_with(&prefix));
    if found.objects.is_empty() {
        let location = found.root.place();
        return Err(Error::NotFound(format!("{location} has no files in {folder:?}")));
    }
    for object in &mut found.objects {
        object.name.drain(..prefix.len());
    }
    found.root = found.root.join(folder);
    found.subfolder.push(folder);
    Ok(())
}

/// Splits a path into its folder, with the trailing slash, and its file name.
fn split_name(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

/// The deepest folder that contains all `paths`, with its trailing slash.
fn common_folder<'a>(paths: impl Iterator<Item = &'a str>) -> &'a str {
    let shorten = |mut common: &'a str, folder: &'a str| {
        while !folder.starts_with(common) {
            common = split_name(&common[..common.len() - 1]).0;
        }
        common
    };
    paths.map(|path| split_name(path).0).reduce(shorten).unwrap_or_default()
}
