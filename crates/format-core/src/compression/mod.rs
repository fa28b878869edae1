//! Compression and text encodings. A file that has either can only be read sequentially.

mod decode;
mod gzip;

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use encoding_rs::Encoding;
use feedline_core::units::format_bytes;
use feedline_core::{Fault, Progress};
use feedline_store::file::{carry, room_for, stream_fault};
use feedline_store::{Object, Reader};
use flate2::bufread::ZlibDecoder;
use serde::{Deserialize, Serialize};

pub use self::decode::{Decoded, wrong_encoding};

/// Up to this size, decompressed data may have any expansion ratio.
pub const UNCHECKED_EXPANSION_BYTES: u64 = 256 << 20;
const BUFFER: usize = 128 << 10;
const SUFFIXES: [&str; 6] = [".gz", ".gzip", ".bgz", ".zst", ".zstd", ".zz"];
/// The window of `zstd --long=31`, which is the largest. Its pages are only touched as they fill.
const MAX_WINDOW_LOG: u32 = 31;
/// The largest window that zstd uses by default.
const DEFAULT_WINDOW_LOG: u32 = 27;

pub type Stream = Box<dyn BufRead + Send>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
    /// Only TFRecord uses it. It has no reliable magic bytes.
    Zlib,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamCodec {
    pub compression: Compression,
    /// The text's encoding, unless it is UTF-8.
    pub encoding: Option<String>,
}

/// The maximum ratio of a file's decompressed size to its stored size.
#[derive(Clone, Copy, Debug)]
pub struct Expansion(pub u64);

impl Expansion {
    pub const DEFAULT: Self = Self(500);
    /// For blocks that are limited in size by other means.
    pub const ANY: Self = Self(u64::MAX);

    pub fn check(self, packed: u64, unpacked: u64) -> Result<(), Fault> {
        if unpacked <= UNCHECKED_EXPANSION_BYTES.max(packed.saturating_mul(self.0)) {
            return Ok(());
        }
        Err(Fault::bad_data(format!(
            "{} unpack to over {}, and to more than the limit of {} times their size, as a \
             decompression bomb does; if that is right, raise max_expansion",
            format_bytes(packed),
            format_bytes(UNCHECKED_EXPANSION_BYTES),
            self.0
        )))
    }
}

/// `name` in lower case, without a compression suffix.
pub fn unpacked_name(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    SUFFIXES.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name).to_owned()
}

impl Compression {
    /// The compression of a file that starts with `head`.
    pub fn of(head: &[u8]) -> Result<Self, Fault> {
        match head {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            _ => crate::magic::refuse_unsupported(head).map(|()| Self::None),
        }
    }

    /// Like [`Self::of`], where the file may be a TFRecord, whose length can look like magic bytes.
    pub fn of_records(head: &[u8]) -> Result<Self, Fault> {
        if crate::tfrecord_framing::is_tfrecord(head) { Ok(Self::None) } else { Self::of(head) }
    }

    /// Decompresses `packed`, whose stored size is `size`.
    pub fn undo<'a>(
        self,
        packed: impl BufRead + Send + 'a,
        size: u64,
        limit: Expansion,
    ) -> Result<Box<dyn BufRead + Send + 'a>, Fault> {
        let inner: Box<dyn Read + Send> = match self {
            Self::None => return Ok(Box::new(packed)),
            Self::Gzip => Box::new(gzip::Members::new(packed)),
            Self::Zlib => Box::new(ZlibDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed).map_err(stream_fault)?;
                decoder.window_log_max(MAX_WINDOW_LOG).map_err(stream_fault)?;
                Box::new(decoder)
            }
        };
        let bounded = Bounded { inner, packed: size, unpacked: 0, limit };
        Ok(Box::new(BufReader::with_capacity(BUFFER, bounded)))
    }
}

impl StreamCodec {
    /// Whether the file allows random access.
    pub fn is_plain(&self) -> bool {
        self.compression == Compression::None && self.encoding.is_none()
    }

    /// The object's contents, with any text in UTF-8.
    pub fn open(
        &self,
        object: &Arc<Object>,
        limit: Expansion,
        progress: &Progress,
    ) -> Result<Stream, Fault> {
        let stream = self.compression.undo(Reader::whole(object, progress), object.size, limit)?;
        let label = self.encoding.as_deref().map(str::as_bytes);
        let Some(encoding) = label.and_then(Encoding::for_label) else { return Ok(stream) };
        Ok(Box::new(Decoded::new(stream, encoding.new_decoder_with_bom_removal())))
    }
}

/// Whether `head` starts a zstd file that may need gigabytes of memory to decompress.
pub fn has_long_window(head: &[u8]) -> bool {
    const SINGLE_SEGMENT: u8 = 0x20;
    let &[0x28, 0xb5, 0x2f, 0xfd, flags, window, ..] = head else { return false };
    if flags & SINGLE_SEGMENT == 0 {
        return 10 + u32::from(window >> 3) > DEFAULT_WINDOW_LOG;
    }
    let size = zstd::zstd_safe::get_frame_content_size(head).ok().flatten();
    size.is_some_and(|size| size > 1 << DEFAULT_WINDOW_LOG)
}

/// Explains the zstd errors that do not mean corruption. The zstd crate exposes only their text.
fn explain(error: io::Error) -> io::Error {
    carry(match &*error.to_string() {
        "Dictionary mismatch" => Fault::bad_data(
            "it is compressed with a zstd dictionary, which is not supported; unpack it with zstd -d -D",
        ),
        "Allocation error : not enough memory" => Fault::fatal(
            "there is not enough memory for its zstd window; recompress it without --long",
        ),
        _ => return error,
    })
}

struct Bounded<'a> {
    inner: Box<dyn Read + Send + 'a>,
    packed: u64,
    unpacked: u64,
    limit: Expansion,
}

impl Read for Bounded<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(into).map_err(explain)?;
        self.unpacked += count as u64;
        self.limit.check(self.packed, self.unpacked).map(|()| count).map_err(carry)
    }
}

/// Reads at most `len` bytes. Memory grows with the data received, since `len` may be corrupt.
pub fn take(stream: &mut dyn Read, len: u64) -> Result<Vec<u8>, Fault> {
    let mut bytes = room_for(len.min(16 << 20) as usize)?;
    stream.take(len).read_to_end(&mut bytes).map_err(stream_fault)?;
    Ok(bytes)
}

/// Skips `skip` bytes, and reads exactly `len`.
pub fn take_exact(stream: &mut dyn Read, skip: u64, len: u64) -> Result<Vec<u8>, Fault> {
    io::copy(&mut stream.take(skip), &mut io::sink()).map_err(stream_fault)?;
    let bytes = take(stream, len)?;
    if (bytes.len() as u64) < len { Err(Fault::bad_data("it is truncated")) } else { Ok(bytes) }
}
