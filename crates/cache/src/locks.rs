//! Named locks among threads and processes, which end with their holder.
//!
//! They are POSIX locks on single bytes of one file. Unlike `flock`'s, a forked child does not
//! inherit them, so they cannot outlive a killed parent. Losing one only costs work twice.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use feedline_core::{OpenFiles, PerProcess, Reopening};

use crate::lock;

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// Opens a file again after the pool of descriptors has closed it.
pub type Reopen = Box<dyn Fn() -> io::Result<File> + Send + Sync>;

/// A process must have only one descriptor of the file, since closing any drops all its locks.
enum Backing {
    None,
    Held(Arc<File>),
    /// The pool may close it whenever no guard holds it.
    Pooled {
        reopen: Reopen,
        pool: OpenFiles,
        latest: Mutex<Weak<File>>,
    },
}

pub struct Locks {
    backing: Backing,
    /// The system keeps only processes apart.
    held: PerProcess<Mutex<HashSet<u64>>>,
}

pub struct Guard {
    locks: Arc<Locks>,
    byte: u64,
    /// The file in which the byte is locked. `None` where the file system has no locks.
    file: Option<Arc<File>>,
}

impl Locks {
    pub fn new(file: Option<Arc<File>>) -> Arc<Self> {
        let backing = file.map_or(Backing::None, Backing::Held);
        Arc::new(Self { backing, held: PerProcess::new() })
    }

    /// Locks on a file that counts towards the process's budget of descriptors.
    pub fn pooled(reopen: Reopen) -> Arc<Self> {
        let (pool, latest) = Default::default();
        let backing = Backing::Pooled { reopen, pool, latest };
        Arc::new(Self { backing, held: PerProcess::new() })
    }

    /// Whether it had a file when it was made.
    pub fn had_file(&self) -> bool {
        !matches!(self.backing, Backing::None)
    }

    pub fn file(&self) -> Option<Arc<File>> {
        match &self.backing {
            Backing::None => None,
            Backing::Held(file) => Some(file.clone()),
            Backing::Pooled { reopen, pool, latest } => {
                let mut latest = lock(latest);
                let open = || pool.get_or_open(0, Reopening::Cheap, reopen).ok();
                let file = latest.upgrade().or_else(open)?;
                *latest = Arc::downgrade(&file);
                Some(file)
            }
        }
    }

    pub fn try_take(self: &Arc<Self>, name: u64) -> Option<Guard> {
        // Past any contents, and within what every file system takes for an offset.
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

    /// `None` after `patience`, since the holder may be suspended or stuck.
    pub fn take(self: &Arc<Self>, name: u64, patience: Duration) -> Option<Guard> {
        let started = Instant::now();
        loop {
            match (self.try_take(name), started.elapsed()) {
                (None, waited) if waited < patience => {
                    std::thread::sleep((waited / 8).clamp(FIRST_PAUSE, LONGEST_PAUSE))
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
        (request.l_type, request.l_start, request.l_len) = (kind, byte as _, 1);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const request)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl Guard {
    /// False where the file system has no locks.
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
