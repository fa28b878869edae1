//! The bytes of a row group's column chunks, fetched on demand by its decoder.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::{Buf, Bytes};
use feedline_core::{Fault, lock};
use feedline_store::Object;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

/// Extra bytes fetched after a page, so that the next page's header is included.
const SLACK: u64 = 16 << 10;

#[derive(Clone)]
pub struct Pages(Arc<Chunks>);

struct Chunks {
    object: Arc<Object>,
    chunks: Vec<(Range<u64>, Mutex<Piece>)>,
    /// The store's error. The decoder propagates only an error's text.
    failure: Mutex<Option<Fault>>,
}

/// The fetched part of a chunk, starting at the last offset that was read.
struct Piece {
    start: u64,
    bytes: Bytes,
}

impl Piece {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn extend(&mut self, more: Bytes) {
        self.bytes =
            if self.bytes.is_empty() { more } else { [&self.bytes[..], &more].concat().into() };
    }
}

impl Pages {
    pub fn new(object: Arc<Object>, ranges: Vec<Range<u64>>) -> Self {
        let chunk = |range: Range<u64>| {
            (range.clone(), Mutex::new(Piece { start: range.start, bytes: Bytes::new() }))
        };
        let chunks = ranges.into_iter().map(chunk).collect();
        Self(Arc::new(Chunks { object, chunks, failure: Mutex::default() }))
    }

    pub fn take_failure(&self) -> Option<Fault> {
        lock(&self.0.failure).take()
    }

    /// Fetches every chunk up to `share` of its length, concurrently.
    pub fn fetch_up_to(&self, share: f64) -> Result<(), Fault> {
        let missing = self.0.chunks.iter().filter_map(|(range, piece)| {
            let len = (((range.end - range.start) as f64 * share) as u64).saturating_add(SLACK);
            let missing = lock(piece).end()..range.end.min(range.start.saturating_add(len));
            (!missing.is_empty()).then_some((missing, piece))
        });
        let (ranges, pieces): (Vec<_>, Vec<_>) = missing.unzip();
        for (piece, more) in pieces.into_iter().zip(self.0.object.read_ranges(&ranges)?) {
            lock(piece).extend(more);
        }
        Ok(())
    }

    /// At least `len` bytes from `start` on.
    fn at_least(&self, start: u64, len: u64) -> Result<Bytes, ParquetError> {
        let Chunks { object, chunks, failure } = &*self.0;
        let found =
            chunks.iter().find(|(range, _)| range.start <= start && start + len <= range.end);
        let (range, piece) =
            found.ok_or_else(|| ParquetError::EOF("a page lies outside its column".into()))?;
        let mut piece = lock(piece);
        let is_short = start + len > piece.end();
        // From a local file, reading a page's start again is cheaper than copying the page.
        let is_kept =
            (piece.start..piece.end()).contains(&start) && (object.is_remote() || !is_short);
        piece.bytes = match is_kept {
            true => piece.bytes.slice((start - piece.start) as usize..),
            false => Bytes::new(),
        };
        piece.start = start;
        if start + len > piece.end() {
            let more =
                object.read(piece.end()..range.end.min(start + len + SLACK)).map_err(|fault| {
                    *lock(failure) = Some(fault);
                    ParquetError::General("the store failed".into())
                })?;
            piece.extend(more);
        }
        Ok(piece.bytes.clone())
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.object.size
    }
}

impl ChunkReader for Pages {
    type T = PageReader;

    fn get_read(&self, start: u64) -> Result<PageReader, ParquetError> {
        Ok(PageReader { pages: self.clone(), next: start, piece: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        if len == 0 { Ok(Bytes::new()) } else { Ok(self.at_least(start, len as u64)?.slice(..len)) }
    }
}

pub struct PageReader {
    pages: Pages,
    next: u64,
    piece: Bytes,
}

impl Read for PageReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() {
            self.piece = self.pages.at_least(self.next, 1)?;
            self.next += self.piece.len() as u64;
        }
        (&mut self.piece).reader().read(into)
    }
}
