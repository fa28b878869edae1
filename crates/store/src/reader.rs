//! A buffered, seekable stream over an object.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use feedline_core::Progress;

use crate::Object;
use crate::file::carry;

/// The size of the first read, of the largest, and of the longest seek that counts as sequential.
const LOCAL: [u64; 3] = [4 << 10, 256 << 10, 16 << 10];
const REMOTE: [u64; 3] = [64 << 10, 4 << 20, 1 << 20];

/// Reads in chunks that grow while access is sequential. No connection stays open between them.
pub struct Reader {
    object: Arc<Object>,
    /// The position, and where the stream ends.
    remaining: Range<u64>,
    chunk: Bytes,
    next_len: u64,
    progress: Progress,
}

impl Reader {
    pub fn new(object: &Arc<Object>, range: Range<u64>, progress: &Progress) -> Self {
        let object = object.clone();
        let progress = progress.clone();
        Self { object, remaining: range, chunk: Bytes::new(), next_len: 0, progress }
    }

    pub fn whole(object: &Arc<Object>, progress: &Progress) -> Self {
        Self::new(object, 0..object.size, progress)
    }

    fn sizes(&self) -> [u64; 3] {
        if self.object.is_remote() { REMOTE } else { LOCAL }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.chunk.is_empty() && !self.remaining.is_empty() {
            self.progress.check().map_err(|stop| carry(stop.into()))?;
            let [min, max, _] = self.sizes();
            self.next_len = (4 * self.next_len).clamp(min, max);
            let end = self.remaining.end.min(self.remaining.start + self.next_len);
            self.chunk = self.object.read(self.remaining.start..end).map_err(carry)?;
        }
        Ok(&self.chunk)
    }

    fn consume(&mut self, count: usize) {
        self.chunk.advance(count);
        self.remaining.start += count as u64;
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let target = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(offset) => self.remaining.start.checked_add_signed(offset),
            SeekFrom::End(offset) => self.remaining.end.checked_add_signed(offset),
        };
        let target = target.ok_or(io::ErrorKind::InvalidInput)?;
        match target.checked_sub(self.remaining.start) {
            Some(offset) if offset <= self.chunk.len() as u64 => {
                self.chunk.advance(offset as usize)
            }
            Some(offset) if offset <= self.sizes()[2] => self.chunk.clear(),
            _ => {
                self.chunk = Bytes::new();
                self.next_len = 0;
            }
        }
        self.remaining.start = target;
        Ok(target)
    }
}
