//! What this process may use of the machine, and where it stands among its job's ranks.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::{env, fs, thread};

use feedline_core::{Error, Result};

pub const MOST_WORKERS: usize = 1024;

/// `wanted`, or else the cores that the affinity mask and the cgroup allow, shared among this
/// machine's ranks.
pub fn workers(wanted: Option<usize>) -> Result<usize> {
    let cores = || thread::available_parallelism().map_or(1, usize::from) / local_ranks();
    match wanted.unwrap_or_else(|| cores().clamp(1, MOST_WORKERS)) {
        workers @ ..=MOST_WORKERS => Ok(workers),
        workers => {
            Err(Error::Argument(format!("workers must be at most {MOST_WORKERS}, not {workers}")))
        }
    }
}

/// A quarter of the memory allowed, shared among this machine's ranks.
pub fn default_memory() -> usize {
    allowed_memory() / 4 / local_ranks()
}

pub fn allowed_memory() -> usize {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_memory(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(usize::MAX);
    limit.min(physical_memory())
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

pub fn local_ranks() -> usize {
    env_number("LOCAL_WORLD_SIZE").ok().flatten().map_or(1, |ranks| ranks.max(1) as usize)
}

/// This process's number among them.
pub fn local_rank() -> usize {
    env_number("LOCAL_RANK").ok().flatten().unwrap_or(0) as usize
}

/// The room on the disk that has `path`, or would have it.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let folder =
        std::path::absolute(path).ok()?.ancestors().find_map(|path| fs::File::open(path).ok())?;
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

/// The tightest limit on the way up from this process's cgroup, of version 1 or 2.
fn cgroup_memory(mount: &Path, groups: &str) -> Option<usize> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (top, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read =
            |group: &Path| fs::read_to_string(top.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_limit_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("job/task/memory.max", "max\n"),
            ("job/memory.max", "4000\n"),
            ("memory.max", "9000\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_memory(mount.path(), "0::/job/task\n"), Some(4000));
        assert_eq!(cgroup_memory(mount.path(), "5:cpu:/job\n4:memory:/unseen\n"), Some(7000));
        assert_eq!(cgroup_memory(mount.path(), ""), None);
    }
}
