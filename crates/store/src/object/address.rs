//! A path in a store, and the operations that do not depend on a file's version.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::{Error, Fault, Progress, Result};
use feedline_sys::OpenFiles;

use super::Object;
use crate::file::read_record;
use crate::listing::{Lister, is_litter, readable};
use crate::remote::Remote;
use crate::{LoggedTable, TableFormat, local};

#[derive(Clone)]
pub enum Store {
    Local(Arc<OpenFiles>),
    Remote(Arc<Remote>),
}

/// A path in a store.
#[derive(Clone)]
pub struct Address {
    pub(crate) store: Store,
    pub(crate) path: PathBuf,
}

impl Address {
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.with_path(self.path.join(name))
    }

    /// The parent folder. The root is its own parent.
    pub fn parent(&self) -> Self {
        self.with_path(self.path.parent().unwrap_or(&self.path))
    }

    /// The same location, with local links and `..` resolved.
    pub fn resolved(&self) -> Self {
        let path = self.local().and_then(|path| path.canonicalize().ok());
        self.with_path(path.as_ref().unwrap_or(&self.path))
    }

    /// The path, if it is a local one.
    pub fn local(&self) -> Option<&Path> {
        matches!(self.store, Store::Local(_)).then_some(&self.path)
    }

    /// The address for messages, with secrets redacted.
    pub fn place(&self) -> String {
        match &self.store {
            Store::Local(_) => readable(&self.path),
            Store::Remote(remote) => remote.place(self.key()),
        }
    }

    /// The whole URL with its secrets, if it is remote.
    pub(crate) fn url(&self) -> Option<String> {
        let Store::Remote(remote) = &self.store else { return None };
        Some(remote.url(self.key()))
    }

    pub(crate) fn with_path(&self, path: impl Into<PathBuf>) -> Self {
        Self { store: self.store.clone(), path: path.into() }
    }

    pub(crate) fn open_files(&self) -> &OpenFiles {
        match &self.store {
            Store::Local(files) => files,
            Store::Remote(remote) => &remote.copies,
        }
    }

    pub fn can_list(&self) -> bool {
        match &self.store {
            Store::Local(_) => self.path.is_dir(),
            Store::Remote(remote) => remote.can_list(),
        }
    }

    pub(crate) fn key(&self) -> &str {
        self.path.to_str().unwrap_or_default()
    }

    /// The file here, or `None` if there is none or it is a folder.
    pub fn object(&self, name: String) -> Result<Option<Object>> {
        let found = match &self.store {
            Store::Local(_) => local::stat(&self.path)?,
            Store::Remote(remote) => remote.stat(self.key())?,
        };
        Ok(found.map(|stat| Object::new(self.clone(), name, stat)))
    }

    /// Whether a file is here. Some servers refuse access to a missing file instead of answering
    /// 404, so a refusal counts as no.
    pub fn probe(&self) -> Result<bool> {
        match &self.store {
            Store::Local(_) => Ok(local::stat(&self.path)?.is_some()),
            Store::Remote(remote) => remote.probe(self.key()),
        }
    }

    /// The files below here, down to `depth` folders, unsorted. Hidden ones are skipped.
    pub fn list(&self, depth: usize, progress: &Progress) -> Result<Vec<Object>> {
        self.walk(depth, &mut Vec::new(), progress)
    }

    /// As `list`. In a bucket, it also adds to `tables` each table whose log is below here.
    pub(crate) fn walk(
        &self,
        depth: usize,
        tables: &mut Vec<LoggedTable>,
        progress: &Progress,
    ) -> Result<Vec<Object>> {
        let found = match &self.store {
            Store::Local(_) => local::list(&self.path, depth, progress)?,
            Store::Remote(remote) => {
                let mut found = remote.list(self.key(), progress)?;
                let paths = found.iter().filter_map(|(path, _)| path.to_str());
                let logs: BTreeSet<_> = paths.filter_map(TableFormat::of_log_file).collect();
                tables.extend(
                    logs.iter().map(|&(folder, format)| (self.join(folder).place(), format)),
                );
                found.retain(|(path, _)| !path.iter().any(is_litter));
                found
            }
        };
        let object =
            |(path, stat): (PathBuf, _)| Object::new(self.join(&path), readable(&path), stat);
        Ok(found.into_iter().map(object).collect())
    }

    fn local_names(&self) -> std::io::Result<impl Iterator<Item = String>> {
        Ok(self.path.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok()))
    }

    /// The names of the files in this folder that start with `start`. In a bucket, the others are not
    /// listed. A web server returns none.
    pub fn names_starting_with(&self, start: &str) -> Result<Vec<String>> {
        let Store::Remote(remote) = &self.store else {
            let names = self.local_names().into_iter().flatten();
            return Ok(names.filter(|name| name.starts_with(start)).collect());
        };
        if remote.can_list() {
            remote.names_starting_with(self.key(), start)
        } else {
            Ok(Vec::new())
        }
    }

    /// Whether this folder has the log of a table. One that cannot be listed has none, since
    /// credentials may cover only a prefix.
    pub fn has_log(&self, format: TableFormat) -> bool {
        let log = self.join(format.log_folder());
        let is_log_file = |name: &str| format.is_log_file(name);
        match &self.store {
            // For most formats the folder's name is enough, even if it is empty.
            Store::Local(_) => log
                .local_names()
                .is_ok_and(|mut names| is_log_file("") || names.any(|name| is_log_file(&name))),
            Store::Remote(remote) => remote.has_file(log.key(), is_log_file).unwrap_or(false),
        }
    }

    /// The names of the direct subfolders that are not hidden, sorted. A web server returns none.
    pub fn subfolders(&self, progress: &Progress) -> Result<Vec<OsString>> {
        match &self.store {
            Store::Local(_) => {
                let lister = Lister { root: &self.path, extensions: Vec::new(), progress };
                Ok(lister.list_one(Path::new(""))?.1)
            }
            Store::Remote(remote) if remote.can_list() => remote.subfolders(self.key()),
            Store::Remote(_) => Ok(Vec::new()),
        }
    }

    /// Reads the whole file, whatever its version. A missing file is bad data.
    pub fn read_whole(&self) -> Result<Bytes, Fault> {
        match &self.store {
            Store::Local(_) => {
                Ok(Bytes::from_owner(read_record(&self.path, &mut Default::default())?))
            }
            Store::Remote(remote) => remote.read_whole(self.key()),
        }
    }

    /// Reads the current version of the file, if there is one.
    pub fn read_if_exists(&self) -> Result<Option<Bytes>> {
        let Some(object) = self.object(String::new())? else { return Ok(None) };
        let unreadable = |fault: Fault| Error::Source(fault.about(&self.place()).reason().into());
        object.read(0..object.size).map(Some).map_err(unreadable)
    }
}
