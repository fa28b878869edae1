//! A FLAC demuxer; Symphonia decodes the frames. Symphonia's own demuxer silently drops damaged
//! frames, loses the last frame before a tag, and needs many reads to seek.

use feedline_core::Fault;
use symphonia::core::checksum::{Crc8Ccitt, Crc16Ansi};
use symphonia::core::codecs::audio::well_known::CODEC_ID_FLAC;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::io::Monitor;
use symphonia::core::packet::PacketRef;
use symphonia::default::codecs::FlacDecoder;

use super::input::{Input, big_endian, damaged, truncated};
use super::stream::{Output, Stream, codec_fault, unsupported};

const STREAM_INFO_LEN: usize = 34;
const MAX_HEADER_LEN: usize = 16;
const SCAN_STEP: usize = 128;
/// Seeking stops within this many frames of the target: skipping them is cheaper than a read.
const NEAR_FRAMES: u64 = 4;
/// Lookup tables for the codes in a frame header. 0 means "as in STREAMINFO".
const RATES: [u32; 12] =
    [0, 88_200, 176_400, 192_000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000];
const BITS: [u8; 8] = [0, 8, 12, u8::MAX, 16, 20, 24, 32];

#[derive(Clone, Copy, Default)]
struct Frame {
    /// The byte offset in the file.
    at: u64,
    /// The range of samples, as numbered by the stream.
    start: u64,
    end: u64,
    has_side_channel: bool,
}

struct Flac {
    stream_info: [u8; STREAM_INFO_LEN],
    sample_rate: u32,
    channels: u8,
    bits: u8,
    max_block: u64,
    /// Samples per frame, in a stream that numbers frames instead of samples.
    block: u64,
    /// Enough bytes for any frame and the header of the next.
    window: usize,
    first: Frame,
    /// The end of the last frame in samples, once it is known.
    end: Option<u64>,
}

pub fn open(input: &mut Input, start: u64) -> Result<Box<dyn Stream>, Fault> {
    let mut stream_info: [u8; STREAM_INFO_LEN] = input.array(start + 8)?;
    let mut at = start + 4;
    loop {
        let header: [u8; 4] = input.array(at)?;
        at += 4 + big_endian(&header[1..]);
        if header[0] & 0x80 != 0 {
            break;
        }
    }
    let max_block = big_endian(&stream_info[2..4]).max(16);
    let max_frame_len = big_endian(&stream_info[7..10]);
    let packed = big_endian(&stream_info[10..18]);
    let channels = (packed >> 41 & 7) as u8 + 1;
    let bits = (packed >> 36 & 31) as u8 + 1;
    let uncompressed_len = max_block * u64::from(channels) * u64::from(bits + 1) / 8 + 64;
    // The decoder needs only the maximum block size, and would reject a very short file's sizes.
    stream_info[..10].fill(0);
    stream_info[1] = 16;
    stream_info[2..4].copy_from_slice(&(max_block as u16).to_be_bytes());
    let mut flac = Flac {
        stream_info,
        sample_rate: (packed >> 44) as u32,
        channels,
        bits,
        max_block,
        block: 1,
        window: max_frame_len.max(2 * uncompressed_len) as usize + MAX_HEADER_LEN,
        first: Frame::default(),
        end: None,
    };
    let total = packed & ((1 << 36) - 1);
    if at == input.size && total == 0 {
        return Err(Fault::bad_data("the audio file is empty"));
    }
    let head = input.read(at, flac.window)?;
    let numbered = flac.headers(head, at).next().ok_or_else(truncated)?;
    flac.block = numbered.end - numbered.start;
    flac.first = flac.header(&head[(numbered.at - at) as usize..], numbered.at).unwrap_or(numbered);
    if flac.first.start > 0 && flac.first.at > at {
        return Err(damaged("its first frame is invalid"));
    }
    // A stream that was copied from the middle of another still states the original's total.
    flac.end = Some(total).filter(|&total| total > 0 && flac.first.start == 0);
    Ok(Box::new(flac))
}

fn has_checksum(frame: &[u8]) -> bool {
    let mut crc = Crc16Ansi::new(0);
    crc.process_buf_bytes(frame);
    crc.crc() == 0
}

impl Flac {
    /// Parses the frame header at the start of `bytes`, if it is consistent with the stream.
    fn header(&self, bytes: &[u8], at: u64) -> Option<Frame> {
        let (&[0xff, sync @ (0xf8 | 0xf9), sizes, layout, lead], mut rest) =
            bytes.split_first_chunk()?
        else {
            return None;
        };
        // The number is coded as in UTF-8.
        let ones = Some(lead.leading_ones()).filter(|ones| ![1, 8].contains(ones))?;
        let tail = rest.split_off(..ones.saturating_sub(1) as usize)?;
        let number = tail.iter().try_fold(u64::from(lead & 0x7f >> ones), |number, &byte| {
            (byte >> 6 == 2).then_some(number << 6 | u64::from(byte & 0x3f))
        })?;
        let mut take = |len: usize| rest.split_off(..len).map(big_endian);
        let len = match sizes >> 4 {
            0 => return None,
            1 => 192,
            code @ 2..=5 => 144 << code,
            code @ (6 | 7) => take(usize::from(code - 5))? + 1,
            code => 1 << code,
        };
        let rate = match sizes & 15 {
            12 => take(1)? as u32 * 1000,
            13 => take(2)? as u32,
            14 => take(2)? as u32 * 10,
            code => *RATES.get(usize::from(code))?,
        };
        take(1)?;
        let mut crc = Crc8Ccitt::new(0);
        crc.process_buf_bytes(&bytes[..bytes.len() - rest.len()]);
        let has_side_channel = (8..=10).contains(&(layout >> 4));
        let channels = if has_side_channel { 2 } else { (layout >> 4) + 1 };
        let is_intact = crc.crc() == 0 && layout & 1 == 0 && len <= self.max_block;
        let bits = BITS[usize::from(layout >> 1 & 7)];
        let has_format = [0, self.sample_rate].contains(&rate) && [0, self.bits].contains(&bits);
        let fits = is_intact && channels == self.channels && has_format;
        let start = if sync == 0xf8 { number * self.block } else { number };
        fits.then_some(Frame { at, start, end: start + len, has_side_channel })
    }

    /// Everything that parses as a frame header in `bytes`, which start at the file offset `at`.
    fn headers(&self, bytes: &[u8], at: u64) -> impl Iterator<Item = Frame> {
        // Without a branch for each byte, this vectorises.
        let has_sync = move |&start: &usize| {
            let pairs = bytes[start..].iter().zip(&bytes[start + 1..]).take(SCAN_STEP);
            pairs
                .fold(false, |any, (&first, &second)| any | (first == 0xff) & (second >> 1 == 0x7c))
        };
        let steps = (0..bytes.len()).step_by(SCAN_STEP).filter(has_sync);
        let offsets = steps.flat_map(|start| start..bytes.len().min(start + SCAN_STEP));
        offsets.filter_map(move |offset| self.header(&bytes[offset..], at + offset as u64))
    }

    /// The frame after `frame`, if `frame` passes its checksum. `bytes` start with `frame`.
    fn next(&self, frame: Frame, bytes: &[u8]) -> Option<Frame> {
        self.headers(bytes, frame.at).find(|next| {
            next.start == frame.end && has_checksum(&bytes[..(next.at - frame.at) as usize])
        })
    }

    /// The length of the final frame, which `bytes` start with. A tag may follow it, so the
    /// checksum may also match by chance past its end. The decoder ignores such extra bytes.
    fn last_frame_len(bytes: &[u8]) -> Result<usize, Fault> {
        if has_checksum(bytes) && !bytes.windows(4).any(|window| window == b"fLaC") {
            return Ok(bytes.len());
        }
        let mut crc = Crc16Ansi::new(0);
        let mut found = None;
        for (len, &byte) in (1..).zip(bytes) {
            crc.process_byte(byte);
            if crc.crc() == 0 && bytes[len..].starts_with(b"fLaC") {
                return Err(unsupported("a concatenation of FLAC files"));
            }
            found = if crc.crc() == 0 { Some(len) } else { found };
        }
        found.ok_or_else(Self::broken)
    }

    fn broken() -> Fault {
        Fault::bad_data("the audio file is truncated or damaged: a frame fails its checksum")
    }

    /// The end of the stream in samples: from STREAMINFO, or else from the last frame's header.
    fn end(&mut self, input: &mut Input) -> Result<u64, Fault> {
        let mut until = input.size;
        while self.end.is_none() && until > self.first.at {
            let at = until.saturating_sub(self.window as u64).max(self.first.at);
            let bytes = input.read(at, (until - at) as usize + MAX_HEADER_LEN)?;
            self.end = self.headers(bytes, at).map(|frame| frame.end).max();
            until = at;
        }
        self.end.ok_or_else(truncated)
    }

    /// Finds a frame shortly before the sample `target`. Interpolation search needs about as few
    /// reads as a seek table would.
    fn seek(&mut self, input: &mut Input, target: u64) -> Result<Frame, Fault> {
        let near = NEAR_FRAMES * self.max_block;
        let mut low = self.first;
        let mut high = Frame { at: input.size, start: self.end(input)?, ..low };
        let mut bisects = false;
        while target - low.start > near && high.at - low.at > self.window as u64 {
            let span = high.at - low.at;
            let fraction = (target - low.start - near / 2) as f64
                / high.start.saturating_sub(low.start) as f64;
            let step = (span as f64 * if bisects { 0.5 } else { fraction }) as u64;
            let at = low.at + step.clamp(1, span - 1);
            let bytes = input.read(at, 2 * self.window)?;
            let is_intact =
                |frame: &Frame| self.next(*frame, &bytes[(frame.at - at) as usize..]).is_some();
            let distance = (target - low.start).min(high.start.saturating_sub(target));
            let found = self.headers(bytes, at).find(is_intact);
            match found.filter(|frame| frame.at < high.at && frame.start > low.start) {
                Some(frame) if frame.start <= target => low = frame,
                frame => high = Frame { at, ..frame.unwrap_or(high) },
            }
            // Interpolation converges slowly where silence and sound alternate, so bisect too.
            let left = (target - low.start).min(high.start.saturating_sub(target));
            bisects = !bisects && left > near.max(distance / 2);
        }
        Ok(low)
    }
}

impl Stream for Flac {
    fn sample_rate(&self) -> u32 {
        self.sample_rate
    }

    fn length(&mut self, input: &mut Input, _: u64) -> Result<u64, Fault> {
        Ok(self.end(input)?.saturating_sub(self.first.start))
    }

    fn decode(&mut self, input: &mut Input, output: &mut Output) -> Result<(), Fault> {
        let mut params = AudioCodecParameters::new();
        params.for_codec(CODEC_ID_FLAC).with_extra_data(self.stream_info.into());
        let mut decoder =
            FlacDecoder::try_new(&params, &Default::default()).map_err(codec_fault)?;
        let origin = self.first.start;
        let mut frame = self.seek(input, origin + output.range.start)?;
        loop {
            let bytes = input.read(frame.at, self.window)?;
            let next = self.next(frame, bytes);
            let len = match next {
                Some(next) => (next.at - frame.at) as usize,
                None => Self::last_frame_len(bytes)?,
            };
            if frame.end - origin > output.range.start {
                if self.bits == 32 && frame.has_side_channel {
                    return Err(unsupported("32-bit FLAC with joint stereo"));
                }
                let packet =
                    PacketRef::new(0, Default::default(), Default::default(), &bytes[..len]);
                let decoded = decoder.decode_ref(&packet).map_err(|_| Self::broken())?;
                output.push_decoded(frame.start - origin, &decoded, 0..decoded.frames())?;
            }
            match next {
                _ if frame.end - origin >= output.range.end => return Ok(()),
                Some(next) => frame = next,
                None if frame.end < self.end(input)? => {
                    if frame.at + len as u64 != input.size {
                        return Err(Self::broken());
                    }
                    return Err(Fault::bad_data(format!(
                        "the audio file is truncated: its header states {} samples, and it has {}; \
                         if that was meant, as with ffmpeg -c copy, encode it again",
                        self.end(input)?,
                        frame.end
                    )));
                }
                None => return Ok(()),
            }
        }
    }
}
