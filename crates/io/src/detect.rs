//! Telling a format from names and first bytes, and which files of a folder are data.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_format_core::classes;
use feedline_format_core::compression::{Compression, Expansion, StreamCodec, take, unpacked_name};
use feedline_format_core::extensions::{self, has_extension};
use feedline_format_core::pair_detection::refuse_pairs;
use feedline_format_core::spec::Category;
use feedline_format_core::tfrecord_framing::is_tfrecord;
use feedline_format_core::unsupported::{self, Container};
use feedline_formats::jsonl::is_array_of_objects;
use feedline_formats::registry::{by_magic, by_media_extension, by_name, in_category};
use feedline_formats::{Format, volumes};
use feedline_packed::OWN;
use feedline_store::{Found, Object};
use serde_json::Value as Json;

use crate::OpenOptions;

/// A glance must cost nothing beside the listing, even in a folder of a million files.
const MOST_FOLDERS: usize = 32;
const MOST_ENTRIES: usize = 64;
/// Images often have a few array files beside them, so volumes must far outnumber them.
const VOLUMES_PER_IMAGE: i32 = 4;
/// Likewise, a table or some images often have an archive or a checkpoint beside them.
const UNSUPPORTED_PER_FILE: usize = 4;
/// Enough of a JSON file to see whether a second object follows its first.
const JSON_HEAD: u64 = 1 << 20;
const UNFINISHED: [&str; 7] =
    [".tmp", ".temp", ".part", ".partial", ".crdownload", ".incomplete", "._copying_"];

/// The kind of folder whose samples have the extensions `given`.
pub fn by_extensions(given: &[String]) -> Format {
    let mut formats = given.iter().map(|own| by_media_extension(own.trim_start_matches('.')));
    formats.find_map(|format| format).unwrap_or(Format::ImageFolder)
}

fn is_undecodable(name: &str) -> bool {
    extensions::undecodable_format(extensions::of(name)).is_some()
}

/// The first `len` bytes of a file, unpacked.
fn head(object: &Object, len: u64, options: &OpenOptions) -> Result<Vec<u8>> {
    let read = || {
        let head = object.read(0..object.size.min(len))?;
        let packing = StreamCodec { compression: Compression::of(&head)?, encoding: None };
        if packing.is_plain() || is_tfrecord(&head) {
            return Ok(head.to_vec());
        }
        take(
            &mut packing.open(&Arc::new(object.clone()), Expansion::DEFAULT, &options.progress)?,
            len,
        )
    };
    read().map_err(|fault| Error::Source(format!("{}: {}", object.place(), fault.reason())))
}

/// Takes away the .json files that are notes beside JSON Lines: those that hold one object.
fn remove_json_notes(found: &mut Found, options: &OpenOptions) -> Result<()> {
    let ends_in = |object: &Object, end: &str| unpacked_name(&object.name).ends_with(end);
    if !found.objects.iter().any(|own| ends_in(own, ".jsonl") || ends_in(own, ".ndjson")) {
        return Ok(());
    }
    for object in std::mem::take(&mut found.objects) {
        if ends_in(&object, ".json") {
            let head = head(&object, JSON_HEAD, options)?;
            let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
            let has_lines = text.windows(2).skip(1).any(|pair| pair == b"\n{");
            if !(has_lines || is_array_of_objects(text)) {
                continue;
            }
        }
        found.objects.push(object);
    }
    Ok(())
}

/// The format of a local folder of images or volumes. `None` stands for one of shards.
///
/// It judges by the first entries of a few folders, going down before it goes on.
pub fn glance(root: &Path) -> Option<Format> {
    let mut folders = vec![root.to_owned()];
    let mut volumes = 0;
    let mut images = 0;
    let mut shards = 0;
    let mut others = 0;
    let mut recordings = 0;
    let mut unsupported = 0;
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = folders.pop() else { break };
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_ENTRIES) {
            let name = entry.file_name();
            let path = entry.path();
            match by_name(&name.to_string_lossy()) {
                _ if name.as_encoded_bytes().starts_with(b".") => {}
                _ if volumes::is_volume(&name) => volumes += 1,
                Some(Format::ImageFolder) if is_undecodable(&name.to_string_lossy()) => others += 1,
                Some(Format::ImageFolder) => images += 1,
                _ if path.is_dir() => folders.push(path),
                Some(format) if format.spec().category == Category::Shards => shards += 1,
                Some(format) if format.is_media() => recordings += 1,
                Some(_) => others += 1,
                None if name.as_encoded_bytes().ends_with(b".bin") => others += 1,
                None if Container::of(&name.to_string_lossy()).is_some() => unsupported += 1,
                None => {}
            }
        }
    }
    match () {
        () if shards > 0 && shards >= volumes + images || others > 0 && volumes + images == 0 => {
            None
        }
        () if recordings > images + volumes => None,
        () if unsupported > UNSUPPORTED_PER_FILE * (images + volumes) as usize => None,
        () if volumes > VOLUMES_PER_IMAGE * images => Some(Format::Volumes),
        () => Some(Format::ImageFolder),
    }
}

pub fn is_readme(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let stem = [".txt", ".md", ".rst"].iter().find_map(|ending| name.strip_suffix(ending));
    ["readme", "license", "licence"].contains(&stem.unwrap_or(&name))
}

/// Whether a file's name says that it is still being written.
pub fn is_unfinished(name: &str) -> bool {
    let extension = extensions::of(name);
    UNFINISHED.iter().any(|ending| ending[1..].eq_ignore_ascii_case(extension))
}

/// Whether a file in a folder is a tool's own, or is still being written.
fn is_aside(object: &Object) -> bool {
    let name = object.name.to_ascii_lowercase();
    let is_spark = name.split('/').any(|part| {
        ["_success", "_temporary", "_metadata", "_common_metadata", "_delta_log"].contains(&part)
    });
    is_readme(name.rsplit('/').next().unwrap_or_default()) || is_spark || is_unfinished(&name)
}

/// Fails if the data is of an unsupported format, and any other files are only notes beside it.
fn refuse_unsupported(found: &Found) -> Result<()> {
    let mut first = None;
    let mut unsupported = 0;
    let mut unsupported_bytes = 0;
    let mut supported = 0;
    let mut text_bytes = 0;
    for object in &found.objects {
        let name = &object.name;
        match by_name(name) {
            Some(format) if format.spec().category == Category::Shards => return Ok(()),
            Some(Format::Text) => text_bytes += object.size,
            Some(Format::Jsonl) if name.ends_with(".json") && !name.ends_with("zarr.json") => {}
            Some(_) if !name.ends_with("zarr.json") => supported += 1,
            None if name.ends_with(".bin") => supported += 1,
            _ => {
                let Some(container) = Container::of(name) else { continue };
                first.get_or_insert((container, object));
                unsupported += 1;
                unsupported_bytes += object.size;
            }
        }
    }
    match first {
        Some((container, object))
            if unsupported > UNSUPPORTED_PER_FILE * supported
                && (container.is_folder || unsupported_bytes >= text_bytes) =>
        {
            let has_others = !container.is_folder && unsupported < found.objects.len();
            let advice =
                if has_others { ". To read another file there, open that file" } else { "" };
            Err(Error::Source(format!("{}{advice}", container.error(&object.place()))))
        }
        _ => Ok(()),
    }
}

fn likeliest(found: &Found, options: &OpenOptions) -> Result<Format> {
    if let Some(given) = &options.extensions
        && let Some(sample) = found.objects.iter().find(|own| has_extension(&own.name, given))
        && by_name(&sample.name).is_none_or(Format::is_media)
    {
        return Ok(by_extensions(given));
    }
    refuse_unsupported(found)?;
    let count = |format| {
        found.objects.iter().filter(|object| by_name(&object.name) == Some(format)).count()
    };
    let place = || if let [only] = &found.objects[..] { only.place() } else { found.root.place() };
    let shards: Vec<Format> = in_category(Category::Shards)
        .filter(|&format| count(format) > 0 && count(format) >= count(Format::ImageFolder))
        .collect();
    if shards.len() > 1 {
        let names: Vec<_> = shards.iter().map(|format| format.name()).collect();
        return Err(Error::Source(format!(
            "{} has files of the formats {names:?}; choose one with format=, or with a glob",
            place()
        )));
    }
    // A .json file is more often a note than data.
    let is_lines = |object: &Object| {
        by_name(&object.name) == Some(Format::Jsonl)
            && !unpacked_name(&object.name).ends_with(".json")
    };
    let lines = found.objects.iter().any(is_lines).then_some(Format::Jsonl);
    let present = |formats: &[Format]| formats.iter().copied().find(|&format| count(format) > 0);
    let present_of = |category| in_category(category).find(|&format| count(format) > 0);
    let media = [Format::VideoFolder, Format::AudioFolder, Format::ImageFolder]
        .into_iter()
        .max_by_key(|&format| count(format));
    // A logo.svg beside a table does not make a folder of images.
    let media = media.filter(|&format| {
        let is_data = |name: &str| match by_name(name) {
            Some(Format::ImageFolder | Format::Text) | None => false,
            Some(_) => !name.ends_with(".json"),
        };
        let names = found.objects.iter().map(|object| object.name.as_str());
        format != Format::ImageFolder
            || names.clone().any(|name| by_name(name) == Some(format) && !is_undecodable(name))
            || names.filter(|name| is_data(name)).count() < count(format)
    });
    let named = shards
        .first()
        .copied()
        .or(present(media.as_slice()))
        .or(present_of(Category::Arrays))
        .or(lines);
    let has_tokens = |object: &Object| {
        let index = object.name.strip_suffix(".bin").map(|stem| format!("{stem}.idx"));
        index.is_some_and(|index| found.objects.iter().any(|other| other.name == index))
    };
    let named = named.or(found.objects.iter().any(has_tokens).then_some(Format::Tokens));
    let named = named.or(present(&[Format::Coco, Format::Csv])).or(present_of(Category::Text));
    let Some(first) = found.objects.first() else {
        return Err(Error::NotFound(format!("{} holds no data yet", place())));
    };
    let is_sure =
        named.is_some_and(|format| format != Format::TfRecord || first.name.contains(".tfrec"));
    let format = if is_sure { named } else { by_magic(&head(first, 512, options)?).or(named) };
    format.or(first.name.ends_with(".bin").then_some(Format::Tokens)).ok_or_else(|| {
        unsupported::identify(&found.root, &found.objects).unwrap_or_else(|| {
            Error::Source(format!(
                "{}: its format cannot be told from its name or its first bytes; pass format=, or \
                 for images, open their folder",
                first.place()
            ))
        })
    })
}

/// The shards that `save_to_disk` lists. Its folder may also hold caches of other rows.
fn saved_shards(found: &Found) -> Option<Vec<String>> {
    let read = |name: &str| {
        let object =
            found.objects.iter().find(|object| object.name == name && object.size < 64 << 20)?;
        serde_json::from_slice::<Json>(&object.read(0..object.size).ok()?).ok()
    };
    let files = read("state.json").and_then(|state| state["_data_files"].as_array().cloned());
    files.map(|files| {
        files.iter().filter_map(|file| file["filename"].as_str().map(String::from)).collect()
    })
}

/// Without its manifest, a packed dataset's folder would give old or unfinished shards too.
fn refuse_packed(found: &Found) -> Result<()> {
    let own = format!("{OWN}/");
    let mut folders = found.objects.iter().filter_map(|file| Some(file.name.split_once(&own)?.0));
    match folders.find(|folder| found.is_folder && (folder.is_empty() || folder.ends_with('/'))) {
        Some("") => Err(feedline_packed::unfinished(&found.root.place())),
        Some(folder) => Err(Error::Source(format!(
            "{} holds the packed dataset {folder}; open that folder, or a list of such folders",
            found.root.place()
        ))),
        None => Ok(()),
    }
}

/// The format of `found`, from which all that is no data of that format is taken away.
pub fn choose(
    found: &mut Found,
    given: Option<Format>,
    options: &OpenOptions,
    notes: &mut Vec<String>,
) -> Result<Format> {
    refuse_packed(found)?;
    if found.is_folder || options.grows() {
        found.objects.retain(|object| !is_aside(object));
    }
    if let Some(names) = if found.is_folder { saved_shards(found) } else { None } {
        if let Some(missing) =
            names.iter().find(|name| found.objects.iter().all(|object| object.name != **name))
        {
            return Err(Error::NotFound(format!(
                "{} is missing, though state.json lists it",
                found.root.join(missing).place()
            )));
        }
        found.objects.retain(|object| names.contains(&object.name));
    }
    let format = given.map_or_else(|| likeliest(found, options), Ok)?;
    if format == Format::Jsonl && (found.is_folder || found.is_listed && given.is_none()) {
        remove_json_notes(found, options)?;
    }
    let is_data = |object: &Object| match &options.extensions {
        Some(given) => has_extension(&object.name, given),
        None if format == Format::Tokens => object.name.ends_with(".bin"),
        None if format == Format::Coco => object.name.ends_with(".json"),
        None if format == Format::FrameFolder => by_name(&object.name) == Some(Format::ImageFolder),
        None => by_name(&object.name) == Some(format),
    };
    let is_mixed = found.objects.iter().any(is_data)
        && (found.is_folder || found.is_listed && (given.is_none() || format == Format::Tokens));
    let media = format.spec().media();
    if let Some(media) = media.filter(|_| found.is_listed && options.classes.is_none()) {
        refuse_pairs(&found.root.place(), &found.objects, media, &options.for_reading())?;
    }
    if is_mixed || media.is_some() {
        // Notes in JSON or Markdown lie beside most datasets, and are not worth a word.
        let is_note = |name: &str| {
            [".json", ".md", ".yaml", ".yml", ".idx", ".index", ".crc"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        let skipped: Vec<Object> = found
            .objects
            .extract_if(.., |object| !is_data(object))
            .filter(|object| !is_note(&object.name))
            .collect();
        notes.extend(skipped.first().map(|first| {
            format!(
                "files that are not {} were skipped: {}, the first being {}",
                format.name(),
                skipped.len(),
                first.name
            )
        }));
    }
    let Some(media) = media else { return Ok(format) };
    classes::select(found, media, &options.for_reading(), notes)?;
    if options.extensions.is_none() {
        let names = found.objects.iter().map(|object| &object.name);
        unsupported::refuse_undecodable(&found.root.place(), names)?;
    }
    Ok(format)
}
