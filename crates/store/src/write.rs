//! Writing and removing files. A partly written file is never visible under its final name.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use feedline_core::{Error, Result, parallel};
use feedline_sys::files::start_writeback;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

use crate::remote::MultipartUpload;
use crate::{Address, Store};

const BUFFER_BYTES: usize = 256 << 10;
/// Writeback starts after this many bytes, so that the disk works while more are produced.
const WRITEBACK_BYTES: u64 = 4 << 20;

/// A file that is being written. Dropping it before `finish` leaves nothing behind.
pub struct Upload {
    address: Address,
    sink: Sink,
    hasher: Xxh3,
    bytes: u64,
}

enum Sink {
    Local { temp: BufWriter<NamedTempFile>, started: u64 },
    Remote(MultipartUpload),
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

fn temp_file_in(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)
}

fn rename(temp: NamedTempFile, path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    temp.persist(path).map(drop).map_err(|failure| failure.error)
}

impl Address {
    /// Starts a file here. On a local disk it is hidden in `temp_folder` until it is finished.
    pub fn upload(&self, temp_folder: &Address) -> Result<Upload> {
        let sink = match &self.store {
            Store::Local(_) => {
                let temp =
                    temp_file_in(&temp_folder.path).map_err(|error| unwritable(self, error))?;
                Sink::Local { temp: BufWriter::with_capacity(BUFFER_BYTES, temp), started: 0 }
            }
            Store::Remote(remote) => Sink::Remote(MultipartUpload::new(remote, self.key())),
        };
        Ok(Upload { address: self.clone(), sink, hasher: Xxh3::new(), bytes: 0 })
    }

    /// Writes or replaces a small file, without fsync: a power cut may leave it damaged.
    pub fn jot(&self, contents: &[u8]) -> Result<()> {
        let write = || {
            let mut temp = temp_file_in(self.path.parent().unwrap_or(&self.path))?;
            temp.write_all(contents).and_then(|()| rename(temp, &self.path))
        };
        match &self.store {
            Store::Local(_) => write().map_err(|error| unwritable(self, error)),
            Store::Remote(remote) => remote.put(self.key(), contents.to_vec().into()),
        }
    }

    /// Writes a whole file atomically, unless it exists.
    pub fn create(&self, contents: &[u8]) -> Result<()> {
        if let Store::Remote(remote) = &self.store {
            return remote.create(self.key(), contents);
        }
        let write = || {
            let mut temp = temp_file_in(&self.parent().path)?;
            temp.write_all(contents)?;
            temp.as_file().sync_all()?;
            temp.persist_noclobber(&self.path).map_err(io::Error::from)
        };
        match write() {
            Err(error) if !self.path.exists() => {
                Err(Error::Source(format!("cannot write {}: {error}", self.path.display())))
            }
            _ => Ok(()),
        }
    }

    /// Syncs this folder, so that its entries survive a power cut where the file system allows.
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

    /// Removes the folder and its contents, if it exists.
    pub fn remove_folder(&self) -> Result<()> {
        if self.local().is_some() {
            return self.removed(fs::remove_dir_all(&self.path));
        }
        let files = self.list(usize::MAX, &Default::default())?;
        parallel::map(&files, |file| file.address.remove()).into_iter().collect()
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
            Sink::Local { temp, started } => {
                temp.write_all(bytes).map_err(|error| unwritable(&self.address, error))?;
                // A page under writeback would block the next write to it.
                let aligned =
                    (self.bytes - temp.buffer().len() as u64) / WRITEBACK_BYTES * WRITEBACK_BYTES;
                if aligned > *started {
                    start_writeback(temp.get_ref().as_file(), *started, aligned - *started);
                    *started = aligned;
                }
                Ok(())
            }
            Sink::Remote(parts) => parts.add(bytes),
        }
    }

    /// Commits the file durably, replacing any existing one.
    pub fn finish(self) -> Result<()> {
        match self.sink {
            Sink::Local { temp, .. } => (temp.into_inner().map_err(|error| error.into_error()))
                .and_then(|temp| temp.as_file().sync_all().map(|()| temp))
                .and_then(|temp| rename(temp, &self.address.path))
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
