//! Named locks among threads and processes, which are released when their owner exits.
//!
//! They are POSIX locks on single bytes of one file. A forked child does not inherit them, as it
//! would with `flock`, so they cannot outlive a killed parent. They are best effort: a lost lock
//! may cost duplicate work, but must not cost correctness.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::{OpenFiles, PerProcess, ReopenCost, lock};

const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(10);

/// Reopens a file after the descriptor pool has closed it.
pub type Reopen = Box<dyn Fn() -> io::Result<File> + Send + Sync>;

/// A process must have only one descriptor of the file, since closing any drops all its locks.
enum Backing {
    None,
    Open(Arc<File>),
    /// The pool may close it whenever no guard holds it.
    Pooled {
        reopen: Reopen,
        pool: OpenFiles,
        latest: Mutex<Weak<File>>,
    },
}

/// A set of locks, each named by a number.
pub struct Locks {
    backing: Backing,
    /// The bytes that this process has locked. POSIX locks exclude only other processes, not
    /// threads.
    held: PerProcess<Mutex<HashSet<u64>>>,
}

/// A lock, which is released when this is dropped.
pub struct Guard {
    locks: Arc<Locks>,
    byte: u64,
    /// The file in which the byte is locked. `None` where the file system has no locks.
    file: Option<Arc<File>>,
}

impl Locks {
    /// Locks on `file`. Without one, they exclude only the threads of this process.
    pub fn new(file: Option<Arc<File>>) -> Arc<Self> {
        let backing = file.map_or(Backing::None, Backing::Open);
        Arc::new(Self { backing, held: PerProcess::new() })
    }

    /// Locks on a file that counts towards the process's budget of descriptors.
    pub fn pooled(reopen: Reopen) -> Arc<Self> {
        let backing =
            Backing::Pooled { reopen, pool: OpenFiles::default(), latest: Mutex::default() };
        Arc::new(Self { backing, held: PerProcess::new() })
    }

    /// Whether it was created with a file.
    pub fn had_file(&self) -> bool {
        !matches!(self.backing, Backing::None)
    }

    /// The process's only descriptor of the file, if it can be opened.
    pub fn file(&self) -> Option<Arc<File>> {
        match &self.backing {
            Backing::None => None,
            Backing::Open(file) => Some(file.clone()),
            Backing::Pooled { reopen, pool, latest } => {
                let mut latest = lock(latest);
                let open = || pool.get_or_open(0, ReopenCost::Cheap, reopen).ok();
                let file = latest.upgrade().or_else(open)?;
                *latest = Arc::downgrade(&file);
                Some(file)
            }
        }
    }

    /// Takes the lock `name`, unless another thread or process holds it.
    pub fn try_take(self: &Arc<Self>, name: u64) -> Option<Guard> {
        // The offset is past any contents, but within the range that every file system accepts.
        let byte = name >> 3 | 1 << 61;
        if !lock(self.held.get()).insert(byte) {
            return None;
        }
        let file = self.file().ok_or(io::Error::from(io::ErrorKind::Unsupported));
        let taken = file.and_then(|file| set(&file, byte, libc::F_WRLCK as _).map(|()| file));
        let guard = Guard { locks: self.clone(), byte, file: taken.as_ref().ok().cloned() };
        let code = taken.err().and_then(|error| error.raw_os_error());
        (!matches!(code, Some(libc::EAGAIN | libc::EACCES))).then_some(guard)
    }

    /// Waits for the lock `name`. Gives up after `timeout`, since its owner may be suspended or
    /// stuck.
    pub fn take(self: &Arc<Self>, name: u64, timeout: Duration) -> Option<Guard> {
        let started = Instant::now();
        loop {
            match (self.try_take(name), started.elapsed()) {
                (None, waited) if waited < timeout => {
                    std::thread::sleep((waited / 8).clamp(MIN_PAUSE, MAX_PAUSE))
                }
                (guard, _) => return guard,
            }
        }
    }
}

fn set(file: &File, byte: u64, kind: libc::c_short) -> io::Result<()> {
    // SAFETY: all zeros is a valid request, and the call only reads it.
    let status = unsafe {
        let mut request: libc::flock = std::mem::zeroed();
        request.l_type = kind;
        request.l_start = byte as _;
        request.l_len = 1;
        libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const request)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl Guard {
    /// Whether it excludes other processes too. False where the file system has no locks.
    pub fn excludes_processes(&self) -> bool {
        self.file.is_some()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = set(file, self.byte, libc::F_UNLCK as _);
        }
        lock(self.locks.held.get()).remove(&self.byte);
    }
}
