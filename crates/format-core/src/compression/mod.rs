//! Compression and text encodings, which make a file readable only from its start.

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

/// Up to this, data may unpack to any multiple of its size.
pub const ANY_EXPANSION_UP_TO: u64 = 256 << 20;
const BUFFER: usize = 128 << 10;
const ENDINGS: [&str; 6] = [".gz", ".gzip", ".bgz", ".zst", ".zstd", ".zz"];
/// The window of `zstd --long=31`, which is the largest. Its pages are only touched as they fill.
const MAX_WINDOW_LOG: u32 = 31;
/// The largest window that zstd uses unless it is told to.
const USUAL_WINDOW_LOG: u32 = 27;

pub type Stream = Box<dyn BufRead + Send>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
    /// Only TFRecord uses it, and it has no sure mark.
    Zlib,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamCodec {
    pub compression: Compression,
    /// The text's encoding, unless it is UTF-8.
    pub encoding: Option<String>,
}

/// How many times its own size a file may unpack to.
#[derive(Clone, Copy, Debug)]
pub struct Expansion(pub u64);

impl Expansion {
    pub const DEFAULT: Self = Self(500);
    /// For blocks that are limited in size by other means.
    pub const ANY: Self = Self(u64::MAX);

    pub fn check(self, packed: u64, unpacked: u64) -> Result<(), Fault> {
        if unpacked <= ANY_EXPANSION_UP_TO.max(packed.saturating_mul(self.0)) {
            return Ok(());
        }
        Err(Fault::bad_data(format!(
            "{} unpack to over {}, and to more than the limit of {} times their size, as a \
             decompression bomb does; if that is right, raise max_expansion",
            format_bytes(packed),
            format_bytes(ANY_EXPANSION_UP_TO),
            self.0
        )))
    }
}

/// `name` in lower case, without the ending of a compression.
pub fn unpacked_name(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name).to_owned()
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

    /// `packed`, which has `size` bytes, unpacked.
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
        Ok(Box::new(BufReader::with_capacity(
            BUFFER,
            Bounded { inner, packed: size, unpacked: 0, limit },
        )))
    }
}

impl StreamCodec {
    /// Whether any byte can be read without those before it.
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
        let Some(encoding) =
            self.encoding.as_ref().and_then(|name| Encoding::for_label(name.as_bytes()))
        else {
            return Ok(stream);
        };
        Ok(Box::new(Decoded::new(stream, encoding.new_decoder_with_bom_removal())))
    }
}

/// Whether a file that starts with `head` is zstd that may take gigabytes to unpack.
pub fn has_long_window(head: &[u8]) -> bool {
    const SINGLE_SEGMENT: u8 = 0x20;
    let &[0x28, 0xb5, 0x2f, 0xfd, flags, window, ..] = head else { return false };
    if flags & SINGLE_SEGMENT == 0 {
        return 10 + u32::from(window >> 3) > USUAL_WINDOW_LOG;
    }
    let size = zstd::zstd_safe::get_frame_content_size(head).ok().flatten();
    size.is_some_and(|size| size > 1 << USUAL_WINDOW_LOG)
}

/// Words the errors of zstd that are no sign of damage. It gives them only as text.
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

/// Up to `len` bytes. Memory grows with what really comes, not with what is claimed.
pub fn take(stream: &mut dyn Read, len: u64) -> Result<Vec<u8>, Fault> {
    let mut bytes = room_for(len.min(16 << 20) as usize)?;
    stream.take(len).read_to_end(&mut bytes).map_err(stream_fault)?;
    Ok(bytes)
}

/// The next `len` bytes after `skip`.
pub fn take_exact(stream: &mut dyn Read, skip: u64, len: u64) -> Result<Vec<u8>, Fault> {
    io::copy(&mut stream.take(skip), &mut io::sink()).map_err(stream_fault)?;
    let bytes = take(stream, len)?;
    if (bytes.len() as u64) < len { Err(Fault::bad_data("it is cut short")) } else { Ok(bytes) }
}
