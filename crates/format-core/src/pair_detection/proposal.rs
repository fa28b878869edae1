//! Builds the `patterns=` to suggest for some files, and measures how well they pair them.

use std::collections::BTreeSet;

use super::names::stem;
use crate::extensions;
use crate::patterns::{Groups, Patterns};

/// `.png`, or `.{jpg,png}`.
pub fn extension_glob(files: &[&str]) -> String {
    let all: BTreeSet<&str> = files.iter().map(|file| extensions::of(file)).collect();
    match Vec::from_iter(all)[..] {
        [""] => String::new(),
        [only] => format!(".{only}"),
        ref several => format!(".{{{}}}", several.join(",")),
    }
}

/// A glob of `folders`, with a slash at its end unless it is empty.
pub fn folder_glob<'a>(folders: impl Iterator<Item = &'a str>) -> String {
    let folders: BTreeSet<&str> = folders.collect();
    let paths: Vec<Vec<&str>> =
        folders.iter().map(|folder| folder.split_terminator('/').collect()).collect();
    if paths.iter().any(|path| path.len() != paths[0].len()) {
        return "**/".into();
    }
    let name = |(at, name): (usize, &&str)| match paths.iter().all(|path| path[at] == *name) {
        true => format!("{}/", glob::Pattern::escape(name)),
        false => "*/".into(),
    };
    paths[0].iter().enumerate().map(name).collect()
}

/// Four globs for the stems of `files`: `*`, and with their common suffix, prefix, and both.
pub fn stem_globs(files: &[&str]) -> [String; 4] {
    let mut prefix = stem(files[0]);
    let mut suffix = prefix;
    for name in files.iter().map(|file| stem(file)) {
        while !name.starts_with(prefix) {
            prefix = &prefix[..prefix.floor_char_boundary(prefix.len() - 1)];
        }
        while !name.ends_with(suffix) {
            suffix = &suffix[suffix.ceil_char_boundary(1)..];
        }
    }
    let is_digit = |ch: char| ch.is_ascii_digit();
    let prefix = glob::Pattern::escape(prefix.trim_end_matches(is_digit));
    let suffix = glob::Pattern::escape(suffix.trim_start_matches(is_digit));
    ["*".into(), format!("*{suffix}"), format!("{prefix}*"), format!("{prefix}*{suffix}")]
}

/// Patterns for an input and its target, and how well they pair the files.
pub struct Proposal {
    patterns: Vec<(String, String)>,
    pub complete: usize,
    pub incomplete: usize,
}

impl Proposal {
    pub fn new(fields: [&str; 2], globs: [String; 2], names: &[&str]) -> Self {
        let patterns: Vec<_> = fields.map(String::from).into_iter().zip(globs).collect();
        let counts = Patterns::new(&patterns).and_then(|parsed| {
            let groups = Groups::new("", &parsed.fields, names, |name| parsed.roles(name))?;
            Ok((groups.complete.len(), groups.incomplete.len()))
        });
        let (complete, incomplete) = counts.unwrap_or_default();
        Self { patterns, complete, incomplete }
    }

    pub fn advice(&self) -> String {
        let each = self.patterns.iter().map(|(field, glob)| format!("{field:?}: {glob:?}"));
        let patterns = format!("patterns={{{}}}", each.collect::<Vec<_>>().join(", "));
        let patterns = match &*self.patterns[1].0 {
            "target" => format!("{patterns} (write \"mask\" for \"target\" if it holds classes)"),
            _ => patterns,
        };
        match self {
            Self { complete: 0, .. } => {
                format!("To pair files by name, adapt {patterns} to their names")
            }
            Self { incomplete: 0, .. } => format!("To pair them by name, pass {patterns}"),
            _ => format!(
                "To pair them by name, pass {patterns}, and skip_incomplete=True since {} lack a \
                 partner",
                self.incomplete
            ),
        }
    }
}
