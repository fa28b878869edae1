//! The bytes of one record, and whether the system has them in memory.

use std::fs::File;
use std::sync::Arc;

use memmap2::MmapOptions;

#[derive(Clone)]
pub struct Extent {
    pub file: Arc<File>,
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    /// About how many are only on the disk, or still on their way, if the system tells.
    pub fn missing(&self) -> Option<u64> {
        if !cfg!(target_os = "linux") {
            return None;
        }
        // SAFETY: sysconf only reads a setting.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.max(1) as u64;
        let start = self.offset / page * page;
        let len = self.offset + self.len - start;
        let map = MmapOptions::new()
            .offset(start)
            .len(len as usize)
            .map_raw_read_only(&*self.file)
            .ok()?;
        let mut pages = vec![0u8; len.div_ceil(page) as usize];
        // SAFETY: there is a byte for each page of the map, which itself is never touched.
        let status =
            unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr().cast()) };
        let absent = pages.iter().filter(|&&flags| flags & 1 == 0).count() as u64;
        (status == 0).then_some(absent * page)
    }

    /// Has the system start to read them.
    pub fn request(&self) {
        /// Of one request, the system may read no more than this.
        const PIECE: u64 = 128 << 10;
        for start in (0..self.len).step_by(PIECE as usize) {
            let (offset, len) = (self.offset + start, PIECE.min(self.len - start));
            #[cfg(target_os = "linux")]
            // SAFETY: it is only advice, on an open descriptor.
            unsafe {
                let file = std::os::fd::AsRawFd::as_raw_fd(&*self.file);
                libc::posix_fadvise(file, offset as _, len as _, libc::POSIX_FADV_WILLNEED);
            }
            let _ = (offset, len);
        }
    }
}
