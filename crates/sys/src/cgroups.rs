//! One rank's share of the cores and the memory.
//!
//! Each limit (an affinity mask, a cgroup's quota, the machine's RAM) is divided among the ranks
//! that it applies to. So a mask or a cgroup that a rank has to itself is not divided again. The
//! other ranks are found in `/proc`, as the processes that run the same command.

use std::cell::LazyCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A process, as its folder in `/proc`.
struct Process(PathBuf);

impl Process {
    fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.0.join(file)).unwrap_or_default()).into_owned()
    }

    fn status(&self, name: &str) -> Option<String> {
        let status = self.read("status");
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        Some(value.trim().to_owned())
    }

    /// Without digits, which launchers use to tell each rank its number.
    fn command(&self) -> String {
        self.read("cmdline").replace(|letter: char| letter.is_ascii_digit(), "")
    }

    fn parent(&self) -> Option<Self> {
        Some(Self(self.0.with_file_name(self.status("PPid")?)))
    }

    fn owner(&self) -> Option<u32> {
        Some(fs::metadata(&self.0).ok()?.uid())
    }

    /// The cores that it may run on, as a list such as `0-3,8`.
    fn affinity(&self) -> Option<String> {
        self.status("Cpus_allowed_list")
    }

    /// Its cgroup of version 1 for `controller`, or of version 2 for `""`.
    fn cgroup(&self, controller: &str) -> Option<PathBuf> {
        self.read("cgroup").lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let is_wanted = controllers.split(',').any(|name| name == controller);
            is_wanted.then(|| group.trim_start_matches('/').into())
        })
    }
}

/// A cgroup's limit on all the processes below it.
struct Limit {
    controller: &'static str,
    group: PathBuf,
    amount: f64,
}

impl Limit {
    fn applies_to(&self, process: &Process) -> bool {
        process.cgroup(self.controller).is_some_and(|group| group.starts_with(&self.group))
    }
}

/// This machine, as one of its processes sees it.
pub struct Host {
    this: Process,
    cgroups: PathBuf,
}

impl Host {
    /// As this process sees it.
    pub fn current() -> Self {
        let this = Path::new("/proc").join(std::process::id().to_string());
        Self { this: Process(this), cgroups: "/sys/fs/cgroup".into() }
    }

    /// The processes that run this one's command, itself included.
    pub fn running_copies(&self) -> usize {
        self.peers().len() + 1
    }

    /// This rank's number of cores, if the system reports which it may run on.
    pub fn cores(&self, ranks: usize) -> Option<usize> {
        let affinity = self.this.affinity()?;
        let own = count_cores(&affinity)?;
        let peers = self.peers();
        let by_affinity = if peers.is_empty() {
            // A mask that is narrower than the launcher's was set for this rank alone.
            let launcher = self.this.parent().and_then(|parent| count_cores(&parent.affinity()?));
            own.min(own.max(launcher.unwrap_or(0)) / ranks)
        } else {
            own / sharers(ranks, &peers, |peer| peer.affinity().as_ref() == Some(&affinity))
        };
        let by_quota = self.cpu_limits().into_iter().map(|limit| {
            limit.amount as usize / sharers(ranks, &peers, |peer| limit.applies_to(peer))
        });
        Some(by_quota.fold(by_affinity, usize::min))
    }

    /// This rank's bytes of memory, on a machine with `physical` bytes.
    pub fn memory(&self, ranks: usize, physical: usize) -> usize {
        let peers = LazyCell::new(|| if ranks > 1 { self.peers() } else { Vec::new() });
        let mut share = physical / ranks;
        for limit in self.memory_limits() {
            let bytes = limit.amount as usize;
            if bytes < physical {
                share = share.min(bytes / sharers(ranks, &peers, |peer| limit.applies_to(peer)));
            }
        }
        share
    }

    /// The other processes that run this one's command, without the workers that those have forked.
    fn peers(&self) -> Vec<Process> {
        let command = self.this.command();
        let owner = self.this.owner();
        let launcher = self.this.parent().map(|parent| parent.0);
        let is_peer = |process: &Process| {
            if process.0 == self.this.0 || Some(&process.0) == launcher.as_ref() {
                return false;
            }
            if process.owner() != owner || process.command() != command {
                return false;
            }
            process.parent().is_some_and(|parent| {
                Some(&parent.0) == launcher.as_ref() || parent.command() != command
            })
        };
        let entries = self.this.0.parent().and_then(|all| fs::read_dir(all).ok());
        let entries = entries.into_iter().flatten().flatten();
        let numbered =
            entries.filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok());
        numbered.map(|entry| Process(entry.path())).filter(is_peer).collect()
    }

    fn memory_limits(&self) -> Vec<Limit> {
        let mut limits = self.limits("", |folder| number(folder, "memory.max", 0));
        limits.extend(self.limits("memory", |folder| number(folder, "memory.limit_in_bytes", 0)));
        limits
    }

    /// In cores.
    fn cpu_limits(&self) -> Vec<Limit> {
        let mut limits = self.limits("", |folder| {
            Some(number(folder, "cpu.max", 0)? / number(folder, "cpu.max", 1)?)
        });
        limits.extend(self.limits("cpu", |folder| {
            Some(number(folder, "cpu.cfs_quota_us", 0)? / number(folder, "cpu.cfs_period_us", 0)?)
        }));
        limits
    }

    /// The limits on the way up from this process's cgroup.
    fn limits(&self, controller: &'static str, read: fn(&Path) -> Option<f64>) -> Vec<Limit> {
        let Some(own) = self.this.cgroup(controller) else {
            return Vec::new();
        };
        let mount = self.cgroups.join(controller);
        let limit = |group: &Path| {
            let amount = read(&mount.join(group))?;
            Some(Limit { controller, group: group.to_owned(), amount })
        };
        own.ancestors().filter_map(limit).collect()
    }
}

/// How many of the machine's `ranks` are under one limit, this one included. The `peers` may be
/// fewer or more than the other ranks, so they count in proportion. With none, all ranks share.
fn sharers(ranks: usize, peers: &[Process], shares: impl Fn(&Process) -> bool) -> usize {
    if peers.is_empty() {
        return ranks;
    }
    let sharing = peers.iter().filter(|peer| shares(peer)).count();
    1 + (ranks - 1).saturating_mul(sharing).div_ceil(peers.len())
}

fn count_cores(list: &str) -> Option<usize> {
    let length = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    list.split(',').map(length).sum()
}

/// A word of a cgroup's file. `None` for `max` and `-1`, which mean no limit.
fn number(folder: &Path, file: &str, word: usize) -> Option<f64> {
    let text = fs::read_to_string(folder.join(file)).ok()?;
    let number: u64 = text.split_whitespace().nth(word)?.parse().ok()?;
    Some(number as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAUNCHER: usize = 10;
    const FIRST_RANK: usize = 100;

    struct Fake(tempfile::TempDir);

    impl Fake {
        /// A launcher on 224 cores, and its ranks, each with an affinity and a line for its cgroup.
        fn new(ranks: usize, place: impl Fn(usize) -> (String, String)) -> Self {
            let fake = Self(tempfile::tempdir().unwrap());
            fake.process(LAUNCHER, 1, "launch", "0-223", "0::/");
            for rank in 0..ranks {
                let (affinity, cgroup) = place(rank);
                let command = format!("train --local-rank={rank}");
                fake.process(FIRST_RANK + rank, LAUNCHER, &command, &affinity, &cgroup);
                // A forked worker.
                fake.process(900 + rank, FIRST_RANK + rank, &command, &affinity, &cgroup);
            }
            fake
        }

        fn process(&self, pid: usize, parent: usize, command: &str, affinity: &str, cgroup: &str) {
            let status = format!("PPid:\t{parent}\nCpus_allowed_list:\t{affinity}\n");
            self.write(&format!("proc/{pid}/status"), &status);
            self.write(&format!("proc/{pid}/cmdline"), command);
            self.write(&format!("proc/{pid}/cgroup"), cgroup);
        }

        fn write(&self, file: &str, text: &str) {
            let path = self.0.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn host(&self) -> Host {
            let this = Process(self.0.path().join(format!("proc/{FIRST_RANK}")));
            Host { this, cgroups: self.0.path().join("cgroup") }
        }
    }

    fn pinned(ranks: usize, affinity: impl Fn(usize) -> String) -> (Option<usize>, usize) {
        let fake = Fake::new(ranks, |rank| (affinity(rank), "0::/".into()));
        (fake.host().cores(8), fake.host().running_copies())
    }

    #[test]
    fn an_affinity_mask_is_divided_among_the_ranks_that_have_it() {
        let own = |rank: usize| format!("{}-{}", 28 * rank, 28 * rank + 27);
        let socket = |rank: usize| ["0-55,112-167", "56-111,168-223"][rank / 4].to_owned();
        assert_eq!(pinned(8, own), (Some(28), 8));
        assert_eq!(pinned(8, socket), (Some(28), 8));
        assert_eq!(pinned(8, |_| "0-223".into()), (Some(28), 8));
        assert_eq!(pinned(8, |_| "0-31".into()), (Some(4), 8));
    }

    #[test]
    fn a_rank_that_sees_no_others_compares_its_mask_with_the_launchers() {
        assert_eq!(pinned(1, |_| "0-27".into()), (Some(28), 1));
        assert_eq!(pinned(1, |_| "0-223".into()), (Some(28), 1));
    }

    #[test]
    fn a_cgroups_limit_is_divided_among_the_ranks_below_it() {
        let fake = Fake::new(8, |rank| ("0-223".into(), format!("0::/job/task{rank}\n")));
        let shares = || (fake.host().cores(8), fake.host().memory(8, 80_000));
        fake.write("cgroup/job/cpu.max", "max 100000\n");
        fake.write("cgroup/job/memory.max", "max\n");
        assert_eq!(shares(), (Some(28), 10_000));
        fake.write("cgroup/job/task0/cpu.max", "1600000 100000\n");
        fake.write("cgroup/job/task0/memory.max", "4000\n");
        assert_eq!(shares(), (Some(16), 4000));
        fake.write("cgroup/job/cpu.max", "3200000 100000\n");
        fake.write("cgroup/job/memory.max", "16000\n");
        assert_eq!(shares(), (Some(4), 2000));
        assert_eq!(fake.host().memory(1, 80_000), 4000);
    }

    #[test]
    fn cgroups_of_version_1_count_too() {
        let groups = |rank| format!("5:cpu,cpuacct:/task{rank}\n4:memory:/unseen\n");
        let fake = Fake::new(2, |rank| ("0-223".into(), groups(rank)));
        fake.write("cgroup/cpu/cpu.cfs_quota_us", "-1\n");
        fake.write("cgroup/cpu/task0/cpu.cfs_quota_us", "600000\n");
        fake.write("cgroup/cpu/task0/cpu.cfs_period_us", "100000\n");
        fake.write("cgroup/memory/memory.limit_in_bytes", "7000\n");
        assert_eq!(fake.host().cores(2), Some(6));
        assert_eq!(fake.host().memory(2, 80_000), 3500);
    }
}
