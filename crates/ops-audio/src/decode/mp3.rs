//! An MP3 demuxer; Symphonia decodes the frames. Symphonia's own demuxer stops at an estimated
//! length and mistakes cover art for frames. This one outputs the same samples as FFmpeg.

use std::ops::Range;

use feedline_core::Fault;
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::packet::PacketRef;
use symphonia::default::codecs::MpaDecoder;

use super::input::{Input, big_endian, truncated};
use super::stream::{Output, Stream, codec_fault, rate_changes, unsupported};

/// Layer III bit rates in kbit/s, for MPEG 1 and for its successors.
const BIT_RATES: [[u32; 15]; 2] = [
    [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
    [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
];
const MPEG1_SAMPLE_RATES: [u32; 3] = [44_100, 48_000, 32_000];
/// The decoder's delay in samples.
const DECODER_DELAY: u64 = 529;
/// After junk, this many consecutive frames are required to rule out a false sync.
const MIN_RUN: usize = 3;
const MAX_LEADING_JUNK: u64 = 1 << 20;
/// The bit reservoir: a frame's data may start up to this many bytes before it, not counting
/// headers and side information.
const MAX_RESERVOIR: usize = 511;
/// The number of earlier frames that affect the state of the filter bank.
const OVERLAPPING_FRAMES: usize = 2;

#[derive(Clone, Copy)]
struct Frame {
    at: u64,
    len: usize,
    /// The length of the header and side information, without the checksum.
    header_len: usize,
    sample_rate: u32,
    is_mono: bool,
}

/// The Xing, Info or VBRI header, which encoders store in a silent first frame.
#[derive(Default)]
struct Info {
    frames: u64,
    bytes: u64,
    /// The samples that the encoder added at the start and at the end.
    padding: Option<(u64, u64)>,
}

struct Mp3 {
    first: Frame,
    /// Where the stream ends in the file.
    end: u64,
    info: Info,
    /// The audio frames found so far, and the offset at which to look for the next.
    frames: Vec<Frame>,
    next: Option<u64>,
    /// The decoded samples to drop: a count at the start, and a range at the end.
    delay: u64,
    padding: Range<u64>,
}

impl Frame {
    fn parse(bytes: &[u8], at: u64) -> Option<Self> {
        let &[0xff, format, rates, mode] = bytes.first_chunk()? else { return None };
        let halvings = match format & 0xfe {
            0xfa => 0,
            0xf2 => 1,
            0xe2 => 2,
            _ => return None,
        };
        let sample_rate = MPEG1_SAMPLE_RATES.get(usize::from(rates >> 2 & 3))? >> halvings;
        let kilobits =
            BIT_RATES[halvings.min(1)].get(usize::from(rates >> 4)).filter(|rate| **rate > 0)?;
        let is_mono = mode >> 6 == 3;
        let side_len = [[32, 17], [17, 9]][halvings.min(1)][usize::from(is_mono)];
        let len = (144_000 >> halvings.min(1)) * kilobits / sample_rate + u32::from(rates >> 1 & 1);
        Some(Self { at, len: len as usize, header_len: 4 + side_len, sample_rate, is_mono })
    }

    fn end(&self) -> u64 {
        self.at + self.len as u64
    }

    fn samples(&self) -> u64 {
        if self.sample_rate >= 32_000 { 1152 } else { 576 }
    }

    fn info(&self, input: &mut Input) -> Result<Option<Info>, Fault> {
        Ok(Info::parse(input.read(self.at, self.len)?, self.header_len))
    }
}

impl Info {
    fn parse(frame: &[u8], header_len: usize) -> Option<Self> {
        if let Some([b'V', b'B', b'R', b'I', fields @ ..]) = frame.get(36..54) {
            let frames = big_endian(&fields[10..]);
            return Some(Self { frames, bytes: big_endian(&fields[6..10]), padding: None });
        }
        let mut rest = frame.get(header_len..)?;
        rest.split_off(..4).filter(|name| [b"Xing", b"Info"].iter().any(|magic| magic == name))?;
        let flags = big_endian(rest.split_off(..4)?);
        let mut field =
            |flag: u64, len: usize| rest.split_off(..if flags & flag == 0 { 0 } else { len });
        let frames = big_endian(field(1, 4)?);
        let bytes = big_endian(field(2, 4)?);
        field(4, 100);
        field(8, 4);
        let has_padding = [b"LAME", b"Lavf", b"Lavc"].iter().any(|magic| rest.starts_with(*magic));
        let padding = rest.get(21..24).filter(|_| has_padding).map(big_endian);
        Some(Self { frames, bytes, padding: padding.map(|both| (both >> 12, both & 0xfff)) })
    }
}

/// The first frame in `starts` that begins a run of valid frames. The stream ends at `end`.
fn find_run(input: &mut Input, starts: Range<u64>, end: u64) -> Result<Option<Frame>, Fault> {
    'starts: for at in starts {
        let Some(first) = Frame::parse(input.read(at, 4)?, at) else { continue };
        let mut last = first;
        for _ in 1..MIN_RUN {
            if last.end() <= end && input.skip_tags(last.end())?.min(input.size) == end {
                break;
            }
            match Frame::parse(input.read(last.end(), 4)?, last.end()) {
                Some(next) if next.sample_rate == first.sample_rate => last = next,
                _ => continue 'starts,
            }
        }
        return Ok(Some(first));
    }
    Ok(None)
}

pub fn open(input: &mut Input, data: Range<u64>) -> Result<Box<dyn Stream>, Fault> {
    let starts = data.start..data.end.min(data.start + MAX_LEADING_JUNK);
    let Some(first) = find_run(input, starts, data.end)? else {
        return Err(match *input.read(data.start, 3)? {
            [] => truncated(),
            [0xff, format, _] if format & 0xe4 == 0xe4 && format != 0xfe => unsupported("MP2"),
            [0xff, format, ..0x10] if format & 0xe6 == 0xe2 => unsupported("free-format MP3"),
            _ => Fault::bad_data("it is not a WAV, FLAC, MP3 or Ogg Vorbis file"),
        });
    };
    let mut info = first.info(input)?.unwrap_or_default();
    let next = if info.frames > 0 || info.bytes > 0 { first.end() } else { first.at };
    // In concatenated files, the first header does not describe the whole.
    if info.bytes > 0 && data.end - first.at > info.bytes + info.bytes / 16 + 4 {
        info.frames = 0;
    }
    let stated = info.frames * first.samples();
    let (delay, padding) = info
        .padding
        .map_or((0, 0), |(start, end)| (start + DECODER_DELAY, end.saturating_sub(DECODER_DELAY)));
    Ok(Box::new(Mp3 {
        first,
        end: data.end,
        info,
        frames: Vec::new(),
        next: Some(next),
        delay,
        padding: stated.saturating_sub(padding).max(delay)..stated.max(delay),
    }))
}

impl Mp3 {
    /// The output position of a decoded sample, or of the next one that is kept.
    fn position(&self, decoded: u64) -> u64 {
        let dropped = decoded.clamp(self.padding.start, self.padding.end) - self.padding.start;
        (decoded - dropped).saturating_sub(self.delay)
    }

    fn frame_position(&self, number: usize) -> u64 {
        self.position(number as u64 * self.first.samples())
    }

    /// The frame at `at`, or else the next one after any tags and junk. It may be incomplete.
    fn frame_from(&self, input: &mut Input, at: u64) -> Result<Option<Frame>, Fault> {
        let frame = Frame::parse(input.read(at, 4)?, at);
        if frame.is_some_and(|frame| frame.sample_rate == self.first.sample_rate) {
            return Ok(frame);
        }
        let start = input.skip_tags(at)?;
        match find_run(input, start..self.end, self.end)? {
            Some(frame) if frame.sample_rate != self.first.sample_rate => Err(rate_changes()),
            // In concatenated files, FFmpeg drops each info frame with the tags before it.
            Some(frame) if frame.info(input)?.is_some() => {
                Ok(Frame::parse(input.read(frame.end(), 4)?, frame.end()))
            }
            found => Ok(found),
        }
    }

    /// A header's frame count may be wrong, so its byte count must also indicate truncation.
    fn is_truncated(&self, ends_within_frame: bool) -> bool {
        let lacks_bytes = match self.info.bytes {
            0 => ends_within_frame,
            bytes => self.end - self.first.at < bytes,
        };
        lacks_bytes && (self.frames.len() as u64) < self.info.frames
    }
}

impl Stream for Mp3 {
    fn sample_rate(&self) -> u32 {
        self.first.sample_rate
    }

    fn length(&mut self, input: &mut Input, limit: u64) -> Result<u64, Fault> {
        while let Some(at) = self.next.filter(|_| self.frame_position(self.frames.len()) < limit) {
            match self.frame_from(input, at)? {
                Some(frame) if frame.end() <= self.end => {
                    self.frames.push(frame);
                    self.next = Some(frame.end());
                }
                last if self.is_truncated(last.is_some()) => return Err(truncated()),
                _ => self.next = None,
            }
        }
        Ok(self.frame_position(self.frames.len()))
    }

    fn decode(&mut self, input: &mut Input, output: &mut Output) -> Result<(), Fault> {
        self.length(input, output.range.end)?;
        let samples = self.first.samples();
        let target = ((output.range.start / samples) as usize).min(self.frames.len());
        let mut first = target.saturating_sub(OVERLAPPING_FRAMES);
        let mut reservoir = 0;
        while first > 0 && reservoir < MAX_RESERVOIR {
            first -= 1;
            reservoir += self.frames[first].len.saturating_sub(self.frames[first].header_len + 2);
        }
        let mut params = AudioCodecParameters::new();
        params.for_codec(CODEC_ID_MP3);
        let new_decoder = || MpaDecoder::try_new(&params, &Default::default()).map_err(codec_fault);
        let mut decoder = new_decoder()?;
        for (number, frame) in self.frames.iter().enumerate().skip(first) {
            if self.frame_position(number) >= output.range.end {
                break;
            }
            if number > first && frame.is_mono != self.frames[number - 1].is_mono {
                decoder = new_decoder()?;
            }
            let bytes = input.read_exact(frame.at, frame.len)?;
            let packet = PacketRef::new(0, Default::default(), Default::default(), bytes);
            let decoded = match decoder.decode_ref(&packet) {
                Ok(decoded) => decoded,
                // A warm-up frame may depend on data from frames that were skipped.
                Err(_) if number < target => continue,
                Err(error) => return Err(codec_fault(error)),
            };
            let start = number as u64 * samples;
            let within = |sample: u64| sample.saturating_sub(start).min(samples) as usize;
            for kept in [self.delay..self.padding.start, self.padding.end..u64::MAX] {
                let position = self.position(kept.start.max(start));
                output.push_decoded(position, &decoded, within(kept.start)..within(kept.end))?;
            }
        }
        Ok(())
    }
}
