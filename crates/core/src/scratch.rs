//! Where Feedline keeps its own files: the user's cache folder, and anonymous temporary files.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Progress, Result};

const LOCK_POLL: Duration = Duration::from_millis(20);

/// The user's cache folder. It may not exist.
pub fn cache_root() -> io::Result<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let shared = || set("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let root = set("FEEDLINE_CACHE_DIR").or_else(|| Some(shared()?.join("feedline")));
    root.ok_or_else(|| io::Error::other("there is no home folder"))
}

/// A folder of the cache, which only this user can read.
pub fn cache_folder(name: &str) -> io::Result<PathBuf> {
    let folder = cache_root()?.join(name);
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    created
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", folder.display())))?;
    Ok(folder)
}

/// An anonymous file, which is deleted when the process exits.
pub fn scratch_file() -> io::Result<File> {
    cache_folder("scratch").and_then(tempfile::tempfile_in).or_else(|_| tempfile::tempfile())
}

/// Waits for the lock of `file`. On a file system without locks, it does not wait.
pub fn lock_file(file: &File, progress: &Progress) -> Result<()> {
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        std::thread::sleep(LOCK_POLL);
        progress.check()?;
    }
    Ok(())
}
