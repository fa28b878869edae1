//! Facts about this machine and this process.

use std::fs;
use std::path::Path;

/// The resident set size of this process, if the system reports it.
pub fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

/// The machine's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The calling thread's id on Linux, and 0 elsewhere.
pub fn thread_number() -> i32 {
    let link = fs::read_link("/proc/thread-self").unwrap_or_default();
    link.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0)
}

/// The free space on the disk that has `path`, which need not exist yet.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let path = std::path::absolute(path).ok()?;
    let mut folders = path.ancestors().filter(|path| path.is_dir());
    let disk = rustix::fs::fstatvfs(folders.find_map(|path| fs::File::open(path).ok())?).ok()?;
    Some(disk.f_bavail * disk.f_frsize)
}

/// The machine's RAM in bytes.
pub fn physical_memory() -> usize {
    // SAFETY: sysconf only reads a setting.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    usize::try_from(pages)
        .map_or(usize::MAX, |pages| pages.saturating_mul(rustix::param::page_size()))
}
