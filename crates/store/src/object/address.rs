//! A path in a store, and the operations that need no version of a file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::{Fault, Progress, Result};
use feedline_sys::OpenFiles;

use super::Object;
use crate::listing::{is_litter, readable};
use crate::remote::{Remote, cloud};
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
        Self { store: self.store.clone(), path: self.path.join(name) }
    }

    /// The folder that it lies in. The top one lies in itself.
    pub fn parent(&self) -> Self {
        Self { store: self.store.clone(), path: self.path.parent().unwrap_or(&self.path).into() }
    }

    /// The same place, without any local link or `..` in its path.
    pub fn resolved(&self) -> Self {
        let path = self.local().and_then(|path| path.canonicalize().ok());
        Self { store: self.store.clone(), path: path.unwrap_or_else(|| self.path.clone()) }
    }

    /// The path, if it is a local one.
    pub fn local(&self) -> Option<&Path> {
        matches!(self.store, Store::Local(_)).then_some(&self.path)
    }

    /// The address for people, without any secret in it.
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

    pub(crate) fn in_same_store(&self, key: &str) -> Self {
        Self { store: self.store.clone(), path: key.into() }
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
        Ok(found.map(|(stat, modified)| Object::new(self.clone(), name, stat, modified)))
    }

    /// Whether a file is here. Some servers refuse access to a missing file instead of answering
    /// 404, so a refusal counts as no.
    pub fn probe(&self) -> Result<bool> {
        match &self.store {
            Store::Local(_) => Ok(local::stat(&self.path)?.is_some()),
            Store::Remote(remote) => remote.probe(self.key()),
        }
    }

    /// The files below here, down to `depth` folders, in no order. Hidden ones are left out.
    pub fn list(&self, depth: usize, progress: &Progress) -> Result<Vec<Object>> {
        self.list_with_tables(depth, progress).map(|(objects, _)| objects)
    }

    /// The same, and in a bucket the place of each table whose log lies below here.
    pub(crate) fn list_with_tables(
        &self,
        depth: usize,
        progress: &Progress,
    ) -> Result<(Vec<Object>, Vec<LoggedTable>)> {
        let mut tables = Vec::new();
        let found = match &self.store {
            Store::Local(_) => local::list(&self.path, depth, progress)?,
            Store::Remote(remote) => {
                let mut found = remote.list(self.key(), progress)?;
                let paths = found.iter().filter_map(|(path, ..)| path.to_str());
                let logs: BTreeSet<_> = paths.filter_map(TableFormat::of_log_file).collect();
                let place = |(folder, format)| (self.join(folder).place(), format);
                tables.extend(logs.into_iter().map(place));
                found.retain(|(path, ..)| !path.iter().any(is_litter));
                found
            }
        };
        let object = |(path, stat, time): (PathBuf, _, _)| {
            Object::new(self.join(&path), readable(&path), stat, time)
        };
        Ok((found.into_iter().map(object).collect(), tables))
    }

    /// The names of the files in this folder that start with `start`, without listing the others
    /// in a bucket. A web server gives none.
    pub fn names_starting_with(&self, start: &str) -> Result<Vec<String>> {
        match &self.store {
            Store::Local(_) => {
                let entries = self.path.read_dir().into_iter().flatten().flatten();
                let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
                Ok(names.filter(|name| name.starts_with(start)).collect())
            }
            Store::Remote(remote) if remote.can_list() => {
                remote.ask(self.key(), "list its files", async |cloud| {
                    cloud.names_starting_with(self.key(), start).await
                })
            }
            Store::Remote(_) => Ok(Vec::new()),
        }
    }

    /// Whether this folder has the log of a table. One that cannot be listed has none, since
    /// credentials may cover only a prefix.
    pub fn has_log(&self, format: TableFormat) -> bool {
        let log = self.join(format.log_folder());
        let is_log_file = |name: &str| format.is_log_file(name);
        match &self.store {
            Store::Local(_) => log.path.read_dir().is_ok_and(|entries| {
                let names =
                    entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
                // For most formats the folder's name says enough, even if it is empty.
                std::iter::once(String::new()).chain(names).any(|name| is_log_file(&name))
            }),
            Store::Remote(remote) => {
                let request =
                    async |cloud: &cloud::Cloud| cloud.has_file(log.key(), is_log_file).await;
                remote.ask(log.key(), "list its files", request).unwrap_or(false)
            }
        }
    }

    /// The names of the folders directly in this one that are not hidden, sorted by their bytes. A
    /// web server gives none.
    pub fn subfolders(&self, progress: &Progress) -> Result<Vec<std::ffi::OsString>> {
        match &self.store {
            Store::Local(_) => {
                let extensions = Vec::new();
                let lister = crate::listing::Lister { root: &self.path, extensions, progress };
                Ok(lister.list_one(Path::new(""))?.1)
            }
            Store::Remote(remote) if remote.can_list() => {
                let mut names = remote.ask(self.key(), "list its folders", async |cloud| {
                    cloud.subfolders(self.key()).await
                })?;
                names.retain(|name| !crate::listing::is_litter(name.as_ref()));
                names.sort_unstable();
                Ok(names.into_iter().map(Into::into).collect())
            }
            Store::Remote(_) => Ok(Vec::new()),
        }
    }

    /// The whole file, whatever its version. That it is missing is the sample's fault.
    pub fn read_whole(&self) -> Result<Bytes, Fault> {
        match &self.store {
            Store::Local(_) => {
                crate::file::read_record(&self.path, &mut Default::default()).map(Bytes::from_owner)
            }
            Store::Remote(remote) => remote.read_whole(self.key()),
        }
    }

    /// Writes a whole file at once, unless there is one.
    pub fn create(&self, contents: &[u8]) -> Result<()> {
        match &self.store {
            Store::Local(_) => local::create(&self.path, contents),
            Store::Remote(remote) => remote.create(self.key(), contents),
        }
    }
}
