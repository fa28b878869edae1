//! File operations for a cache folder, which may also hold files and links of other users.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;

/// Options that never follow a symbolic link, and create files for this user alone.
pub fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(OFlags::NOFOLLOW.bits() as i32);
    options
}

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens a regular file, and returns it with its size. On Linux, reading it keeps its access time.
pub fn open_untouched(path: &Path) -> Option<(File, u64)> {
    let size = path.symlink_metadata().ok().filter(Metadata::is_file)?.len();
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    #[cfg(target_os = "linux")]
    let flags = flags | OFlags::NOATIME;
    Some((File::options().read(true).custom_flags(flags.bits() as i32).open(path).ok()?, size))
}

/// The readable entries of `folder`, which need not exist.
pub fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub fn remove_if_exists(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

pub fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|letter| matches!(letter, b'0'..=b'9' | b'a'..=b'f'))
}
