//! What this process may use of the machine, and where it stands among its job's ranks.

mod launcher;
mod share;

use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use feedline_core::{Error, Result};

pub use launcher::{Tasks, tasks};
use share::Host;

pub const MOST_WORKERS: usize = 1024;

/// What `set_job` was told, with 0 for unknown.
static JOB_RANKS: AtomicUsize = AtomicUsize::new(0);
static JOB_LOCAL_RANKS: AtomicUsize = AtomicUsize::new(0);

/// `wanted`, or else this rank's share of the cores.
pub fn workers(wanted: Option<usize>) -> Result<usize> {
    match wanted.unwrap_or_else(|| cores().clamp(1, MOST_WORKERS)) {
        workers @ ..=MOST_WORKERS => Ok(workers),
        workers => {
            Err(Error::Argument(format!("workers must be at most {MOST_WORKERS}, not {workers}")))
        }
    }
}

fn cores() -> usize {
    let ranks = local_ranks();
    let share = if ranks > 1 { Host::current().cores(ranks) } else { None };
    share.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from) / ranks)
}

/// A quarter of this rank's share of the memory.
pub fn default_memory() -> usize {
    Host::current().memory(local_ranks(), physical_memory()) / 4
}

/// The most that this process could take, if no other rank took any.
pub fn allowed_memory() -> usize {
    Host::current().memory(1, physical_memory())
}

/// The bytes of this process that are in RAM, where the system tells.
pub fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    // SAFETY: sysconf only reads a setting.
    Some(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64)
}

pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the call writes no more than the given length, and the last byte stays 0.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    std::ffi::CStr::from_bytes_until_nul(&name)
        .map_or(String::new(), |name| name.to_string_lossy().into())
}

/// Linux's number for the calling thread, and 0 elsewhere.
pub fn thread_number() -> i32 {
    let link = fs::read_link("/proc/thread-self").unwrap_or_default();
    link.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0)
}

/// A whole number from the environment; `None` if the variable is unset or empty.
pub fn env_number(name: &str) -> Result<Option<u64>> {
    let Some(text) = env::var(name).ok().filter(|text| !text.trim().is_empty()) else {
        return Ok(None);
    };
    text.trim().parse().map(Some).map_err(|_| {
        Error::Argument(format!("the variable {name} must be a whole number, but is {text:?}"))
    })
}

/// Records what a framework knows of the job: its ranks in all, and on this machine.
pub fn set_job(ranks: usize, local_ranks: Option<usize>) {
    JOB_RANKS.store(ranks, Ordering::Relaxed);
    JOB_LOCAL_RANKS.store(local_ranks.unwrap_or(0), Ordering::Relaxed);
}

/// The job's ranks on this machine: at least 1.
pub fn local_ranks() -> usize {
    let of_framework = Some(JOB_LOCAL_RANKS.load(Ordering::Relaxed)).filter(|&ranks| ranks > 0);
    // A single task may have started several ranks.
    let of_tasks = || launcher::local_tasks().filter(|&tasks| tasks > 1);
    launcher::local_ranks().or(of_framework).or_else(of_tasks).unwrap_or_else(count_ranks).max(1)
}

/// For launchers that do not tell, such as `torch.multiprocessing.spawn`.
fn count_ranks() -> usize {
    let in_all = JOB_RANKS.load(Ordering::Relaxed).max(launcher::world_size().unwrap_or(0));
    if in_all <= 1 {
        return 1;
    }
    Host::current().running_copies().max(local_rank().saturating_add(1)).min(in_all)
}

/// This process's number among them.
pub fn local_rank() -> usize {
    launcher::local_rank().unwrap_or(0)
}

/// The room on the disk that has `path`, or would have it.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let folder = std::path::absolute(path)
        .ok()?
        .ancestors()
        .filter(|path| path.is_dir())
        .find_map(|path| fs::File::open(path).ok())?;
    // SAFETY: zeroes are a valid value, and the call only writes to it.
    let (failed, disk) = unsafe {
        let mut disk: libc::statvfs = std::mem::zeroed();
        (libc::fstatvfs(folder.as_raw_fd(), &raw mut disk) != 0, disk)
    };
    #[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
    (!failed).then(|| disk.f_bavail as u64 * disk.f_frsize as u64)
}

fn physical_memory() -> usize {
    // SAFETY: sysconf only reads a setting.
    let [pages, size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    usize::try_from(pages.saturating_mul(size)).unwrap_or(usize::MAX)
}
