//! Listing and reading local files, and detecting that one has changed.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Fault, Progress, Provenance, Result};
use feedline_sys::files::append_at;
use feedline_sys::{OpenFiles, ReopenCost, open_regular, require_regular};

use crate::file::{open_error, read_fault, room_for};
use crate::listing::is_litter;
use crate::{Stat, replaced};

const FINE_TICK: Duration = Duration::from_millis(10);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// A hash that changes when the file is written or replaced.
pub fn stamp(file: &Metadata) -> u64 {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    [file.ino(), file.len()].into_iter().chain(times.map(|time| time as u64)).fold(0, combine)
}

/// The current stamp of the file at `path`. Any later write is guaranteed to change it.
pub fn settled_stamp(path: &Path) -> Option<u64> {
    let file = path.metadata().ok()?;
    let changed = SystemTime::UNIX_EPOCH
        + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32);
    // Two writes within one tick of the file system's clock have the same time.
    let tick = if file.ctime_nsec() == 0 { COARSE_TICK } else { FINE_TICK };
    let Some(left) = changed.elapsed().ok().and_then(|age| tick.checked_sub(age)) else {
        return Some(stamp(&file));
    };
    std::thread::sleep(left);
    path.metadata().ok().map(|now| stamp(&now)).filter(|&now| now == stamp(&file))
}

/// The provenance of a local file that is one record.
pub fn file_provenance(path: &Path, listed: u64) -> Option<Provenance> {
    let id = hash_bytes(path.as_os_str().as_encoded_bytes());
    Some(Provenance { id, stamp: settled_stamp(path)?, listed })
}

fn describe(file: &Metadata) -> Stat {
    let written = (file.ino(), combine(file.mtime() as u64, file.mtime_nsec() as u64));
    let modified = file.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    Stat { written, modified, ..Stat::new(file.len(), Some(stamp(file))) }
}

/// The program may change its working directory while it reads.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|_| Error::Argument(format!("{path:?} is not a usable path")))
}

pub fn stat(path: &Path) -> Result<Option<Stat>> {
    match fs::metadata(path) {
        Ok(file) if file.is_dir() => Ok(None),
        Ok(file) => {
            require_regular(file.file_type()).map_err(|error| open_error(path, error))?;
            Ok(Some(describe(&file)))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(open_error(path, error)),
    }
}

pub fn list(root: &Path, depth: usize, progress: &Progress) -> Result<Vec<(PathBuf, Stat)>> {
    let mut found = Vec::new();
    let mut folders = vec![(PathBuf::new(), Vec::new())];
    while let Some((folder, mut ancestors)) = folders.pop() {
        let path = root.join(&folder);
        let unreadable = |error| open_error(&path, error);
        let opened = fs::metadata(&path).and_then(|metadata| Ok((metadata, fs::read_dir(&path)?)));
        let (metadata, entries) = match opened {
            // A subfolder may be removed while its parent is listed.
            Err(error) if error.kind() == ErrorKind::NotFound && !ancestors.is_empty() => continue,
            opened => opened.map_err(unreadable)?,
        };
        if ancestors.contains(&(metadata.dev(), metadata.ino())) {
            continue;
        }
        ancestors.push((metadata.dev(), metadata.ino()));
        for entry in entries {
            progress.check()?;
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name();
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            match fs::metadata(entry.path()) {
                _ if is_litter(&name) => {}
                Ok(file) if file.is_file() => found.push((folder.join(name), describe(&file))),
                Ok(file) if file.is_dir() && ancestors.len() <= depth => {
                    folders.push((folder.join(name), ancestors.clone()))
                }
                Ok(file) if file.is_dir() => {}
                // A broken link or a pipe is listed, so that reading it reports the problem.
                unusable if is_link || unusable.is_ok() => {
                    found.push((folder.join(name), Stat::new(1, None)));
                }
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    return Err(open_error(&entry.path(), error));
                }
                _ => {}
            }
        }
    }
    Ok(found)
}

/// One version of a local file.
pub struct LocalVersion<'a> {
    pub path: &'a Path,
    pub stat: Stat,
    /// Whether appended bytes leave it the same version.
    pub may_grow: bool,
    pub open_files: &'a OpenFiles,
}

impl LocalVersion<'_> {
    fn unchecked(&self) -> Result<Arc<File>, Fault> {
        let open = || match open_regular(self.path) {
            Ok((file, _)) => Ok(file),
            Err(error) if error.kind() == ErrorKind::NotFound && self.stat.tag.is_some() => {
                Err(replaced())
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput && self.stat.tag.is_none() => {
                Err(read_fault(error))
            }
            Err(error) => Err(Fault::fatal(error.to_string())),
        };
        let id = combine(self.stat.written.0, self.stat.tag.unwrap_or(0));
        self.open_files.get_or_open(id, ReopenCost::Cheap, open)
    }

    fn check(&self, file: &File) -> Result<(), Fault> {
        let now = file.metadata().map_err(|error| Fault::fatal(error.to_string()))?;
        let Stat { size, written, .. } = describe(&now);
        let was = self.stat;
        let has_grown = self.may_grow && written.0 == was.written.0 && size > was.size;
        if now.nlink() > 0 && (has_grown || (size, written.1) == (was.size, was.written.1)) {
            Ok(())
        } else {
            Err(replaced())
        }
    }

    pub fn open(&self) -> Result<Arc<File>, Fault> {
        let file = self.unchecked()?;
        self.check(&file).map(|()| file)
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes, Fault> {
        let file = self.unchecked()?;
        let bytes = read_at(&file, range);
        // Afterwards, so that no write can come between the check and the read.
        self.check(&file).and(bytes)
    }
}

/// Reads `range`. A file that is too short must have been replaced.
pub fn read_at(file: &File, range: Range<u64>) -> Result<Bytes, Fault> {
    let len = (range.end - range.start) as usize;
    let mut bytes = room_for(len)?;
    match append_at(file, &mut bytes, range.start, len) {
        Ok(()) => Ok(bytes.into()),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(replaced()),
        Err(error) => Err(Fault::fatal(error.to_string())),
    }
}
