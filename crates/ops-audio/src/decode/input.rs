//! The bytes of an audio file, either in memory or read on demand.

use feedline_core::{Buffer, Fault, OpenFile};

/// The minimum and maximum read sizes. Reads grow while access is sequential.
const LOCAL_READS: (usize, usize) = (4 << 10, 256 << 10);
const REMOTE_READS: (usize, usize) = (64 << 10, 4 << 20);
/// A remote file of up to this size is fetched in one request.
const MAX_SMALL_FILE: u64 = 1 << 20;

pub fn truncated() -> Fault {
    Fault::bad_data("the audio file is truncated")
}

pub fn damaged(reason: impl std::fmt::Display) -> Fault {
    Fault::bad_data(format!("the audio file is damaged: {reason}"))
}

pub struct Input {
    file: Option<Box<dyn OpenFile>>,
    window: Buffer,
    window_start: u64,
    readahead: usize,
    pub size: u64,
}

impl Input {
    pub fn in_memory(bytes: Buffer) -> Self {
        Self { file: None, size: bytes.len() as u64, window: bytes, window_start: 0, readahead: 0 }
    }

    pub fn on_demand(file: Box<dyn OpenFile>) -> Result<Self, Fault> {
        let size = file.size();
        if file.is_remote() && size <= MAX_SMALL_FILE {
            return file.read(0..size).map(Self::in_memory);
        }
        Ok(Self { file: Some(file), size, ..Self::in_memory(Buffer::default()) })
    }

    pub fn into_buffer(self) -> Buffer {
        self.window
    }

    /// Up to `len` bytes from the offset `at`; fewer at the end of the file.
    pub fn read(&mut self, at: u64, len: usize) -> Result<&[u8], Fault> {
        let end = at.saturating_add(len as u64).min(self.size);
        if at >= end {
            return Ok(&[]);
        }
        let window_end = self.window_start + self.window.len() as u64;
        if let Some(file) =
            self.file.as_ref().filter(|_| at < self.window_start || end > window_end)
        {
            let (min, max) = if file.is_remote() { REMOTE_READS } else { LOCAL_READS };
            let is_sequential = (self.window_start..=window_end + min as u64).contains(&at);
            self.readahead = if is_sequential { (4 * self.readahead).clamp(min, max) } else { min };
            self.window = file.read(at..end.max(at + self.readahead as u64).min(self.size))?;
            self.window_start = at;
        }
        Ok(&self.window[(at - self.window_start) as usize..(end - self.window_start) as usize])
    }

    pub fn read_exact(&mut self, at: u64, len: usize) -> Result<&[u8], Fault> {
        Some(self.read(at, len)?).filter(|bytes| bytes.len() == len).ok_or_else(truncated)
    }

    pub fn array<const N: usize>(&mut self, at: u64) -> Result<[u8; N], Fault> {
        self.read(at, N)?.first_chunk().copied().ok_or_else(truncated)
    }

    /// Skips any ID3 and APE tags at `at`, and returns the offset after them.
    pub fn skip_tags(&mut self, mut at: u64) -> Result<u64, Fault> {
        loop {
            at += match *self.read(at, 32)? {
                [b'I', b'D', b'3', 2..=4, _, flags, a, b, c, d, ..] if (a | b | c | d) < 0x80 => {
                    let len =
                        [a, b, c, d].into_iter().fold(0, |len, byte| len << 7 | u64::from(byte));
                    let footer = if flags & 0x10 == 0 { 0 } else { 10 };
                    10 + len + footer
                }
                [b'T', b'A', b'G', ..] => 128,
                ref ape if ape.len() == 32 && ape.starts_with(b"APETAGEX") => {
                    let is_header = ape[23] & 0x20 != 0;
                    32 + if is_header { little_endian(&ape[12..16]) } else { 0 }
                }
                _ => return Ok(at),
            };
        }
    }
}

pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}
