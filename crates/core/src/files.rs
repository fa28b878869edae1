//! Files that a source's rows name.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Buffer, Fault};

/// Reads whole files by path or URL, with the folder and the credentials of a source.
pub trait Files: Send + Sync {
    /// The file at `path`. If that is relative, it starts from `root`, or else from the source.
    fn read(&self, root: Option<&str>, path: &str) -> Result<Buffer, Fault>;

    /// A hash of that file's place and version, if it has one. Unless it `asks_servers`, that of
    /// every remote file is the same.
    fn stamp(&self, root: Option<&str>, path: &str, asks_servers: bool) -> Option<u64>;

    /// Whether that file lies on a server.
    fn is_remote(&self, root: Option<&str>, path: &str) -> bool;
}

/// The files that a sample has been made from, beside its own record.
#[derive(Default)]
pub struct FilesRead {
    /// Whether the versions of remote files matter.
    pub asks_servers: bool,
    /// The files.
    pub files: Vec<FileRead>,
}

/// A file, as it was just before it was read.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the arguments and the result of `Files::stamp`")]
pub struct FileRead {
    pub root: Option<String>,
    pub path: String,
    pub asks_servers: bool,
    pub stamp: Option<u64>,
}

impl FilesRead {
    /// Notes a file that is about to be read.
    pub fn add(&mut self, files: &dyn Files, root: Option<&str>, path: &str) {
        let (asks_servers, stamp) = (self.asks_servers, files.stamp(root, path, self.asks_servers));
        self.files.push(FileRead {
            root: root.map(Into::into),
            path: path.into(),
            asks_servers,
            stamp,
        });
    }
}

impl FileRead {
    /// Whether the file is still as it was.
    pub fn is_current(&self, files: &dyn Files, asks_servers: bool) -> bool {
        files.stamp(self.root.as_deref(), &self.path, self.asks_servers || asks_servers)
            == self.stamp
    }
}

/// A source's [`Files`], which its schema takes to the ops. It is no part of what a schema says.
#[derive(Clone, Default)]
pub struct Home(pub Option<Arc<dyn Files>>);

impl PartialEq for Home {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
