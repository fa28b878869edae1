//! Grouping a folder's files into cases, each with a file for every field.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use feedline_core::{Error, Result};

use super::container::FileType;
use crate::OpenOptions;
use crate::listing::{Skipped, note, readable};

pub struct Case {
    pub name: String,
    /// From the root, by field.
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

/// A file's field, and the name of its case.
type Role = (usize, String);

/// Groups `files`, whose paths are from `root`, by the patterns or else by the known conventions.
pub fn pair(root: &Path, files: Vec<PathBuf>, options: &OpenOptions) -> Result<Pairing> {
    let names: Vec<String> = files.iter().map(|file| readable(file)).collect();
    let (fields, roles): (Vec<String>, Vec<Option<Role>>) = match &options.patterns {
        Some(patterns) => {
            check_patterns(patterns)?;
            let roles = names.iter().map(|name| role_by_pattern(name, patterns)).collect();
            (patterns.iter().map(|(field, _)| field.clone()).collect(), roles)
        }
        None => (
            vec!["image".into(), "label".into()],
            names.iter().map(|name| usual_role(name)).collect(),
        ),
    };
    if roles.iter().all(Option::is_none) {
        if let Some(patterns) = &options.patterns {
            return Err(Error::Source(format!(
                "no volume in {} matches any of {:?}; a pattern is for a path such as {}",
                root.display(),
                patterns.iter().map(|(_, pattern)| pattern).collect::<Vec<_>>(),
                names[0]
            )));
        }
        return Ok(unpaired(files));
    }

    let (mut groups, mut others) = (BTreeMap::new(), Skipped::default());
    for (file, role) in files.into_iter().zip(roles) {
        let Some((field, name)) = role else {
            others.add(Skipped::one(file));
            continue;
        };
        let group: &mut Vec<Option<PathBuf>> =
            groups.entry(name).or_insert_with(|| vec![None; fields.len()]);
        if let Some(twin) = group[field].replace(file.clone()) {
            let [twin, file] = [twin, file].map(|file| readable(&root.join(file)));
            return Err(Error::Source(format!(
                "{twin} and {file} are both the {} of one case; remove one, or pass patterns=",
                fields[field]
            )));
        }
    }
    let (mut cases, mut incomplete, mut first_missing) = (Vec::new(), Skipped::default(), None);
    for (name, group) in groups {
        match group.iter().position(Option::is_none) {
            None => cases.push(Case { name, files: group.into_iter().flatten().collect() }),
            Some(missing) => {
                let file = group.into_iter().flatten().next().unwrap_or_default();
                first_missing.get_or_insert((file.clone(), &fields[missing]));
                incomplete.add(Skipped::one(file));
            }
        }
    }
    if let Some((file, field)) =
        first_missing.filter(|_| !options.skip_incomplete || cases.is_empty())
    {
        return Err(Error::Source(format!(
            "{} has no {field} file ({} of {} cases are incomplete). Add it, leave such cases out \
             with skip_incomplete=True, or name the files to read with patterns={{\"image\": ...}}",
            readable(&root.join(file)),
            incomplete.count,
            incomplete.count + cases.len() as u64
        )));
    }
    let notes = [
        ("incomplete cases were skipped", incomplete),
        ("volumes of no case were skipped", others),
    ];
    let notes = notes.iter().filter_map(|(what, skipped)| note(what, skipped)).collect();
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
    ends(["_x", "_y"])
        .or(ends(["/imaging", "/segmentation"]))
        .or(ends(["/image", "/label"]))
        .or_else(alone)
        .or((0..2).find_map(in_folder))
}

fn check_patterns(patterns: &[(String, String)]) -> Result<()> {
    let stars = |at: usize| patterns[at].1.matches('*').count();
    let is_twin = |at: usize| {
        patterns[..at].iter().any(|other| other.0 == patterns[at].0 || other.1 == patterns[at].1)
    };
    if patterns.is_empty()
        || (0..patterns.len()).any(|at| stars(at) != stars(0) || stars(at) > 4 || is_twin(at))
    {
        return Err(Error::Argument(
            "patterns needs a pattern of its own for each field, all with the same number of * \
             (at most 4), such as {\"image\": \"scans/*.nii\", \"label\": \"masks/*.nii\"}"
                .into(),
        ));
    }
    Ok(())
}

/// Of several patterns that match, the most exact counts: `*_seg.nii` goes before `*.nii`.
fn role_by_pattern(path: &str, patterns: &[(String, String)]) -> Option<Role> {
    let matches = patterns.iter().enumerate().filter_map(|(field, (_, pattern))| {
        Some((pattern.len(), field, captures(pattern.trim_start_matches("./"), path)?))
    });
    let (_, field, parts) = matches.max_by_key(|&(len, ..)| len)?;
    Some((field, if parts.is_empty() { ".".into() } else { parts.join("/") }))
}

/// What each `*` stands for, if `text` matches. None reaches across a `/`.
fn captures<'a>(pattern: &str, text: &'a str) -> Option<Vec<&'a str>> {
    let Some((before, after)) = pattern.split_once('*') else {
        return (pattern == text).then(Vec::new);
    };
    let text = text.strip_prefix(before)?;
    (0..=text.find('/').unwrap_or(text.len())).rev().find_map(|len| {
        let (part, rest) = text.split_at_checked(len)?;
        Some([vec![part], captures(after, rest)?].concat())
    })
}
