//! Checks and selects the Ogg pages that are passed to Symphonia, which on its own silently skips
//! damaged pages and cannot seek in a chained file.

use std::io::{Cursor, ErrorKind};

use feedline_core::Fault;
use symphonia::core::checksum::Crc32;
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::errors::Error;
use symphonia::core::formats::FormatReader;
use symphonia::core::io::{MediaSourceStream, Monitor, ReadOnlySource};
use symphonia::core::packet::Packet;
use symphonia::default::formats::OggReader;

use super::input::{Input, damaged, little_endian, truncated};
use super::stream::{Output, Stream, codec_fault, rate_changes, unsupported};

const HEADER_LEN: usize = 27;
const FIRST_PAGE: u8 = 2;
const LAST_PAGE: u8 = 4;
const SUPPORTED: [&[u8]; 2] = [b"\x01vorbis", b"\x7fFLAC"];
const UNSUPPORTED: [(&[u8], &str); 2] = [(b"OpusHead", "Opus"), (b"Speex   ", "Speex")];

#[derive(Clone, Copy)]
struct Page {
    at: u64,
    len: usize,
    /// The end time of the last packet that ends in this page, or -1 if none does.
    granule: i64,
}

/// One audio stream. A chained file has several, one after another.
#[derive(Default)]
struct Link {
    serial: u64,
    pages: Vec<Page>,
    next_sequence: u64,
    is_ended: bool,
    /// The time of the first sample, and the end time of the pages found so far.
    span: Option<(i64, i64)>,
}

#[derive(Default)]
struct Ogg {
    sample_rate: Option<u32>,
    links: Vec<Link>,
    /// The samples of all links but the last.
    earlier_samples: u64,
    /// The offset of the next page.
    next: Option<u64>,
    /// The codec of a stream that was skipped.
    other_codec: Option<&'static str>,
}

/// The packets of some pages.
struct Packets {
    reader: OggReader<'static>,
    params: AudioCodecParameters,
}

impl Packets {
    fn new<'a>(input: &mut Input, pages: impl Iterator<Item = &'a Page>) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        for page in pages {
            let data = input.read_exact(page.at, page.len)?;
            let mut crc = Crc32::new(0);
            for part in [&data[..22], &[0; 4], &data[26..]] {
                crc.process_buf_bytes(part);
            }
            if crc.crc().to_le_bytes() != data[22..26] {
                return Err(damaged("a page fails its checksum"));
            }
            bytes.extend_from_slice(data);
        }
        let source = Box::new(ReadOnlySource::new(Cursor::new(bytes)));
        let stream = MediaSourceStream::new(source, Default::default());
        let reader = OggReader::try_new(stream, Default::default()).map_err(codec_fault)?;
        let params = reader.tracks().first().and_then(|track| track.codec_params.as_ref()?.audio());
        let params = params.cloned().ok_or_else(|| damaged("its codec's header is invalid"))?;
        Ok(Self { reader, params })
    }

    fn next(&mut self) -> Result<Option<Packet>, Fault> {
        match self.reader.next_packet() {
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            packet => packet.map_err(codec_fault),
        }
    }
}

fn start_time(packet: &Packet) -> i64 {
    packet.pts.get().saturating_add_unsigned(packet.trim_start.get())
}

impl Link {
    fn samples(&self) -> u64 {
        self.span.map_or(0, |(start, end)| end.saturating_sub(start).max(0) as u64)
    }

    /// The header pages, and the pages that cover the times from `start` to `end`.
    fn pages_for(&self, start: i64, end: i64) -> impl Iterator<Item = &Page> {
        let timed = || self.pages.iter().enumerate().filter(|(_, page)| page.granule > 0);
        let headers = timed().next().map_or(0, |(number, _)| number);
        // Starting two pages early makes both the timestamps and the decoder's overlap correct.
        let first = timed().rev().filter(|(_, page)| page.granule <= start).nth(1);
        let last = timed().find(|(_, page)| page.granule >= end);
        let first = first.map_or(headers, |(number, _)| number);
        let last = last.map_or(self.pages.len() - 1, |(number, _)| number);
        self.pages[..headers].iter().chain(&self.pages[first..=last.max(first)])
    }
}

pub fn open(input: &mut Input, start: u64) -> Result<Box<dyn Stream>, Fault> {
    let mut ogg = Ogg { next: Some(start), ..Ogg::default() };
    if ogg.length(input, 1)? == 0 {
        return Err(Fault::bad_data("the audio file is empty"));
    }
    Ok(Box::new(ogg))
}

impl Ogg {
    fn samples(&self) -> u64 {
        self.earlier_samples.saturating_add(self.links.last().map_or(0, Link::samples))
    }

    /// Records the page at `at`, and returns the offset of the next.
    fn add_page(&mut self, input: &mut Input, at: u64) -> Result<u64, Fault> {
        let header: [u8; HEADER_LEN] = input.array(at)?;
        let lengths = input.read_exact(at + HEADER_LEN as u64, header[26].into())?;
        let header_len = HEADER_LEN + lengths.len();
        let len = header_len + lengths.iter().copied().map(usize::from).sum::<usize>();
        let page = Page { at, len, granule: little_endian(&header[6..14]).cast_signed() };
        let serial = little_endian(&header[14..18]);
        let sequence = little_endian(&header[18..22]);
        if header[5] & FIRST_PAGE != 0 {
            self.begin_stream(serial, &input.read_exact(at, len)?[header_len..]);
        }
        let end = Some(at + len as u64).filter(|&end| end <= input.size).ok_or_else(truncated)?;
        let Some(link) = self.links.last_mut().filter(|link| link.serial == serial) else {
            return Ok(end);
        };
        // A recording of a broadcast has a gap after its headers.
        if link.span.is_some() && sequence != link.next_sequence {
            return Err(damaged("a page is missing"));
        }
        link.pages.push(page);
        link.next_sequence = sequence + 1;
        link.is_ended = header[5] & LAST_PAGE != 0;
        if page.granule <= 0 {
            return Ok(end);
        }
        if let Some((_, end)) = &mut link.span {
            *end = page.granule;
        } else {
            let mut packets = Packets::new(input, link.pages.iter())?;
            let rate = packets.params.sample_rate.unwrap_or(0);
            let first_rate = *self.sample_rate.get_or_insert(rate);
            if first_rate != rate {
                return Err(rate_changes());
            }
            link.span = Some((packets.next()?.as_ref().map_or(0, start_time), page.granule));
        }
        Ok(end)
    }

    /// Starts a link for the stream that `header` begins, unless it is multiplexed with one.
    fn begin_stream(&mut self, serial: u64, header: &[u8]) {
        let is_beside_link = self.links.last().is_some_and(|link| link.pages.len() == 1);
        if is_beside_link {
            return;
        }
        if SUPPORTED.iter().any(|magic| header.starts_with(magic)) {
            self.earlier_samples = self.samples();
            self.links.push(Link { serial, ..Link::default() });
            self.other_codec = None;
        } else if let Some((_, name)) = UNSUPPORTED.iter().find(|codec| header.starts_with(codec.0))
        {
            self.other_codec = Some(name);
        }
    }

    /// Ogg states no length, but flags the last page of a stream.
    fn check_end(&self) -> Result<(), Fault> {
        match (self.other_codec, self.links.last()) {
            (Some(codec), _) => Err(unsupported(codec)),
            (None, None) => Err(unsupported("Ogg without a Vorbis or FLAC stream")),
            (None, Some(link)) => link.is_ended.then_some(()).ok_or_else(truncated),
        }
    }
}

impl Stream for Ogg {
    fn sample_rate(&self) -> u32 {
        self.sample_rate.unwrap_or(0)
    }

    fn length(&mut self, input: &mut Input, limit: u64) -> Result<u64, Fault> {
        while let Some(at) = self.next.filter(|_| self.samples() < limit) {
            let at = input.skip_tags(at)?;
            self.next = match *input.read(at, 6)? {
                [b'O', b'g', b'g', b'S', _, flags]
                    if flags & FIRST_PAGE != 0 || self.other_codec.is_none() =>
                {
                    Some(self.add_page(input, at)?)
                }
                _ => {
                    self.check_end()?;
                    None
                }
            };
        }
        Ok(self.samples())
    }

    fn decode(&mut self, input: &mut Input, output: &mut Output) -> Result<(), Fault> {
        self.length(input, output.range.end)?;
        let mut link_start = 0;
        for link in &self.links {
            let within = |sample: u64| sample.saturating_sub(link_start).min(link.samples());
            let wanted = within(output.range.start)..within(output.range.end);
            if let Some((origin, _)) = link.span.filter(|_| !wanted.is_empty()) {
                let time = |sample| origin.saturating_add_unsigned(sample);
                let mut packets =
                    Packets::new(input, link.pages_for(time(wanted.start), time(wanted.end)))?;
                let mut decoder = symphonia::default::get_codecs()
                    .make_audio_decoder(&packets.params, &Default::default())
                    .map_err(codec_fault)?;
                let mut position = 0;
                while let Some(packet) = packets.next()? {
                    // Once output has started, count samples instead, so that there are no gaps.
                    if position <= wanted.start {
                        position = start_time(&packet).saturating_sub(origin).max(0) as u64;
                    }
                    let decoded = decoder.decode(&packet).map_err(codec_fault)?;
                    output.push_decoded(link_start + position, &decoded, 0..decoded.frames())?;
                    position += decoded.frames() as u64;
                    if link_start + position >= output.range.end {
                        break;
                    }
                }
            }
            link_start = link_start.saturating_add(link.samples());
        }
        Ok(())
    }
}
