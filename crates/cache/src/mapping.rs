//! A shared map of a region of a file, placed so that the system can give it huge pages.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::AtomicU32;

use crate::nameless::Region;

pub const HUGE_PAGE: usize = 2 << 20;

pub struct Mapping {
    /// The addresses that were reserved, of which the file has an aligned part.
    reserved: (*mut libc::c_void, usize),
    pub start: *mut u8,
    pub len: usize,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    setbacks: AtomicU32,
}

// SAFETY: it only owns addresses. Those who use them answer for how.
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
        let (padded, unused) = (len + HUGE_PAGE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let reserved = map(ptr::null_mut(), padded, libc::PROT_NONE, unused, -1, 0)?;
        let start = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let mapping = Self {
            reserved: (reserved, padded),
            start: start.cast(),
            len,
            setbacks: AtomicU32::new(0),
        };
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let offset = region.offset as libc::off_t;
        map(start, len, protection, flags, region.file.as_raw_fd(), offset).map(|_| mapping)
    }

    /// Gets the memory of `range` at once, which is much quicker than a fault for each page. Ranges
    /// must follow one another.
    #[cfg(target_os = "linux")]
    pub fn populate(&self, range: Range<usize>) {
        use std::sync::atomic::Ordering::Relaxed;
        use std::time::{Duration, Instant};

        const MADV_COLLAPSE: libc::c_int = 25;
        /// A small cache would waste too much of a huge page.
        const SMALL: usize = 4 * HUGE_PAGE;
        /// Where memory is fragmented, huge pages are slow to come or do not.
        const SLOW: Duration = Duration::from_millis(20);
        const MOST_SETBACKS: u32 = 16;

        let advise = |range: Range<usize>, advice| {
            let start = range.start / (64 << 10) * (64 << 10);
            // SAFETY: the range is in the map, and neither advice changes its contents.
            unsafe { libc::madvise(self.start.add(start).cast(), range.end - start, advice) == 0 }
        };
        // It takes a quarter of the time of small pages. Staying one ahead keeps out of writers' way.
        let pages = (range.start.next_multiple_of(HUGE_PAGE)..range.end).step_by(HUGE_PAGE);
        for page in pages
            .map(|page| page + HUGE_PAGE)
            .filter(|&page| page >= SMALL && page + HUGE_PAGE <= self.len)
        {
            if self.setbacks.load(Relaxed) < MOST_SETBACKS {
                let started = Instant::now();
                let is_huge = advise(page..page + 1, libc::MADV_POPULATE_WRITE)
                    && advise(page..page + HUGE_PAGE, MADV_COLLAPSE);
                let count = |count: u32| {
                    Some(if is_huge && started.elapsed() < SLOW { 0 } else { count + 1 })
                };
                let _ = self.setbacks.fetch_update(Relaxed, Relaxed, count);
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
        // SAFETY: these are its own addresses, which nothing borrows any more.
        unsafe { libc::munmap(self.reserved.0, self.reserved.1) };
    }
}
