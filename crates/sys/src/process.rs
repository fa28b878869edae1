//! Watching and killing a process that someone else started and will reap.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

/// In /proc/PID/stat, whose third is the state.
const EXIT_STATUS_FIELD: usize = 52;

/// A process that need not be a child of this one.
pub struct Process {
    /// Its process id.
    pub id: i32,
    /// Unlike the id, it can never come to mean another process. Old kernels have none.
    handle: Option<OwnedFd>,
}

impl Process {
    /// Starts to watch the process with `id`.
    pub fn new(id: i32) -> Self {
        Self { id, handle: open_handle(id) }
    }

    /// Whether it has exited or was killed.
    pub fn has_ended(&self) -> bool {
        match &self.handle {
            Some(handle) => has_event(handle.as_raw_fd(), libc::POLLIN, 0),
            // SAFETY: signal 0 only asks whether the process exists.
            None => self.status().is_some() || unsafe { libc::kill(self.id, 0) } != 0,
        }
    }

    /// Waits for it to end, and kills it after `grace`.
    pub fn end(&self, grace: Duration) {
        let started = Instant::now();
        let mut killed = false;
        while !self.has_ended() {
            if !killed && started.elapsed() >= grace {
                // SAFETY: the process was running a moment ago, so the id is still its own.
                killed = unsafe { libc::kill(self.id, libc::SIGKILL) } == 0;
            }
            std::thread::sleep(
                (started.elapsed() / 4)
                    .min(Duration::from_millis(50))
                    .max(Duration::from_millis(1)),
            );
        }
    }

    /// How it ended, in words. That is not known once it has been reaped.
    pub fn fate(&self) -> String {
        match self.status() {
            Some((libc::CLD_EXITED, code)) => format!("exited with code {code}"),
            Some((_, libc::SIGKILL)) => "was killed by SIGKILL, as when memory runs out".into(),
            Some((_, libc::SIGSEGV)) => "was killed by SIGSEGV".into(),
            Some((_, libc::SIGBUS)) => "was killed by SIGBUS".into(),
            Some((_, libc::SIGABRT)) => "was killed by SIGABRT".into(),
            Some((_, libc::SIGTERM)) => "was killed by SIGTERM".into(),
            Some((_, signal)) => format!("was killed by signal {signal}"),
            None => "died".into(),
        }
    }

    /// The kind of its end, and its exit code or signal. It is left to be reaped.
    fn status(&self) -> Option<(i32, i32)> {
        // SAFETY: all zeros are a valid siginfo_t, and waitid only writes to it.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
            let found = libc::waitid(libc::P_PID, self.id as _, &raw mut info, flags) == 0;
            if found {
                return (info.si_pid() != 0).then(|| (info.si_code, info.si_status()));
            }
        }
        // It is another process's child. Linux shows a zombie's status here.
        let fields = std::fs::read_to_string(format!("/proc/{}/stat", self.id)).ok()?;
        let mut fields = fields.rsplit_once(") Z ")?.1.split_whitespace();
        let status: i32 = fields.nth(EXIT_STATUS_FIELD - 4)?.parse().ok()?;
        Some(match libc::WIFEXITED(status) {
            true => (libc::CLD_EXITED, libc::WEXITSTATUS(status)),
            false => (libc::CLD_KILLED, libc::WTERMSIG(status)),
        })
    }
}

/// Whether one of `events`, an error or a hang-up comes within `milliseconds`.
pub fn has_event(descriptor: i32, events: i16, milliseconds: i32) -> bool {
    let mut watched = libc::pollfd { fd: descriptor, events, revents: 0 };
    // SAFETY: the call writes only to `watched`.
    unsafe { libc::poll(&raw mut watched, 1, milliseconds) > 0 }
}

#[cfg(target_os = "linux")]
fn open_handle(id: i32) -> Option<OwnedFd> {
    use std::os::fd::FromRawFd;
    // SAFETY: the call takes no pointer.
    let descriptor = unsafe { libc::syscall(libc::SYS_pidfd_open, id, 0) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    (descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

#[cfg(not(target_os = "linux"))]
fn open_handle(_: i32) -> Option<OwnedFd> {
    None
}
