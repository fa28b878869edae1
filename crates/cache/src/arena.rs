//! The memory tier: one mapped file with a hash table and entries that are never evicted.
//!
//! Worker processes share it without locks, so one may die at any point. An entry is linked in only
//! when it is whole. A reader pins the entry for as long as it borrows its bytes, and a stale entry
//! is overwritten in place only if nobody has it pinned. So a process that dies with a pin costs
//! only the reuse of that entry's room.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use feedline_core::PerProcess;

use crate::entry::{Draft, Found, Key, Making};
use crate::mapping::Mapping;
use crate::nameless::{Region, Role};

const ALIGNMENT: usize = 64;
const WORD: usize = size_of::<u64>();
const LARGEST: u64 = 1 << 44;
/// The table takes at most one byte in so many.
const BYTES_PER_TABLE_BYTE: u64 = 64;
const BEING_WRITTEN: u64 = u64::MAX;

#[repr(C)]
struct Front {
    used: AtomicU64,
    buckets: AtomicU64,
}

/// The parts' lengths follow it, and then the parts, each aligned.
#[repr(C)]
struct Header {
    next: AtomicU64,
    /// The number of readers, or `BEING_WRITTEN`.
    pins: AtomicU64,
    capacity: AtomicU64,
    id: AtomicU64,
    stamp: AtomicU64,
    time: AtomicU64,
    nanoseconds: AtomicU64,
    parts: AtomicU64,
}

pub struct Arena {
    map: Mapping,
    pub region: Region,
    /// A store into a map cannot fail, so a disk that may fill up is written by calls.
    is_on_disk: bool,
    process: PerProcess<u32>,
}

/// A pinned entry. Its bytes do not change until this is dropped.
pub struct Resident {
    arena: Arc<Arena>,
    offset: usize,
    /// The process that holds the pin. A forked child must not release it.
    process: u32,
    pub making: Making,
    parts: Vec<Range<usize>>,
}

/// Where each part lies, counted from the entry's start.
fn lay_out(lens: impl ExactSizeIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = size_of::<Header>() + WORD * lens.len();
    let place = |len: usize| {
        let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        end = start.saturating_add(len);
        start..end
    };
    lens.map(place).collect()
}

impl Arena {
    /// An empty one for about `entries` entries in `budget` bytes.
    pub fn create(role: &Role, budget: u64, entries: u64) -> io::Result<Arc<Self>> {
        let budget = budget.min(LARGEST);
        // A source that grows may bring many more.
        let buckets = entries.max(1 << 14).min(budget / BYTES_PER_TABLE_BYTE / WORD as u64).max(1);
        let table_end = (ALIGNMENT + WORD * buckets as usize).next_multiple_of(ALIGNMENT);
        let region = Region::create(role.clone(), budget.max(table_end as u64))?;
        let arena = Self::attach(role, region)?;
        if arena.is_on_disk {
            arena.write(0, &vec![0; table_end])?;
        }
        arena.front().buckets.store(buckets, Relaxed);
        arena.front().used.store(table_end as u64, Relaxed);
        Ok(arena)
    }

    /// Uses a region that another process has laid out.
    pub fn attach(role: &Role, region: Region) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            map: Mapping::new(&region)?,
            region,
            is_on_disk: matches!(role, Role::Spill(_)),
            process: PerProcess::new(),
        }))
    }

    fn process(&self) -> u32 {
        *self.process.get_or_make(std::process::id)
    }

    pub fn used(&self) -> u64 {
        self.front().used.load(Relaxed)
    }

    pub fn budget(&self) -> u64 {
        self.map.len as u64
    }

    /// `T` must consist of atomics.
    fn at<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.map.len && offset.is_multiple_of(WORD));
        // SAFETY: it lies in the map and is aligned, and any bytes are valid atomics.
        unsafe { &*self.map.start.add(offset).cast() }
    }

    fn front(&self) -> &Front {
        self.at(0)
    }

    fn bucket(&self, id: u64) -> &AtomicU64 {
        self.at(ALIGNMENT + WORD * (id % self.front().buckets.load(Relaxed)) as usize)
    }

    /// The newest entry of `id`.
    fn locate(&self, id: u64) -> Option<(usize, &Header)> {
        let follow = |link: &AtomicU64| {
            let offset = link.load(Acquire) as usize;
            (offset != 0).then(|| (offset, self.at::<Header>(offset)))
        };
        std::iter::successors(follow(self.bucket(id)), |(_, header)| follow(&header.next))
            .find(|(_, header)| header.id.load(Relaxed) == id)
    }

    /// Whether an entry of `id` could take the place of an earlier one.
    pub fn has_place_for(&self, id: u64) -> bool {
        self.locate(id).is_some()
    }

    /// What was made before `oldest` is stale.
    pub fn find(self: &Arc<Self>, key: Key, oldest: u64) -> Found<Resident> {
        let Some((offset, header)) = self.locate(key.id) else { return Found::Nothing };
        let pin = |pins: u64| (pins != BEING_WRITTEN).then(|| pins + 1);
        if header.pins.fetch_update(Acquire, Relaxed, pin).is_err() {
            return Found::Nothing;
        }
        let time = header.time.load(Relaxed);
        let making = Making { time, cost: Duration::from_nanos(header.nanoseconds.load(Relaxed)) };
        let process = self.process();
        let mut found =
            Resident { arena: self.clone(), offset, process, making, parts: Vec::new() };
        if time == 0 {
            return Found::Nothing;
        }
        if header.stamp.load(Relaxed) != key.stamp || time < oldest {
            found.forget();
            return Found::Stale;
        }
        let len = |part| self.at::<AtomicU64>(offset + size_of::<Header>() + WORD * part);
        let count = header.parts.load(Relaxed) as usize;
        found.parts = lay_out((0..count).map(|part| len(part).load(Relaxed) as usize));
        Found::Entry(found)
    }

    /// The bytes that it took, or `None` if there is no room.
    pub fn put(&self, draft: Draft<'_>, may_grow: bool) -> io::Result<Option<u64>> {
        let parts = lay_out(draft.parts.iter().map(|part| part.len()));
        let len =
            parts.last().map_or(ALIGNMENT, |last| last.end).next_multiple_of(ALIGNMENT) as u64;
        let reusable = self.locate(draft.key.id).filter(|(_, header)| {
            len <= header.capacity.load(Relaxed)
                && header.pins.compare_exchange(0, BEING_WRITTEN, Acquire, Relaxed).is_ok()
        });
        if let Some((offset, header)) = reusable {
            self.fill(offset, draft, &parts)?;
            header.pins.store(0, Release);
            return Ok(Some(len));
        }
        let grow = |used: u64| Some(used + len).filter(|&end| may_grow && end <= self.budget());
        let Ok(offset) = self.front().used.fetch_update(Relaxed, Relaxed, grow) else {
            return Ok(None);
        };
        self.make_ready(offset as usize, len as usize)?;
        self.fill(offset as usize, draft, &parts)?;
        let header: &Header = self.at(offset as usize);
        header.capacity.store(len, Relaxed);
        let link = |first| {
            header.next.store(first, Relaxed);
            Some(offset)
        };
        let _ = self.bucket(draft.key.id).fetch_update(AcqRel, Acquire, link);
        Ok(Some(len))
    }

    /// Gets the pages of a new entry, so that storing into them neither faults nor fails.
    fn make_ready(&self, offset: usize, len: usize) -> io::Result<()> {
        if self.is_on_disk {
            return self.write(offset, &[0; size_of::<Header>()]);
        }
        self.map.populate(offset..offset + len);
        Ok(())
    }

    fn fill(&self, offset: usize, draft: Draft<'_>, places: &[Range<usize>]) -> io::Result<()> {
        let lens: Vec<u64> = draft.parts.iter().map(|part| part.len() as u64).collect();
        self.write(offset + size_of::<Header>(), bytemuck::cast_slice(&lens))?;
        for (part, place) in draft.parts.iter().zip(places) {
            self.write(offset + place.start, part)?;
        }
        let (header, Draft { key, making, .. }): (&Header, _) = (self.at(offset), draft);
        header.id.store(key.id, Relaxed);
        header.stamp.store(key.stamp, Relaxed);
        header.time.store(making.time, Relaxed);
        header.nanoseconds.store(making.cost.as_nanos() as u64, Relaxed);
        header.parts.store(lens.len() as u64, Relaxed);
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

impl Resident {
    fn header(&self) -> &Header {
        self.arena.at(self.offset)
    }

    /// `None` if there is no such part.
    pub fn part(&self, part: usize) -> Option<&[u8]> {
        let range = self.parts.get(part)?;
        assert!(self.offset.saturating_add(range.end) <= self.arena.map.len);
        // SAFETY: the range is in the map, and nobody writes to an entry while it is pinned.
        Some(unsafe {
            let start = self.arena.map.start.add(self.offset + range.start);
            std::slice::from_raw_parts(start, range.len())
        })
    }

    /// Makes it a miss from now on. Its place stays, for its successor.
    pub fn forget(&self) {
        self.header().time.store(0, Relaxed);
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        if self.process == self.arena.process() {
            self.header().pins.fetch_sub(1, Release);
        }
    }
}
