//! The kind of a paired file, chosen by its extension, and how it becomes a value.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::Encoding;
use feedline_core::{Error, Fault, Field, Kind, Progress, Result, Value, parallel};
use feedline_format_core::extensions::{self, Media, is_among};
use feedline_format_core::json::{json_value, parse_json};
use feedline_format_core::npy::{npy_value, read_npy_header};
use feedline_format_core::opening::open_failure;
use feedline_formats::volumes::is_volume;
use feedline_store::Object;
use feedline_store::sharded::bytes_value;

const TEXT: [&str; 14] = [
    "txt",
    "text",
    "caption",
    "cap",
    "tags",
    "transcript",
    "lab",
    "cls",
    "csv",
    "tsv",
    "md",
    "srt",
    "vtt",
    "html",
];
/// The number of bytes read to find an array's type and shape.
const NPY_HEADER: u64 = 4 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Content {
    Image,
    Audio,
    Video,
    Text,
    Json,
    /// A .npy file.
    Array,
    /// A NIfTI or .npz file.
    Volume,
    Bytes,
}

impl Content {
    pub fn of(name: &str) -> Self {
        let extension = extensions::of(name);
        match extensions::media_of(extension) {
            Some(Media::Image) => Self::Image,
            Some(Media::Audio) => Self::Audio,
            Some(_) => Self::Video,
            None if is_among(extension, &TEXT) => Self::Text,
            None if is_among(extension, &["json", "geojson"]) => Self::Json,
            None if is_among(extension, &["npy"]) => Self::Array,
            None if is_volume(name.as_ref()) => Self::Volume,
            None => Self::Bytes,
        }
    }

    /// The content that all `files` of a field have in common.
    pub fn of_all(field: &str, files: &[&Object]) -> Result<Self> {
        let mut common = Self::of(&files[0].name);
        for file in files {
            common = match (common, Self::of(&file.name)) {
                (ours, theirs) if ours == theirs => ours,
                (Self::Array | Self::Volume, Self::Array | Self::Volume) => Self::Volume,
                (Self::Audio | Self::Video, Self::Audio | Self::Video) => Self::Audio,
                (Self::Bytes, media @ (Self::Image | Self::Audio | Self::Video))
                | (media @ (Self::Image | Self::Audio | Self::Video), Self::Bytes) => media,
                _ => {
                    return Err(Error::Source(format!(
                        "{} and {} are different kinds of files, but both match the pattern of \
                         {field:?}; name the extensions in it, as in *.{{jpg,png}}",
                        files[0].place(),
                        file.place()
                    )));
                }
            };
        }
        Ok(common)
    }

    /// The field for `files`. For arrays, this reads their headers.
    pub fn field(self, name: &str, files: &[&Object], progress: &Progress) -> Result<Field> {
        let kind = match self {
            Self::Image => Kind::EncodedImage,
            Self::Text => Kind::Text,
            Self::Json => Kind::Object,
            Self::Array => return array_field(name, files, progress),
            Self::Volume => Kind::Volume,
            Self::Audio | Self::Video | Self::Bytes => Kind::Bytes,
        };
        Ok(Field::new(name, kind))
    }

    pub fn value(self, file: Bytes, encoding: &'static Encoding) -> Result<Value, Fault> {
        match self {
            Self::Text => {
                let text = decode(&file, encoding)?;
                let line = text.strip_suffix('\n').unwrap_or(&text);
                Ok(Value::Text(line.strip_suffix('\r').unwrap_or(line).into()))
            }
            Self::Json => json_value(parse_json(decode(&file, encoding)?.as_bytes())?),
            Self::Array => npy_value(&file),
            _ => bytes_value(&file, || file.clone()),
        }
    }
}

/// A BOM takes precedence over `encoding`.
fn decode<'a>(file: &'a [u8], encoding: &'static Encoding) -> Result<Cow<'a, str>, Fault> {
    let (text, used, is_malformed) = encoding.decode(file);
    let error = text.find(if is_malformed { char::REPLACEMENT_CHARACTER } else { '\0' });
    match error {
        Some(at) => Err(Fault::bad_data(format!(
            "line {} is not {} text; pass encoding= to name the file's encoding",
            text[..at].matches('\n').count() + 1,
            used.name()
        ))),
        None => Ok(text),
    }
}

fn array_field(name: &str, files: &[&Object], progress: &Progress) -> Result<Field> {
    let describe = |file: &&Object| {
        progress.check()?;
        let head = file.read(0..file.size.min(NPY_HEADER));
        match head.and_then(|head| read_npy_header(&mut &head[..])) {
            Ok(header) => Ok(Some(Field::array(name, header.stored, &header.shape))),
            // The error is reported when the sample is read.
            Err(fault) if fault.is_bad_data() => Ok(None),
            Err(fault) => Err(open_failure(&file.place(), &fault)),
        }
    };
    let described = parallel::map(files, describe).into_iter().collect::<Result<Vec<_>>>()?;
    let mut fields = described.into_iter().flatten();
    let common =
        fields.next().and_then(|first| fields.try_fold(first, |all, it| all.common_with(&it)));
    Ok(common.unwrap_or_else(|| Field::new(name, Kind::Object)))
}
