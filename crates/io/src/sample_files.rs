//! The index of a shard whose samples each consist of whole files, as in paired and metadata folders.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::Fault;
use feedline_core::seed::{combine, hash_bytes};
use feedline_formats::media_folder::read_file;
use feedline_store::sharded::Texts;
use feedline_store::{Address, Object, Replicas};

pub struct SampleFiles {
    pub root: Address,
    pub replicas: Option<Arc<Replicas>>,
    /// Each file's path from the root.
    pub paths: Texts,
    pub keys: Texts,
    /// The bytes before each sample, followed by the total.
    pub starts: Vec<u64>,
    /// Whether every remote file has a version.
    pub is_versioned: bool,
}

impl SampleFiles {
    pub fn new(root: Address, replicas: Option<Arc<Replicas>>) -> Self {
        let paths = Texts::default();
        Self { root, replicas, paths, keys: Texts::default(), starts: vec![0], is_versioned: true }
    }

    /// Adds a sample that reads `files`. The caller adds their paths.
    pub fn push_sample<'a>(&mut self, key: &str, files: impl Iterator<Item = &'a Object>) {
        let mut end = self.bytes();
        for file in files {
            end += file.size;
            self.is_versioned &= !file.is_remote() || file.version().is_some();
        }
        self.starts.push(end);
        self.keys.push(key.as_bytes());
    }

    pub fn bytes(&self) -> u64 {
        self.starts[self.keys.len()]
    }

    pub fn keys_hash(&self) -> u64 {
        (0..self.keys.len()).filter_map(|row| self.keys.get(row)).map(hash_bytes).fold(0, combine)
    }

    pub fn path(&self, file: usize) -> &[u8] {
        self.paths.get(file).unwrap_or_default()
    }

    pub fn address(&self, file: usize) -> Address {
        self.root.join(OsStr::from_bytes(self.path(file)))
    }

    /// Reads a whole file, falling back on the mirrors.
    pub fn read(&self, file: usize) -> Result<Bytes, Fault> {
        read_file(&self.root, self.replicas.as_deref(), self.path(file))
    }
}

/// Implements the `Shard` methods that follow from the [`SampleFiles`] in the given field.
macro_rules! forward_to_sample_files {
    ($($field:ident).+) => {
        fn size(&self) -> u64 {
            self.$($field).+.bytes()
        }

        fn is_remote(&self) -> bool {
            self.$($field).+.root.local().is_none()
        }

        fn is_versioned(&self) -> bool {
            self.$($field).+.is_versioned
        }

        fn rows(&self) -> u64 {
            self.$($field).+.keys.len() as u64
        }

        fn access(&self) -> feedline_core::Access {
            use feedline_core::Access;
            if self.is_remote() { Access::Objects } else { Access::Direct }
        }

        fn blocks(&self) -> Vec<feedline_core::Block> {
            feedline_core::Block::even(self.rows(), self.size())
        }

        fn span(&self, rows: Range<u64>) -> Option<u64> {
            let starts = &self.$($field).+.starts;
            Some(starts[rows.end as usize] - starts[rows.start as usize])
        }

        fn key(&self, row: u64) -> Option<&[u8]> {
            self.$($field).+.keys.get(row as usize)
        }
    };
}

pub(crate) use forward_to_sample_files;
