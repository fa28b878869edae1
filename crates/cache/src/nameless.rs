//! Files that no folder lists, and that go with their last user.
//!
//! A forked worker inherits them. One that was spawned finds them among its parent's descriptors.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

/// Lets another process of this machine find a cache's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// A process that has it.
    pub process: u32,
    /// A random number that names it.
    pub token: u64,
}

impl Ticket {
    pub(crate) fn fresh() -> Self {
        let process = std::process::id();
        Self { process, token: RandomState::new().hash_one((SystemTime::now(), process)) }
    }

    fn name(self, role: &str) -> String {
        format!("feedline-{role}-{:016x}", self.token)
    }

    /// The file that the ticket's process made for `role`, if it still has it.
    pub(crate) fn find(self, role: &str) -> Option<File> {
        let (name, descriptors) = (self.name(role), format!("/proc/{}/fd", self.process));
        let mut paths = fs::read_dir(descriptors).ok()?.flatten().map(|entry| entry.path());
        let is_it =
            |path: &Path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains(&name));
        File::options().read(true).write(true).open(paths.find(|path| is_it(path))?).ok()
    }

    pub(crate) fn create_in(self, folder: &Path, role: &str) -> io::Result<File> {
        let path = folder.join(self.name(role));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        fs::remove_file(path).map(|()| file)
    }

    pub(crate) fn create_in_memory(self, role: &str) -> io::Result<File> {
        feedline_core::memory_file(&self.name(role))
    }
}
