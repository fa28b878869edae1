//! Opening files without blocking, and the process's budget of file descriptors.
//!
//! Of the process's limit, a quarter is for files that stay open and a quarter for requests in
//! flight. The rest is left to idle connections, worker processes and the user's program.

use std::collections::HashMap;
use std::fs::{File, FileType, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::{PerProcess, lock};

/// More would push the program's own descriptors beyond 1,023, the highest that `select` takes.
const MAX_OPEN_FILES: usize = 768;

static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();

fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit as usize)
}

/// How many descriptors the process may spend on open files, and as many again on requests.
pub fn descriptor_budget() -> usize {
    (descriptor_limit() / 4).max(1)
}

/// Whether the process uses three quarters of its limit or more.
pub fn descriptors_are_scarce() -> bool {
    // A new descriptor gets the lowest free number.
    match File::open("/dev/null") {
        Ok(probe) => probe.as_raw_fd() as usize >= 3 * descriptor_budget(),
        Err(error) => error.raw_os_error() == Some(libc::EMFILE),
    }
}

/// An error unless `kind` is that of a regular file.
pub fn require_regular(kind: FileType) -> io::Result<()> {
    let name = match kind {
        _ if kind.is_file() => return Ok(()),
        _ if kind.is_dir() => return Err(io::Error::from_raw_os_error(libc::EISDIR)),
        _ if kind.is_fifo() => "a named pipe",
        _ if kind.is_socket() => "a socket",
        _ => "a device",
    };
    let reason = format!("it is {name}, not a regular file; save its contents to a file");
    Err(io::Error::new(ErrorKind::InvalidInput, reason))
}

/// Opens a regular file for reading. A named pipe, on which `File::open` would block, is an error.
pub fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let open = |flags| File::options().read(true).custom_flags(flags | libc::O_NOCTTY).open(path);
    let file = match open(libc::O_NONBLOCK) {
        Ok(file) => file,
        Err(error) => {
            // A socket cannot be opened at all.
            path.metadata().map_or(Ok(()), |found| require_regular(found.file_type()))?;
            // A file server may hold a lease on a regular file, which a blocking open waits out.
            if error.kind() != ErrorKind::WouldBlock {
                return Err(error);
            }
            open(0)?
        }
    };
    let metadata = file.metadata()?;
    require_regular(metadata.file_type())?;
    Ok((file, metadata))
}

/// The contents of a regular file.
pub fn read_regular(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut open_regular(path)?.0, &mut bytes)?;
    Ok(bytes)
}

/// The cost of reopening a file after it was closed. Cheaper ones are closed first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReopenCost {
    /// It is opened again.
    Cheap,
    /// It has no name, and is downloaded again.
    Costly,
}

struct Entry {
    file: Arc<File>,
    reopen_cost: ReopenCost,
    last_use: u64,
}

#[derive(Default)]
struct Pool {
    /// By owner, and by the owner's id for the file.
    entries: HashMap<(u64, u64), Entry>,
    uses: u64,
}

impl Pool {
    fn evict(&mut self) -> Option<Entry> {
        let entries = self.entries.iter();
        let (&key, _) = entries.min_by_key(|(_, entry)| (entry.reopen_cost, entry.last_use))?;
        self.entries.remove(&key)
    }
}

/// One owner's files in the process's pool, which closes the least recently used beyond its
/// budget. They are closed with their owner.
pub struct OpenFiles {
    owner: u64,
}

impl Default for OpenFiles {
    fn default() -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        Self { owner: OWNERS.fetch_add(1, Relaxed) }
    }
}

impl OpenFiles {
    /// The file with `id`, from `open` if it is not in the pool.
    pub fn get_or_open<E>(
        &self,
        id: u64,
        reopen_cost: ReopenCost,
        open: impl FnOnce() -> Result<File, E>,
    ) -> Result<Arc<File>, E> {
        if let Some(file) = self.get(id) {
            return Ok(file);
        }
        let file = Arc::new(open()?);
        let budget = descriptor_budget().min(MAX_OPEN_FILES);
        let mut pool = lock(POOL.get());
        let excess = (pool.entries.len() + 1).saturating_sub(budget);
        let evicted: Vec<_> = (0..excess).map(|_| pool.evict()).collect();
        let entry = Entry { file: file.clone(), reopen_cost, last_use: pool.uses };
        pool.entries.insert((self.owner, id), entry);
        // Closing may wait for a file server, so it happens outside the lock.
        drop(pool);
        drop(evicted);
        Ok(file)
    }

    fn get(&self, id: u64) -> Option<Arc<File>> {
        let pool = &mut *lock(POOL.get());
        pool.uses += 1;
        let entry = pool.entries.get_mut(&(self.owner, id))?;
        entry.last_use = pool.uses;
        Some(entry.file.clone())
    }

    /// Closes the files whose id `keep` rejects.
    pub fn retain(&self, keep: impl Fn(u64) -> bool) {
        let mut pool = lock(POOL.get());
        let rejected = pool.entries.extract_if(|&(owner, id), _| owner == self.owner && !keep(id));
        let rejected: Vec<_> = rejected.collect();
        drop(pool);
        drop(rejected);
    }
}

impl Drop for OpenFiles {
    fn drop(&mut self) {
        self.retain(|_| false);
    }
}
