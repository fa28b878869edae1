//! Reading the files whose paths are in a source's rows.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use delegate::delegate;
use serde::{Deserialize, Serialize};

use crate::{Buffer, Fault, Name, Result, has_scheme, redact_url};

/// The base of a reader's relative paths, and the places that it may read beyond the source's own.
#[derive(Clone, Default, PartialEq)]
pub struct Scope {
    /// The folder or URL that replaces the source's own.
    pub root: Option<String>,
    /// Further folders and URL prefixes.
    pub allow: Vec<String>,
    /// Whether the user asked for the paths to be read. A local table may then name any local file.
    pub is_explicit: bool,
}

/// The folder and the credentials of a source, with which the files that it names are read.
pub trait Files: Send + Sync {
    /// A reader for the paths in `field`.
    fn reader(&self, field: &str, scope: &Scope) -> Result<Arc<dyn FileReader>>;

    /// The reader with this [`FileReader::name`], if this process has created it.
    fn named(&self, name: Option<&str>) -> Option<Arc<dyn FileReader>>;

    /// Whether some of the source's rows come from another machine.
    fn has_remote_rows(&self) -> bool;

    /// Whether `path` is remote, for the reader with that name.
    fn is_remote(&self, reader: Option<&str>, path: &str) -> bool {
        self.named(reader).is_some_and(|reader| reader.is_remote(path))
    }
}

/// A file whose bytes are read by ranges.
pub trait OpenFile {
    /// Its size in bytes.
    fn size(&self) -> u64;

    /// Whether each read is a request to a server.
    fn is_remote(&self) -> bool;

    /// The bytes of `range`, which must be within the file.
    fn read(&self, range: Range<u64>) -> Result<Buffer, Fault>;
}

/// Reads files by path or URL. It refuses those outside its [`Scope`].
pub trait FileReader: Send + Sync {
    /// Its name in caches. It contains no secret, and is `None` for the default scope.
    fn name(&self) -> Option<&str>;

    /// Resolves `path`, which is in a table in `table_folder`.
    fn locate<'a>(&self, path: &'a str, table_folder: Option<&str>) -> Result<Cow<'a, str>, Fault>;

    /// The file's bytes.
    fn read(&self, path: &str) -> Result<Buffer, Fault>;

    /// Opens the file. `None` if it cannot be read by ranges; `read` then returns its bytes or the
    /// reason.
    fn open(&self, path: &str) -> Option<Box<dyn OpenFile>>;

    /// A hash of the file's location and version, if it has one. Without `asks_servers`, all remote
    /// files have the same hash.
    fn stamp(&self, path: &str, asks_servers: bool) -> Option<u64>;

    /// Whether the file is on a server.
    fn is_remote(&self, path: &str) -> bool;
}

/// The files that a sample was loaded from, besides its own record.
#[derive(Default)]
pub struct FilesRead {
    /// Whether the versions of remote files matter.
    pub asks_servers: bool,
    /// The files.
    pub files: Vec<FileRead>,
}

/// A file's version just before it was read. Caches store it.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the arguments and the result of `FileReader::stamp`")]
pub struct FileRead {
    /// The name of its reader.
    pub root: Option<String>,
    pub path: String,
    pub asks_servers: bool,
    pub stamp: Option<u64>,
}

impl FilesRead {
    /// Records a file that is about to be read.
    pub fn add(&mut self, reader: &dyn FileReader, path: &str) {
        let redacted = redact_url(path);
        // Once its login or query is redacted, the file's version cannot be requested again.
        let has_version = redacted == path || !self.asks_servers;
        self.files.push(FileRead {
            root: reader.name().map(Into::into),
            path: redacted,
            asks_servers: self.asks_servers,
            stamp: has_version.then(|| reader.stamp(path, self.asks_servers)).flatten(),
        });
    }
}

impl FileRead {
    /// Whether the file is unchanged.
    pub fn is_current(&self, files: &dyn Files, asks_servers: bool) -> bool {
        let asks_servers = self.asks_servers || asks_servers;
        let reader = files.named(self.root.as_deref());
        reader.is_some_and(|reader| reader.stamp(&self.path, asks_servers) == self.stamp)
    }
}

/// A source's [`Files`], which its schema carries to the ops. It is ignored when schemas are
/// compared.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("..")]
pub struct FileAccess(pub Option<Arc<dyn Files>>);

impl FileAccess {
    /// The access for zipped datasets: each field's paths are read as its own dataset reads them.
    ///
    /// Each part comes with its fields' names, and whether its sources are in different folders.
    pub fn zipped<'a>(parts: impl Iterator<Item = (&'a FileAccess, Vec<Name>, bool)>) -> Self {
        let part = |(own, fields, is_mixed): (&FileAccess, _, _)| {
            Some(ZippedPart { fields, files: own.0.clone()?, is_mixed })
        };
        let parts: Vec<_> = parts.filter_map(part).collect();
        if parts.is_empty() { Self(None) } else { Self(Some(Arc::new(Zipped(parts)))) }
    }
}

impl PartialEq for FileAccess {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

struct ZippedPart {
    fields: Vec<Name>,
    files: Arc<dyn Files>,
    is_mixed: bool,
}

struct Zipped(Vec<ZippedPart>);

impl Files for Zipped {
    fn reader(&self, field: &str, scope: &Scope) -> Result<Arc<dyn FileReader>> {
        let owner = self.0.iter().find(|part| part.fields.iter().any(|name| **name == *field));
        // A field that was renamed or added later may belong to any part.
        let remote = || self.0.iter().find(|part| part.files.has_remote_rows());
        let part = owner.or_else(remote).unwrap_or(&self.0[0]);
        let reader = part.files.reader(field, scope)?;
        let has_one_base = !part.is_mixed || scope.root.is_some();
        Ok(if has_one_base { reader } else { Arc::new(AbsoluteOnly(reader)) })
    }

    fn named(&self, name: Option<&str>) -> Option<Arc<dyn FileReader>> {
        self.0.iter().find_map(|part| part.files.named(name))
    }

    fn has_remote_rows(&self) -> bool {
        self.0.iter().any(|part| part.files.has_remote_rows())
    }
}

/// Refuses relative paths, for rows that may be from any of several folders.
struct AbsoluteOnly(Arc<dyn FileReader>);

impl FileReader for AbsoluteOnly {
    delegate! {
        to self.0 {
            fn name(&self) -> Option<&str>;
            fn read(&self, path: &str) -> Result<Buffer, Fault>;
            fn open(&self, path: &str) -> Option<Box<dyn OpenFile>>;
            fn stamp(&self, path: &str, asks_servers: bool) -> Option<u64>;
            fn is_remote(&self, path: &str) -> bool;
        }
    }

    fn locate<'a>(&self, path: &'a str, _: Option<&str>) -> Result<Cow<'a, str>, Fault> {
        if is_absolute_path(path) { Ok(path.into()) } else { Err(unknown_table(path)) }
    }
}

/// Whether a path in the data is an absolute path or a URL.
pub fn is_absolute_path(path: &str) -> bool {
    path.starts_with('/') || has_scheme(path)
}

/// The fault for a relative path whose table is one of several in different folders.
pub fn unknown_table(path: &str) -> Fault {
    Fault::fatal(format!(
        "the tables lie in several folders, and after a zip it is not known which of them has {:?}; \
         read the files before the zip, or pass ReadFile(root=)",
        redact_url(path)
    ))
}
