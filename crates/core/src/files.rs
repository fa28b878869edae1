//! Files that a source's rows name.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Buffer, Context, Fault, Name, Result, Schema, redact_url};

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

/// A file whose bytes are read by ranges.
pub trait OpenFile {
    /// Its size in bytes.
    fn size(&self) -> u64;

    /// Whether each read is a request to a server.
    fn is_remote(&self) -> bool;

    /// The bytes of `range`, which lies within the file.
    fn read(&self, range: Range<u64>) -> Result<Buffer, Fault>;
}

/// Reads files by path or URL. It refuses those outside its [`Scope`].
pub trait FileReader: Send + Sync {
    /// What caches know it by. It has no secret in it, and is `None` for the default scope.
    fn name(&self) -> Option<&str>;

    /// What to read for `path`, which is in a table that lies in `table_folder`.
    fn locate<'a>(&self, path: &'a str, table_folder: Option<&str>) -> Result<Cow<'a, str>, Fault>;

    /// The file's bytes.
    fn read(&self, path: &str) -> Result<Buffer, Fault>;

    /// The file, unread. `None` if it cannot be read by ranges; `read` then gives it, or the reason.
    fn open(&self, path: &str) -> Option<Box<dyn OpenFile>>;

    /// A hash of the file's place and version, if it has one. Unless it `asks_servers`, that of
    /// every remote file is the same.
    fn stamp(&self, path: &str, asks_servers: bool) -> Option<u64>;

    /// Whether the file lies on a server.
    fn is_remote(&self, path: &str) -> bool;
}

impl dyn FileReader {
    /// What to read for `path` of the current sample. A cache learns that it is read.
    pub fn locate_for_sample<'a>(
        &self,
        path: &'a str,
        cx: &mut Context,
    ) -> Result<Cow<'a, str>, Fault> {
        let path = self.locate(path, cx.table_folder.as_deref())?;
        if let Some(read) = &mut cx.files_read {
            read.add(self, &path);
        }
        Ok(path)
    }

    /// The bytes of that file.
    pub fn read_for_sample(&self, path: &str, cx: &mut Context) -> Result<Buffer, Fault> {
        self.read(&self.locate_for_sample(path, cx)?)
    }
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
        let redacted = redact_url(path);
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
    /// Each schema comes with whether its dataset joins sources in different places.
    pub fn zipped<'a>(parts: impl Iterator<Item = (&'a Schema, bool)>) -> Self {
        let part = |(schema, is_mixed): (&Schema, bool)| {
            let fields = schema.fields.iter().map(|field| field.name.clone()).collect();
            Some(ZippedPart { fields, files: schema.home.0.clone()?, is_mixed })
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
    is_mixed: bool,
}

struct Zipped(Vec<ZippedPart>);

impl Files for Zipped {
    fn reader(&self, field: &str, scope: &Scope) -> Result<Arc<dyn FileReader>> {
        let owner = self.0.iter().find(|part| part.fields.iter().any(|name| **name == *field));
        // A field that was renamed or made later may be any part's.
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
    fn name(&self) -> Option<&str> {
        self.0.name()
    }

    fn locate<'a>(&self, path: &'a str, _: Option<&str>) -> Result<Cow<'a, str>, Fault> {
        if is_absolute_path(path) { Ok(path.into()) } else { Err(unknown_table(path)) }
    }

    fn read(&self, path: &str) -> Result<Buffer, Fault> {
        self.0.read(path)
    }

    fn open(&self, path: &str) -> Option<Box<dyn OpenFile>> {
        self.0.open(path)
    }

    fn stamp(&self, path: &str, asks_servers: bool) -> Option<u64> {
        self.0.stamp(path, asks_servers)
    }

    fn is_remote(&self, path: &str) -> bool {
        self.0.is_remote(path)
    }
}

/// Whether `text` starts with a scheme and `://`.
#[doc(hidden)]
pub fn has_scheme(text: &str) -> bool {
    let is_scheme_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '+';
    text.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(is_scheme_letter))
}

/// Whether a path in the data is an absolute path or a URL.
#[doc(hidden)]
pub fn is_absolute_path(path: &str) -> bool {
    path.starts_with('/') || has_scheme(path)
}

/// The fault for a relative path whose table is one of several in different folders.
#[doc(hidden)]
pub fn unknown_table(path: &str) -> Fault {
    Fault::fatal(format!(
        "the tables lie in several folders, and after a zip it is not known which of them has {:?}; \
         read the files before the zip, or pass ReadFile(root=)",
        redact_url(path)
    ))
}
