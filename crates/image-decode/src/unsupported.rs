//! Errors for valid files in unsupported formats. Each names the format and a reader for it.

use std::fmt::Display;

use feedline_core::Fault;

const CAMERA_RAW: (&str, &str) = ("camera raw", "rawpy");

/// The offset and the magic bytes of a format, its name, and what reads it.
const SIGNATURES: &[(usize, &[u8], (&str, &str))] = &[
    (0, b"\xff\x0a", ("JPEG XL", "imagecodecs")),
    (4, b"JXL \r\n", ("JPEG XL", "imagecodecs")),
    (0, b"\xff\x4f\xff\x51", ("JPEG 2000", "Pillow")),
    (4, b"jP  \r\n", ("JPEG 2000", "Pillow")),
    (0, b"II\xbc", ("JPEG XR", "imagecodecs")),
    (0, b"\x76\x2f\x31\x01", ("OpenEXR", "OpenCV")),
    (0, b"#?RADIANCE", ("Radiance HDR", "OpenCV")),
    (0, b"#?RGBE", ("Radiance HDR", "OpenCV")),
    (0, b"PF\n", ("PFM", "OpenCV")),
    (0, b"Pf\n", ("PFM", "OpenCV")),
    (0, b"%PDF-", ("PDF", "pypdfium2")),
    (0, b"%!PS", ("PostScript", "Ghostscript")),
    (0, b"8BPS", ("PSD", "Pillow")),
    (0, b"\0\0\x01\0", ("ICO", "Pillow")),
    (0, b"icns", ("ICNS", "Pillow")),
    (0, b"DDS ", ("DDS", "Pillow")),
    (0, b"qoif", ("QOI", "Pillow")),
    (0, b"SIMPLE  =", ("FITS", "astropy")),
    (0, b"\x93NUMPY", ("NumPy's .npy", "numpy.load")),
    (0, b"\x89PNG\r\n\x1a\n\0\0\0\x04CgBI", ("Apple's CgBI variant of PNG", "pngdefry")),
    (0, b"FUJIFILMCCD-RAW", CAMERA_RAW),
    (0, b"IIRO", CAMERA_RAW),
    (0, b"IIU\0", CAMERA_RAW),
    (0, b"II*\0\x10\0\0\0CR", CAMERA_RAW),
    (4, b"ftypcrx ", CAMERA_RAW),
];

/// The error for `file`, if its magic bytes are those of an unsupported format.
///
/// Some of these are also TIFFs, whose first page is only a preview.
pub fn identify(file: &[u8]) -> Option<Fault> {
    let signed = SIGNATURES.iter().find(|(offset, magic, _)| has(file, *offset, magic));
    signed.map(|&(.., format)| format).or_else(|| by_brand(file)).map(whole_format)
}

fn has(file: &[u8], offset: usize, magic: &[u8]) -> bool {
    file.get(offset..).is_some_and(|rest| rest.starts_with(magic))
}

/// The first box of an ISO media file lists brands.
fn by_brand(file: &[u8]) -> Option<(&'static str, &'static str)> {
    let length = u32::from_be_bytes(*file.first_chunk().filter(|_| has(file, 4, b"ftyp"))?);
    let brands = file.get(8..file.len().min(length as usize))?.as_chunks::<4>().0;
    let any = |wanted: &[&[u8; 4]]| brands.iter().any(|brand| wanted.contains(&brand));
    Some(if any(&[b"avif", b"avis"]) {
        ("AVIF", "Pillow")
    } else if any(&[b"heic", b"heix", b"hevc", b"mif1", b"msf1"]) {
        ("HEIC", "pillow-heif")
    } else {
        ("MP4 video", "feedline.video")
    })
}

/// The error for a file that has no known magic bytes at its start.
pub fn unknown(file: &[u8]) -> Fault {
    let start = file[..file.len().min(1024)].to_ascii_lowercase();
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    let has_tag = |tag: &[u8]| text.starts_with(b"<") && memchr::memmem::find(text, tag).is_some();
    Fault::bad_data(if file.is_empty() {
        "the file is empty".into()
    } else if has(file, 128, b"DICM") {
        return whole_format(("DICOM", "pydicom"));
    } else if text.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer, not an image; run `git lfs pull` to download the file".into()
    } else if has_tag(b"<html") || has_tag(b"<!doctype html") {
        "this is an HTML page, not an image; its download probably failed".into()
    } else if has_tag(b"<svg") {
        return whole_format(("SVG", "CairoSVG"));
    } else {
        let start = file[..file.len().min(16)].escape_ascii();
        format!(
            "this is not a JPEG, PNG, WebP, BMP, GIF, TIFF or PNM image; it starts with \"{start}\""
        )
    })
}

pub fn camera_raw() -> Fault {
    whole_format(CAMERA_RAW)
}

fn whole_format((name, reader): (&str, &str)) -> Fault {
    Fault::bad_data(format!("{name} is not supported; {}", advice(reader)))
}

/// The error for a rare variant of a supported format.
pub fn variant(format: &str, reason: impl Display, reader: &str) -> Fault {
    Fault::bad_data(format!("this {format} is not supported: {reason}; {}", advice(reader)))
}

fn advice(reader: &str) -> String {
    format!("read it with {reader} in a Python function, or convert the file")
}
