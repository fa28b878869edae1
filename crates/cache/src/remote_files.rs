//! Caches the raw bytes of remote files, in chunks at fixed offsets so that any later range finds
//! them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use feedline_core::seed::combine;
use feedline_core::{ByteCache, Fault, Fetch, Provenance};

use crate::collection::Collection;
use crate::entry::Key;
use crate::lookup::{Claim, Lookup};

const CHUNK: u64 = 128 << 10;

struct RemoteFiles(Arc<Collection>);

enum Missing {
    /// The caller must fetch it. With a claim, it must also store it.
    ToFetch(Option<Claim>),
    /// Another thread or process is fetching it.
    Elsewhere,
}

/// A read of one range, which is assembled from chunks.
struct RangeRead<'a> {
    range: Range<u64>,
    size: u64,
    into: &'a mut [u8],
    fetch: Fetch<'a>,
}

impl Collection {
    /// Uses the collection as a cache for the bytes of remote files.
    pub fn for_bytes(self: &Arc<Self>) -> Arc<dyn ByteCache> {
        Arc::new(RemoteFiles(self.clone()))
    }

    /// The number of entries for files with a total size of `bytes`.
    pub fn pieces_in(bytes: u64) -> u64 {
        bytes.div_ceil(CHUNK)
    }
}

impl RangeRead<'_> {
    /// The start of the part of `bytes` that was requested, and its destination.
    fn wanted(&mut self, bytes: Range<u64>) -> (u64, &mut [u8]) {
        let start = bytes.start.max(self.range.start);
        let end = bytes.end.min(self.range.end);
        let within = (start - self.range.start) as usize..(end - self.range.start) as usize;
        (start, &mut self.into[within])
    }

    fn bounds(&self, chunk: u64) -> Range<u64> {
        chunk * CHUNK..self.size.min((chunk + 1) * CHUNK)
    }

    /// Copies a chunk from the cache. The error says why it is missing.
    fn read_cached(
        &mut self,
        chunk: u64,
        mut look_up: impl FnMut() -> Option<Lookup>,
    ) -> Result<(), Missing> {
        // Each tier's copy may turn out to be damaged.
        for _ in 0..4 {
            let (start, into) = self.wanted(self.bounds(chunk));
            match look_up().ok_or(Missing::Elsewhere)? {
                Lookup::Hit(hit) if hit.read(0, (start - chunk * CHUNK) as usize, into).is_ok() => {
                    return Ok(());
                }
                Lookup::Hit(_) => {}
                Lookup::Miss(claim) => return Err(Missing::ToFetch(claim)),
            }
        }
        Err(Missing::ToFetch(None))
    }

    /// Fetches adjacent chunks in one request. Of a chunk that will not be stored, it fetches only
    /// the requested bytes.
    fn fetch(&mut self, mut missing: Vec<(u64, Option<Claim>)>) -> Result<(), Fault> {
        for run in missing.chunk_by_mut(|a, b| a.0 + 1 == b.0) {
            let (first, first_claim) = &run[0];
            let (last, last_claim) = &run[run.len() - 1];
            let start = self.bounds(*first).start;
            let end = self.bounds(*last).end;
            let start = if first_claim.is_some() { start } else { start.max(self.range.start) };
            let end = if last_claim.is_some() { end } else { end.min(self.range.end) };
            let started = Instant::now();
            let fetched = (self.fetch)(start..end)?;
            let bytes = (*fetched).as_ref();
            let cost = started.elapsed() / run.len() as u32;
            let (from, into) = self.wanted(start..end);
            into.copy_from_slice(&bytes[(from - start) as usize..][..into.len()]);
            for (chunk, claim) in run {
                if let Some(claim) = claim.take() {
                    let bounds = self.bounds(*chunk);
                    let whole =
                        &bytes[(bounds.start - start) as usize..(bounds.end - start) as usize];
                    claim.store_parts(&[whole], cost);
                }
            }
        }
        Ok(())
    }
}

impl ByteCache for RemoteFiles {
    fn read(
        &self,
        file: Provenance,
        size: u64,
        start: u64,
        into: &mut [u8],
        fetch: Fetch<'_>,
    ) -> Result<(), Fault> {
        let range = start..start + into.len() as u64;
        let chunks = range.start / CHUNK..range.end.div_ceil(CHUNK);
        let key = |chunk| Key { id: combine(file.id, chunk), stamp: file.stamp };
        let mut read = RangeRead { range, size, into, fetch };
        let mut missing = Vec::new();
        let mut elsewhere = Vec::new();
        for chunk in chunks {
            match read.read_cached(chunk, || self.0.look_up_within(key(chunk), Duration::ZERO)) {
                Ok(()) => {}
                Err(Missing::ToFetch(claim)) => missing.push((chunk, claim)),
                Err(Missing::Elsewhere) => elsewhere.push(chunk),
            }
        }
        // Wait for other workers last, or requests for adjacent ranges would run one after another.
        read.fetch(missing)?;
        for chunk in elsewhere {
            if let Err(Missing::ToFetch(claim)) =
                read.read_cached(chunk, || Some(self.0.look_up(key(chunk))))
            {
                read.fetch(vec![(chunk, claim)])?;
            }
        }
        Ok(())
    }
}
