//! One entry in a segment: a header, and its parts in chunks that each have a checksum.
//!
//! A crop therefore reads, checks and decompresses only the chunks that it touches.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_collect_to_vec, pod_read_unaligned};
use crc_fast::CrcAlgorithm;

use super::compression::{CHUNK, Codec};
use crate::entry::{Creation, Damaged, Key, NewEntry};

const MAGIC: [u8; 4] = *b"FLR\x01";
/// The size of the first read, which covers all of a small entry.
const FIRST_READ: u64 = 8 << 10;

/// Each part's length follows it as a `u64`, and then a `Chunk` for each chunk.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    /// Covers everything after it, up to the first chunk's bytes.
    checksum: u32,
    parts: u32,
    chunks: u32,
    id: u64,
    stamp: u64,
    time: u64,
    nanoseconds: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Chunk {
    codec: u16,
    stored: u16,
    checksum: u32,
}

pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, bytes) as u32
}

/// A record that is ready to be written.
pub struct Encoded<'a> {
    prefix: Vec<u8>,
    bodies: Vec<Cow<'a, [u8]>>,
}

impl<'a> Encoded<'a> {
    /// `codecs` has one for each part.
    pub fn new(entry: NewEntry<'a>, codecs: &[Codec]) -> Self {
        let mut chunks = Vec::new();
        let mut bodies = Vec::new();
        for (&part, &codec) in entry.parts.iter().zip(codecs) {
            let mut compressed = Vec::new();
            for plain in part.chunks(CHUNK) {
                let smaller = codec.compress(plain);
                let stored = smaller.as_deref().unwrap_or(plain);
                chunks.push(Chunk {
                    codec: if smaller.is_some() { codec } else { Codec::None } as u16,
                    stored: stored.len() as u16,
                    checksum: checksum(stored),
                });
                if codec != Codec::None {
                    compressed.extend_from_slice(stored);
                }
            }
            let is_plain = codec == Codec::None;
            bodies.push(if is_plain { Cow::Borrowed(part) } else { Cow::Owned(compressed) });
        }
        let NewEntry { key: Key { id, stamp }, creation: Creation { time, cost }, .. } = entry;
        let lens: Vec<u64> = entry.parts.iter().map(|part| part.len() as u64).collect();
        let header = Header {
            magic: MAGIC,
            checksum: 0,
            parts: lens.len() as u32,
            chunks: chunks.len() as u32,
            id,
            stamp,
            time,
            nanoseconds: cost.as_nanos() as u64,
        };
        let mut prefix = [bytes_of(&header), cast_slice(&lens), cast_slice(&chunks)].concat();
        let sum = checksum(&prefix[8..]);
        prefix[4..8].copy_from_slice(bytes_of(&sum));
        Self { prefix, bodies }
    }

    pub fn len(&self) -> u64 {
        (self.prefix.len() + self.bodies.iter().map(|body| body.len()).sum::<usize>()) as u64
    }

    /// No other thread may be writing to `file`.
    pub fn write(&self, mut file: &File, offset: u64) -> io::Result<()> {
        let bodies =
            self.bodies.iter().filter(|body| !body.is_empty()).map(|body| IoSlice::new(body));
        let mut slices: Vec<_> =
            std::iter::once(IoSlice::new(&self.prefix)).chain(bodies).collect();
        let mut left = &mut slices[..];
        file.seek(SeekFrom::Start(offset))?;
        while !left.is_empty() {
            match file.write_vectored(left) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut left, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A record whose header has been checked.
pub struct Record {
    file: Arc<File>,
    offset: u64,
    /// Its first bytes.
    prefix: Vec<u8>,
    pub creation: Creation,
    /// Each part's length and its first chunk.
    pub parts: Vec<(usize, usize)>,
    chunks: Vec<Chunk>,
    /// Where each chunk starts in the record, and then where the last ends.
    starts: Vec<usize>,
}

impl Record {
    pub fn open(file: Arc<File>, offset: u64, len: u64, key: Key) -> Result<Self, Damaged> {
        let read = |len: u64| {
            let mut bytes = vec![0; len as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|_| Damaged)
        };
        let mut prefix = read(len.min(FIRST_READ))?;
        let header: Header = pod_read_unaligned(prefix.get(..size_of::<Header>()).ok_or(Damaged)?);
        let table = size_of::<Header>() + size_of::<u64>() * header.parts as usize;
        let end = table + size_of::<Chunk>() * header.chunks as usize;
        if (header.magic, header.id, header.stamp) != (MAGIC, key.id, key.stamp) || end as u64 > len
        {
            return Err(Damaged);
        }
        if end > prefix.len() {
            prefix = read(len.min(end as u64 + FIRST_READ))?;
        }
        if checksum(&prefix[8..end]) != header.checksum {
            return Err(Damaged);
        }
        let lens: Vec<u64> = pod_collect_to_vec(&prefix[size_of::<Header>()..table]);
        let chunks: Vec<Chunk> = pod_collect_to_vec(&prefix[table..end]);
        let mut parts = Vec::new();
        let mut count = 0usize;
        for len in lens {
            parts.push((len as usize, count));
            count = count.saturating_add((len as usize).div_ceil(CHUNK));
        }
        let ends = chunks.iter().scan(end, |end, chunk| {
            *end += usize::from(chunk.stored);
            Some(*end)
        });
        let starts = std::iter::once(end).chain(ends).collect();
        let creation =
            Creation { time: header.time, cost: Duration::from_nanos(header.nanoseconds) };
        (count == chunks.len())
            .then_some(Self { file, offset, prefix, creation, parts, chunks, starts })
            .ok_or(Damaged)
    }

    /// The smallest range of whole chunks of `part` that covers `range`.
    pub fn widened(&self, part: usize, range: &Range<usize>) -> Range<usize> {
        range.start / CHUNK * CHUNK..range.end.next_multiple_of(CHUNK).min(self.parts[part].0)
    }

    /// Reads `part` from offset `start` until `into` is full.
    pub fn read(&self, part: usize, start: usize, into: &mut [u8]) -> Result<(), Damaged> {
        let range = start..start + into.len();
        let wide = self.widened(part, &range);
        if wide != range {
            let mut whole = vec![0; wide.len()];
            self.read(part, wide.start, &mut whole)?;
            into.copy_from_slice(&whole[start - wide.start..][..into.len()]);
            return Ok(());
        }
        let first = self.parts[part].1 + start / CHUNK;
        let chunks = &self.chunks[first..][..into.len().div_ceil(CHUNK)];
        let stored = self.starts[first]..self.starts[first + chunks.len()];
        if stored.len() == into.len() {
            self.read_stored(stored, into)?;
            let is_intact = |(plain, chunk): (&[u8], &Chunk)| checksum(plain) == chunk.checksum;
            return into.chunks(CHUNK).zip(chunks).all(is_intact).then_some(()).ok_or(Damaged);
        }
        let mut compressed = vec![0; stored.len()];
        self.read_stored(stored, &mut compressed)?;
        let mut rest = &compressed[..];
        for (plain, chunk) in into.chunks_mut(CHUNK).zip(chunks) {
            let bytes = rest.split_off(..usize::from(chunk.stored));
            let bytes = bytes.filter(|bytes| checksum(bytes) == chunk.checksum).ok_or(Damaged)?;
            Codec::from_number(chunk.codec)
                .and_then(|codec| codec.decompress(bytes, plain))
                .ok_or(Damaged)?;
        }
        Ok(())
    }

    fn read_stored(&self, range: Range<usize>, into: &mut [u8]) -> Result<(), Damaged> {
        match self.prefix.get(range.clone()) {
            Some(known) => into.copy_from_slice(known),
            None => self
                .file
                .read_exact_at(into, self.offset + range.start as u64)
                .map_err(|_| Damaged)?,
        }
        Ok(())
    }
}
