//! Files that no folder lists, and that go with their last user.
//!
//! A forked worker inherits them. One that was spawned finds them among its parent's descriptors.
//! They cannot be closed and reopened, so when there are many, caches share them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use feedline_core::{PerProcess, descriptor_budget, memory_file};

use crate::lock;
use crate::mapping::HUGE_PAGE;

/// The most regions in one file. A file's id is a multiple of it.
const REGIONS_PER_FILE: u64 = 32;

static FILES: PerProcess<Mutex<Files>> = PerProcess::new();

/// Lets another process of this machine find a cache's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// A process that has it.
    pub process: u32,
    /// A random number that names it.
    pub token: u64,
}

/// What a region is for. Only regions of one role share a file.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Role {
    Board,
    Memory,
    /// A disk tier in this folder.
    Spill(PathBuf),
}

/// A part of a nameless file. It starts out as zeros, and is freed with the whole file.
pub struct Region {
    pub file: Arc<File>,
    pub file_id: u64,
    pub offset: u64,
    pub len: u64,
}

#[derive(Default)]
struct Files {
    open: HashMap<u64, Weak<File>>,
    /// The id of the file that takes a role's next region, and how many it has.
    filling: HashMap<Role, (u64, u64)>,
}

/// How many descriptors that cannot be closed may be held for one purpose.
pub fn pinned_budget() -> usize {
    descriptor_budget() / 4
}

/// A random id that no other process has.
pub fn fresh_id() -> u64 {
    let random = RandomState::new().hash_one((SystemTime::now(), std::process::id()));
    random / REGIONS_PER_FILE * REGIONS_PER_FILE
}

impl Role {
    fn file_name(&self, id: u64) -> String {
        let role = match self {
            Self::Board => "board",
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
        let is_it =
            |path: &Path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains(&name));
        let path = descriptors.flatten().map(|entry| entry.path()).find(|path| is_it(path))?;
        let file = Arc::new(File::options().read(true).write(true).open(path).ok()?);
        files.open.insert(id, Arc::downgrade(&file));
        Some(file)
    }
}

impl Files {
    /// Adds a region to the file that is being filled, if there is one and it can grow.
    fn append(&mut self, role: &Role, len: u64) -> Option<Region> {
        let (id, count) = self.filling.get_mut(role).filter(|own| own.1 < REGIONS_PER_FILE)?;
        let file = self.open.get(&*id)?.upgrade()?;
        let offset = file.metadata().ok()?.len().next_multiple_of(HUGE_PAGE as u64);
        file.set_len(offset + len).ok()?;
        *count += 1;
        Some(Region { file, file_id: *id, offset, len })
    }
}

impl Region {
    /// It has a file to itself while descriptors are plentiful, so that it is freed promptly.
    pub fn create(role: Role, len: u64) -> io::Result<Self> {
        let mut files = lock(FILES.get());
        files.open.retain(|_, file| file.strong_count() > 0);
        let must_share = files.open.len() >= pinned_budget();
        if let Some(region) = must_share.then(|| files.append(&role, len)).flatten() {
            return Ok(region);
        }
        let file_id = fresh_id();
        let file = Arc::new(role.create_file(file_id)?);
        file.set_len(len)?;
        files.open.insert(file_id, Arc::downgrade(&file));
        if must_share {
            files.filling.insert(role, (file_id, 1));
        }
        Ok(Self { file, file_id, offset: 0, len })
    }
}

impl Ticket {
    /// A new ticket, and the region of `len` bytes for its board unless none could be made.
    pub(crate) fn with_board(len: u64) -> (Self, Option<Region>) {
        let board = Region::create(Role::Board, len).ok();
        let stride = len.next_multiple_of(HUGE_PAGE as u64);
        let token = board.as_ref().map_or_else(fresh_id, |own| own.file_id + own.offset / stride);
        (Self { process: std::process::id(), token }, board)
    }

    /// That region, if the ticket's process still has it.
    pub(crate) fn find_board(self, len: u64) -> Option<Region> {
        let number = self.token % REGIONS_PER_FILE;
        let file_id = self.token - number;
        let offset = number * len.next_multiple_of(HUGE_PAGE as u64);
        let file = Role::Board.find_file(self.process, file_id)?;
        Some(Region { file, file_id, offset, len })
    }
}
