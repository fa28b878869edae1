//! Telling a format from names and first bytes, and which files of a folder are data.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Result};
use serde_json::Value as Json;

use crate::format::arrow::ipc::{FILE_MARK, MESSAGE_MARK};
use crate::format::packing::{Compression, Expansion, Packing, take, unpacked_name};
use crate::format::paired::layout::Layout;
use crate::format::records::is_tfrecord;
use crate::format::unsupported::{self, Container};
use crate::format::{classes, coco, extensions, volumes};
use crate::packed::{self, OWN};
use crate::store::{Found, Object};
use crate::{Format, OpenOptions};

/// A glance must cost nothing beside the listing, even in a folder of a million files.
const MOST_FOLDERS: usize = 32;
const MOST_ENTRIES: usize = 64;
/// Images often have a few array files beside them, so volumes must far outnumber them.
const VOLUMES_PER_IMAGE: i32 = 4;
/// Likewise, a table or some images often have an archive or a checkpoint beside them.
const UNSUPPORTED_PER_FILE: usize = 4;
/// Formats that are nothing but datasets. The others also serve as notes beside one.
const SHARD_FORMATS: [Format; 4] =
    [Format::WebDataset, Format::TfRecord, Format::Parquet, Format::Arrow];
/// Enough of a JSON file to see whether a second object follows its first.
const JSON_HEAD: u64 = 1 << 20;
const UNFINISHED: [&str; 7] =
    [".tmp", ".temp", ".part", ".partial", ".crdownload", ".incomplete", "._copying_"];

/// The format that a file's name says.
pub fn by_name(name: &str) -> Option<Format> {
    let name = unpacked_name(name.rsplit('/').next()?);
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let numbered = name.rsplit_once("-of-").filter(|(_, count)| is_number(count));
    let stem = numbered
        .and_then(|(rest, _)| rest.rsplit_once('-'))
        .filter(|(_, number)| is_number(number))
        .map(|(stem, _)| stem);
    Some(match stem.unwrap_or(&name).rsplit_once('.').map_or("", |(_, extension)| extension) {
        "tar" | "tgz" | "tzst" => Format::WebDataset,
        "tfrecord" | "tfrecords" | "tfrec" => Format::TfRecord,
        "parquet" | "parq" | "pq" => Format::Parquet,
        "arrow" | "arrows" | "feather" | "ipc" => Format::Arrow,
        "npy" | "npz" => Format::Npy,
        "json" if coco::is_coco(&name) => Format::Coco,
        "jsonl" | "ndjson" | "json" => Format::Jsonl,
        "csv" | "tsv" | "tab" => Format::Csv,
        "txt" | "text" => Format::Text,
        "nii" => Format::Volumes,
        _ if let Some(format) = extensions::media_format(extensions::of(&name)) => format,
        _ => return stem.map(|_| Format::TfRecord),
    })
}

/// The kind of folder whose samples have the extensions `given`.
pub fn by_extensions(given: &[String]) -> Format {
    let mut formats = given.iter().map(|own| extensions::media_format(own.trim_start_matches('.')));
    formats.find_map(|format| format).unwrap_or(Format::ImageFolder)
}

fn has_extension(name: &str, given: &[String]) -> bool {
    let own = extensions::of(name);
    given.iter().any(|extension| own.eq_ignore_ascii_case(extension.trim_start_matches('.')))
}

fn is_undecodable(name: &str) -> bool {
    extensions::undecodable_format(extensions::of(name)).is_some()
}

/// The first `len` bytes of a file, unpacked.
fn head(object: &Object, len: u64, options: &OpenOptions) -> Result<Vec<u8>> {
    let read = || {
        let head = object.read(0..object.size.min(len))?;
        let packing = Packing { compression: Compression::of(&head)?, encoding: None };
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

fn is_array_of_objects(head: &[u8]) -> bool {
    let items = head.trim_ascii_start().strip_prefix(b"[");
    items.is_some_and(|items| items.trim_ascii_start().starts_with(b"{"))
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

/// The format that a file's first bytes say.
fn by_bytes(object: &Object, options: &OpenOptions) -> Result<Option<Format>> {
    let head = head(object, 512, options)?;
    Ok(Some(match &head[..] {
        _ if is_tfrecord(&head) => Format::TfRecord,
        _ if head.starts_with(b"PAR1") => Format::Parquet,
        _ if head.starts_with(FILE_MARK) || head.starts_with(MESSAGE_MARK) => Format::Arrow,
        _ if head.starts_with(b"\x93NUMPY") => Format::Npy,
        _ if head.get(257..262) == Some(b"ustar") => Format::WebDataset,
        _ if head.starts_with(b"{\"") || is_array_of_objects(&head) => Format::Jsonl,
        [0, 0, 8..=14, 1..=8, ..] => Format::Idx,
        _ => return Ok(None),
    }))
}

/// The format of a local folder of images or volumes. `None` stands for one of shards.
///
/// It judges by the first entries of a few folders, going down before it goes on.
pub fn glance(root: &Path) -> Option<Format> {
    let (mut folders, mut volumes, mut images, mut shards, mut others) =
        (vec![root.to_owned()], 0, 0, 0, 0);
    let mut recordings = 0;
    let mut unsupported = 0;
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = folders.pop() else { break };
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_ENTRIES) {
            let (name, path) = (entry.file_name(), entry.path());
            match by_name(&name.to_string_lossy()) {
                _ if name.as_encoded_bytes().starts_with(b".") => {}
                _ if volumes::is_volume(&name) => volumes += 1,
                Some(Format::ImageFolder) if is_undecodable(&name.to_string_lossy()) => others += 1,
                Some(Format::ImageFolder) => images += 1,
                _ if path.is_dir() => folders.push(path),
                Some(format) if SHARD_FORMATS.contains(&format) => shards += 1,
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
            Some(format) if SHARD_FORMATS.contains(&format) => return Ok(()),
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

/// Fails if the media among `objects` are inputs and their masks or labels.
pub fn refuse_pairs(
    place: &str,
    objects: &[Object],
    format: Format,
    options: &OpenOptions,
) -> Result<()> {
    let is_left_out = |name: &&str| {
        let is_media = extensions::media_format(extensions::of(name)).is_some();
        is_media && options.extensions.as_ref().is_some_and(|given| !has_extension(name, given))
    };
    let names = objects.iter().map(|object| object.name.as_str());
    let names: Vec<&str> = names.filter(|name| !is_left_out(name)).collect();
    Layout { place, format, names: &names }.refuse_pairs()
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
    let shards: Vec<Format> = SHARD_FORMATS
        .into_iter()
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
        .or(present(&[Format::Volumes, Format::Npy]))
        .or(lines);
    let has_tokens = |object: &Object| {
        let index = object.name.strip_suffix(".bin").map(|stem| format!("{stem}.idx"));
        index.is_some_and(|index| found.objects.iter().any(|other| other.name == index))
    };
    let named = named.or(found.objects.iter().any(has_tokens).then_some(Format::Tokens));
    let named = named.or(present(&[Format::Coco, Format::Csv, Format::Jsonl, Format::Text]));
    let Some(first) = found.objects.first() else {
        return Err(Error::NotFound(format!("{} holds no data yet", place())));
    };
    let is_sure =
        named.is_some_and(|format| format != Format::TfRecord || first.name.contains(".tfrec"));
    let format = if is_sure { named } else { by_bytes(first, options)?.or(named) };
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
        Some("") => Err(packed::unfinished(&found.root.place())),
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
    let has_classes = format.is_media() || format == Format::FrameFolder;
    if has_classes && found.is_listed && options.classes.is_none() {
        refuse_pairs(&found.root.place(), &found.objects, format, options)?;
    }
    if is_mixed || has_classes {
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
    if has_classes {
        classes::select(found, format, options, notes)?;
    }
    if has_classes && options.extensions.is_none() {
        let names = found.objects.iter().map(|object| &object.name);
        unsupported::refuse_undecodable(&found.root.place(), names)?;
    }
    Ok(format)
}
