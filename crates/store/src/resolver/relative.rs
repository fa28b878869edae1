//! Deciding which folder a table's relative path starts from.
//!
//! Two layouts are common: paths start from the table's own folder, or from the dataset's folder
//! above it. Only the files can tell which one a dataset has.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use feedline_core::{Fault, redact_url, unknown_table};

use super::confine::Location;
use super::location;
use crate::{Address, try_lock};

/// Each lookup on a server is a request. They stop once this many have found a table's files in
/// the same folder, and none in another.
const MAX_REMOTE_LOOKUPS: u32 = 32;

pub enum Lookup {
    Found,
    Missing,
    /// It is outside the permitted locations.
    Refused(Fault),
}

/// The parent folder of `table`, without secrets.
pub fn table_folder(table: &Address) -> Option<String> {
    let mut text = location(table).ok()?.plain_text();
    text.truncate(text.rfind('/')?);
    Some(text)
}

/// The folders that relative paths may start from, each as its [`Location::plain_text`].
pub struct Bases {
    /// The one that the reader itself resolves relative paths from.
    common: String,
    /// That, and the folder of each path that was opened.
    opened: HashSet<String>,
    tables: Arc<HashSet<String>>,
    /// By a remote table's folder, where its files were found and how often. `None` if they differ.
    remote_hits: Mutex<HashMap<String, Option<(String, u32)>>>,
}

impl Bases {
    pub fn new(common: &Location, opened: &[Location], tables: Arc<HashSet<String>>) -> Self {
        Self {
            common: common.plain_text(),
            opened: opened.iter().chain([common]).map(Location::plain_text).collect(),
            tables,
            remote_hits: Mutex::default(),
        }
    }

    /// Resolves the relative `path` of a table in the folder `table_dir`.
    pub fn locate<'a>(
        &self,
        path: &'a str,
        table_dir: Option<&str>,
        look_up: impl Fn(&str) -> Result<Lookup, Fault>,
    ) -> Result<Cow<'a, str>, Fault> {
        let only = || self.tables.iter().next().filter(|_| self.tables.len() == 1);
        let table_dir =
            table_dir.or_else(|| only().map(String::as_str)).ok_or_else(|| unknown_table(path))?;
        let is_common = table_dir == self.common;
        let folder = if is_common { table_dir } else { self.choose(path, table_dir, look_up)? };
        if folder == self.common { Ok(path.into()) } else { join(folder, path).map(Cow::Owned) }
    }

    fn choose<'a>(
        &self,
        path: &str,
        table_dir: &'a str,
        look_up: impl Fn(&str) -> Result<Lookup, Fault>,
    ) -> Result<&'a str, Fault> {
        let above = table_dir.rmatch_indices('/').map(|(at, _)| &table_dir[..at]);
        // The files of a folder that has a table are that table's.
        let (taken, free): (Vec<&str>, Vec<&str>) = above
            .filter(|folder| self.opened.contains(*folder))
            .partition(|folder| self.tables.contains(*folder));
        let mut folders = [&[table_dir], &free[..]].concat();
        if !taken.is_empty() && lacks_first_folder(table_dir, path) {
            folders.extend(taken);
        }
        if let Some(folder) = self.known(table_dir, &folders) {
            return Ok(folder);
        }
        let mut found = Vec::new();
        let mut refusal = None;
        for &folder in &folders {
            // A path that climbs above the top of a store names nothing there.
            let Ok(file) = join(folder, path) else { continue };
            match look_up(&file)? {
                Lookup::Found => found.push((folder, file)),
                Lookup::Missing => {}
                // Another folder's file must not replace one that exists here.
                Lookup::Refused(fault) if folder == table_dir && is_local(table_dir) => {
                    return Err(fault);
                }
                Lookup::Refused(fault) => refusal = refusal.or(Some(fault)),
            }
        }
        found.dedup_by(|(_, a), (_, b)| is_same_file(a, b));
        match &found[..] {
            [] => Err(refusal.unwrap_or_else(|| missing(path, &folders))),
            [(folder, _)] => {
                self.count_hit(table_dir, Some(folder));
                Ok(*folder)
            }
            [(_, first), (_, second), ..] => {
                self.count_hit(table_dir, None);
                Err(Fault::fatal(format!(
                    "{path:?} is ambiguous, since both {first} and {second} exist; for the first, \
                     open each folder of tables by itself and join them with fl.concat, and for \
                     the second, pass ReadFile(root=) or rename the first"
                )))
            }
        }
    }

    /// The folder, if it is known without a lookup.
    fn known<'a>(&self, table_dir: &str, folders: &[&'a str]) -> Option<&'a str> {
        if let [only] = folders {
            return Some(*only);
        }
        if is_local(table_dir) {
            return None;
        }
        let hits = try_lock(&self.remote_hits)?;
        let (known, count) = hits.get(table_dir)?.as_ref()?;
        let folder = folders.iter().copied().find(|folder| *folder == known.as_str());
        folder.filter(|_| *count >= MAX_REMOTE_LOOKUPS)
    }

    fn count_hit(&self, table_dir: &str, folder: Option<&str>) {
        if is_local(table_dir) {
            return;
        }
        let Some(mut hits) = try_lock(&self.remote_hits) else { return };
        let entry = hits.entry(table_dir.into()).or_insert_with(|| Some((folder?.into(), 0)));
        match entry {
            Some((known, count)) if folder == Some(known.as_str()) => *count += 1,
            _ => *entry = None,
        }
    }

    /// The fault for a `path` that is not in the common folder.
    pub fn missing_from_base(&self, path: &str) -> Fault {
        missing(path, &[&self.common])
    }
}

fn is_local(folder: &str) -> bool {
    folder.is_empty() || folder.starts_with('/')
}

fn is_same_file(a: &str, b: &str) -> bool {
    let target = |path: &str| is_local(path).then(|| Path::new(path).canonicalize().ok()).flatten();
    a == b || target(a).is_some_and(|first| Some(first) == target(b))
}

/// Whether `path` starts with a folder that is not in the local folder `table_dir`. Its file
/// then cannot be one that was lost from there.
fn lacks_first_folder(table_dir: &str, path: &str) -> bool {
    let first = path.trim_start_matches("./").split_once('/');
    is_local(table_dir) && first.is_some_and(|(name, _)| !Path::new(table_dir).join(name).exists())
}

fn join(folder: &str, path: &str) -> Result<String, Fault> {
    let file = Location::parse(&format!("{folder}/")).and_then(|folder| folder.join(path));
    let problem = "is not a usable path, or has a .. that may lead outside";
    let unusable = || Fault::bad_data(format!("{:?} {problem} {folder}", redact_url(path)));
    Ok(file.ok_or_else(unusable)?.plain_text())
}

fn missing(path: &str, folders: &[&str]) -> Fault {
    let files: Vec<_> =
        folders.iter().map(|folder| redact_url(&format!("{folder}/{path}"))).collect();
    Fault::bad_data(format!(
        "{}: it does not exist. Relative paths start from {}; if they should start from a folder \
         above, open that folder or a pattern such as \"FOLDER/**/train.parquet\", or pass \
         ReadFile(root=FOLDER)",
        files.join(" or "),
        folders.join(" or ")
    ))
}
