//! PCM and ADPCM: samples in fixed-size blocks, which allow random access.

use std::ops::Range;

use feedline_core::Fault;

use super::adpcm::Adpcm;
use super::input::{Input, damaged};
use super::stream::{Output, Stream};

const MAX_READ: usize = 1 << 20;
/// Blocks converted at a time, so that they are still in the CPU cache when mixed down.
const CONVERTED_BLOCKS: usize = 2048;

#[derive(Clone, Copy)]
pub enum Encoding {
    U8,
    I8,
    I16,
    I24,
    I32,
    F32,
    F64,
    ALaw,
    MuLaw,
    /// With the block size in bytes.
    Adpcm(Adpcm, usize),
}

pub struct Pcm {
    pub encoding: Encoding,
    pub is_big_endian: bool,
    pub channels: usize,
    pub sample_rate: u32,
    /// Where the blocks lie in the file.
    pub data: Range<u64>,
}

impl Encoding {
    /// The size of a block in bytes, and in samples per channel.
    pub fn block(self, channels: usize) -> (usize, usize) {
        match self {
            Self::U8 | Self::I8 | Self::ALaw | Self::MuLaw => (channels, 1),
            Self::I16 => (2 * channels, 1),
            Self::I24 => (3 * channels, 1),
            Self::I32 | Self::F32 => (4 * channels, 1),
            Self::F64 => (8 * channels, 1),
            Self::Adpcm(codec, bytes) => (bytes, codec.samples(bytes, channels)),
        }
    }
}

/// G.711's expansions, to 16 bits.
fn a_law(byte: u8) -> i16 {
    let code = i16::from(byte ^ 0x55);
    let mantissa = (code & 15) << 4 | 8;
    let magnitude = match code >> 4 & 7 {
        0 => mantissa,
        exponent => (mantissa + 256) << (exponent - 1),
    };
    if code & 0x80 == 0 { -magnitude } else { magnitude }
}

fn mu_law(byte: u8) -> i16 {
    let code = i16::from(!byte);
    let magnitude = ((((code & 15) << 3) + 132) << (code >> 4 & 7)) - 132;
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn from_i16(sample: i16) -> f32 {
    f32::from(sample) / 32768.0
}

fn from_i32(sample: i32) -> f32 {
    sample as f32 / 2_147_483_648.0
}

impl Pcm {
    pub fn checked(self) -> Result<Box<dyn Stream>, Fault> {
        if self.channels == 0 || self.encoding.block(self.channels).1 == 0 {
            return Err(damaged("its header states no channels, or blocks that hold no samples"));
        }
        Ok(Box::new(self))
    }

    fn blocks(&self) -> u64 {
        let size = self.data.end - self.data.start;
        let block_len = self.encoding.block(self.channels).0 as u64;
        match self.encoding {
            // libsndfile counts an incomplete last block only for this codec.
            Encoding::Adpcm(Adpcm::Ima, _) => size.div_ceil(block_len),
            _ => size / block_len,
        }
    }

    /// Appends each sample of `N` bytes, which `convert` gets in little-endian order.
    fn each<const N: usize>(
        &self,
        bytes: &[u8],
        to: &mut Vec<f32>,
        convert: impl Fn([u8; N]) -> f32,
    ) {
        let samples = bytes.as_chunks::<N>().0.iter().copied();
        if self.is_big_endian {
            to.extend(samples.map(|sample| convert(std::array::from_fn(|at| sample[N - 1 - at]))));
        } else {
            to.extend(samples.map(convert));
        }
    }

    fn convert(&self, bytes: &[u8], to: &mut Vec<f32>) {
        match self.encoding {
            Encoding::U8 => self.each(bytes, to, |[sample]| (f32::from(sample) - 128.0) / 128.0),
            Encoding::I8 => {
                self.each(bytes, to, |[sample]| f32::from(sample.cast_signed()) / 128.0)
            }
            Encoding::I16 => self.each(bytes, to, |sample| from_i16(i16::from_le_bytes(sample))),
            Encoding::I24 => {
                self.each(bytes, to, |[a, b, c]| from_i32(i32::from_le_bytes([0, a, b, c])));
            }
            Encoding::I32 => self.each(bytes, to, |sample| from_i32(i32::from_le_bytes(sample))),
            Encoding::F32 => self.each(bytes, to, f32::from_le_bytes),
            Encoding::F64 => self.each(bytes, to, |sample| f64::from_le_bytes(sample) as f32),
            Encoding::ALaw => self.each(bytes, to, |[sample]| from_i16(a_law(sample))),
            Encoding::MuLaw => self.each(bytes, to, |[sample]| from_i16(mu_law(sample))),
            Encoding::Adpcm(..) => unreachable!("its blocks are decoded whole"),
        }
    }
}

impl Stream for Pcm {
    fn sample_rate(&self) -> u32 {
        self.sample_rate
    }

    fn length(&mut self, _: &mut Input, _: u64) -> Result<u64, Fault> {
        Ok(self.blocks() * self.encoding.block(self.channels).1 as u64)
    }

    fn decode(&mut self, input: &mut Input, output: &mut Output) -> Result<(), Fault> {
        let channels = self.channels;
        let (block_len, samples) = self.encoding.block(channels);
        let first = output.range.start / samples as u64;
        let end = output.range.end.div_ceil(samples as u64).min(self.blocks());
        let per_read = MAX_READ.div_ceil(block_len);
        for block in (first..end).step_by(per_read) {
            let at = self.data.start + block * block_len as u64;
            let len = (end - block).min(per_read as u64) * block_len as u64;
            let bytes = input.read_exact(at, len.min(self.data.end - at) as usize)?;
            let Encoding::Adpcm(codec, _) = self.encoding else {
                let parts = bytes.chunks(CONVERTED_BLOCKS * block_len);
                for (start, part) in (block..).step_by(CONVERTED_BLOCKS).zip(parts) {
                    output.push(start, part.len() / block_len, channels, |_, to| {
                        self.convert(part, to)
                    })?;
                }
                continue;
            };
            let mut decoded = vec![0; samples * channels];
            for (number, bytes) in (block..).zip(bytes.chunks(block_len)) {
                codec.decode(bytes, channels, &mut decoded)?;
                output.push(number * samples as u64, samples, channels, |kept, to| {
                    let kept = &decoded[kept.start * channels..kept.end * channels];
                    to.extend(kept.iter().copied().map(from_i16));
                })?;
            }
        }
        Ok(())
    }
}
