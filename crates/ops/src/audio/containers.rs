//! What the demuxers would let pass in silence, or refuse although it is sound.

use std::borrow::Cow;

use feedline_core::Fault;
use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

pub fn cut_short() -> Fault {
    Fault::bad_data("the audio file is cut short")
}

/// The file as a demuxer should see it.
pub fn checked(file: &[u8]) -> Result<Cow<'_, [u8]>, Fault> {
    match file {
        [] => Err(Fault::bad_data("the audio file is empty")),
        [b'O', b'g', b'g', b'S', ..] => check_pages(file).map(|()| file.into()),
        [b'R', b'I', b'F', b'F', ..] => {
            Ok(with_known_stream_length(file).map_or(file.into(), Cow::Owned))
        }
        [b'f', b'L', b'a', b'C', ..] => Ok(match file.split_last_chunk::<128>() {
            Some((rest, tag)) if tag.starts_with(b"TAG") => rest.into(),
            _ => file.into(),
        }),
        _ => Ok(file.into()),
    }
}

/// Ogg states no length, but marks its last page. A damaged page would be skipped.
fn check_pages(mut rest: &[u8]) -> Result<(), Fault> {
    let mut is_ended = false;
    while let Some((header @ [b'O', b'g', b'g', b'S', ..], after)) = rest.split_first_chunk::<27>()
    {
        let lengths = after.get(..header[26].into()).ok_or_else(cut_short)?;
        let len = lengths.iter().map(|&len| 1 + usize::from(len)).sum();
        let (body, after) = after.split_at_checked(len).ok_or_else(cut_short)?;
        let mut crc = Crc32::new(0);
        [&header[..22], &[0; 4], &header[26..], body]
            .iter()
            .for_each(|own| crc.process_buf_bytes(own));
        if crc.crc().to_le_bytes() != header[22..26] {
            return Err(Fault::bad_data("the audio file is damaged: a page fails its checksum"));
        }
        (is_ended, rest) = (header[5] & 4 != 0, after);
    }
    is_ended.then_some(()).ok_or_else(cut_short)
}

/// A WAV that was written to a pipe has about 2 GiB or 4 GiB as its length. Only the last is known
/// to the demuxer.
fn with_known_stream_length(wav: &[u8]) -> Option<Vec<u8>> {
    let mut at = 12;
    loop {
        let (name, len) =
            (wav.get(at..at + 4)?, u32::from_le_bytes(*wav.get(at + 4..)?.first_chunk()?));
        if name == b"data" {
            let is_stream = len.abs_diff(1 << 31) <= 1 << 16 && len as usize > wav.len();
            let mut copy = is_stream.then(|| wav.to_vec())?;
            [4, at + 4].into_iter().for_each(|at| copy[at..at + 4].fill(0xff));
            return Some(copy);
        }
        at += 8 + (len as usize).next_multiple_of(2);
    }
}
