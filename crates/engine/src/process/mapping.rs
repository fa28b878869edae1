//! One nameless file in memory, which the parent and its workers each map piece by piece.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use feedline_core::{Error, Result, memory_file};
use memmap2::{MmapOptions, MmapRaw};

/// Each segment is twice as long as the one before, so few are needed and none ever moves.
const FIRST_SEGMENT: u64 = 1 << 26;
const SEGMENTS: usize = 20;

pub struct Mapping {
    pub file: File,
    segments: [OnceLock<MmapRaw>; SEGMENTS],
}

/// The offsets of the segment that holds `offset`, and its number.
pub fn segment_at(offset: u64) -> (std::ops::Range<u64>, usize) {
    let number = (offset / FIRST_SEGMENT + 1).ilog2();
    let len = FIRST_SEGMENT << number;
    (len - FIRST_SEGMENT..2 * len - FIRST_SEGMENT, number as usize)
}

pub fn refused(error: io::Error) -> Error {
    Error::Resources(format!("could not get shared memory for worker processes: {error}"))
}

impl Mapping {
    pub fn create() -> Result<Self> {
        memory_file("feedline").map(Self::of).map_err(refused)
    }

    pub fn of(file: File) -> Self {
        Self { file, segments: Default::default() }
    }

    /// The address of `len` bytes at `offset`, which must lie within one segment.
    pub fn address(&self, offset: u64, len: usize) -> Result<*mut u8> {
        let (range, number) = segment_at(offset);
        let segment = self.segments.get(number).filter(|_| len as u64 <= range.end - offset);
        let segment = segment.ok_or_else(|| refused(io::ErrorKind::OutOfMemory.into()))?;
        let map = match segment.get() {
            Some(map) => map,
            None => {
                let len = (range.end - range.start) as usize;
                let map = MmapOptions::new().offset(range.start).len(len).map_raw(&self.file);
                let map = map.map_err(refused)?;
                segment.get_or_init(|| map)
            }
        };
        Ok(map.as_mut_ptr().wrapping_add((offset - range.start) as usize))
    }

    /// The offset of `address`, if it is in this file.
    pub fn offset(&self, address: *const u8) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let map = segment.get()?;
            let within = address.addr().checked_sub(map.as_ptr().addr())?;
            (within < map.len()).then(|| (map.len() + within) as u64 - FIRST_SEGMENT)
        })
    }

    /// Gives the pages of a range back to the system. They read as zeros afterwards.
    pub fn release(&self, offset: u64, len: usize) {
        #[cfg(target_os = "linux")]
        {
            use std::os::fd::AsRawFd;
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: the call changes only the file, in a range that nothing refers to.
            unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset as _, len as _) };
        }
        #[cfg(not(target_os = "linux"))]
        let _ = (offset, len);
    }
}
