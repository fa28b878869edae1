//! Recognises and deletes the files, other than samples, that Feedline keeps in the user's cache
//! folder.
//!
//! The user may write to that folder too. So a file counts as Feedline's only if both its name and
//! its contents say so, and nothing else is listed or deleted.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use feedline_core::seed::hash_bytes;
use serde::Serialize;

use crate::clock::milliseconds;
use crate::files::{entries, is_hex, open_untouched, remove_if_exists};

/// An index begins with the first, and a prepared file ends with the second. A version byte follows
/// each.
const INDEX_MAGIC: &[u8] = b"feedline index ";
const PREPARED_MAGIC: &[u8] = b"feedline pass  ";
/// Every job's folder has this file. On a disk it is locked while the job runs.
pub const JOB_LOCK: &str = "lock";
/// The contents of that file.
pub const JOB_MAGIC: &[u8] = b"feedline job\n";

/// A kind of derived file. Each has a folder of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DerivedKind {
    /// The offsets of the records in a file.
    Indexes,
    /// Tokens and lengths.
    Prepared,
    /// The journals and scratch files of interrupted jobs.
    Jobs,
    /// The versions of watched sources, which saved states refer to.
    Listings,
}

impl DerivedKind {
    pub(crate) const ALL: [Self; 4] = [Self::Indexes, Self::Prepared, Self::Jobs, Self::Listings];

    /// The name of its folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Indexes => "indexes",
            Self::Prepared => "prepared",
            Self::Jobs => "jobs",
            Self::Listings => "listings",
        }
    }

    fn recognises(self, path: &Path) -> Option<bool> {
        if self == Self::Jobs {
            return Some(is_job_folder(path));
        }
        let name = path.file_name()?.to_str()?;
        let (stem, extension) = name.split_once('.').unwrap_or((name, ""));
        if !is_hex(stem, 16) {
            return None;
        }
        let (mut file, size) = open_untouched(path)?;

        Some(match (self, extension) {
            // An index that could not be built leaves an empty file.
            (Self::Indexes, "index") => size == 0 || has_magic(&file, INDEX_MAGIC, 0),
            (Self::Prepared, "") => {
                has_magic(&file, PREPARED_MAGIC, size.checked_sub(PREPARED_MAGIC.len() as u64 + 1)?)
            }
            (Self::Prepared, "lock") => size == 0,
            // It has no trailer yet, but its writer has created the lock file first.
            (Self::Prepared, "part") => open_untouched(&path.with_extension("lock"))?.1 == 0,
            (Self::Listings, "listing") => {
                let mut text = Vec::new();
                file.read_to_end(&mut text).ok()?;
                format!("{:016x}", hash_bytes(&text)) == stem
            }
            _ => false,
        })
    }
}

/// One file, or one job's folder.
pub struct Derived {
    pub kind: DerivedKind,
    pub path: PathBuf,
    pub bytes: u64,
    /// In milliseconds since 1970.
    pub last_used: u64,
}

fn has_magic(file: &File, magic: &[u8], offset: u64) -> bool {
    let mut found = vec![0; magic.len()];
    file.read_exact_at(&mut found, offset).is_ok() && found == magic
}

/// Whether a Feedline job has created the folder at `path`.
pub fn is_job_folder(path: &Path) -> bool {
    let is_job_lock =
        |(file, size)| size == JOB_MAGIC.len() as u64 && has_magic(&file, JOB_MAGIC, 0);
    // A copy that the user has made has another name.
    let id = path.file_name().and_then(|name| name.to_str()?.rsplit('-').next());
    id.is_some_and(|id| is_hex(id, 16))
        && path.symlink_metadata().is_ok_and(|folder| folder.is_dir())
        && open_untouched(&path.join(JOB_LOCK)).is_some_and(is_job_lock)
}

impl Derived {
    /// All derived files in `dir`, the least recently used first.
    pub fn all_in(dir: &Path) -> Vec<Self> {
        let mut all = Vec::new();
        for kind in DerivedKind::ALL {
            let paths = entries(&dir.join(kind.name())).map(|entry| entry.path());
            all.extend(paths.filter_map(|path| Self::at(kind, path)));
        }
        all.sort_by_key(|file| file.last_used);
        all
    }

    fn at(kind: DerivedKind, path: PathBuf) -> Option<Self> {
        let found =
            path.symlink_metadata().ok().filter(|_| kind.recognises(&path) == Some(true))?;
        let mut last_used = found.modified().map_or(0, milliseconds);
        let bytes = if found.is_dir() {
            entries(&path).filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
        } else {
            last_used = last_used.max(found.accessed().map_or(0, milliseconds));
            found.len()
        };
        Some(Self { kind, path, bytes, last_used })
    }

    /// Deletes it unless a process is writing to it. Returns whether it was deleted.
    pub fn remove(&self) -> io::Result<bool> {
        let lock = match self.kind {
            DerivedKind::Prepared => self.path.with_extension("lock"),
            DerivedKind::Jobs => self.path.join(JOB_LOCK),
            _ => self.path.clone(),
        };
        let lock = open_untouched(&lock);
        let is_locked =
            |(file, _): &(File, u64)| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if lock.as_ref().is_some_and(is_locked) {
            return Ok(false);
        }
        if self.kind == DerivedKind::Jobs {
            return fs::remove_dir_all(&self.path).map(|()| true);
        }
        // Without its lock, an unfinished file could no longer be recognised.
        let is_lock = self.path.extension().is_some_and(|extension| extension == "lock");
        if is_lock && self.path.with_extension("part").exists() {
            remove_if_exists(&self.path.with_extension("part"))?;
        }
        remove_if_exists(&self.path).map(|()| true)
    }
}
