//! Local files.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Fault, PerProcess, Progress, Provenance, Result};

use super::{Object, Stat, replaced};
use crate::file::{open_error, room_for};
use crate::listing::is_litter;
use crate::lock;

/// A quarter of the descriptors that many systems allow a process.
const MOST_OPEN_FILES: usize = 256;
const FINE_TICK: Duration = Duration::from_millis(10);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// The files that are open, by a hash of their path and version.
pub type OpenFiles = Mutex<HashMap<u64, Arc<File>>>;

/// A hash that changes when the file is written or replaced.
pub fn stamp(file: &Metadata) -> u64 {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    [file.ino(), file.len()].into_iter().chain(times.map(|time| time as u64)).fold(0, combine)
}

/// The stamp of the file at `path` now. A write that follows will change it.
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
    Some(Provenance {
        id: hash_bytes(path.as_os_str().as_encoded_bytes()),
        stamp: settled_stamp(path)?,
        listed,
    })
}

fn describe(file: &Metadata) -> (Stat, SystemTime) {
    let written = (file.ino(), combine(file.mtime() as u64, file.mtime_nsec() as u64));
    let stat = Stat { size: file.len(), tag: Some(stamp(file)), written, takes_ranges: true };
    (stat, file.modified().unwrap_or(SystemTime::UNIX_EPOCH))
}

/// The program may change its working directory while it reads.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|_| Error::Argument(format!("{path:?} is not a usable path")))
}

pub fn stat(path: &Path) -> Result<Option<(Stat, SystemTime)>> {
    match fs::metadata(path) {
        Ok(file) => Ok(file.is_file().then(|| describe(&file))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(open_error(path, error)),
    }
}

pub fn list(
    root: &Path,
    depth: usize,
    progress: &Progress,
) -> Result<Vec<(PathBuf, Stat, SystemTime)>> {
    let (mut found, mut folders) = (Vec::new(), vec![(PathBuf::new(), Vec::new())]);
    while let Some((folder, mut ancestors)) = folders.pop() {
        let path = root.join(&folder);
        let unreadable = |error| open_error(&path, error);
        let (own, entries) = match fs::metadata(&path)
            .and_then(|own| Ok((own, fs::read_dir(&path)?)))
        {
            // A subfolder may be removed while its parent is listed.
            Err(error) if error.kind() == ErrorKind::NotFound && !ancestors.is_empty() => continue,
            opened => opened.map_err(unreadable)?,
        };
        if ancestors.contains(&(own.dev(), own.ino())) {
            continue;
        }
        ancestors.push((own.dev(), own.ino()));
        for entry in entries {
            progress.check()?;
            let entry = entry.map_err(unreadable)?;
            let (name, is_link) =
                (entry.file_name(), entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            match fs::metadata(entry.path()) {
                _ if is_litter(&name) => {}
                Ok(file) if file.is_file() => {
                    let (stat, modified) = describe(&file);
                    found.push((folder.join(name), stat, modified));
                }
                Ok(file) if file.is_dir() && ancestors.len() <= depth => {
                    folders.push((folder.join(name), ancestors.clone()))
                }
                // A broken link stays, so that it is reported if it was to be read.
                Err(_) if is_link => {
                    let stat = Stat { size: 1, tag: None, written: (0, 0), takes_ranges: true };
                    found.push((folder.join(name), stat, SystemTime::UNIX_EPOCH));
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

/// The file with `id` in `files`, from `open` if it is not there.
pub fn kept_open(
    files: &OpenFiles,
    id: u64,
    open: impl FnOnce() -> Result<File, Fault>,
) -> Result<Arc<File>, Fault> {
    if let Some(file) = lock(files).get(&id) {
        return Ok(file.clone());
    }
    let (file, mut files) = (Arc::new(open()?), lock(files));
    if let Some(&any) = files.keys().next().filter(|_| files.len() >= MOST_OPEN_FILES) {
        files.remove(&any);
    }
    files.insert(id, file.clone());
    Ok(file)
}

fn unchecked(object: &Object) -> Result<Arc<File>, Fault> {
    let open = || match File::open(&object.address.path) {
        Err(error) if error.kind() == ErrorKind::NotFound && object.stat.tag.is_some() => {
            Err(replaced())
        }
        opened => opened.map_err(|error| Fault::fatal(error.to_string())),
    };
    kept_open(
        object.address.open_files(),
        combine(object.stat.written.0, object.stat.tag.unwrap_or(0)),
        open,
    )
}

fn check(object: &Object, file: &File) -> Result<(), Fault> {
    let now = file.metadata().map_err(|error| Fault::fatal(error.to_string()))?;
    let (Stat { size, written, .. }, was) = (describe(&now).0, object.stat);
    let has_grown = object.may_grow && written.0 == was.written.0 && size > was.size;
    if now.nlink() > 0 && (has_grown || (size, written.1) == (was.size, was.written.1)) {
        Ok(())
    } else {
        Err(replaced())
    }
}

pub fn open(object: &Object) -> Result<Arc<File>, Fault> {
    let file = unchecked(object)?;
    check(object, &file).map(|()| file)
}

pub fn read(object: &Object, range: Range<u64>) -> Result<Bytes, Fault> {
    let file = unchecked(object)?;
    let bytes = read_at(&file, range);
    // Afterwards, so that no write can come between the check and the read.
    check(object, &file).and(bytes)
}

/// Unlike `read_exact_at`, this need not clear the memory first.
pub fn read_at(file: &File, range: Range<u64>) -> Result<Bytes, Fault> {
    let len = (range.end - range.start) as usize;
    let mut bytes = room_for(len)?;
    while bytes.len() < len {
        let (filled, spare) = (bytes.len(), bytes.spare_capacity_mut().as_mut_ptr());
        let offset = (range.start + filled as u64) as libc::off_t;
        // SAFETY: there is room for `len` bytes, and the call initialises as many as it returns.
        match unsafe { libc::pread(file.as_raw_fd(), spare.cast(), len - filled, offset) } {
            0 => return Err(replaced()),
            // SAFETY: as above.
            count @ 1.. => unsafe { bytes.set_len(filled + count as usize) },
            _ if io::Error::last_os_error().kind() == ErrorKind::Interrupted => {}
            _ => return Err(Fault::fatal(io::Error::last_os_error().to_string())),
        }
    }
    Ok(bytes.into())
}

pub fn create(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let write = || {
        fs::create_dir_all(folder)?;
        let shared = fs::Permissions::from_mode(0o666);
        let mut draft = tempfile::Builder::new().permissions(shared).tempfile_in(folder)?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(path).map(drop).map_err(|failure| failure.error)
    };
    match write() {
        Err(error) if !path.exists() => {
            Err(Error::Source(format!("cannot write {}: {error}", path.display())))
        }
        _ => Ok(()),
    }
}

/// What the local files of one source share. They are closed with it.
#[derive(Default)]
pub struct Local(pub PerProcess<OpenFiles>);
