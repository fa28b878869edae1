//! File operations that the standard library lacks.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, pread, retry_on_intr};

/// Appends `len` bytes of the file, from `offset` on, to `bytes`.
///
/// Unlike `read_exact_at`, this does not need the memory to be zeroed first.
pub fn append_at(file: &File, bytes: &mut Vec<u8>, mut offset: u64, len: usize) -> io::Result<()> {
    bytes.try_reserve_exact(len)?;
    let end = bytes.len() + len;
    while bytes.len() < end {
        match retry_on_intr(|| pread(file, spare_capacity(bytes), offset))? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => offset += count as u64,
        }
    }
    bytes.truncate(end);
    Ok(())
}

/// Whether `error` is that of a path with too many symbolic links.
pub fn is_link_loop(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::LOOP)
}

/// Asks the kernel to start reading the file at `path`. Returns whether it had to go to the disk.
#[cfg(target_os = "linux")]
pub fn readahead(path: &Path) -> bool {
    use rustix::fs::{Advice, fadvise};

    /// The kernel reads further by itself, once a file is read in order.
    const MAX_BYTES: u64 = 8 << 20;

    let blocks_read = || {
        // SAFETY: zeros are a valid `rusage`, and the call only writes to it.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage.ru_inblock
        }
    };
    let before = blocks_read();
    // What is wrong with a file is reported when it is read.
    if let Ok((file, _)) = crate::open_regular(path) {
        let _ = fadvise(&file, 0, MAX_BYTES.try_into().ok(), Advice::WillNeed);
    }
    blocks_read() > before
}

/// Does nothing on this system, and returns false.
#[cfg(not(target_os = "linux"))]
pub fn readahead(_: &Path) -> bool {
    false
}

/// Asks the kernel to start writing a range to the disk. A later `sync_all` reports any error.
#[cfg(target_os = "linux")]
pub fn start_writeback(file: &File, from: u64, len: u64) {
    use std::os::fd::AsRawFd;

    // SAFETY: the call takes no memory.
    unsafe {
        libc::sync_file_range(file.as_raw_fd(), from as _, len as _, libc::SYNC_FILE_RANGE_WRITE)
    };
}

/// Does nothing on this system.
#[cfg(not(target_os = "linux"))]
pub fn start_writeback(_: &File, _: u64, _: u64) {}

/// Switches `file` to direct I/O, and returns whether that was possible. If it was not, the file is
/// dropped from the page cache.
#[cfg(target_os = "linux")]
pub fn bypass_page_cache(file: &File) -> bool {
    use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl, fstatfs};

    // A file system in memory may accept the flag, and is all cache.
    let is_in_memory = fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
    let is_direct = !is_in_memory && fcntl_setfl(file, OFlags::DIRECT).is_ok();
    if !is_direct {
        let _ = fadvise(file, 0, None, Advice::DontNeed);
    }
    is_direct
}

/// Stops macOS from caching more of `file`. It still serves what it has, so this returns false.
#[cfg(not(target_os = "linux"))]
pub fn bypass_page_cache(file: &File) -> bool {
    let _ = rustix::fs::fcntl_nocache(file, true);
    false
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_read_gives_the_whole_range_or_fails() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"abcdef").unwrap();
        let mut bytes = Vec::with_capacity(8);
        append_at(&file, &mut bytes, 2, 3).unwrap();
        assert_eq!(bytes, b"cde");
        let error = append_at(&file, &mut bytes, 4, 3).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    }
}
