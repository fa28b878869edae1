//! One entry in a segment: a header, and its parts in chunks that each have a checksum.
//!
//! So a crop reads, checks and unpacks only the chunks that it touches.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, IoSlice, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_collect_to_vec, pod_read_unaligned};
use crc_fast::CrcAlgorithm;

use super::packing::Codec;
use crate::entry::{Draft, Key, Lost, Making};

pub const CHUNK: usize = 32 << 10;
const MARK: [u8; 4] = *b"FLR\x01";
/// The first read, which brings small entries whole.
const FIRST_READ: u64 = 8 << 10;

/// Each part's length follows it as a `u64`, and then a `Chunk` for each chunk.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    mark: [u8; 4],
    /// Of all that follows it, up to the first chunk's bytes.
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
    front: Vec<u8>,
    bodies: Vec<Cow<'a, [u8]>>,
}

impl<'a> Encoded<'a> {
    /// `codecs` has one for each part.
    pub fn new(draft: Draft<'a>, codecs: &[Codec]) -> Self {
        let (mut chunks, mut bodies) = (Vec::new(), Vec::new());
        for (&part, &codec) in draft.parts.iter().zip(codecs) {
            let mut packed = Vec::new();
            for plain in part.chunks(CHUNK) {
                let smaller = codec.pack(plain);
                let (codec, stored) =
                    smaller.as_ref().map_or((Codec::None, plain), |bytes| (codec, bytes));
                chunks.push(Chunk {
                    codec: codec as u16,
                    stored: stored.len() as u16,
                    checksum: checksum(stored),
                });
                if codecs[bodies.len()] != Codec::None {
                    packed.extend_from_slice(stored);
                }
            }
            bodies.push(if codec == Codec::None {
                Cow::Borrowed(part)
            } else {
                Cow::Owned(packed)
            });
        }
        let Draft { key: Key { id, stamp }, making: Making { time, cost }, .. } = draft;
        let lens: Vec<u64> = draft.parts.iter().map(|part| part.len() as u64).collect();
        let header = Header {
            mark: MARK,
            checksum: 0,
            parts: lens.len() as u32,
            chunks: chunks.len() as u32,
            id,
            stamp,
            time,
            nanoseconds: cost.as_nanos() as u64,
        };
        let mut front = [bytes_of(&header), cast_slice(&lens), cast_slice(&chunks)].concat();
        let sum = checksum(&front[8..]);
        front[4..8].copy_from_slice(bytes_of(&sum));
        Self { front, bodies }
    }

    pub fn len(&self) -> u64 {
        (self.front.len() + self.bodies.iter().map(|body| body.len()).sum::<usize>()) as u64
    }

    /// No other thread may be writing to `file`.
    pub fn write(&self, mut file: &File, offset: u64) -> io::Result<()> {
        let bodies =
            self.bodies.iter().filter(|body| !body.is_empty()).map(|body| IoSlice::new(body));
        let mut slices: Vec<_> = std::iter::once(IoSlice::new(&self.front)).chain(bodies).collect();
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
    front: Vec<u8>,
    pub making: Making,
    /// Each part's length and its first chunk.
    pub parts: Vec<(usize, usize)>,
    chunks: Vec<Chunk>,
    /// Where each chunk starts in the record, and then where the last ends.
    starts: Vec<usize>,
}

impl Record {
    pub fn open(file: Arc<File>, offset: u64, len: u64, key: Key) -> Result<Self, Lost> {
        let read = |len: u64| {
            let mut bytes = vec![0; len as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|_| Lost)
        };
        let mut front = read(len.min(FIRST_READ))?;
        let header: Header = pod_read_unaligned(front.get(..size_of::<Header>()).ok_or(Lost)?);
        let table = size_of::<Header>() + size_of::<u64>() * header.parts as usize;
        let end = table + size_of::<Chunk>() * header.chunks as usize;
        if (header.mark, header.id, header.stamp) != (MARK, key.id, key.stamp) || end as u64 > len {
            return Err(Lost);
        }
        if end > front.len() {
            front = read(len.min(end as u64 + FIRST_READ))?;
        }
        if checksum(&front[8..end]) != header.checksum {
            return Err(Lost);
        }
        let lens: Vec<u64> = pod_collect_to_vec(&front[size_of::<Header>()..table]);
        let chunks: Vec<Chunk> = pod_collect_to_vec(&front[table..end]);
        let (mut parts, mut count) = (Vec::new(), 0usize);
        for len in lens {
            parts.push((len as usize, count));
            count = count.saturating_add((len as usize).div_ceil(CHUNK));
        }
        let ends = chunks.iter().scan(end, |end, chunk| {
            *end += usize::from(chunk.stored);
            Some(*end)
        });
        let starts = std::iter::once(end).chain(ends).collect();
        let making = Making { time: header.time, cost: Duration::from_nanos(header.nanoseconds) };
        (count == chunks.len())
            .then_some(Self { file, offset, front, making, parts, chunks, starts })
            .ok_or(Lost)
    }

    /// The smallest range of whole chunks of `part` that has `range`.
    pub fn widened(&self, part: usize, range: &Range<usize>) -> Range<usize> {
        range.start / CHUNK * CHUNK..range.end.next_multiple_of(CHUNK).min(self.parts[part].0)
    }

    /// Fills `into` from `start` of `part` on.
    pub fn read(&self, part: usize, start: usize, into: &mut [u8]) -> Result<(), Lost> {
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
            let is_sound = |(plain, chunk): (&[u8], &Chunk)| checksum(plain) == chunk.checksum;
            return into.chunks(CHUNK).zip(chunks).all(is_sound).then_some(()).ok_or(Lost);
        }
        let mut packed = vec![0; stored.len()];
        self.read_stored(stored, &mut packed)?;
        let mut rest = &packed[..];
        for (plain, chunk) in into.chunks_mut(CHUNK).zip(chunks) {
            let own = rest.split_off(..usize::from(chunk.stored));
            let own = own.filter(|own| checksum(own) == chunk.checksum).ok_or(Lost)?;
            Codec::numbered(chunk.codec).and_then(|codec| codec.unpack(own, plain)).ok_or(Lost)?;
        }
        Ok(())
    }

    fn read_stored(&self, range: Range<usize>, into: &mut [u8]) -> Result<(), Lost> {
        match self.front.get(range.clone()) {
            Some(known) => into.copy_from_slice(known),
            None => {
                self.file.read_exact_at(into, self.offset + range.start as u64).map_err(|_| Lost)?
            }
        }
        Ok(())
    }
}
