//! Anonymous files in memory, which processes share by mapping them.

use std::fs::File;
use std::io;

/// Creates a file in memory that does not count against /dev/shm, and is freed with its last user.
/// `name` shows among the process's descriptors.
#[cfg(target_os = "linux")]
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// Creates a temporary file, since only Linux has memfd.
#[cfg(not(target_os = "linux"))]
pub fn memory_file(_name: &str) -> io::Result<File> {
    tempfile::tempfile()
}
