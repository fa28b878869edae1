//! Ending a worker whose parent has died or dismissed it, whatever the worker is stuck in.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::process::{Process, has_event};

/// A dismissed worker has this long to finish its sample and to run its finalizers.
pub const GRACE: Duration = Duration::from_secs(5);
const TICK_MILLISECONDS: i32 = 200;

#[cfg(target_os = "linux")]
const HANG_UP: i16 = libc::POLLRDHUP;
#[cfg(not(target_os = "linux"))]
const HANG_UP: i16 = libc::POLLHUP;

/// Starts the watch. The flag is raised once the worker should stop.
///
/// The socket alone does not tell of the parent's death, since forked siblings hold its other end.
pub fn watch(socket: UnixStream, parent: i32) -> io::Result<Arc<AtomicBool>> {
    let was_child = parent_id() == parent as u32;
    let parent = Process::new(parent);
    let dismissed = Arc::new(AtomicBool::new(false));
    let flag = dismissed.clone();
    let is_orphan = move || parent.has_ended() || (was_child && parent_id() != parent.id as u32);
    thread::Builder::new().name("feedline-orphan".into()).spawn(move || {
        while !is_orphan() && !has_event(socket.as_raw_fd(), HANG_UP, TICK_MILLISECONDS) {}
        flag.store(true, Ordering::Relaxed);
        let since = Instant::now();
        while !is_orphan() && since.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(TICK_MILLISECONDS as u64));
        }
        // SAFETY: it ends the process without running anything.
        unsafe { libc::_exit(1) }
    })?;
    Ok(dismissed)
}
