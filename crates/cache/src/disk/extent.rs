//! The bytes of one record, and whether the system has them in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Weak;

use memmap2::MmapOptions;

#[derive(Clone)]
pub struct Extent {
    /// It must not keep a deleted segment on the disk.
    pub file: Weak<File>,
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    /// Whether `missing` can be believed. Some file systems have a cache that it does not see.
    pub fn shows_reads(&self) -> Option<bool> {
        self.file.upgrade()?.read_exact_at(&mut [0], self.offset).ok()?;
        Some(cfg!(target_os = "linux") && Self { len: 1, ..self.clone() }.missing() == Some(0))
    }

    /// About how many are only on the disk, or on their way. `None` if the file is gone or cut short.
    pub fn missing(&self) -> Option<u64> {
        let file = self.file.upgrade()?;
        // SAFETY: sysconf only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.max(1) as u64;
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

    /// Has the system start to read them.
    pub fn request(&self) {
        /// Of one request, the system may read no more than this.
        const PIECE: u64 = 128 << 10;
        let Some(file) = self.file.upgrade() else { return };
        for start in (0..self.len).step_by(PIECE as usize) {
            let (offset, len) = (self.offset + start, PIECE.min(self.len - start));
            #[cfg(target_os = "linux")]
            // SAFETY: it is only advice, on an open descriptor.
            unsafe {
                let file = std::os::fd::AsRawFd::as_raw_fd(&*file);
                libc::posix_fadvise(file, offset as _, len as _, libc::POSIX_FADV_WILLNEED);
            }
            let _ = (&file, offset, len);
        }
    }
}
