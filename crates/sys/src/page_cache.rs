//! Querying the system's page cache, and controlling its readahead. Advice has effect only on Linux.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Weak;

use memmap2::MmapOptions;
#[cfg(target_os = "linux")]
use rustix::fs::{Advice, fadvise};

/// A range of bytes in a file.
#[derive(Clone)]
pub struct FileRange {
    /// The file. The reference is weak, so that it does not keep a deleted file on the disk.
    pub file: Weak<File>,
    /// The offset of the first byte.
    pub offset: u64,
    /// The number of bytes.
    pub len: u64,
}

impl FileRange {
    /// Reads a byte to test whether `uncached_bytes` is reliable. Some file systems have a cache of
    /// their own, which it does not see.
    pub fn reports_residency(&self) -> Option<bool> {
        self.file.upgrade()?.read_exact_at(&mut [0], self.offset).ok()?;
        let first_byte = Self { len: 1, ..self.clone() };
        Some(cfg!(target_os = "linux") && first_byte.uncached_bytes() == Some(0))
    }

    /// About how many of the bytes are not in the page cache yet. Returns `None` if the file is
    /// closed or truncated.
    pub fn uncached_bytes(&self) -> Option<u64> {
        let file = self.file.upgrade()?;
        let page = rustix::param::page_size() as u64;
        let start = self.offset / page * page;
        let len = self.offset + self.len - start;
        let map =
            MmapOptions::new().offset(start).len(len as usize).map_raw_read_only(&*file).ok()?;
        let mut pages = vec![0u8; len.div_ceil(page) as usize];
        // SAFETY: there is a byte for each page of the map, which itself is never touched.
        let status =
            unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr().cast()) };
        let absent = pages.iter().filter(|&&flags| flags & 1 == 0).count() as u64;
        let is_whole = || file.metadata().is_ok_and(|file| file.len() >= start + len);
        (status == 0 && (absent == 0 || is_whole())).then_some(absent * page)
    }

    /// Asks the system to start reading the bytes into the page cache.
    pub fn readahead(&self) {
        #[cfg(target_os = "linux")]
        if let Some(file) = self.file.upgrade() {
            /// The system may ignore the part of a request that exceeds this.
            const MAX_REQUEST: u64 = 128 << 10;
            for start in (0..self.len).step_by(MAX_REQUEST as usize) {
                let len = std::num::NonZero::new(MAX_REQUEST.min(self.len - start));
                let _ = fadvise(&*file, self.offset + start, len, Advice::WillNeed);
            }
        }
    }
}

/// Tells the system that `file` is read at random, so that it does not read beyond what is asked for.
pub fn disable_readahead(file: &File) {
    #[cfg(target_os = "linux")]
    let _ = fadvise(file, 0, None, Advice::Random);
    let _ = file;
}
