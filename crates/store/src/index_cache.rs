//! Indexes in the user's cache folder. Each is built once, however many processes need it.
//!
//! A file contains magic bytes, a hash of the object's version, a checksum, and the index. On any
//! mismatch the index is rebuilt, so a truncated file does no harm.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Fault, Progress, cache_folder, lock_file, parallel};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Object;
use crate::file::guarded;

/// Its last byte is the version of every index's layout and meaning.
const MAGIC: &[u8; 16] = b"feedline index \x01";

/// Each object's index, built in parallel where it is not in the cache.
///
/// `kind` names everything that an index depends on besides the object. If the cache is unusable, a
/// warning is added to `notes`.
pub fn indexes<T: Serialize + DeserializeOwned + Send>(
    objects: &[Arc<Object>],
    kind: &str,
    progress: &Progress,
    notes: &mut Vec<String>,
    build: impl Fn(&Arc<Object>) -> Result<T, Fault> + Sync,
) -> Vec<Result<T, Fault>> {
    let folder = cache_folder("indexes");
    let failure = OnceLock::new();
    let build = |object: &Arc<Object>| guarded(|| build(object));
    let open = |object: &Object| {
        let folder = folder.as_ref().map_err(ToString::to_string)?;
        let id = combine(object.identity(), hash_bytes(kind.as_bytes()));
        let path = folder.join(format!("{id:016x}.index"));
        let entry = object.version().map(|version| Entry::open(path, version));
        entry.transpose().map_err(|error| error.to_string())
    };
    let get = |object: &Arc<Object>, waits: bool| {
        if let Err(stop) = progress.check() {
            return Some(Err(stop.into()));
        }
        let index = match open(object).map_err(|error| failure.set(error)) {
            Ok(Some(entry)) => entry.get(waits, progress, &failure, || build(object))?,
            _ => build(object),
        };
        progress.count_file();
        Some(index)
    };
    // What another process is building is left for last, so that ranks divide the work.
    let mut found = parallel::map(objects, |object| get(object, false));
    let left: Vec<usize> = (0..found.len()).filter(|&at| found[at].is_none()).collect();
    for (&at, index) in left.iter().zip(parallel::map(&left, |&at| get(&objects[at], true))) {
        found[at] = index;
    }
    if let Some(error) = failure.get() {
        let effect = "so each open builds them; set FEEDLINE_CACHE_DIR";
        notes.push(format!("its indexes cannot be kept ({error}), {effect}"));
    }
    found.into_iter().flatten().collect()
}

struct Entry {
    file: File,
    version: u64,
}

impl Entry {
    fn open(path: PathBuf, version: u64) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        // A cache that was filled beforehand may be read-only.
        let file = options.open(&path).or_else(|error| File::open(&path).map_err(|_| error))?;
        Ok(Self { file, version })
    }

    /// `None` if another process is building it, unless this one `waits`.
    fn get<T: Serialize + DeserializeOwned>(
        &self,
        waits: bool,
        progress: &Progress,
        failure: &OnceLock<String>,
        build: impl FnOnce() -> Result<T, Fault>,
    ) -> Option<Result<T, Fault>> {
        if let Some(index) = self.read() {
            return Some(Ok(index));
        }
        // On a file system without locks, the work is merely done twice.
        if !waits && matches!(self.file.try_lock(), Err(TryLockError::WouldBlock)) {
            return None;
        }
        if let Err(stop) = lock_file(&self.file, progress) {
            return Some(Err(stop.into()));
        }
        let keep =
            |index: &T| _ = self.write(index).map_err(|error| failure.set(error.to_string()));
        let index = self.read().map_or_else(|| build().inspect(keep), Ok);
        // Closing is not enough if the process has forked meanwhile.
        let _ = self.file.unlock();
        Some(index)
    }

    fn header(&self, body: &[u8]) -> Vec<u8> {
        [&MAGIC[..], &self.version.to_le_bytes(), &hash_bytes(body).to_le_bytes()].concat()
    }

    fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let mut file = &self.file;
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).ok()?;
        let (header, body) = bytes.split_at_checked(MAGIC.len() + 16)?;
        postcard::from_bytes(Some(body).filter(|body| header == self.header(body))?).ok()
    }

    fn write(&self, index: &impl Serialize) -> io::Result<()> {
        let mut body = Vec::new();
        let size = postcard::serialize_with_flavor(index, postcard::ser_flavors::Size::default());
        body.try_reserve_exact(size.map_err(io::Error::other)?)?;
        let body = postcard::to_extend(index, body).map_err(io::Error::other)?;
        let header = self.header(&body);
        self.file.set_len(0)?;
        self.file.write_all_at(&body, header.len() as u64)?;
        self.file.write_all_at(&header, 0)
    }
}
