//! The formats, a module each.

pub mod arrays;
pub mod arrow;
pub mod idx;
pub mod image_folder;
pub mod image_list;
pub mod image_objects;
pub mod indices;
pub mod npy_rows;
pub mod opening;
pub mod packing;
pub mod projected;
pub mod records;
pub mod survey;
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
    /// A JSON object on each line.
    Jsonl,
    /// CSV and TSV.
    Csv,
    /// A sample on each line.
    Text,
}

impl Format {
    /// Each format's name, and then others that it goes by.
    const NAMES: [(Format, &[&str]); 11] = [
        (Format::ImageFolder, &["image_folder"]),
        (Format::Idx, &["idx"]),
        (Format::Volumes, &["volumes"]),
        (Format::WebDataset, &["webdataset", "tar"]),
        (Format::TfRecord, &["tfrecord"]),
        (Format::Parquet, &["parquet"]),
        (Format::Arrow, &["arrow"]),
        (Format::Npy, &["npy", "npz"]),
        (Format::Jsonl, &["jsonl"]),
        (Format::Csv, &["csv", "tsv"]),
        (Format::Text, &["text"]),
    ];

    /// The name by which Python and the command line know the format.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1[0]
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
