//! The formats, a module each.

pub mod arrays;
pub mod arrow;
pub mod classes;
pub mod coco;
pub mod extensions;
pub mod frame_folder;
pub mod idx;
pub mod image_folder;
pub mod image_list;
pub mod indices;
pub mod media_files;
pub mod npy;
pub mod npy_rows;
pub mod opening;
pub mod packing;
pub mod paired;
pub mod patterns;
pub mod projected;
pub mod records;
pub mod survey;
pub mod tokens;
pub mod unsupported;
pub mod volumes;

use std::str::FromStr;

use feedline_core::{Error, Result};

/// A way of storing a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A folder of image files, with a subfolder for each class.
    ImageFolder,
    /// The array files of MNIST and its relatives, plain or gzipped.
    Idx,
    /// A folder of .npy, .npz or NIfTI volumes, with images and labels paired.
    Volumes,
    /// Tar files in which the files of a sample share a name.
    WebDataset,
    /// TFRecord files of Examples or SequenceExamples.
    TfRecord,
    /// Parquet files.
    Parquet,
    /// Arrow IPC files and streams, and Hugging Face's `save_to_disk` folders.
    Arrow,
    /// The rows of .npy and .npz files.
    Npy,
    /// JSON Lines, or one JSON array of objects.
    Jsonl,
    /// CSV and TSV.
    Csv,
    /// A sample on each line.
    Text,
    /// A folder of audio files, perhaps with a subfolder for each class.
    AudioFolder,
    /// The same of video files.
    VideoFolder,
    /// The same of videos that are each a folder of images.
    FrameFolder,
    /// COCO's JSON file of boxes and masks, with its folder of images.
    Coco,
    /// Files of token ids, bare or with Megatron's index.
    Tokens,
}

impl Format {
    /// Each format's name, and then others that it goes by.
    const NAMES: [(Format, &[&str]); 16] = [
        (Format::ImageFolder, &["image_folder"]),
        (Format::Idx, &["idx"]),
        (Format::Volumes, &["volumes"]),
        (Format::WebDataset, &["webdataset", "tar"]),
        (Format::TfRecord, &["tfrecord"]),
        (Format::Parquet, &["parquet"]),
        (Format::Arrow, &["arrow"]),
        (Format::Npy, &["npy", "npz"]),
        (Format::Jsonl, &["jsonl", "json"]),
        (Format::Csv, &["csv", "tsv"]),
        (Format::Text, &["text"]),
        (Format::AudioFolder, &["audio_folder"]),
        (Format::VideoFolder, &["video_folder"]),
        (Format::FrameFolder, &["frame_folder"]),
        (Format::Coco, &["coco"]),
        (Format::Tokens, &["tokens"]),
    ];

    /// The name by which Python and the command line know the format.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1[0]
    }

    /// Whether each file is a sample, whose class is its folder.
    pub(crate) fn is_media(self) -> bool {
        matches!(self, Format::ImageFolder | Format::AudioFolder | Format::VideoFolder)
    }

    /// Whether it can be told when a file of it is whole.
    pub(crate) fn can_grow(self) -> bool {
        use Format::{AudioFolder, Coco, FrameFolder, Tokens, VideoFolder};
        !matches!(self, AudioFolder | VideoFolder | FrameFolder | Coco | Tokens)
    }

    pub(crate) fn is_text(self) -> bool {
        matches!(self, Format::Jsonl | Format::Csv | Format::Text)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::NAMES.iter().find(|(_, names)| names.contains(&name)).map(|known| known.0).ok_or_else(
            || {
                let known = Self::NAMES.map(|(_, names)| names[0]);
                Error::Argument(format!("format must be one of {known:?}, not {name:?}"))
            },
        )
    }
}
