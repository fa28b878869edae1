//! A shared mapping of a region, aligned so that the system can back it with huge pages.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU32;
use std::{io, ptr};

use super::file::{HUGE_PAGE, Region};

pub struct Mapping {
    /// The reserved address range. The file is mapped into an aligned part of it.
    reserved: (*mut libc::c_void, usize),
    pub start: *mut u8,
    pub len: usize,
    /// How many requests for a huge page in a row have failed or been slow.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    failures: AtomicU32,
}

// SAFETY: it only owns addresses. Code that dereferences them must synchronise itself.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(region: &Region) -> io::Result<Self> {
        let len = region.len as usize;
        let map = |address, len, protection, flags, descriptor, offset| {
            // SAFETY: it takes either new addresses, or a part of those that it has just reserved.
            match unsafe { libc::mmap(address, len, protection, flags, descriptor, offset) } {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                address => Ok(address),
            }
        };
        let padded = len + HUGE_PAGE;
        let unused = libc::MAP_PRIVATE | libc::MAP_ANON;
        let reserved = map(ptr::null_mut(), padded, libc::PROT_NONE, unused, -1, 0)?;
        let start = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let mapping = Self {
            reserved: (reserved, padded),
            start: start.cast(),
            len,
            failures: AtomicU32::new(0),
        };
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        let offset = region.offset as libc::off_t;
        map(start, len, protection, flags, region.file.as_raw_fd(), offset).map(|_| mapping)
    }

    /// Allocates the pages of `range` at once, which is much faster than a fault for each.
    /// Successive calls must pass consecutive ranges.
    #[cfg(target_os = "linux")]
    pub fn populate(&self, range: Range<usize>) {
        use std::sync::atomic::Ordering::Relaxed;
        use std::time::{Duration, Instant};

        const MADV_COLLAPSE: libc::c_int = 25;
        /// A small cache would waste too much of a huge page.
        const SMALL: usize = 4 * HUGE_PAGE;
        /// Where memory is fragmented, allocating a huge page is slow or fails.
        const SLOW: Duration = Duration::from_millis(20);
        const MAX_FAILURES: u32 = 16;

        assert!(range.start <= range.end && range.end <= self.len);
        let advise = |range: Range<usize>, advice| {
            let start = range.start / (64 << 10) * (64 << 10);
            // SAFETY: the range is in the map, and neither advice changes its contents.
            unsafe { libc::madvise(self.start.add(start).cast(), range.end - start, advice) == 0 }
        };
        // A huge page takes a quarter of the time of small ones. Allocating one page ahead avoids
        // contention with writers.
        let pages = (range.start.next_multiple_of(HUGE_PAGE)..range.end).step_by(HUGE_PAGE);
        for page in pages
            .map(|page| page + HUGE_PAGE)
            .filter(|&page| page >= SMALL && page + HUGE_PAGE <= self.len)
        {
            if self.failures.load(Relaxed) < MAX_FAILURES {
                let started = Instant::now();
                let is_huge = advise(page..page + 1, libc::MADV_POPULATE_WRITE)
                    && advise(page..page + HUGE_PAGE, MADV_COLLAPSE);
                let count = |count: u32| {
                    Some(if is_huge && started.elapsed() < SLOW { 0 } else { count + 1 })
                };
                let _ = self.failures.fetch_update(Relaxed, Relaxed, count);
            }
        }
        if range.len() >= 64 << 10 {
            advise(range, libc::MADV_POPULATE_WRITE);
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn populate(&self, _: Range<usize>) {}
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it owns these addresses, and nothing borrows them any more.
        unsafe { libc::munmap(self.reserved.0, self.reserved.1) };
    }
}
