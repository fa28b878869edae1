//! A memfd that the parent and its worker processes each map, one segment at a time.

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use memmap2::{MmapOptions, MmapRaw};

use crate::buffer::{AllocError, Result};
use crate::memory_file;

/// Each segment is twice as long as the one before, so few are needed and none ever moves.
const FIRST_SEGMENT: u64 = 1 << 26;
const SEGMENTS: usize = 20;

/// One process's view of the shared file.
pub struct Mapping {
    pub(crate) file: File,
    segments: [OnceLock<MmapRaw>; SEGMENTS],
}

/// The offsets of the segment that holds `offset`, and its number.
pub(crate) fn segment_at(offset: u64) -> (std::ops::Range<u64>, usize) {
    let number = (offset / FIRST_SEGMENT + 1).ilog2();
    let len = FIRST_SEGMENT << number;
    (len - FIRST_SEGMENT..2 * len - FIRST_SEGMENT, number as usize)
}

impl Mapping {
    pub(crate) fn create() -> Result<Self> {
        memory_file("feedline").map(Self::of).map_err(AllocError::Shared)
    }

    /// Maps `file`, which another process has created.
    pub fn of(file: File) -> Self {
        Self { file, segments: Default::default() }
    }

    /// The address of `len` bytes at `offset`, which must lie within one segment.
    pub fn address(&self, offset: u64, len: usize) -> Result<*mut u8> {
        let (range, number) = segment_at(offset);
        let segment = self.segments.get(number).filter(|_| len as u64 <= range.end - offset);
        let segment =
            segment.ok_or_else(|| AllocError::Shared(io::ErrorKind::OutOfMemory.into()))?;
        let map = match segment.get() {
            Some(map) => map,
            None => {
                let len = (range.end - range.start) as usize;
                let map = MmapOptions::new().offset(range.start).len(len).map_raw(&self.file);
                let map = map.map_err(AllocError::Shared)?;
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
            use rustix::fs::{FallocateFlags, fallocate};
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If this fails, the pages only stay in use for longer.
            let _ = fallocate(&self.file, mode, offset, len as u64);
        }
        #[cfg(not(target_os = "linux"))]
        let _ = (offset, len);
    }
}
