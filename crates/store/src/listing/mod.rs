//! Walking a folder tree in torchvision's order.

mod index;

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirEntry, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use feedline_core::{Progress, Result, parallel};

pub use self::index::FileIndex;
use crate::file::open_error;

/// Files that operating systems leave in folders, besides those that start with a dot.
const SYSTEM_FILES: [&str; 5] = ["thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir"];

/// A count of skipped paths, with the first of them.
#[derive(Default)]
pub struct Skipped {
    pub count: u64,
    pub first: Option<PathBuf>,
}

impl Skipped {
    pub fn one(path: PathBuf) -> Self {
        Self { count: 1, first: Some(path) }
    }

    pub fn add(&mut self, other: Skipped) {
        self.count += other.count;
        self.first = self.first.take().into_iter().chain(other.first).min();
    }
}

/// A note on the skipped paths, if there are any.
pub fn note(what: &str, skipped: &Skipped) -> Option<String> {
    let first = skipped.first.as_ref()?.display();
    Some(format!("{what}: {}, the first being {first}", skipped.count))
}

/// Bytes that are not UTF-8 are escaped, not replaced, so that different names stay different.
pub fn readable(path: &Path) -> String {
    readable_bytes(path.as_os_str().as_bytes())
}

pub fn readable_bytes(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// The files below one folder.
#[derive(Default)]
pub struct Listing {
    pub files: FileIndex,
    /// Files with another extension, and things that are not regular files.
    pub other_files: Skipped,
    /// Links to a folder that contains them.
    pub loops: Skipped,
    /// Those of the other files that are tables, which may hold labels.
    pub tables: Vec<PathBuf>,
}

/// Whether the file at `path` from a dataset's root is a table that could describe other files.
pub fn is_table(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    if extension == "json" {
        // Elsewhere, or with such a name, a JSON file is more often a note.
        let name = path.to_string_lossy();
        return !["/", "info", "config"].iter().any(|part| name.contains(part));
    }
    ["csv", "tsv", "jsonl", "parquet"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

impl Listing {
    pub fn append(&mut self, other: Listing) {
        self.files.append(other.files);
        self.other_files.add(other.other_files);
        self.loops.add(other.loops);
        self.tables.extend(other.tables);
    }
}

/// Lists folders below `root`. All paths in its arguments and results are relative to `root`.
pub struct Lister<'a> {
    pub root: &'a Path,
    /// Without the dot.
    pub extensions: Vec<&'a str>,
    pub progress: &'a Progress,
}

impl Lister<'_> {
    /// The files directly in `folder`, and its subfolders' names, each sorted.
    pub fn list_one(&self, folder: &Path) -> Result<(Listing, Vec<OsString>)> {
        let path = self.root.join(folder);
        let unreadable = |error| open_error(&path, error);
        let mut listing = Listing::default();
        let mut files = Vec::new();
        let mut subfolders = Vec::new();
        for entry in fs::read_dir(&path).map_err(unreadable)? {
            self.progress.check()?;
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name();
            if is_litter(&name) {
                continue;
            }
            let target = follow(&entry).map_err(|error| open_error(&entry.path(), error))?;
            match target {
                Some(target) if target.is_dir() => subfolders.push(name),
                // A broken link stays a sample, so that it is reported rather than lost.
                _ if self.is_wanted(&name) && target.as_ref().is_none_or(Metadata::is_file) => {
                    self.progress.count_file();
                    files.push((name, target.map_or(0, |target| target.len())));
                }
                _ => {
                    let path = folder.join(name);
                    if is_table(&path) {
                        listing.tables.push(path.clone());
                    }
                    listing.other_files.add(Skipped::one(path));
                }
            }
        }
        files.sort_unstable();
        subfolders.sort_unstable();
        listing.files.push_folder(folder.to_owned());
        for (name, size) in files {
            listing.files.push_file(&name, size);
        }
        Ok((listing, subfolders))
    }

    /// The whole tree of each of `folders`, listed in parallel.
    pub fn list_trees(&self, folders: &[OsString]) -> Result<Vec<Listing>> {
        parallel::map(folders, |folder| self.list_tree(folder)).into_iter().collect()
    }

    fn list_tree(&self, top: &OsStr) -> Result<Listing> {
        let mut folders = Vec::new();
        self.walk(top.into(), &mut vec![identity(self.root)?], &mut folders)?;
        // torchvision orders folders by their whole path as a string, not by components.
        folders.sort_unstable_by(|(a, _), (b, _)| a.as_os_str().cmp(b.as_os_str()));
        let mut tree = Listing::default();
        for (_, listing) in folders {
            tree.append(listing);
        }
        Ok(tree)
    }

    fn walk(
        &self,
        folder: PathBuf,
        ancestors: &mut Vec<(u64, u64)>,
        found: &mut Vec<(PathBuf, Listing)>,
    ) -> Result<()> {
        let id = identity(&self.root.join(&folder))?;
        if ancestors.contains(&id) {
            let listing = Listing { loops: Skipped::one(folder.clone()), ..Listing::default() };
            found.push((folder, listing));
            return Ok(());
        }
        let (listing, subfolders) = self.list_one(&folder)?;
        ancestors.push(id);
        for subfolder in subfolders {
            self.walk(folder.join(subfolder), ancestors, found)?;
        }
        ancestors.pop();
        found.push((folder, listing));
        Ok(())
    }

    fn is_wanted(&self, name: &OsStr) -> bool {
        let extension = Path::new(name).extension().unwrap_or_default();
        self.extensions.iter().any(|known| extension.eq_ignore_ascii_case(known))
    }
}

/// The metadata of an entry or of its link's target; `None` for a broken link.
fn follow(entry: &DirEntry) -> io::Result<Option<Metadata>> {
    if entry.file_type()?.is_symlink() {
        return Ok(fs::metadata(entry.path()).ok());
    }
    entry.metadata().map(Some)
}

pub fn is_litter(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".")
        || SYSTEM_FILES.iter().any(|known| name.eq_ignore_ascii_case(known))
}

fn identity(folder: &Path) -> Result<(u64, u64)> {
    let metadata = fs::metadata(folder).map_err(|error| open_error(folder, error))?;
    Ok((metadata.dev(), metadata.ino()))
}
