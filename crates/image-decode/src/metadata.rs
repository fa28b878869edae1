//! Finds a file's orientation tag, in EXIF or else in XMP, as Pillow's `exif_transpose` does.
//!
//! The decoding libraries miss several locations: after a PNG's pixels, in its text chunks, and
//! behind the prefix that some writers leave in a WebP. A broken tag counts as absent.

use std::borrow::Cow;
use std::io::Read;

use image::metadata::Orientation;

use crate::directory::Directory;
use crate::markers::{self, Segment};

const ORIENTATION_TAG: u16 = 274;
const XMP_TAG: u16 = 700;
const EXIF_PREFIX: &[u8] = b"Exif\0\0";
/// Pillow rejects a PNG with a chunk that inflates to more than this.
const MAX_TEXT_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Metadata<'a> {
    exif: Option<Cow<'a, [u8]>>,
    xmp: Option<Cow<'a, [u8]>>,
}

/// The orientation tag of `file`.
pub fn orientation(file: &[u8]) -> Orientation {
    let metadata = match file {
        [0xff, 0xd8, ..] => of_jpeg(file),
        [0x89, b'P', b'N', b'G', ..] => of_png(file),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', chunks @ ..] => {
            of_webp(chunks)
        }
        _ => of_tiff(file),
    };
    let value = metadata.exif.and_then(|exif| in_exif(&exif)).or_else(|| in_xmp(&metadata.xmp?));
    value
        .and_then(|value| Orientation::from_exif(value.try_into().ok()?))
        .unwrap_or(Orientation::NoTransforms)
}

fn in_exif(mut exif: &[u8]) -> Option<u64> {
    while let Some(rest) = exif.strip_prefix(EXIF_PREFIX) {
        exif = rest;
    }
    Directory::first(exif)?.integer(ORIENTATION_TAG)
}

fn in_xmp(xmp: &[u8]) -> Option<u64> {
    const NAME: &[u8] = b"tiff:Orientation";
    memchr::memmem::find_iter(xmp, NAME).find_map(|at| match xmp[at + NAME.len()..] {
        [b'=', b'"' | b'\'', digit, ..] | [b'>', digit, ..] => {
            char::from(digit).to_digit(10).map(u64::from)
        }
        _ => None,
    })
}

fn of_jpeg(file: &[u8]) -> Metadata<'_> {
    let mut metadata = Metadata::default();
    for Segment { body, .. } in markers::headers(file).filter(|segment| segment.marker == 0xe1) {
        if body.starts_with(EXIF_PREFIX) {
            metadata.exif.get_or_insert(body.into());
        } else if body.starts_with(b"http://ns.adobe.com/xap/1.0/\0") {
            metadata.xmp = Some(body.into());
        }
    }
    metadata
}

/// The name and the body of each chunk.
fn png_chunks(file: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = file.get(8..).unwrap_or_default();
    std::iter::from_fn(move || {
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        let chunk = rest.split_off(..length.checked_add(12)?)?;
        (&chunk[4..8] != b"IEND").then(|| (&chunk[4..8], &chunk[8..8 + length]))
    })
}

/// Whether a text or a colour profile of a PNG is too long for Pillow.
pub fn exceeds_png_limit(file: &[u8]) -> bool {
    png_chunks(file).filter(|(name, _)| *name != b"IDAT").any(|(name, body)| {
        let text = body.splitn(2, |&byte| byte == 0).nth(1).and_then(|rest| png_text(name, rest));
        text.is_some_and(|text| text.len() >= MAX_TEXT_BYTES)
    })
}

fn of_png(file: &[u8]) -> Metadata<'_> {
    let mut metadata = Metadata::default();
    for (name, body) in png_chunks(file) {
        match name {
            b"eXIf" => metadata.exif = Some(body.into()),
            b"tEXt" | b"zTXt" | b"iTXt" => {
                let text = |keyword| png_text(name, body.strip_prefix(keyword)?);
                metadata.xmp = text(&b"XML:com.adobe.xmp\0"[..]).or(metadata.xmp);
                let profile = || raw_profile(&text(b"Raw profile type exif\0")?).map(Cow::from);
                metadata.exif = metadata.exif.or_else(|| text(b"exif\0")).or_else(profile);
            }
            _ => {}
        }
    }
    metadata
}

/// The text of a chunk, from the bytes after its keyword.
fn png_text<'a>(name: &[u8], body: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let (is_compressed, text) = match (name, body) {
        (b"tEXt", text) => (false, text),
        (b"zTXt" | b"iCCP", [_method, text @ ..]) => (true, text),
        (b"iTXt", [flag, _method, rest @ ..]) => {
            (*flag != 0, rest.splitn(3, |&byte| byte == 0).nth(2)?)
        }
        _ => return None,
    };
    if !is_compressed {
        return Some(text.into());
    }
    let mut inflated = Vec::new();
    flate2::bufread::ZlibDecoder::new(text)
        .take(MAX_TEXT_BYTES as u64)
        .read_to_end(&mut inflated)
        .ok()?;
    Some(inflated.into())
}

/// ImageMagick writes three lines of header, and then hexadecimal digits.
fn raw_profile(text: &[u8]) -> Option<Vec<u8>> {
    let hex = text.splitn(4, |&byte| byte == b'\n').nth(3)?;
    let digits: Vec<u32> = hex.iter().filter_map(|&byte| char::from(byte).to_digit(16)).collect();
    Some(digits.as_chunks().0.iter().map(|[high, low]| (high << 4 | low) as u8).collect())
}

fn of_webp(mut rest: &[u8]) -> Metadata<'_> {
    let chunks = std::iter::from_fn(|| {
        let name = rest.split_off(..4)?;
        let length = u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize;
        let body = rest.split_off(..length)?;
        rest = rest.get(length % 2..).unwrap_or_default();
        Some((name, body))
    });
    let mut metadata = Metadata::default();
    for (name, body) in chunks {
        match name {
            b"EXIF" => metadata.exif = Some(body.into()),
            b"XMP " => metadata.xmp = Some(body.into()),
            _ => {}
        }
    }
    metadata
}

fn of_tiff(file: &[u8]) -> Metadata<'_> {
    let xmp = Directory::first(file).and_then(|directory| directory.bytes(XMP_TAG));
    Metadata { exif: Some(file.into()), xmp: xmp.map(Cow::from) }
}
