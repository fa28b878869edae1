//! Named locks among threads and processes, which end with their holder.
//!
//! They are POSIX locks on single bytes of one file. Unlike `flock`'s, a forked child does not
//! inherit them, so they cannot outlive a killed parent. Losing one only costs work twice.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use feedline_core::PerProcess;

use crate::lock;

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub struct Locks {
    /// A process must not close any other descriptor of it, since that drops all its locks.
    pub file: Option<Arc<File>>,
    /// The system keeps only processes apart.
    held: PerProcess<Mutex<HashSet<u64>>>,
}

pub struct Guard {
    locks: Arc<Locks>,
    byte: u64,
    /// False where the file system has no locks.
    pub excludes_processes: bool,
}

impl Locks {
    pub fn new(file: Option<Arc<File>>) -> Arc<Self> {
        Arc::new(Self { file, held: PerProcess::new() })
    }

    pub fn try_take(self: &Arc<Self>, name: u64) -> Option<Guard> {
        // Past any contents, and within what every file system takes for an offset.
        let byte = name >> 3 | 1 << 61;
        if !lock(self.held.get()).insert(byte) {
            return None;
        }
        let taken = self.set(byte, libc::F_WRLCK as _);
        let guard = Guard { locks: self.clone(), byte, excludes_processes: taken.is_ok() };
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

    fn set(&self, byte: u64, kind: libc::c_short) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: all zeros is a valid request, and the call only reads it.
        let status = unsafe {
            let mut request: libc::flock = std::mem::zeroed();
            (request.l_type, request.l_start, request.l_len) = (kind, byte as _, 1);
            libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const request)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.excludes_processes {
            let _ = self.locks.set(self.byte, libc::F_UNLCK as _);
        }
        lock(self.locks.held.get()).remove(&self.byte);
    }
}
