//! Detects an audio file's format from its magic bytes.

use feedline_core::Fault;

use super::input::Input;
use super::stream::{Stream, unsupported};
use super::{flac, mp3, ogg, sphere, wav};

/// Formats that are recognised only for the error message: offset, magic bytes and name.
const UNSUPPORTED: [(usize, &[u8], &str); 24] = [
    (4, b"ftyp", "MP4 or M4A audio (AAC, ALAC)"),
    (0, b"ADIF", "AAC"),
    (0, b"\x1a\x45\xdf\xa3", "WebM or Matroska audio"),
    (0, b"\x30\x26\xb2\x75", "WMA"),
    (0, b"#!AMR", "AMR"),
    (0, b"#!SILK", "SILK"),
    (1, b"#!SILK", "SILK"),
    (8, b"AIFF", "AIFF"),
    (8, b"AIFC", "AIFF"),
    (8, b"AVI ", "AVI"),
    (0, b".snd", "Sun AU"),
    (0, b"dns.", "Sun AU"),
    (0, b"caff", "CAF"),
    (0, b"wvpk", "WavPack"),
    (0, b"MAC ", "Monkey's Audio (APE)"),
    (0, b"TTA1", "TTA"),
    (0, b"MPCK", "Musepack"),
    (0, b"ajkg", "Shorten"),
    (0, b"DSD ", "DSF"),
    (0, b"MThd", "MIDI"),
    (0, b"FLV\x01", "FLV"),
    (0, b"\0\0\x01\xba", "MPEG program stream audio"),
    (0, b"\x0b\x77", "AC-3"),
    (0, b"Creative Voice", "VOC"),
];
const TRANSPORT_PACKET: usize = 188;

pub fn open(input: &mut Input) -> Result<Box<dyn Stream>, Fault> {
    if input.size == 0 {
        return Err(Fault::bad_data("the audio file is empty"));
    }
    let start = input.skip_tags(0)?;
    let head = input.read(start, 3 * TRANSPORT_PACKET)?;
    let has = |at: usize, magic: &[u8]| head.get(at..at + magic.len()) == Some(magic);
    if let Some((.., name)) = UNSUPPORTED.iter().find(|(at, magic, _)| has(*at, magic)) {
        return Err(unsupported(name));
    }
    if (0..3).all(|packet| has(packet * TRANSPORT_PACKET, b"G")) {
        return Err(unsupported("MPEG transport stream audio"));
    }
    match *head {
        _ if has(8, b"WAVE") || has(24, b"wave") => wav::open(input, start),
        _ if has(0, b"fLaC") => flac::open(input, start),
        _ if has(0, b"OggS") => ogg::open(input, start),
        _ if has(0, b"NIST_1A") => sphere::open(input, start),
        [0xff, second, ..] if second & 0xf6 == 0xf0 => Err(unsupported("AAC")),
        _ => mp3::open(input, start..input.size),
    }
}
