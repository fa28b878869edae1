//! The folder that inputs are written to. It also has the user's cache, so that no run leaves a trace.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub fn root() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let root = tempfile::Builder::new().prefix("feedline-fuzz-").tempdir().unwrap().keep();
        // SAFETY: no thread of Feedline's has started, since every target comes here first.
        unsafe { std::env::set_var("FEEDLINE_CACHE_DIR", root.join("run/cache")) };
        root
    });
    &ROOT
}

/// The folder of one run, with nothing in it.
pub fn emptied() -> PathBuf {
    let folder = root().join("run");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    folder
}

pub fn write(path: PathBuf, bytes: &[u8]) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes)).unwrap();
    path
}
