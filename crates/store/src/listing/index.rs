//! A compact list of files: 16 bytes and the name for each, and no allocation per file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Files in a fixed order, grouped by folder.
#[derive(Default)]
pub struct FileIndex {
    /// Each folder's path from the root, and the row of its first file.
    folders: Vec<(PathBuf, usize)>,
    names: Vec<u8>,
    name_ends: Vec<usize>,
    sizes: Vec<u64>,
}

impl FileIndex {
    /// Starts a folder, to which the files pushed next belong.
    pub fn push_folder(&mut self, path: PathBuf) {
        self.folders.push((path, self.len()));
    }

    pub fn push_file(&mut self, name: &OsStr, size: u64) {
        self.names.extend_from_slice(name.as_bytes());
        self.name_ends.push(self.names.len());
        self.sizes.push(size);
    }

    /// Moves the files of `other` to the end of this index.
    pub fn append(&mut self, other: FileIndex) {
        let rows = self.len();
        let bytes = self.names.len();
        self.folders.extend(other.folders.into_iter().map(|(path, first)| (path, rows + first)));
        self.names.extend(other.names);
        self.name_ends.extend(other.name_ends.into_iter().map(|end| bytes + end));
        self.sizes.extend(other.sizes);
    }

    pub fn shrink_to_fit(&mut self) {
        self.names.shrink_to_fit();
        self.name_ends.shrink_to_fit();
        self.sizes.shrink_to_fit();
    }

    pub fn len(&self) -> usize {
        self.sizes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn sizes(&self) -> &[u64] {
        &self.sizes
    }

    /// The paths of all folders, including those without files.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.folders.iter().map(|(path, _)| path.as_path())
    }

    /// The file's name, without its folder.
    pub fn name(&self, row: usize) -> &OsStr {
        let start = row.checked_sub(1).map_or(0, |previous| self.name_ends[previous]);
        OsStr::from_bytes(&self.names[start..self.name_ends[row]])
    }

    /// The file's path, starting from `root`.
    pub fn path(&self, root: &Path, row: usize) -> PathBuf {
        let folder = self.folders.partition_point(|&(_, first)| first <= row) - 1;
        let folder = &self.folders[folder].0;
        let name = self.name(row);
        let len = root.as_os_str().len() + folder.as_os_str().len() + name.len() + 2;
        let mut path = PathBuf::with_capacity(len);
        path.extend([root, folder, Path::new(name)]);
        path
    }
}
