//! An entry that was found, from its lookup to its last use.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use feedline_core::{Buffer, Fault};

use crate::cache::Cache;
use crate::cost_estimate::CostEstimate;
use crate::entry::{Creation, Damaged, Level};
use crate::tier::EntryData;

/// What a collection shares with its hits, which may outlive their lookups.
pub struct Accounting {
    pub cache: Arc<Cache>,
    pub costs: CostEstimate,
    /// The collection's `ttl`, in milliseconds.
    pub lifetime: Option<u64>,
}

/// Where a hit was found.
pub struct Origin {
    pub accounting: Arc<Accounting>,
    pub level: Level,
    /// By level, the tiers that were searched before and did not have it.
    pub missed: [bool; 3],
}

/// An entry that a lookup has found. Reading it may still show that it is damaged, so it counts as
/// a hit only when it is dropped.
pub struct Hit {
    pub(crate) data: EntryData,
    pub(crate) origin: Option<Origin>,
    /// Identifies the entry, together with its creation time.
    pub(crate) stamp: u64,
    /// Whether it is only used for validation, and so does not count as a lookup.
    pub(crate) is_peeked: bool,
    has_failed: AtomicBool,
    bytes_read: AtomicU64,
    nanoseconds: AtomicU64,
}

impl Hit {
    pub(crate) fn new(data: EntryData, stamp: u64, origin: Option<Origin>) -> Self {
        Self {
            data,
            origin,
            stamp,
            is_peeked: false,
            has_failed: false.into(),
            bytes_read: 0.into(),
            nanoseconds: 0.into(),
        }
    }

    /// Whether it has turned out to be damaged or stale. The next lookup will not find it.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// The bytes that have been read from it.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Invalidates the entry, because the data that it was computed from has changed.
    pub fn reject(&self) {
        self.fail(false);
    }

    pub(crate) fn fail(&self, is_damaged: bool) -> Damaged {
        // The sample's own lookup will count and invalidate the entry.
        if self.is_peeked {
            self.has_failed.store(true, Relaxed);
            return Damaged;
        }
        self.data.invalidate();
        if let Some(origin) = &self.origin
            && !self.has_failed.swap(true, Relaxed)
        {
            let counters = &origin.accounting.cache.counters;
            let counter = if is_damaged { &counters.damaged } else { &counters.stale };
            counter.fetch_add(1, Relaxed);
        }
        Damaged
    }

    pub(crate) fn creation(&self) -> Creation {
        match &self.data {
            EntryData::Pinned(creation, _) | EntryData::Owned(creation, _) => *creation,
            EntryData::Disk(entry) => entry.record.creation,
        }
    }

    /// The length of `part`, or `None` if there is no such part.
    pub(crate) fn len(&self, part: usize) -> Option<usize> {
        match &self.data {
            EntryData::Disk(entry) => entry.record.parts.get(part).map(|&(len, _)| len),
            _ => self.in_place(part).map(<[u8]>::len),
        }
    }

    /// The total length of all parts.
    pub(crate) fn bytes(&self) -> u64 {
        (0..).map_while(|part| self.len(part)).sum::<usize>() as u64
    }

    /// Borrows `part`, unless it is in a segment file.
    pub(crate) fn in_place(&self, part: usize) -> Option<&[u8]> {
        match &self.data {
            EntryData::Pinned(_, entry) => entry.part(part),
            EntryData::Disk(_) => None,
            EntryData::Owned(_, parts) => parts.get(part).map(|bytes| &bytes[..]),
        }
    }

    pub(crate) fn count_read(&self, bytes: usize) {
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
    }

    /// The widest range that costs no more to read than `range`.
    pub(crate) fn widened(&self, part: usize, range: Range<usize>) -> Range<usize> {
        let EntryData::Disk(entry) = &self.data else { return range };
        entry.record.widened(part, &range)
    }

    /// Reads `part` from offset `start` until `into` is full.
    pub(crate) fn read(&self, part: usize, start: usize, into: &mut [u8]) -> Result<(), Damaged> {
        if self.len(part).is_none_or(|len| start + into.len() > len) {
            return Err(self.fail(true));
        }
        self.count_read(into.len());
        let EntryData::Disk(entry) = &self.data else {
            into.copy_from_slice(&self.in_place(part).unwrap_or_default()[start..][..into.len()]);
            return Ok(());
        };
        let costs = self.origin.as_ref().map(|origin| &origin.accounting.costs);
        let started = Instant::now();
        let readers = costs.map(|costs| costs.readers.fetch_add(1, Relaxed));
        let result = entry.record.read(part, start, into);
        if let Some((costs, before)) = costs.zip(readers) {
            let readers = costs.readers.fetch_sub(1, Relaxed).max(before + 1);
            self.nanoseconds.fetch_add(costs.share_of(started.elapsed(), readers), Relaxed);
        }
        result.map_err(|_| self.fail(true))
    }

    /// Adds the time that the lookup took.
    pub(crate) fn add_time(&self, nanoseconds: u64) {
        self.nanoseconds.fetch_add(nanoseconds, Relaxed);
    }

    /// Copies a whole part, reusing `buffer` if that is large enough.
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
        let is_counted = !self.is_peeked && !self.has_failed();
        let Some(origin) = self.origin.as_ref().filter(|_| is_counted) else { return };
        let Accounting { cache, costs, .. } = &*origin.accounting;
        for (tier, missed) in cache.counters.tiers.iter().zip(origin.missed) {
            if missed {
                tier.misses.fetch_add(1, Relaxed);
            }
        }
        let tier = cache.counters.tier(origin.level);
        tier.hits.fetch_add(1, Relaxed);
        tier.bytes_read.fetch_add(self.bytes_read(), Relaxed);
        if origin.level != Level::Memory {
            costs.observe(self.nanoseconds.load(Relaxed), self.creation().cost);
            costs.observe_use(self.bytes_read(), self.bytes());
        }
    }
}
