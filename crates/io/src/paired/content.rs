//! What a paired file holds, by its extension, and the value that it gives.

use bytes::Bytes;
use encoding_rs::Encoding;
use feedline_core::{Error, Fault, Field, Kind, Progress, Result, Value};
use feedline_format_core::extensions::{self, Media, is_among};
use feedline_format_core::json::{json_value, parse_json};
use feedline_format_core::npy::{npy_value, read_npy_header};
use feedline_formats::volumes::is_volume;
use feedline_store::sharded::bytes_value;
use feedline_store::{Object, parallel};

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
/// The bytes that are read to find an array's type and shape.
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

    /// What all `files` of a field hold.
    pub fn of_all(field: &str, files: &[&Object]) -> Result<Self> {
        let mut common = Self::of(&files[0].name);
        for file in files {
            common = match (common, Self::of(&file.name)) {
                (ours, theirs) if ours == theirs => ours,
                (Self::Array | Self::Volume, Self::Array | Self::Volume) => Self::Volume,
                (Self::Audio | Self::Video, Self::Audio | Self::Video) => Self::Audio,
                (Self::Bytes, own @ (Self::Image | Self::Audio | Self::Video))
                | (own @ (Self::Image | Self::Audio | Self::Video), Self::Bytes) => own,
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

    /// The field that `files` make. Of arrays, it reads the headers.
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

/// A byte-order mark goes before `encoding`.
fn decode<'a>(
    file: &'a [u8],
    encoding: &'static Encoding,
) -> Result<std::borrow::Cow<'a, str>, Fault> {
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
            // Reading it reports what is wrong.
            Err(fault) if fault.is_bad_data() => Ok(None),
            Err(fault) => Err(Error::Source(format!("{}: {}", file.place(), fault.reason()))),
        }
    };
    let described = parallel::map(files, describe).into_iter().collect::<Result<Vec<_>>>()?;
    let mut fields = described.into_iter().flatten();
    let common =
        fields.next().and_then(|first| fields.try_fold(first, |all, own| all.common_with(&own)));
    Ok(common.unwrap_or_else(|| Field::new(name, Kind::Object)))
}
