//! The headers of WAV, RIFX, RF64 and Wave64 files. Symphonia reads only WAV, and rejects many WAV
//! files that are in use.

use std::ops::Range;

use feedline_core::Fault;

use super::adpcm::Adpcm;
use super::input::{Input, big_endian, damaged, little_endian, truncated};
use super::mp3;
use super::pcm::{Encoding, Pcm};
use super::stream::{Stream, unsupported};

const MPEG_TAGS: [u64; 2] = [0x50, 0x55];
const EXTENSIBLE: u64 = 0xfffe;
/// The length of a `fmt ` chunk up to the end of the extensible format's tag.
const FORMAT_LEN: usize = 28;

#[derive(Clone, Copy)]
struct Dialect {
    is_big_endian: bool,
    is_wave64: bool,
}

struct Chunk {
    name: [u8; 4],
    start: u64,
    len: u64,
}

impl Dialect {
    fn number(self, bytes: &[u8]) -> u64 {
        if self.is_big_endian { big_endian(bytes) } else { little_endian(bytes) }
    }

    fn chunk(self, input: &mut Input, at: u64) -> Result<Chunk, Fault> {
        let name = input.array(at)?;
        Ok(if self.is_wave64 {
            let len = little_endian(input.read_exact(at + 16, 8)?).saturating_sub(24);
            Chunk { name, start: at + 24, len }
        } else {
            Chunk { name, start: at + 8, len: self.number(input.read_exact(at + 4, 4)?) }
        })
    }

    fn has_chunk(self, input: &mut Input, at: u64) -> bool {
        self.chunk(input, at).is_ok_and(|chunk| {
            let is_name =
                chunk.name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b' ');
            is_name && chunk.len <= input.size - chunk.start
        })
    }

    /// Where the chunk after `chunk` starts.
    fn after(self, input: &mut Input, chunk: &Chunk) -> u64 {
        let len = chunk.len.min(input.size);
        let padded = chunk.start + len.next_multiple_of(if self.is_wave64 { 8 } else { 2 });
        let unpadded = chunk.start + len;
        // Some programs leave out the padding.
        let lacks_padding =
            padded != unpadded && !self.has_chunk(input, padded) && self.has_chunk(input, unpadded);
        if lacks_padding { unpadded } else { padded }
    }

    /// The byte range of the samples. A program that writes to a pipe cannot know their size, so it
    /// states 0 or roughly the maximum of a signed or unsigned integer.
    fn samples(self, input: &mut Input, data: &Chunk) -> Result<Range<u64>, Fault> {
        let available = input.size - data.start;
        let is_near = |limit: u64| data.len.abs_diff(limit) <= 1 << 17;
        let is_streamed = match data.len {
            0 => !self.has_chunk(input, data.start),
            0xffff_fffe | 0xffff_ffff => true,
            len if len <= available => false,
            len if is_near(1 << 31) || is_near(1 << 32) || len >= 1 << 62 => true,
            _ => return Err(truncated()),
        };
        Ok(data.start..data.start + if is_streamed { available } else { data.len })
    }
}

pub fn open(input: &mut Input, start: u64) -> Result<Box<dyn Stream>, Fault> {
    let magic = input.array(start)?;
    let dialect = Dialect { is_big_endian: &magic == b"RIFX", is_wave64: &magic == b"riff" };
    let mut at = start + if dialect.is_wave64 { 40 } else { 12 };
    let mut format = None;
    let mut data = None;
    let mut long_len = None;
    loop {
        let mut chunk = dialect.chunk(input, at)?;
        match &chunk.name {
            b"ds64" => long_len = Some(little_endian(input.read_exact(chunk.start + 8, 8)?)),
            b"fmt " => {
                let mut fields = [0; FORMAT_LEN];
                let len = chunk.len.min(FORMAT_LEN as u64) as usize;
                fields[..len].copy_from_slice(input.read_exact(chunk.start, len)?);
                format = Some(fields);
            }
            b"data" => {
                chunk.len = long_len.filter(|_| chunk.len == 0xffff_ffff).unwrap_or(chunk.len);
                data = Some(dialect.samples(input, &chunk)?);
            }
            [0, 0, 0, 0] if chunk.len == 0 => return Err(damaged("a chunk has no name")),
            _ => {}
        }
        if let (Some(format), Some(data)) = (&format, &data) {
            return stream(input, dialect, format, data.clone());
        }
        at = dialect.after(input, &chunk);
    }
}

fn stream(
    input: &mut Input,
    dialect: Dialect,
    format: &[u8; FORMAT_LEN],
    data: Range<u64>,
) -> Result<Box<dyn Stream>, Fault> {
    let number = |field: Range<usize>| dialect.number(&format[field]);
    let tag = if number(0..2) == EXTENSIBLE { number(24..28) } else { number(0..2) };
    if MPEG_TAGS.contains(&tag) {
        return mp3::open(input, data);
    }
    let channels = number(2..4) as usize;
    let block_len = number(12..14) as usize;
    let bits = number(14..16);
    let encoding = match (tag, bits) {
        (1, 1..=8) => Encoding::U8,
        (1, 9..=16) => Encoding::I16,
        // ALSA and Cool Edit mean different things by this header.
        (1, 24) if block_len == 4 * channels => {
            return Err(unsupported("WAV with 24 bits in 4 bytes"));
        }
        (1, 17..=24) => Encoding::I24,
        (1, 25..=32) => Encoding::I32,
        (3, 32) => Encoding::F32,
        (3, 64) => Encoding::F64,
        (6, _) => Encoding::ALaw,
        (7, _) => Encoding::MuLaw,
        (2, 4) => Encoding::Adpcm(Adpcm::Microsoft, block_len),
        (0x11, 4) => Encoding::Adpcm(Adpcm::Ima, block_len),
        _ => return Err(unsupported(format_args!("WAV with {}", codec_name(tag, bits)))),
    };
    let sample_rate = number(4..8) as u32;
    Pcm { encoding, is_big_endian: dialect.is_big_endian, channels, sample_rate, data }.checked()
}

fn codec_name(tag: u64, bits: u64) -> String {
    match tag {
        1 | 3 => format!("{bits}-bit samples"),
        2 | 0x11 => format!("{bits}-bit ADPCM"),
        0x20 => "Yamaha ADPCM".into(),
        0x31 => "GSM 6.10".into(),
        0x38 => "NMS ADPCM".into(),
        0x40 => "G.721 ADPCM".into(),
        0x45 | 0x64 => "G.726 ADPCM".into(),
        0x65 | 0x28f => "G.722".into(),
        0xff | 0x1610 => "AAC".into(),
        0x160..=0x163 => "WMA".into(),
        0x2000 => "AC-3".into(),
        _ => format!("the codec {tag:#06x}"),
    }
}
