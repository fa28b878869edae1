//! Detects a dataset's format from file names and magic bytes, and selects its data files.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_format_core::classes;
use feedline_format_core::compression::{Compression, Expansion, StreamCodec, take, unpacked_name};
use feedline_format_core::extensions::{self, Media, has_extension, is_among};
use feedline_format_core::opening::open_failure;
use feedline_format_core::pair_detection::refuse_pairs;
use feedline_format_core::spec::Category;
use feedline_format_core::unsupported::{self, Container};
use feedline_formats::jsonl::is_array_of_objects;
use feedline_formats::registry::{by_magic, by_media_extension, by_name, in_category};
use feedline_formats::{Format, volumes};
use feedline_packed::OWN;
use feedline_store::{Found, Object};
use serde_json::Value as Json;

use crate::OpenOptions;

/// Sniffing must be negligible next to the listing, even in a folder of a million files.
const MAX_FOLDERS: usize = 32;
const MAX_ENTRIES: usize = 64;
/// Images often have a few array files beside them, so volumes must far outnumber them.
const VOLUMES_PER_IMAGE: usize = 4;
/// Likewise, a table or some images often have an archive or a checkpoint beside them.
const UNSUPPORTED_PER_FILE: usize = 4;
/// Enough of a JSON file to see whether a second object follows its first.
const JSON_HEAD: u64 = 1 << 20;
const UNFINISHED: [&str; 7] =
    ["tmp", "temp", "part", "partial", "crdownload", "incomplete", "_copying_"];
/// These files accompany most datasets, so skipping them is not worth a note.
const SIDECARS: [&str; 7] = [".json", ".md", ".yaml", ".yml", ".idx", ".index", ".crc"];

/// The media folder format whose samples have the extensions `given`.
pub fn by_extensions(given: &[String]) -> Format {
    let format = given.iter().find_map(|it| by_media_extension(it.trim_start_matches('.')));
    format.unwrap_or(Format::ImageFolder)
}

/// The media folder format with the highest `count`. Images win a tie, and then audio.
pub fn commonest_media(count: impl Fn(Format) -> usize) -> Option<Format> {
    let kinds = [Media::Video, Media::Audio, Media::Image].map(Category::Media);
    let formats = kinds.into_iter().flat_map(in_category);
    formats.max_by_key(|&format| count(format)).filter(|&format| count(format) > 0)
}

/// Whether the file `name` is data of `format`.
pub fn is_data(name: &str, format: Format, options: &OpenOptions) -> bool {
    match (&options.extensions, format) {
        (Some(given), _) => has_extension(name, given),
        (None, Format::Tokens) => name.ends_with(".bin"),
        (None, Format::Coco) => name.ends_with(".json"),
        (None, Format::FrameFolder) => by_name(name) == Some(Format::ImageFolder),
        (None, _) => by_name(name) == Some(format),
    }
}

fn is_undecodable(name: &str) -> bool {
    extensions::undecodable_format(extensions::of(name)).is_some()
}

/// The first `len` bytes of a file, decompressed.
fn head(object: &Object, len: u64, options: &OpenOptions) -> Result<Vec<u8>> {
    let read = || {
        let head = object.read(0..object.size.min(len))?;
        let codec = StreamCodec { compression: Compression::of_records(&head)?, encoding: None };
        if codec.is_plain() {
            return Ok(head.to_vec());
        }
        let object = Arc::new(object.clone());
        take(&mut codec.open(&object, Expansion::DEFAULT, &options.progress)?, len)
    };
    read().map_err(|fault| open_failure(&object.place(), &fault))
}

/// Removes the .json files with a single object, which are sidecars if there are JSON Lines files.
fn remove_json_sidecars(found: &mut Found, options: &OpenOptions) -> Result<()> {
    let ends_in = |object: &Object, end: &str| unpacked_name(&object.name).ends_with(end);
    if !found.objects.iter().any(|file| ends_in(file, ".jsonl") || ends_in(file, ".ndjson")) {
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

/// Guesses whether a local folder has images or volumes. `None` means that it needs a full listing.
///
/// It samples the first entries of a few folders, depth first.
pub fn sniff_folder(root: &Path) -> Option<Format> {
    let mut folders = vec![root.to_owned()];
    let mut volumes = 0;
    let mut images = 0;
    let mut shards = 0;
    let mut others = 0;
    let mut recordings = 0;
    let mut unsupported = 0;
    for _ in 0..MAX_FOLDERS {
        let Some(folder) = folders.pop() else { break };
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES) {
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
    let samples = images + volumes;
    let needs_listing = shards > 0 && shards >= samples
        || others > 0 && samples == 0
        || recordings > samples
        || unsupported > UNSUPPORTED_PER_FILE * samples;
    let has_volumes = volumes > VOLUMES_PER_IMAGE * images;
    (!needs_listing).then_some(if has_volumes { Format::Volumes } else { Format::ImageFolder })
}

pub fn is_readme(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let stem = [".txt", ".md", ".rst"].iter().find_map(|ending| name.strip_suffix(ending));
    ["readme", "license", "licence"].contains(&stem.unwrap_or(&name))
}

/// Whether a file's name says that it is still being written.
pub fn is_unfinished(name: &str) -> bool {
    is_among(extensions::of(name), &UNFINISHED)
}

/// Whether a file is a README, a licence or Spark's bookkeeping, or is still being written.
fn is_ignored(object: &Object) -> bool {
    let name = object.name.to_ascii_lowercase();
    let spark = ["_success", "_temporary", "_metadata", "_common_metadata", "_delta_log"];
    let is_spark = name.split('/').any(|part| spark.contains(&part));
    is_readme(name.rsplit('/').next().unwrap_or_default()) || is_spark || is_unfinished(&name)
}

/// Fails if the data is in an unsupported format, and any other files are only its sidecars.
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
    let Some((container, object)) = first else { return Ok(()) };
    let is_text_dataset = !container.is_folder && unsupported_bytes < text_bytes;
    if is_text_dataset || unsupported <= UNSUPPORTED_PER_FILE * supported {
        return Ok(());
    }
    let has_others = !container.is_folder && unsupported < found.objects.len();
    let advice = if has_others { ". To read another file there, open that file" } else { "" };
    Err(Error::Source(format!("{}{advice}", container.error(&object.place()))))
}

fn detect_format(found: &Found, options: &OpenOptions) -> Result<Format> {
    if let Some(given) = &options.extensions
        && let Some(sample) = found.objects.iter().find(|file| has_extension(&file.name, given))
        && by_name(&sample.name).is_none_or(Format::is_media)
    {
        return Ok(by_extensions(given));
    }
    refuse_unsupported(found)?;
    let names = || found.objects.iter().map(|object| object.name.as_str());
    let count = |format| names().filter(|name| by_name(name) == Some(format)).count();
    let location = if let [only] = &found.objects[..] { only.place() } else { found.root.place() };
    let shards: Vec<Format> = in_category(Category::Shards)
        .filter(|&format| count(format) > 0 && count(format) >= count(Format::ImageFolder))
        .collect();
    if shards.len() > 1 {
        let names: Vec<_> = shards.iter().map(|format| format.name()).collect();
        return Err(Error::Source(format!(
            "{location} has files of the formats {names:?}; choose one with format=, or with a glob"
        )));
    }
    let Some(first) = found.objects.first() else {
        return Err(Error::NotFound(format!("{location} holds no data yet")));
    };
    // A logo.svg beside a table does not make a folder of images.
    let is_table = |name: &&str| match by_name(name) {
        Some(Format::ImageFolder | Format::Text) | None => false,
        Some(_) => !name.ends_with(".json"),
    };
    let media = commonest_media(count).filter(|&format| {
        format != Format::ImageFolder
            || names().any(|name| by_name(name) == Some(format) && !is_undecodable(name))
            || names().filter(is_table).count() < count(format)
    });
    // A .json file is more often a sidecar than data.
    let is_lines =
        |name| by_name(name) == Some(Format::Jsonl) && !unpacked_name(name).ends_with(".json");
    let has_index = |stem| names().any(|name| name.strip_suffix(".idx") == Some(stem));
    let has_tokens = names().filter_map(|name| name.strip_suffix(".bin")).any(has_index);
    let present = |category| in_category(category).find(|&format| count(format) > 0);
    // Notes and .json sidecars are found beside any other text format.
    let specific_text = in_category(Category::Text)
        .filter(|&format| !matches!(format, Format::Jsonl | Format::Text) && count(format) > 0)
        .max_by_key(|&format| count(format));
    let named = (shards.first().copied())
        .or(media)
        .or(present(Category::Arrays))
        .or(names().any(is_lines).then_some(Format::Jsonl))
        .or(has_tokens.then_some(Format::Tokens))
        .or(present(Category::Annotations))
        .or(specific_text)
        .or(present(Category::Text));
    // A name such as train-00000-of-00008 only suggests TFRecord, so magic bytes take precedence.
    let is_certain =
        named.is_some_and(|it| it != Format::TfRecord || first.name.contains(".tfrec"));
    let format = if is_certain { named } else { by_magic(&head(first, 512, options)?).or(named) };
    if let Some(format) = format.or(first.name.ends_with(".bin").then_some(Format::Tokens)) {
        return Ok(format);
    }
    Err(unsupported::identify(&found.root, &found.objects).unwrap_or_else(|| {
        Error::Source(format!(
            "{}: its format cannot be told from its name or its first bytes; pass format=, or for \
             images, open their folder",
            first.place()
        ))
    }))
}

/// The shards that `save_to_disk` lists in state.json. Its folder may also have cache files.
fn saved_shards(found: &Found) -> Option<Vec<String>> {
    let file = found.objects.iter().find(|it| it.name == "state.json" && it.size < 64 << 20)?;
    let state: Json = serde_json::from_slice(&file.read(0..file.size).ok()?).ok()?;
    let files = state["_data_files"].as_array()?.iter();
    Some(files.filter_map(|file| file["filename"].as_str().map(String::from)).collect())
}

/// Read without its manifest, a packed dataset would include obsolete or unfinished shards.
fn refuse_packed(found: &Found) -> Result<()> {
    let marker = format!("{OWN}/");
    let mut folders =
        found.objects.iter().filter_map(|file| Some(file.name.split_once(&marker)?.0));
    match folders.find(|folder| found.is_folder && (folder.is_empty() || folder.ends_with('/'))) {
        Some("") => Err(feedline_packed::unfinished(&found.root.place())),
        Some(folder) => Err(Error::Source(format!(
            "{} holds the packed dataset {folder}; open that folder, or a list of such folders",
            found.root.place()
        ))),
        None => Ok(()),
    }
}

/// Detects the format of `found` unless it is given, and removes the files that are not its data.
pub fn choose(found: &mut Found, options: &OpenOptions, notes: &mut Vec<String>) -> Result<Format> {
    let given = options.format;
    refuse_packed(found)?;
    if found.is_folder || options.grows() {
        found.objects.retain(|object| !is_ignored(object));
    }
    if found.is_folder
        && let Some(names) = saved_shards(found)
    {
        let is_missing = |name: &&String| found.objects.iter().all(|file| file.name != **name);
        if let Some(name) = names.iter().find(is_missing) {
            let path = found.root.join(name).place();
            return Err(Error::NotFound(format!("{path} is missing, though state.json lists it")));
        }
        found.objects.retain(|object| names.contains(&object.name));
    }
    let format = given.map_or_else(|| detect_format(found, options), Ok)?;
    if format == Format::Jsonl && (found.is_folder || found.is_listed && given.is_none()) {
        remove_json_sidecars(found, options)?;
    }
    let is_data = |object: &Object| is_data(&object.name, format, options);
    let is_mixed = found.objects.iter().any(is_data)
        && (found.is_folder || found.is_listed && (given.is_none() || format == Format::Tokens));
    let media = format.spec().media();
    if let Some(media) = media.filter(|_| found.is_listed && options.classes.is_none()) {
        refuse_pairs(&found.root.place(), &found.objects, media, &options.for_reading())?;
    }
    if is_mixed || media.is_some() {
        let is_sidecar = |file: &Object| SIDECARS.iter().any(|suffix| file.name.ends_with(suffix));
        let removed = found.objects.extract_if(.., |object| !is_data(object));
        let skipped = removed.filter(|object| !is_sidecar(object)).map(|object| object.name);
        let what = format!("files that are not {} were skipped", format.name());
        notes.extend(count_note(&what, skipped));
    }
    let Some(media) = media else { return Ok(format) };
    classes::select(found, media, &options.for_reading(), notes)?;
    if options.extensions.is_none() {
        let names = found.objects.iter().map(|object| &object.name);
        unsupported::refuse_undecodable(&found.root.place(), names)?;
    }
    Ok(format)
}

/// A note that counts `names` and gives the first, unless there are none.
pub fn count_note(what: &str, mut names: impl Iterator<Item = impl Display>) -> Option<String> {
    let first = names.next()?;
    Some(format!("{what}: {}, the first being {first}", 1 + names.count()))
}
