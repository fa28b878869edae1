//! What this process may use of the machine, and where it stands among its job's ranks.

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

/// The CPU seconds that this process has used.
pub fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Linux's number for the calling thread, and 0 elsewhere.
pub fn thread_number() -> i32 {
    let link = fs::read_link("/proc/thread-self").unwrap_or_default();
    link.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0)
}

/// The seconds that a thread of this process has been ready to run and had no core.
pub fn seconds_queued(thread: i32) -> Option<f64> {
    let counts = fs::read_to_string(format!("/proc/self/task/{thread}/schedstat")).ok()?;
    Some(counts.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1e9)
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
