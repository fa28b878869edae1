//! Remote files as they are, in pieces at fixed offsets, so that any later range finds them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use feedline_core::seed::combine;
use feedline_core::{ByteCache, Fault, Fetch, Provenance};

use crate::{Claim, Collection, Key, Lookup};

const PIECE: u64 = 128 << 10;

struct Pieces(Arc<Collection>);

enum Missing {
    /// With a claim, it is also to be kept.
    ToFetch(Option<Claim>),
    /// Another thread or process is fetching it.
    Elsewhere,
}

/// One range that is being put together.
struct Assembly<'a> {
    range: Range<u64>,
    size: u64,
    into: &'a mut [u8],
    fetch: Fetch<'a>,
}

impl Collection {
    /// The collection as a home for the bytes of remote files.
    pub fn for_bytes(self: &Arc<Self>) -> Arc<dyn ByteCache> {
        Arc::new(Pieces(self.clone()))
    }

    /// The entries that files of so many bytes make.
    pub fn pieces_in(bytes: u64) -> u64 {
        bytes.div_ceil(PIECE)
    }
}

impl Assembly<'_> {
    /// The part of `bytes` that is wanted, and the memory for it.
    fn wanted(&mut self, bytes: Range<u64>) -> (u64, &mut [u8]) {
        let (start, end) = (bytes.start.max(self.range.start), bytes.end.min(self.range.end));
        (
            start,
            &mut self.into[(start - self.range.start) as usize..(end - self.range.start) as usize],
        )
    }

    fn bounds(&self, piece: u64) -> Range<u64> {
        piece * PIECE..self.size.min((piece + 1) * PIECE)
    }

    /// Takes a hit's bytes. Otherwise it says how the piece is missing.
    fn take(
        &mut self,
        piece: u64,
        mut look_up: impl FnMut() -> Option<Lookup>,
    ) -> Result<(), Missing> {
        // Each tier's copy may turn out to be damaged.
        for _ in 0..4 {
            let (start, into) = self.wanted(self.bounds(piece));
            match look_up().ok_or(Missing::Elsewhere)? {
                Lookup::Hit(hit) if hit.read(0, (start - piece * PIECE) as usize, into).is_ok() => {
                    return Ok(());
                }
                Lookup::Hit(_) => {}
                Lookup::Miss(claim) => return Err(Missing::ToFetch(claim)),
            }
        }
        Err(Missing::ToFetch(None))
    }

    /// Fetches neighbours with one request. Of a piece that is not kept, only what is wanted comes.
    fn fetch(&mut self, mut missing: Vec<(u64, Option<Claim>)>) -> Result<(), Fault> {
        for run in missing.chunk_by_mut(|a, b| a.0 + 1 == b.0) {
            let ((first, first_claim), (last, last_claim)) = (&run[0], &run[run.len() - 1]);
            let (start, end) = (self.bounds(*first).start, self.bounds(*last).end);
            let start = if first_claim.is_some() { start } else { start.max(self.range.start) };
            let end = if last_claim.is_some() { end } else { end.min(self.range.end) };
            let started = Instant::now();
            let fetched = (self.fetch)(start..end)?;
            let (bytes, cost) = ((*fetched).as_ref(), started.elapsed() / run.len() as u32);
            let (from, into) = self.wanted(start..end);
            into.copy_from_slice(&bytes[(from - start) as usize..][..into.len()]);
            for (piece, claim) in run {
                let own = self.bounds(*piece);
                let whole = || &bytes[(own.start - start) as usize..(own.end - start) as usize];
                claim.take().into_iter().for_each(|claim| claim.fulfil(&[whole()], cost));
            }
        }
        Ok(())
    }
}

impl ByteCache for Pieces {
    fn read(
        &self,
        file: Provenance,
        size: u64,
        start: u64,
        into: &mut [u8],
        fetch: Fetch<'_>,
    ) -> Result<(), Fault> {
        let range = start..start + into.len() as u64;
        let pieces = range.start / PIECE..range.end.div_ceil(PIECE);
        let key = |piece| Key { id: combine(file.id, piece), stamp: file.stamp };
        let (mut assembly, mut missing, mut elsewhere) =
            (Assembly { range, size, into, fetch }, Vec::new(), Vec::new());
        for piece in pieces {
            match assembly.take(piece, || self.0.look_up_within(key(piece), Duration::ZERO)) {
                Ok(()) => {}
                Err(Missing::ToFetch(claim)) => missing.push((piece, claim)),
                Err(Missing::Elsewhere) => elsewhere.push(piece),
            }
        }
        // Waiting comes last, or neighbouring requests would follow one another.
        assembly.fetch(missing)?;
        for piece in elsewhere {
            if let Err(Missing::ToFetch(claim)) =
                assembly.take(piece, || Some(self.0.look_up(key(piece))))
            {
                assembly.fetch(vec![(piece, claim)])?;
            }
        }
        Ok(())
    }
}
