//! A hash table of byte strings in one mapped file. Entries are never evicted.
//!
//! Processes share it without locks, so any of them may die at any point. An entry is linked into
//! its bucket only once it is complete. A reader pins an entry for as long as it borrows the bytes,
//! and an entry is overwritten in place only if nobody has it pinned. So a process that dies with a
//! pin only prevents the reuse of that entry's space.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::atomics::Atomics;
use super::file::{Region, Role};
use super::mapping::Mapping;
use crate::{PerProcess, atomic_struct};

const ALIGNMENT: usize = 64;
const WORD: usize = size_of::<u64>();
const MAX_BYTES: u64 = 1 << 44;
/// The buckets take at most one byte in this many.
const BYTES_PER_BUCKET_BYTE: u64 = 64;
const BEING_WRITTEN: u64 = u64::MAX;

atomic_struct! {
    /// The start of the table. The buckets follow it.
    struct TableHeader {
        used: AtomicU64,
        buckets: AtomicU64,
    }
}

atomic_struct! {
    /// The start of an entry. The parts' lengths follow it, and then the parts, each aligned.
    struct EntryHeader {
        next: AtomicU64,
        /// The number of readers, or `BEING_WRITTEN`.
        pins: AtomicU64,
        capacity: AtomicU64,
        id: AtomicU64,
        metadata: [AtomicU64; 3],
        parts: AtomicU64,
    }
}

atomic_struct! {
    /// Where other processes find a table. All zeros means that none has been published.
    pub struct TableLocation {
        file_id: AtomicU64,
        offset: AtomicU64,
        len: AtomicU64,
    }
}

/// Maps each id to some byte strings, its parts, and three words of metadata.
pub struct SharedTable {
    map: Mapping,
    region: Region,
    /// A store to a mapping cannot report a full disk, so a table on disk is written with `pwrite`.
    is_on_disk: bool,
    process: PerProcess<u32>,
}

/// A pinned entry. Its bytes do not change until this is dropped.
pub struct PinnedEntry {
    table: Arc<SharedTable>,
    offset: usize,
    /// The process that holds the pin. A forked child must not release it.
    process: u32,
    parts: Vec<Range<usize>>,
}

/// The range of each part, relative to the start of its entry.
fn lay_out(lens: impl ExactSizeIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = size_of::<EntryHeader>() + WORD * lens.len();
    let place = |len: usize| {
        let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        end = start.saturating_add(len);
        start..end
    };
    lens.map(place).collect()
}

impl SharedTable {
    /// Opens the table that `process` has published at `location`, or else creates one for about
    /// `entries` entries in `budget` bytes. If this is `process`, it publishes the new table.
    ///
    /// With a `folder`, the table is an unlinked file there. Otherwise it is in memory.
    pub fn open_or_create(
        location: &TableLocation,
        process: u32,
        folder: Option<PathBuf>,
        budget: u64,
        entries: u64,
    ) -> io::Result<Arc<Self>> {
        let role = folder.map_or(Role::Memory, Role::Spill);
        let file_id = location.file_id.load(Acquire);
        if file_id != 0
            && let Some(file) = role.find_file(process, file_id)
        {
            let offset = location.offset.load(Relaxed);
            let len = location.len.load(Relaxed);
            return Self::map(&role, Region { file, file_id, offset, len });
        }
        let table = Self::create(&role, budget.min(MAX_BYTES), entries)?;
        if process == std::process::id() {
            location.offset.store(table.region.offset, Relaxed);
            location.len.store(table.region.len, Relaxed);
            location.file_id.store(table.region.file_id, Release);
        }
        Ok(table)
    }

    fn create(role: &Role, budget: u64, entries: u64) -> io::Result<Arc<Self>> {
        // A growing source may bring many more entries than were expected.
        let buckets = entries.max(1 << 14).min(budget / BYTES_PER_BUCKET_BYTE / WORD as u64).max(1);
        let buckets_end = (ALIGNMENT + WORD * buckets as usize).next_multiple_of(ALIGNMENT);
        let table = Self::map(role, Region::create(role.clone(), budget.max(buckets_end as u64))?)?;
        if table.is_on_disk {
            table.write(0, &vec![0; buckets_end])?;
        }
        table.header().buckets.store(buckets, Relaxed);
        table.header().used.store(buckets_end as u64, Relaxed);
        Ok(table)
    }

    fn map(role: &Role, region: Region) -> io::Result<Arc<Self>> {
        let is_on_disk = matches!(role, Role::Spill(_));
        let map = Mapping::new(&region)?;
        Ok(Arc::new(Self { map, region, is_on_disk, process: PerProcess::new() }))
    }

    fn process(&self) -> u32 {
        *self.process.get_or_make(std::process::id)
    }

    /// The bytes in use.
    #[inline]
    pub fn used(&self) -> u64 {
        self.header().used.load(Relaxed)
    }

    /// The maximum for `used`.
    #[inline]
    pub fn budget(&self) -> u64 {
        self.map.len as u64
    }

    fn at<T: Atomics>(&self, offset: usize) -> &T {
        assert!(offset.saturating_add(size_of::<T>()) <= self.map.len);
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: it lies in the map and is aligned, and any bytes are valid atomics.
        unsafe { &*self.map.start.add(offset).cast() }
    }

    fn header(&self) -> &TableHeader {
        self.at(0)
    }

    fn bucket(&self, id: u64) -> &AtomicU64 {
        self.at(ALIGNMENT + WORD * (id % self.header().buckets.load(Relaxed)) as usize)
    }

    /// The offset and header of the newest entry for `id`.
    fn locate(&self, id: u64) -> Option<(usize, &EntryHeader)> {
        let follow = |link: &AtomicU64| {
            let offset = link.load(Acquire) as usize;
            (offset != 0).then(|| (offset, self.at::<EntryHeader>(offset)))
        };
        std::iter::successors(follow(self.bucket(id)), |(_, header)| follow(&header.next))
            .find(|(_, header)| header.id.load(Relaxed) == id)
    }

    /// Whether it has an entry for `id`, whose space a new one might reuse.
    pub fn contains(&self, id: u64) -> bool {
        self.locate(id).is_some()
    }

    /// Pins the newest entry for `id`, unless that is being written.
    pub fn pin(self: &Arc<Self>, id: u64) -> Option<PinnedEntry> {
        let (offset, header) = self.locate(id)?;
        let pin = |pins: u64| (pins != BEING_WRITTEN).then(|| pins + 1);
        header.pins.fetch_update(Acquire, Relaxed, pin).ok()?;
        let len = |part| self.at::<AtomicU64>(offset + size_of::<EntryHeader>() + WORD * part);
        let count = header.parts.load(Relaxed) as usize;
        let parts = lay_out((0..count).map(|part| len(part).load(Relaxed) as usize));
        Some(PinnedEntry { table: self.clone(), offset, process: self.process(), parts })
    }

    /// Stores an entry, and returns its size, or `None` if it does not fit. It overwrites the previous
    /// entry for `id` where it can, and otherwise takes new space if `may_grow` allows that.
    pub fn put(
        &self,
        id: u64,
        metadata: [u64; 3],
        parts: &[&[u8]],
        may_grow: bool,
    ) -> io::Result<Option<u64>> {
        let ranges = lay_out(parts.iter().map(|part| part.len()));
        let end = ranges.last().map_or(ALIGNMENT, |last| last.end) as u64;
        let len = end.min(MAX_BYTES + 1).next_multiple_of(ALIGNMENT as u64);
        let fill = |offset: usize| {
            let lens: Vec<u64> = parts.iter().map(|part| part.len() as u64).collect();
            self.write(offset + size_of::<EntryHeader>(), bytemuck::cast_slice(&lens))?;
            for (part, range) in parts.iter().zip(&ranges) {
                self.write(offset + range.start, part)?;
            }
            let header: &EntryHeader = self.at(offset);
            header.id.store(id, Relaxed);
            for (word, value) in header.metadata.iter().zip(metadata) {
                word.store(value, Relaxed);
            }
            header.parts.store(lens.len() as u64, Relaxed);
            io::Result::Ok(header)
        };
        if let Some((offset, header)) = self.locate(id)
            && len <= header.capacity.load(Relaxed)
            && header.pins.compare_exchange(0, BEING_WRITTEN, Acquire, Relaxed).is_ok()
        {
            fill(offset)?.pins.store(0, Release);
            return Ok(Some(len));
        }
        let grow = |used: u64| Some(used + len).filter(|&end| may_grow && end <= self.budget());
        let Ok(offset) = self.header().used.fetch_update(Relaxed, Relaxed, grow) else {
            return Ok(None);
        };
        self.allocate_pages(offset as usize, len as usize)?;
        let header = fill(offset as usize)?;
        header.capacity.store(len, Relaxed);
        let link = |first| {
            header.next.store(first, Relaxed);
            Some(offset)
        };
        let _ = self.bucket(id).fetch_update(AcqRel, Acquire, link);
        Ok(Some(len))
    }

    /// Allocates the pages of a new entry, so that storing to them neither faults nor fails.
    fn allocate_pages(&self, offset: usize, len: usize) -> io::Result<()> {
        if self.is_on_disk {
            return self.write(offset, &[0; size_of::<EntryHeader>()]);
        }
        self.map.populate(offset..offset + len);
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if self.is_on_disk {
            return self.region.file.write_all_at(bytes, self.region.offset + offset as u64);
        }
        assert!(offset + bytes.len() <= self.map.len);
        // SAFETY: the range is in the map, and belongs to an entry that no other thread can pin.
        unsafe { self.map.start.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

impl PinnedEntry {
    /// The metadata that it was stored with. Readers may change it.
    #[inline]
    pub fn metadata(&self) -> &[AtomicU64; 3] {
        &self.table.at::<EntryHeader>(self.offset).metadata
    }

    /// The bytes of `part`, or `None` if there is no such part.
    #[inline]
    pub fn part(&self, part: usize) -> Option<&[u8]> {
        let range = self.parts.get(part)?;
        assert!(self.offset.saturating_add(range.end) <= self.table.map.len);
        // SAFETY: the range is in the map, and nobody writes to an entry while it is pinned.
        Some(unsafe {
            let start = self.table.map.start.add(self.offset + range.start);
            std::slice::from_raw_parts(start, range.len())
        })
    }
}

impl Drop for PinnedEntry {
    fn drop(&mut self) {
        if self.process == self.table.process() {
            self.table.at::<EntryHeader>(self.offset).pins.fetch_sub(1, Release);
        }
    }
}
