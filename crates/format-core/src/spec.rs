//! What a format's module declares about it. The list of all specs is `feedline_formats::registry`.

use std::path::Path;
use std::sync::Arc;

use feedline_core::{Result, Source};
use feedline_store::Object;

use crate::extensions::Media;
use crate::opening::{Opened, Opening};
use crate::options::ReadOptions;

/// How to recognize and read one format.
pub struct FormatSpec {
    /// Its name for `format=`, and then any aliases.
    pub names: &'static [&'static str],
    pub category: Category,
    /// The extensions of its files. Those of media files are in [`crate::extensions`] instead.
    pub extensions: &'static [&'static str],
    pub magic: &'static [Magic],
    /// Whether it can be watched or followed, which requires telling when a file is complete.
    /// For text, set it only if a finished line is a finished record.
    pub can_grow: bool,
    pub opener: Opener,
}

/// What a format's files are. In a folder of several formats, this decides which is the dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    /// Files that are always data. Files of other categories may also be sidecars of a dataset.
    Shards,
    /// A file or a folder for each sample, in a folder for each class.
    Media(Media),
    /// Binary arrays.
    Arrays,
    /// Text, which has an encoding and may be appended to.
    Text,
    /// A file that describes media files.
    Annotations,
}

/// A signature of a format in the first 512 bytes of a file, after decompression.
pub enum Magic {
    /// A test that verifies a checksum.
    Checksum(fn(&[u8]) -> bool),
    /// Fixed bytes, after their offset.
    Bytes(usize, &'static [u8]),
    /// A test that other files may pass by chance.
    Heuristic(fn(&[u8]) -> bool),
}

/// How a format is opened.
pub enum Opener {
    /// From listed files in any store.
    Shards(fn(&[Arc<Object>], &mut Opening<'_>) -> Result<Opened>),
    /// From one local file or folder.
    LocalPath(fn(&Path, &ReadOptions) -> Result<Arc<dyn Source>>),
}

impl FormatSpec {
    /// Its name for `format=`.
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// What each sample is, if the format has a folder for each class.
    pub fn media(&self) -> Option<Media> {
        match self.category {
            Category::Media(media) => Some(media),
            _ => None,
        }
    }
}

impl Magic {
    /// `None` if `head` does not match. Otherwise the match's rank: the lower, the more certain.
    pub fn rank(&self, head: &[u8]) -> Option<usize> {
        match *self {
            Magic::Checksum(test) => test(head).then_some(0),
            Magic::Bytes(offset, bytes) => {
                head.get(offset..)?.starts_with(bytes).then_some(1 + offset)
            }
            Magic::Heuristic(test) => test(head).then_some(usize::MAX),
        }
    }
}
