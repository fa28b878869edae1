//! Writing and removing files. One that is being written is never seen under its name.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Result};
use feedline_sys::files::start_writeback;
use object_store::multipart::PartId;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

use crate::remote::Remote;
use crate::{Address, Store};

/// S3 takes 10,000 parts, so a file may have 160 GB.
const PART: usize = 16 << 20;
const BUFFER: usize = 256 << 10;
/// After so many bytes the disk is told to start, so that it works while more are made.
const WRITE_BACK: u64 = 4 << 20;

/// A file on its way. If it is dropped before `finish`, nothing stays.
pub struct Upload {
    address: Address,
    sink: Sink,
    hasher: Xxh3,
    bytes: u64,
}

enum Sink {
    Local { draft: BufWriter<NamedTempFile>, started: u64 },
    Remote(Parts),
}

struct Parts {
    remote: Arc<Remote>,
    key: String,
    pending: Vec<u8>,
    /// The store's name for the upload, once it has more than one part.
    id: Option<String>,
    sent: Vec<PartId>,
}

fn unwritable(address: &Address, error: io::Error) -> Error {
    let text = |advice| format!("cannot write {}: {error}{advice}", address.place());
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            Error::Resources(text("; make room and run it again"))
        }
        _ => Error::Source(text("")),
    }
}

/// The error behind a failed write to an [`Upload`].
pub fn write_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::Source(other.to_string()))
}

fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)
}

fn rename(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

impl Address {
    /// Starts a file here. On a local disk it lies hidden in `drafts` until it is finished.
    pub fn upload(&self, drafts: &Address) -> Result<Upload> {
        let sink = match &self.store {
            Store::Local(_) => {
                let draft = draft_in(&drafts.path).map_err(|error| unwritable(self, error))?;
                Sink::Local { draft: BufWriter::with_capacity(BUFFER, draft), started: 0 }
            }
            Store::Remote(remote) => {
                let (pending, id, sent) = Default::default();
                let remote = remote.clone();
                let key = self.key().into();
                Sink::Remote(Parts { remote, key, pending, id, sent })
            }
        };
        Ok(Upload { address: self.clone(), sink, hasher: Xxh3::new(), bytes: 0 })
    }

    /// Writes a small file, in place of any that is there. A power cut may leave it damaged.
    pub fn jot(&self, contents: &[u8]) -> Result<()> {
        let write = || {
            let mut draft = draft_in(self.path.parent().unwrap_or(&self.path))?;
            draft.write_all(contents).and_then(|()| rename(draft, &self.path))
        };
        match &self.store {
            Store::Local(_) => write().map_err(|error| unwritable(self, error)),
            Store::Remote(remote) => remote.put(self.key(), contents.to_vec().into()),
        }
    }

    /// Makes the names in this folder outlast a power cut, where the file system can.
    pub fn settle(&self) {
        if let Some(Ok(folder)) = self.local().filter(|path| path.is_dir()).map(File::open) {
            let _ = folder.sync_all();
        }
    }

    /// Removes the file, if there is one.
    pub fn remove(&self) -> Result<()> {
        match &self.store {
            Store::Local(_) => self.removed(fs::remove_file(&self.path)),
            Store::Remote(remote) => remote.delete(self.key()),
        }
    }

    /// Removes the folder with all that it holds, if there is one.
    pub fn remove_folder(&self) -> Result<()> {
        if self.local().is_some() {
            return self.removed(fs::remove_dir_all(&self.path));
        }
        let files = self.list(usize::MAX, &Default::default())?;
        crate::parallel::map(&files, |file| file.address.remove()).into_iter().collect()
    }

    fn removed(&self, result: io::Result<()>) -> Result<()> {
        match result {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::Source(format!("cannot remove {}: {error}", self.place())))
            }
            _ => Ok(()),
        }
    }
}

impl Upload {
    /// The bytes so far.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Their XXH3-64.
    pub fn checksum(&self) -> u64 {
        self.hasher.digest()
    }

    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
        match &mut self.sink {
            Sink::Local { draft, started } => {
                draft.write_all(bytes).map_err(|error| unwritable(&self.address, error))?;
                // A page that is on its way to the disk would hold up the next write to it.
                let whole = (self.bytes - draft.buffer().len() as u64) / WRITE_BACK * WRITE_BACK;
                if whole > *started {
                    start_writeback(draft.get_ref().as_file(), *started, whole - *started);
                    *started = whole;
                }
                Ok(())
            }
            Sink::Remote(parts) => parts.add(bytes),
        }
    }

    /// Puts the file in its place for good, replacing any that is there.
    pub fn finish(self) -> Result<()> {
        match self.sink {
            Sink::Local { draft, .. } => (draft.into_inner().map_err(|error| error.into_error()))
                .and_then(|draft| draft.as_file().sync_all().map(|()| draft))
                .and_then(|draft| rename(draft, &self.address.path))
                .map_err(|error| unwritable(&self.address, error)),
            Sink::Remote(parts) => parts.finish(),
        }
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Parts {
    /// All parts but the last are equally long, as some stores demand.
    fn add(&mut self, mut bytes: &[u8]) -> Result<()> {
        while self.pending.len() + bytes.len() > PART {
            let (head, rest) = bytes.split_at(PART - self.pending.len());
            self.pending.extend_from_slice(head);
            self.send()?;
            bytes = rest;
        }
        self.pending.extend_from_slice(bytes);
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        let id = match &self.id {
            Some(id) => id,
            None => self.id.insert(self.remote.begin_parts(&self.key)?),
        };
        let part = std::mem::take(&mut self.pending).into();
        self.sent.push(self.remote.put_part(&self.key, id, self.sent.len(), part)?);
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        let Some(id) = self.id.clone() else {
            return self.remote.put(&self.key, std::mem::take(&mut self.pending).into());
        };
        self.send()?;
        self.remote.join_parts(&self.key, &id, &self.sent).inspect(|()| self.id = None)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            self.remote.drop_parts(&self.key, id);
        }
    }
}
