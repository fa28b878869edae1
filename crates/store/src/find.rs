//! Expands paths, folders, globs and brace ranges into the files that they name.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Progress, Result, login_end, parallel, redact_url};
use glob::{MatchOptions, Pattern};

use crate::listing::readable;
use crate::{Address, LoggedTable, Object, Stores, is_url};

const MAX_NAMES: usize = 1_000_000;

/// The files of a source.
pub struct Found {
    /// The folder that their names are relative to.
    pub root: Address,
    /// For each path that was given, the folder that it is or lies in.
    pub folders: Vec<Address>,
    pub objects: Vec<Object>,
    /// Whether they came from a folder, so that some may not be data.
    pub is_folder: bool,
    /// Whether they came from a folder or a glob, and not each by its name.
    pub is_listed: bool,
    /// Whether they are the contents of a single folder.
    pub is_one_folder: bool,
    /// The tables whose transaction log appeared in a bucket's listing.
    pub tables: Vec<LoggedTable>,
    /// Where `root` lies in the folder that was opened, once a split has been chosen.
    pub subfolder: PathBuf,
    /// The classes of all splits, if one has been chosen.
    pub classes: Option<Vec<String>>,
    /// Set if tables among the files say which of the others are samples.
    pub metadata: Option<Metadata>,
}

/// The tables that describe a folder of images, audio or videos.
#[derive(Clone)]
pub struct Metadata {
    pub tables: Vec<String>,
    /// The files that are not in the chosen split.
    pub excluded: Arc<HashSet<String>>,
}

/// What one path without braces names.
#[derive(Default)]
struct Listed {
    objects: Vec<Object>,
    /// The path itself, if it is a folder.
    folder: Option<Address>,
    tables: Vec<LoggedTable>,
}

fn is_web(path: &Path) -> bool {
    is_url(path) && path.as_os_str().as_bytes().to_ascii_lowercase().starts_with(b"http")
}

fn find_special(path: &Path, specials: &[u8]) -> Option<usize> {
    let bytes = path.as_os_str().as_bytes();
    let start = path.to_str().map_or(0, login_end);
    let rest = &bytes[start..];
    let end = rest.iter().position(|&byte| byte == b'?' && is_web(path)).unwrap_or(rest.len());
    // A host may be an IPv6 address in brackets.
    let is_special = |byte: &u8| specials.contains(byte) && !(is_web(path) && *byte == b'[');
    let first = rest[..end].iter().position(is_special)?;
    (is_url(path) || !path.exists()).then_some(start + first)
}

/// Whether `path` is a glob or has braces. The name of an existing local file never counts.
pub fn is_pattern(path: &Path) -> bool {
    find_special(path, b"*?[{").is_some()
}

/// Splits `path` after the last slash before `at`.
fn split(path: &Path, at: usize) -> (PathBuf, PathBuf) {
    let bytes = path.as_os_str().as_bytes();
    let cut = bytes[..at].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    let folder = if cut == 0 { b"." } else { &bytes[..cut] };
    (OsStr::from_bytes(folder).into(), OsStr::from_bytes(&bytes[cut..]).into())
}

/// Splits `path` into its longest folder without a pattern, and the rest.
pub fn fixed_part(path: &Path) -> (PathBuf, PathBuf) {
    let bytes = path.as_os_str().as_bytes();
    let query = bytes.iter().position(|&byte| byte == b'?' && is_web(path));
    split(path, find_special(path, b"*?[{").or(query).unwrap_or(bytes.len()))
}

/// The files that `paths` name, in their order. Those of a folder or a glob are sorted.
///
/// With `may_be_missing`, names that do not exist are skipped.
pub fn find(
    stores: &Stores,
    paths: &[PathBuf],
    may_be_missing: bool,
    progress: &Progress,
) -> Result<Found> {
    let absolute =
        |path: &PathBuf| if is_url(path) { Ok(path.clone()) } else { crate::local::absolute(path) };
    let paths: Vec<PathBuf> = paths.iter().map(absolute).collect::<Result<_>>()?;
    let mut root = fixed_part(&paths[0]).0;
    while !paths.iter().all(|path| path.starts_with(&root)) && root.components().count() > 2 {
        root.pop();
    }
    let mut names = Vec::new();
    for path in &paths {
        match path.to_str().filter(|_| find_special(path, b"{").is_some()) {
            Some(text) => expand(text, &mut names)?,
            None => names.push(path.clone()),
        }
    }
    let listings = parallel::map(&names, |path| {
        progress.check()?;
        match list_path(stores, path, &root, names.len() == 1, progress) {
            Err(Error::NotFound(_)) if may_be_missing => Ok(Listed::default()),
            found => found,
        }
    });
    let mut objects = Vec::new();
    let mut folder = None;
    let mut folders = BTreeSet::new();
    let mut tables = Vec::new();
    for (name, listed) in names.iter().zip(listings) {
        let listed = listed?;
        folders.insert(if listed.folder.is_some() { name.clone() } else { fixed_part(name).0 });
        objects.extend(listed.objects);
        tables.extend(listed.tables);
        folder = folder.or(listed.folder);
    }
    let is_folder = folder.is_some();
    let root = folder.filter(|_| names.len() == 1).map_or_else(|| stores.address(&root), Ok)?;
    let is_listed = is_folder || names.iter().any(|name| find_special(name, b"*?[").is_some());
    let folders = folders.iter().map(|folder| stores.address(folder)).collect::<Result<_>>()?;
    Ok(Found {
        root,
        folders,
        objects,
        is_folder,
        is_listed,
        is_one_folder: is_folder && names.len() == 1,
        tables,
        subfolder: PathBuf::new(),
        classes: None,
        metadata: None,
    })
}

fn list_path(
    stores: &Stores,
    path: &Path,
    root: &Path,
    is_alone: bool,
    progress: &Progress,
) -> Result<Listed> {
    let from_root = |path: &Path| match path.strip_prefix(root) {
        Ok(inner) if is_web(path) => {
            readable(inner).split('?').next().unwrap_or_default().to_owned()
        }
        Ok(inner) => readable(inner),
        Err(_) => redact_url(&readable(path)),
    };
    let missing =
        |problem: &str| Error::NotFound(format!("{} {problem}", redact_url(&readable(path))));
    let mut prefix = String::new();
    let mut listed = Listed::default();
    if let Some(at) = find_special(path, b"*?[") {
        let (base, pattern) = split(path, at);
        let pattern = pattern.to_string_lossy();
        let invalid = |why| Error::Argument(format!("{pattern:?} is not a valid glob: {why}"));
        let glob = Pattern::new(&pattern).map_err(|error| invalid(error.msg))?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let depth = if pattern.contains("**") { usize::MAX } else { pattern.matches('/').count() };
        listed.objects = stores.address(&base)?.walk(depth, &mut listed.tables, progress)?;
        listed.objects.retain(|object| glob.matches_with(&object.name, options));
        if listed.objects.is_empty() {
            return Err(missing("matches no file"));
        }
        prefix = from_root(&base);
    } else {
        let address = stores.address(path)?;
        match address.object(from_root(path))? {
            Some(object) => return Ok(Listed { objects: vec![object], ..listed }),
            None if !address.can_list() => return Err(missing("does not exist; check the path")),
            None => listed.objects = address.walk(usize::MAX, &mut listed.tables, progress)?,
        }
        if listed.objects.is_empty() && address.local().is_none() {
            return Err(missing("does not exist, or is empty; check the path"));
        }
        listed.folder = Some(address);
        if !is_alone {
            prefix = from_root(path);
        }
    }
    listed.objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    if !prefix.is_empty() {
        for object in &mut listed.objects {
            object.name = format!("{}/{}", prefix.trim_end_matches('/'), object.name);
        }
    }
    Ok(listed)
}

/// Appends each name that `{000..127}` and `{a,b}` in `text` expand to.
pub fn expand(text: &str, names: &mut Vec<PathBuf>) -> Result<()> {
    expand_braces(text, text, names)
}

fn expand_braces(text: &str, given: &str, names: &mut Vec<PathBuf>) -> Result<()> {
    let too_many =
        || Error::Argument(format!("{} expands to over {MAX_NAMES} files", redact_url(given)));
    let host = login_end(text);
    let braces = text.match_indices('{').filter(|&(open, _)| open >= host).find_map(|(open, _)| {
        let (inside, after) = text[open + 1..].split_once('}')?;
        (inside.contains(',') || inside.contains("..")).then_some((&text[..open], inside, after))
    });
    let Some((before, inside, after)) = braces else {
        names.push(text.into());
        return if names.len() > MAX_NAMES { Err(too_many()) } else { Ok(()) };
    };
    let mut substitute =
        |part: &str| expand_braces(&format!("{before}{part}{after}"), given, names);
    let Some((first, last)) = inside.split_once("..").filter(|_| !inside.contains(',')) else {
        return inside.split(',').try_for_each(substitute);
    };
    let range = first.parse::<u64>().ok().zip(last.parse().ok()).filter(|(from, to)| from <= to);
    let advice = "write two rising numbers, as in {000..127}";
    let invalid = || Error::Argument(format!("{{{inside}}} is not a range; {advice}"));
    let (from, to) = range.ok_or_else(invalid)?;
    if to - from >= MAX_NAMES as u64 {
        return Err(too_many());
    }
    let is_padded = first.len() > 1 && first.starts_with('0');
    let width = if is_padded { first.len().max(last.len()) } else { 0 };
    (from..=to).try_for_each(|number| substitute(&format!("{number:0width$}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_keep_their_order_and_their_zeros() {
        let mut names = Vec::new();
        expand("{b,a}-{08..10}{x}", &mut names).unwrap();
        assert_eq!(
            names,
            ["b-08{x}", "b-09{x}", "b-10{x}", "a-08{x}", "a-09{x}", "a-10{x}"].map(PathBuf::from)
        );
        assert!(
            expand("{0..99999999999}", &mut names).is_err()
                && expand("{3..1}", &mut names).is_err()
        );
    }
}
