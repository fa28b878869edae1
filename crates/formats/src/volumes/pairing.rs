//! Groups a folder's files into cases, each with a file for every field.

use std::path::{Path, PathBuf};

use feedline_core::{Error, Result};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::patterns::{Groups, Patterns, Role};
use feedline_store::listing::{note, readable};

use super::container::FileType;

pub struct Case {
    pub name: String,
    /// For each field, its path from the root.
    pub files: Vec<PathBuf>,
}

pub struct Pairing {
    pub fields: Vec<String>,
    /// In the order of their names.
    pub cases: Vec<Case>,
    /// Whether each file is a sample by itself.
    pub is_unpaired: bool,
    pub notes: Vec<String>,
}

/// Groups `files`, whose paths are from `root`, by the patterns or else by the known conventions.
pub fn pair(root: &Path, files: Vec<PathBuf>, options: &ReadOptions) -> Result<Pairing> {
    let names: Vec<String> = files.iter().map(|file| readable(file)).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let patterns = options.patterns.as_deref().map(Patterns::new).transpose()?;
    let fields = match &patterns {
        Some(patterns) => patterns.fields.clone(),
        None => vec!["image".into(), "label".into()],
    };
    let roles = |name: &str| match &patterns {
        Some(patterns) => patterns.roles(name),
        None => usual_role(name).into_iter().collect(),
    };
    let location = readable(root);
    let groups = Groups::new(location.trim_end_matches('/'), &fields, &names, roles)?;
    if groups.others.len() == names.len() {
        let Some(patterns) = &options.patterns else { return Ok(unpaired(files)) };
        return Err(Error::Source(format!(
            "no volume in {location} matches any of {:?}; a pattern is for a path such as {}",
            patterns.iter().map(|(_, pattern)| pattern).collect::<Vec<_>>(),
            names[0]
        )));
    }
    let incomplete = groups.check_complete(patterns.as_ref(), options.skip_incomplete, "cases")?;
    let others = groups.skipped(groups.others.iter().copied());
    let others = note("volumes of no case were skipped", &others);
    let case = |(key, members): (String, Vec<usize>)| Case {
        name: patterns.as_ref().map_or(key, |patterns| patterns.whole_key(names[members[0]])),
        files: members.into_iter().map(|file| files[file].clone()).collect(),
    };
    let mut cases: Vec<Case> = groups.complete.into_iter().map(case).collect();
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    let notes = incomplete.into_iter().chain(others).collect();
    Ok(Pairing { fields, cases, is_unpaired: false, notes })
}

/// Each file as a sample by itself.
pub fn unpaired(files: Vec<PathBuf>) -> Pairing {
    let case = |file: PathBuf| Case { name: readable(&file), files: vec![file] };
    let mut cases: Vec<Case> = files.into_iter().map(case).collect();
    cases.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Pairing { fields: vec!["image".into()], cases, is_unpaired: true, notes: Vec::new() }
}

/// By MLPerf's names, KiTS's, the fields' own, or the folders of the Medical Segmentation Decathlon.
fn usual_role(path: &str) -> Option<Role> {
    let (_, stem) = FileType::of(path)?;
    let ends = |endings: [&str; 2]| {
        (0..2).find_map(|field| Some((field, stem.strip_suffix(endings[field])?.to_owned())))
    };
    let alone =
        || Some((["imaging", "segmentation"].iter().position(|&name| name == stem)?, ".".into()));
    let in_folder = |field: usize| {
        let (set, name) = stem.strip_prefix(["images", "labels"][field])?.split_once('/')?;
        Some((field, if set.is_empty() { name.to_owned() } else { format!("{set}/{name}") }))
    };
    let by_suffix = [["_x", "_y"], ["/imaging", "/segmentation"], ["/image", "/label"]];
    by_suffix.into_iter().find_map(ends).or_else(alone).or((0..2).find_map(in_folder))
}
