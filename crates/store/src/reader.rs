//! An object as a stream.

use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use feedline_core::Progress;

use crate::Object;
use crate::file::carry;

/// The first read, the largest, and the longest jump that still counts as reading on.
const LOCAL: [u64; 3] = [4 << 10, 256 << 10, 16 << 10];
const REMOTE: [u64; 3] = [64 << 10, 4 << 20, 1 << 20];

/// Reads in pieces that grow while it goes straight on. No connection stays open between them.
pub struct Reader {
    object: Arc<Object>,
    /// The position, and where the stream ends.
    left: Range<u64>,
    piece: Bytes,
    next_len: u64,
    progress: Progress,
}

impl Reader {
    pub fn new(object: &Arc<Object>, range: Range<u64>, progress: &Progress) -> Self {
        Self {
            object: object.clone(),
            left: range,
            piece: Bytes::new(),
            next_len: 0,
            progress: progress.clone(),
        }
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
        if self.piece.is_empty() && !self.left.is_empty() {
            self.progress.check().map_err(|stop| carry(stop.into()))?;
            let [least, most, _] = self.sizes();
            self.next_len = (4 * self.next_len).clamp(least, most);
            let end = self.left.end.min(self.left.start + self.next_len);
            self.piece = self.object.read(self.left.start..end).map_err(carry)?;
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, count: usize) {
        self.piece.advance(count);
        self.left.start += count as u64;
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
            SeekFrom::Current(step) => self.left.start.checked_add_signed(step),
            SeekFrom::End(step) => self.left.end.checked_add_signed(step),
        };
        let target = target.ok_or(io::ErrorKind::InvalidInput)?;
        match target.checked_sub(self.left.start) {
            Some(step) if step <= self.piece.len() as u64 => self.piece.advance(step as usize),
            Some(step) if step <= self.sizes()[2] => self.piece.clear(),
            _ => (self.piece, self.next_len) = (Bytes::new(), 0),
        }
        self.left.start = target;
        Ok(target)
    }
}
