//! Files that a source's rows name.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Buffer, Fault, Name, Result, Schema, redact_url};

/// Where a reader's paths start from, and where they may point beyond what the source permits.
#[derive(Clone, Default, PartialEq)]
pub struct Scope {
    /// The folder or URL that takes the place of the source's own.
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

    /// The reader with this [`FileReader::name`], if this process has made it.
    fn named(&self, name: Option<&str>) -> Option<Arc<dyn FileReader>>;

    /// Whether some of the source's rows come from another machine.
    fn has_remote_rows(&self) -> bool;

    /// Whether `path` lies on a server, for the reader with that name.
    fn is_remote(&self, reader: Option<&str>, path: &str) -> bool {
        self.named(reader).is_some_and(|reader| reader.is_remote(path))
    }
}

/// Reads whole files by path or URL. It refuses those outside its [`Scope`].
pub trait FileReader: Send + Sync {
    /// What caches know it by. It has no secret in it, and is `None` for the default scope.
    fn name(&self) -> Option<&str>;

    /// The file's bytes.
    fn read(&self, path: &str) -> Result<Buffer, Fault>;

    /// A hash of the file's place and version, if it has one. Unless it `asks_servers`, that of
    /// every remote file is the same.
    fn stamp(&self, path: &str, asks_servers: bool) -> Option<u64>;

    /// Whether the file lies on a server.
    fn is_remote(&self, path: &str) -> bool;
}

/// The files that a sample has been made from, beside its own record.
#[derive(Default)]
pub struct FilesRead {
    /// Whether the versions of remote files matter.
    pub asks_servers: bool,
    /// The files.
    pub files: Vec<FileRead>,
}

/// A file, as it was just before it was read. Caches store it.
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
    /// Notes a file that is about to be read.
    pub fn add(&mut self, reader: &dyn FileReader, path: &str) {
        let mut redacted = redact_url(path);
        // A relative path on a web server may have a query too.
        if let Some(query) = redacted.find('?').filter(|_| reader.is_remote(path)) {
            redacted.truncate(query);
        }
        // Without its login or its query, the file's version could not be asked for again.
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
    /// Whether the file is still as it was.
    pub fn is_current(&self, files: &dyn Files, asks_servers: bool) -> bool {
        let asks_servers = self.asks_servers || asks_servers;
        let reader = files.named(self.root.as_deref());
        reader.is_some_and(|reader| reader.stamp(&self.path, asks_servers) == self.stamp)
    }
}

/// A source's [`Files`], which its schema takes to the ops. It is no part of what a schema says.
#[derive(Clone, Default)]
pub struct Home(pub Option<Arc<dyn Files>>);

impl Home {
    /// For datasets side by side. Each field's paths are read as its own dataset reads them.
    pub fn zipped<'a>(parts: impl Iterator<Item = &'a Schema>) -> Self {
        let part = |schema: &Schema| {
            let fields = schema.fields.iter().map(|field| field.name.clone()).collect();
            Some(ZippedPart { fields, files: schema.home.0.clone()? })
        };
        let parts: Vec<_> = parts.filter_map(part).collect();
        if parts.is_empty() { Self(None) } else { Self(Some(Arc::new(Zipped(parts)))) }
    }
}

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

struct ZippedPart {
    fields: Vec<Name>,
    files: Arc<dyn Files>,
}

struct Zipped(Vec<ZippedPart>);

impl Files for Zipped {
    fn reader(&self, field: &str, scope: &Scope) -> Result<Arc<dyn FileReader>> {
        let owner = self.0.iter().find(|part| part.fields.iter().any(|name| **name == *field));
        // A field that was renamed or made later may be any part's.
        let remote = || self.0.iter().find(|part| part.files.has_remote_rows());
        owner.or_else(remote).unwrap_or(&self.0[0]).files.reader(field, scope)
    }

    fn named(&self, name: Option<&str>) -> Option<Arc<dyn FileReader>> {
        self.0.iter().find_map(|part| part.files.named(name))
    }

    fn has_remote_rows(&self) -> bool {
        self.0.iter().any(|part| part.files.has_remote_rows())
    }
}
