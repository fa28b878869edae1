//! The list of formats, and finding one by its name, a file name or magic bytes.
//!
//! To add a format, write a module with a [`FormatSpec`] and add its line to the list here.

use std::str::FromStr;
use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_format_core::compression::unpacked_name;
use feedline_format_core::extensions::{self, Media};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::Object;

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident => $module:ident::$spec:ident,)*) => {
        /// A dataset's storage format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$doc])* $variant,)*
        }

        static FORMATS: &[(Format, FormatSpec)] = &[$((Format::$variant, crate::$module::$spec),)*];
    };
}

formats! {
    /// A folder of image files, with a subfolder for each class.
    ImageFolder => image_folder::SPEC,
    /// The array files of MNIST and its relatives, plain or gzipped.
    Idx => idx::SPEC,
    /// A folder of .npy, .npz or NIfTI volumes, with images and labels paired.
    Volumes => volumes::SPEC,
    /// Tar files in which the files of a sample share a name.
    WebDataset => webdataset::SPEC,
    /// TFRecord files of Examples or SequenceExamples.
    TfRecord => tfrecord::SPEC,
    /// Parquet files.
    Parquet => parquet::SPEC,
    /// Arrow IPC files and streams, and Hugging Face's `save_to_disk` folders.
    Arrow => arrow::SPEC,
    /// The rows of .npy and .npz files.
    Npy => npy::SPEC,
    /// JSON Lines, or one JSON array of objects.
    Jsonl => jsonl::SPEC,
    /// CSV and TSV.
    Csv => csv::SPEC,
    /// A sample on each line.
    Text => text::SPEC,
    /// A folder of audio files, optionally with a subfolder for each class.
    AudioFolder => media_folder::AUDIO_SPEC,
    /// A folder of video files, optionally with a subfolder for each class.
    VideoFolder => media_folder::VIDEO_SPEC,
    /// A folder of videos that are each a folder of images.
    FrameFolder => frame_folder::SPEC,
    /// COCO's JSON file of boxes and masks, with its folder of images.
    Coco => coco::SPEC,
    /// Files of token ids, bare or with Megatron's index.
    Tokens => tokens::SPEC,
}

impl Format {
    /// The format's name in Python and on the command line.
    pub fn name(self) -> &'static str {
        self.spec().name()
    }

    /// How the format is recognized and read.
    #[doc(hidden)]
    pub fn spec(self) -> &'static FormatSpec {
        &FORMATS[self as usize].1
    }

    /// Whether each file is a sample, whose class is its folder.
    #[doc(hidden)]
    pub fn is_media(self) -> bool {
        self.spec().media().is_some_and(|media| media != Media::Frames)
    }

    /// Whether its files are text.
    #[doc(hidden)]
    pub fn is_text(self) -> bool {
        self.spec().category == Category::Text
    }

    /// Indexes `objects`. The schema has only the fields that are stored in them.
    #[doc(hidden)]
    pub fn open_files(self, objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
        match self.spec().opener {
            Opener::Shards(open) => open(objects, opening),
            Opener::LocalPath(_) => unreachable!("{self:?} has no shards"),
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        matching(|spec| spec.names.contains(&name)).next().ok_or_else(|| {
            let known: Vec<_> = FORMATS.iter().map(|(_, spec)| spec.name()).collect();
            Error::Argument(format!("format must be one of {known:?}, not {name:?}"))
        })
    }
}

fn matching(test: impl Fn(&FormatSpec) -> bool) -> impl Iterator<Item = Format> {
    FORMATS.iter().filter(move |(_, spec)| test(spec)).map(|&(format, _)| format)
}

/// The formats of `category`, in the order of the list.
pub fn in_category(category: Category) -> impl Iterator<Item = Format> {
    matching(move |spec| spec.category == category)
}

/// The folder format whose samples have `extension`.
pub fn by_media_extension(extension: &str) -> Option<Format> {
    in_category(Category::Media(extensions::media_of(extension)?)).next()
}

/// The format that a file name implies.
pub fn by_name(name: &str) -> Option<Format> {
    let name = unpacked_name(name.rsplit('/').next()?);
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let numbered = name.rsplit_once("-of-").filter(|(_, count)| is_number(count));
    let split = numbered.and_then(|(rest, _)| rest.rsplit_once('-'));
    let stem = split.filter(|(_, number)| is_number(number)).map(|(stem, _)| stem);
    let extension = stem.unwrap_or(&name).rsplit_once('.').map_or("", |(_, extension)| extension);
    if extension == "json" && crate::coco::is_coco(&name) {
        return Some(Format::Coco);
    }
    let known = matching(|spec| spec.extensions.contains(&extension)).next();
    known.or_else(|| by_media_extension(extensions::of(&name))).or(stem.map(|_| Format::TfRecord))
}

/// The format that a file's magic bytes imply, after decompression.
pub fn by_magic(head: &[u8]) -> Option<Format> {
    let matches = FORMATS.iter().flat_map(|(format, spec)| {
        spec.magic.iter().filter_map(move |magic| Some((magic.rank(head)?, *format)))
    });
    matches.min_by_key(|&(rank, _)| rank).map(|(_, format)| format)
}
