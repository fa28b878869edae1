//! The splits that a Hugging Face dataset declares, in its README.md or its `dataset_dict.json`.

use std::collections::{HashMap, HashSet};

use feedline_core::{Error, Result};
use feedline_format_core::opening::open_failure;
use feedline_store::{Address, Found, Object};
use glob::{MatchOptions, Pattern};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::DuplicateKeyPolicy;

use super::enter;
use super::splits::{self, Split};
use crate::OpenOptions;

const CARD: &str = "README.md";
const SAVED_SPLITS: &str = "dataset_dict.json";
const MAX_BYTES: u64 = 16 << 20;
/// Files that `datasets` writes beside the data, and which no wildcard matches.
const NEVER_DATA: [&str; 5] =
    [CARD, SAVED_SPLITS, "config.json", "dataset_info.json", "dataset_infos.json"];

#[derive(Deserialize)]
struct Card<T> {
    configs: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Config {
    config_name: String,
    data_files: Option<DataFiles>,
    data_dir: Option<String>,
    default: Option<bool>,
    /// The names of a CSV file's columns, if it has no header.
    #[serde(alias = "names")]
    column_names: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "data_files must be a path, a list of paths, or a list of splits")]
enum DataFiles {
    Train(Paths),
    Splits(Vec<SplitPaths>),
}

#[derive(Deserialize)]
struct SplitPaths {
    split: String,
    path: Paths,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Paths {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct SavedSplits {
    splits: Vec<String>,
}

fn read(file: &Object) -> Result<bytes::Bytes> {
    file.read(0..file.size.min(MAX_BYTES)).map_err(|fault| open_failure(&file.place(), &fault))
}

/// The configs in the YAML block at the top of a dataset card.
fn configs(card: &Object) -> Result<Vec<Config>> {
    let bytes = read(card)?;
    // This may be any README, and the text after the block may be in any encoding.
    let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let mut lines = text.trim_start_matches('\u{feff}').trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Vec::new());
    }
    let block: Vec<&str> = lines.take_while(|line| line.trim_end() != "---").collect();
    if !block.iter().any(|line| line.trim_start_matches(['"', '\'']).starts_with("configs")) {
        return Ok(Vec::new());
    }
    let yaml = format!("\n{}\n", block.join("\n"));
    let options = || {
        serde_saphyr::options! { with_snippet: false, duplicate_keys: DuplicateKeyPolicy::LastWins }
    };
    match serde_saphyr::from_str_with_options::<Card<Config>>(&yaml, options()) {
        Ok(card) => Ok(card.configs.unwrap_or_default()),
        // The cards of datasets with a loading script list only names.
        Err(_) if serde_saphyr::from_str_with_options::<Card<String>>(&yaml, options()).is_ok() => {
            Ok(Vec::new())
        }
        Err(error) => Err(Error::Source(format!(
            "{}: its configs cannot be read ({error}); correct them, or name the files to read \
             with a glob",
            card.place()
        ))),
    }
}

/// Whether `folder` declares its splits.
pub fn exist(folder: &Address) -> Result<bool> {
    let file = |name: &str| folder.join(name).object(name.into());
    let configs = file(CARD)?.map(|card| configs(&card)).transpose()?;
    Ok(configs.is_some_and(|configs| !configs.is_empty()) || file(SAVED_SPLITS)?.is_some())
}

fn choose_config(
    mut configs: Vec<Config>,
    options: &OpenOptions,
    location: &str,
) -> Result<Option<Config>> {
    let names: Vec<&str> = configs.iter().map(|config| config.config_name.as_str()).collect();
    let at = match (options.config.as_deref(), &names[..]) {
        (None | Some("default"), []) => return Ok(None),
        (Some(wanted), []) => {
            return Err(Error::Argument(format!(
                "{location} has no config {wanted:?}: no README.md there declares any; leave out config="
            )));
        }
        (Some(wanted), _) => names.iter().position(|name| *name == wanted).ok_or_else(|| {
            Error::Argument(format!(
                "{location} has no config {wanted:?}; its configs are {names:?}"
            ))
        })?,
        (None, [_]) => 0,
        (None, _) => {
            let is_default =
                |at: &usize| names[*at] == "default" || configs[*at].default == Some(true);
            let [at] = (0..names.len()).filter(is_default).collect::<Vec<_>>()[..] else {
                return Err(Error::Source(format!(
                    "{location} holds the configs {names:?}; choose one with config= (--config on the \
                     command line)"
                )));
            };
            at
        }
    };
    Ok(Some(configs.swap_remove(at)))
}

/// The splits of the chosen config, if it lists their files. Narrows `found` to its `data_dir`.
pub fn card_splits(found: &mut Found, options: &OpenOptions) -> Result<Option<Vec<Split>>> {
    let location = found.root.place();
    let card = found.objects.iter().find(|object| object.name == CARD);
    let configs = card.map(configs).transpose()?.unwrap_or_default();
    let Some(config) = choose_config(configs, options, &location)? else { return Ok(None) };
    if config.column_names.is_some() && options.csv.header.is_none() {
        return Err(Error::Source(format!(
            "{location}: its README.md names the columns of the config {:?}, so the files have no \
             header; pass those names as header=[...]",
            config.config_name
        )));
    }
    if let Some(folder) = &config.data_dir {
        enter(found, &without_dots(folder))?;
    }
    let splits = match config.data_files {
        None => return Ok(None),
        Some(DataFiles::Train(path)) => vec![SplitPaths { split: "train".into(), path }],
        Some(DataFiles::Splits(splits)) => splits,
    };
    let names = found.objects.iter().map(|object| object.name.as_str());
    let positions: HashMap<&str, usize> = names.zip(0..).collect();
    let split = |split| resolve(split, found, &positions, options);
    splits.into_iter().map(split).collect::<Result<_>>().map(Some)
}

fn without_dots(path: &str) -> String {
    path.split('/').filter(|part| !["", "."].contains(part)).collect::<Vec<_>>().join("/")
}

/// Only listed files can match, so a card cannot name any outside its folder.
fn resolve(
    SplitPaths { split: name, path }: SplitPaths,
    found: &Found,
    positions: &HashMap<&str, usize>,
    options: &OpenOptions,
) -> Result<Split> {
    let patterns = match path {
        Paths::One(pattern) => vec![pattern],
        Paths::Many(patterns) => patterns,
    };
    let mut split = Split { name, ..Split::default() };
    for given in &patterns {
        let pattern = without_dots(given);
        if let Some(&at) = positions.get(pattern.as_str()) {
            split.files.push(at);
        } else if pattern.contains(['*', '?', '[']) {
            split.files.extend(matches(&pattern, found)?);
        } else if !options.grows() {
            split.missing.get_or_insert_with(|| given.clone());
        }
    }
    let mut seen = HashSet::new();
    split.files.retain(|&at| seen.insert(at));
    if split.files.is_empty() {
        split.missing.get_or_insert_with(|| patterns.join(", "));
    }
    Ok(split)
}

fn matches(pattern: &str, found: &Found) -> Result<Vec<usize>> {
    // Cards also have `**.csv`, for the files at any depth.
    let glob = Pattern::new(&pattern.replace("**.", "**/*.")).map_err(|error| {
        let location = found.root.place();
        Error::Source(format!(
            "{location}: {pattern:?} in its README.md is not a valid glob: {}",
            error.msg
        ))
    })?;
    let within_folders = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let is_match = |name: &str| {
        glob.matches_with(name, within_folders) && !NEVER_DATA.contains(&super::split_name(name).1)
    };
    Ok((0..found.objects.len()).filter(|&at| is_match(&found.objects[at].name)).collect())
}

/// Narrows `found` to the chosen split of a saved `DatasetDict`. Returns whether it is one.
pub fn enter_saved_split(found: &mut Found, options: &OpenOptions) -> Result<bool> {
    let Some(file) = found.objects.iter().find(|object| object.name == SAVED_SPLITS) else {
        return Ok(false);
    };
    let saved: SavedSplits = serde_json::from_slice(&read(file)?).map_err(|error| {
        Error::BadData(format!("{} does not list splits: {error}", file.place()))
    })?;
    let split = |name| Split { name, ..Split::default() };
    let all: Vec<Split> = saved.splits.into_iter().map(split).collect();
    match splits::choose(&all, options, &found.root.place())? {
        Some(chosen) => enter(found, &chosen.name).map(|()| true),
        None => Ok(false),
    }
}
