//! Regions of anonymous files, which the system frees when their last user closes them.
//!
//! A forked worker inherits the files. A spawned worker finds them among its parent's descriptors.
//! They cannot be closed and reopened, so once there are many, several regions share one file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use crate::{PerProcess, descriptor_budget, lock, memory_file};

/// Regions start at multiples of this, so that they can be backed by huge pages.
pub const HUGE_PAGE: usize = 2 << 20;
/// The maximum number of regions in one file. A file's id is a multiple of it.
const REGIONS_PER_FILE: u64 = 32;

static FILES: PerProcess<Mutex<Files>> = PerProcess::new();

/// What a region is for. Only regions of one role share a file.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Role {
    Counters,
    Memory,
    /// A table on disk, in this folder.
    Spill(PathBuf),
}

/// A part of an anonymous file. It starts out as zeros, and is freed with the whole file.
pub struct Region {
    pub file: Arc<File>,
    pub file_id: u64,
    pub offset: u64,
    pub len: u64,
}

#[derive(Default)]
struct Files {
    open: HashMap<u64, Weak<File>>,
    /// For each role, the id of the file that receives its next region, and that file's region
    /// count.
    current: HashMap<Role, (u64, u64)>,
}

/// The maximum number of descriptors that may be kept permanently open for one purpose.
pub fn pinned_descriptor_budget() -> usize {
    descriptor_budget() / 4
}

/// A random id that no other process has.
pub fn random_id() -> u64 {
    let random = RandomState::new().hash_one((SystemTime::now(), std::process::id()));
    random / REGIONS_PER_FILE * REGIONS_PER_FILE
}

impl Role {
    fn file_name(&self, id: u64) -> String {
        let role = match self {
            // Other processes find the file by this name.
            Self::Counters => "counters",
            Self::Memory => "memory",
            Self::Spill(_) => "spill",
        };
        format!("feedline-{role}-{id:016x}")
    }

    fn create_file(&self, id: u64) -> io::Result<File> {
        let Self::Spill(folder) = self else { return memory_file(&self.file_name(id)) };
        let path = folder.join(self.file_name(id));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        fs::remove_file(path).map(|()| file)
    }

    /// The file with `id`, if this process or `process` still has it.
    pub fn find_file(&self, process: u32, id: u64) -> Option<Arc<File>> {
        let mut files = lock(FILES.get());
        if let Some(file) = files.open.get(&id).and_then(Weak::upgrade) {
            return Some(file);
        }
        let name = self.file_name(id);
        let descriptors = fs::read_dir(format!("/proc/{process}/fd")).ok()?;
        let is_match =
            |path: &Path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains(&name));
        let path = descriptors.flatten().map(|entry| entry.path()).find(|path| is_match(path))?;
        let file = Arc::new(File::options().read(true).write(true).open(path).ok()?);
        files.open.insert(id, Arc::downgrade(&file));
        Some(file)
    }
}

impl Files {
    /// Adds a region to the role's current file, if there is one and it can grow.
    fn append(&mut self, role: &Role, len: u64) -> Option<Region> {
        let (id, count) =
            self.current.get_mut(role).filter(|(_, count)| *count < REGIONS_PER_FILE)?;
        let file = self.open.get(&*id)?.upgrade()?;
        let offset = file.metadata().ok()?.len().next_multiple_of(HUGE_PAGE as u64);
        file.set_len(offset + len).ok()?;
        *count += 1;
        Some(Region { file, file_id: *id, offset, len })
    }
}

impl Region {
    /// Creates a region. It gets its own file while descriptors are plentiful, so that it is freed
    /// promptly.
    pub fn create(role: Role, len: u64) -> io::Result<Self> {
        let mut files = lock(FILES.get());
        files.open.retain(|_, file| file.strong_count() > 0);
        let must_share = files.open.len() >= pinned_descriptor_budget();
        if let Some(region) = must_share.then(|| files.append(&role, len)).flatten() {
            return Ok(region);
        }
        let file_id = random_id();
        let file = Arc::new(role.create_file(file_id)?);
        file.set_len(len)?;
        files.open.insert(file_id, Arc::downgrade(&file));
        if must_share {
            files.current.insert(role, (file_id, 1));
        }
        Ok(Self { file, file_id, offset: 0, len })
    }

    /// The file's id plus the region's number in the file, where all regions have one length.
    pub fn token(&self) -> u64 {
        self.file_id + self.offset / self.len.next_multiple_of(HUGE_PAGE as u64)
    }

    /// The region of counters with `token`, if this process or `process` still has it.
    pub fn find_counters(process: u32, token: u64, len: u64) -> Option<Self> {
        let number = token % REGIONS_PER_FILE;
        let file_id = token - number;
        let offset = number * len.next_multiple_of(HUGE_PAGE as u64);
        let file = Role::Counters.find_file(process, file_id)?;
        let fits = offset + len <= file.metadata().ok()?.len();
        fits.then_some(Self { file, file_id, offset, len })
    }
}
