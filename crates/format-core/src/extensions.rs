//! The extensions of image, audio and video files, including those that no decoder reads.

pub const IMAGES: [&str; 22] = [
    "jpg", "jpeg", "png", "jpe", "jfif", "jif", "jfi", "pjpeg", "mpo", "apng", "webp", "bmp",
    "dib", "gif", "tif", "tiff", "btf", "ppm", "pgm", "pbm", "pnm", "pam",
];
const AUDIO: [&str; 17] = [
    "wav", "wave", "flac", "mp3", "mp2", "ogg", "oga", "aif", "aiff", "aifc", "w64", "rf64", "bwf",
    "sph", "au", "snd", "caf",
];
const VIDEOS: [&str; 17] = [
    "mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "wmv", "flv", "3gp", "3g2", "ogv",
    "mts", "m2ts", "mxf", "y4m",
];

/// The kind of sample in a folder whose subfolders are classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Media {
    Image,
    Audio,
    Video,
    /// A video that is a folder of images.
    Frames,
}

/// A format of media files that no op decodes.
pub struct Undecodable {
    pub name: &'static str,
    pub extensions: &'static [&'static str],
    /// A program or a library that reads it.
    pub reader: &'static str,
}

const fn undecodable(
    name: &'static str,
    extensions: &'static [&'static str],
    reader: &'static str,
) -> Undecodable {
    Undecodable { name, extensions, reader }
}

pub const UNDECODABLE_IMAGES: [Undecodable; 14] = [
    undecodable("AVIF", &["avif"], "Pillow"),
    undecodable("HEIC (HEIF)", &["heic", "heif", "hif"], "pillow-heif"),
    undecodable("JPEG XL", &["jxl"], "imagecodecs"),
    undecodable("JPEG 2000", &["jp2", "j2k", "j2c", "jpc", "jpf", "jpx"], "Pillow"),
    undecodable("OpenEXR", &["exr"], "OpenEXR"),
    undecodable("PFM", &["pfm"], "OpenCV"),
    undecodable("TGA", &["tga"], "Pillow"),
    undecodable("PCX", &["pcx"], "Pillow"),
    undecodable("QOI", &["qoi"], "Pillow"),
    undecodable("DDS", &["dds"], "Pillow"),
    undecodable("ICO", &["ico"], "Pillow"),
    undecodable("Photoshop", &["psd"], "Pillow"),
    undecodable("SVG", &["svg"], "CairoSVG"),
    undecodable("camera raw", &["dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2"], "rawpy"),
];
const UNDECODABLE_AUDIO: [Undecodable; 9] = [
    undecodable("Opus", &["opus"], "ffmpeg"),
    undecodable("AAC or MP4 audio", &["m4a", "m4b", "aac"], "ffmpeg"),
    undecodable("WMA", &["wma"], "ffmpeg"),
    undecodable("AMR", &["amr"], "ffmpeg"),
    undecodable("AC-3", &["ac3"], "ffmpeg"),
    undecodable("Monkey's Audio", &["ape"], "ffmpeg"),
    undecodable("WavPack", &["wv"], "ffmpeg"),
    undecodable("Speex", &["spx"], "ffmpeg"),
    undecodable("Matroska or WebM audio", &["mka", "weba"], "ffmpeg"),
];

/// The extension of `path`, without the dot, or `""`.
pub fn of(path: &str) -> &str {
    path.rsplit_once('.').map(|(_, end)| end).filter(|end| !end.contains('/')).unwrap_or_default()
}

pub fn is_among(extension: &str, known: &[&str]) -> bool {
    known.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn find(extension: &str, formats: &'static [Undecodable]) -> Option<&'static Undecodable> {
    formats.iter().find(|format| is_among(extension, format.extensions))
}

/// The format of files with `extension`, if no op decodes them.
pub fn undecodable_format(extension: &str) -> Option<&'static Undecodable> {
    if is_among(extension, &IMAGES) || is_among(extension, &AUDIO) {
        return None;
    }
    find(extension, &UNDECODABLE_IMAGES).or_else(|| find(extension, &UNDECODABLE_AUDIO))
}

/// The kind of media that has `extension`, whether or not an op decodes it.
pub fn media_of(extension: &str) -> Option<Media> {
    Some(match extension {
        _ if is_among(extension, &IMAGES) => Media::Image,
        _ if is_among(extension, &AUDIO) => Media::Audio,
        _ if is_among(extension, &VIDEOS) => Media::Video,
        _ if find(extension, &UNDECODABLE_IMAGES).is_some() => Media::Image,
        _ if find(extension, &UNDECODABLE_AUDIO).is_some() => Media::Audio,
        _ => return None,
    })
}

/// Whether the file `name` has one of the extensions `given` by the user.
pub fn has_extension(name: &str, given: &[String]) -> bool {
    let actual = of(name);
    given.iter().any(|extension| actual.eq_ignore_ascii_case(extension.trim_start_matches('.')))
}
