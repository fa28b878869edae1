//! An entry that was found, from its lookup to its last use.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use feedline_core::{Buffer, Fault};

use crate::Collection;
use crate::arena::Resident;
use crate::disk::Filed;
use crate::entry::{Lost, Making};
use crate::tier::Level;

pub enum Held {
    Resident(Resident),
    Filed(Filed),
    /// A copy of its own.
    Loose(Making, Vec<Buffer>),
}

/// An entry. Reading it may still show that it is damaged, so it is counted when it is dropped.
pub struct Hit {
    pub(crate) held: Held,
    pub(crate) origin: Option<(Arc<Collection>, Level)>,
    /// Tells it from every other entry, together with its time.
    pub(crate) stamp: u64,
    /// Whether it is only compared, and counts as no lookup.
    pub(crate) is_peeked: bool,
    has_failed: AtomicBool,
    bytes_read: AtomicU64,
    nanoseconds: AtomicU64,
}

impl Hit {
    pub(crate) fn new(held: Held, stamp: u64, origin: Option<(Arc<Collection>, Level)>) -> Self {
        let (has_failed, bytes_read, nanoseconds) = Default::default();
        Self { held, origin, stamp, is_peeked: false, has_failed, bytes_read, nanoseconds }
    }

    /// Whether it has turned out to be of no use. The next lookup will not find it.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// The bytes that have been taken from it.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Gives it up because what it was made from has changed.
    pub fn reject(&self) {
        self.fail(false);
    }

    pub(crate) fn fail(&self, is_damaged: bool) -> Lost {
        // The sample's own lookup counts and forgets the entry.
        if self.is_peeked {
            self.has_failed.store(true, Relaxed);
            return Lost;
        }
        match &self.held {
            Held::Resident(resident) => resident.forget(),
            Held::Filed(filed) => filed.forget(),
            Held::Loose(..) => {}
        }
        if let Some((collection, _)) =
            self.origin.as_ref().filter(|_| !self.has_failed.swap(true, Relaxed))
        {
            let board = collection.board();
            if is_damaged { &board.damaged } else { &board.stale }.fetch_add(1, Relaxed);
        }
        Lost
    }

    pub(crate) fn making(&self) -> Making {
        match &self.held {
            Held::Resident(resident) => resident.making,
            Held::Filed(filed) => filed.record.making,
            Held::Loose(making, _) => *making,
        }
    }

    /// `None` if there is no such part.
    pub(crate) fn len(&self, part: usize) -> Option<usize> {
        match &self.held {
            Held::Resident(resident) => resident.part(part).map(<[u8]>::len),
            Held::Filed(filed) => filed.record.parts.get(part).map(|&(len, _)| len),
            Held::Loose(_, parts) => parts.get(part).map(Buffer::len),
        }
    }

    /// Those of all parts.
    pub(crate) fn bytes(&self) -> u64 {
        (0..).map_while(|part| self.len(part)).sum::<usize>() as u64
    }

    /// The part where it lies, unless that is in a file.
    pub(crate) fn in_place(&self, part: usize) -> Option<&[u8]> {
        match &self.held {
            Held::Resident(resident) => resident.part(part),
            Held::Filed(_) => None,
            Held::Loose(_, parts) => Some(&parts[part]),
        }
    }

    pub(crate) fn count_read(&self, bytes: usize) {
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
    }

    /// The range that costs no more to read than `range`.
    pub(crate) fn widened(&self, part: usize, range: Range<usize>) -> Range<usize> {
        if let Held::Filed(filed) = &self.held { filed.record.widened(part, &range) } else { range }
    }

    /// Fills `into` from `start` of `part` on.
    pub(crate) fn read(&self, part: usize, start: usize, into: &mut [u8]) -> Result<(), Lost> {
        if self.len(part).is_none_or(|len| start + into.len() > len) {
            return Err(self.fail(true));
        }
        self.count_read(into.len());
        let Held::Filed(filed) = &self.held else {
            into.copy_from_slice(&self.in_place(part).unwrap_or_default()[start..][..into.len()]);
            return Ok(());
        };
        let pace = self.origin.as_ref().map(|(collection, _)| &collection.pace);
        let (started, readers) =
            (Instant::now(), pace.map(|pace| pace.readers.fetch_add(1, Relaxed)));
        let result = filed.record.read(part, start, into);
        if let Some((pace, before)) = pace.zip(readers) {
            let readers = pace.readers.fetch_sub(1, Relaxed).max(before + 1);
            self.nanoseconds.fetch_add(pace.share_of(started.elapsed(), readers), Relaxed);
        }
        result.map_err(|_| self.fail(true))
    }

    /// Adds the time that finding it took.
    pub(crate) fn add_time(&self, nanoseconds: u64) {
        self.nanoseconds.fetch_add(nanoseconds, Relaxed);
    }

    /// A copy of a whole part, in `buffer` if that is large enough.
    pub(crate) fn copy(&self, part: usize, mut buffer: Buffer) -> Result<Buffer, Fault> {
        buffer.reset(self.len(part).ok_or_else(|| self.fail(true))?)?;
        self.read(part, 0, &mut buffer)?;
        Ok(buffer)
    }

    /// Copies of all parts.
    pub(crate) fn copy_all(&self) -> Result<Vec<Buffer>, Fault> {
        let parts = (0..).take_while(|&part| self.len(part).is_some());
        parts.map(|part| self.copy(part, Buffer::default())).collect()
    }
}

impl Drop for Hit {
    fn drop(&mut self) {
        let counts = !self.is_peeked && !self.has_failed();
        let Some((collection, level)) = self.origin.as_ref().filter(|_| counts) else {
            return;
        };
        collection.count(Some(*level), self.bytes_read());
        if *level != Level::Memory {
            collection.pace.observe(self.nanoseconds.load(Relaxed), self.making().cost);
            collection.pace.observe_use(self.bytes_read(), self.bytes());
        }
    }
}
