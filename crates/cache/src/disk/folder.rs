//! A user's part of a cache folder: the names of its files, and the ledger of their size.
//!
//! ```text
//! samples-UID/ledger
//! samples-UID/COLLECTION/{about.json, NUMBER.segment, NUMBER.index, QUESTION.choice}
//! ```

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use feedline_sys::locks::{Guard, Locks};
use feedline_sys::shared_region::pinned_descriptor_budget;
use feedline_sys::{PerProcess, lock};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::index::IndexReader;
use super::record::checksum;
use crate::clock::{milliseconds, now};
use crate::files::{create_private_folder, entries, is_hex, private, remove_if_exists};

pub const FORMAT: u32 = 1;
pub const DESCRIPTION: &str = "about.json";
const LEDGER: &str = "ledger";
const LEDGER_MAGIC: u64 = u64::from_le_bytes(*b"FLedger\x01");
/// The name of the lock under which sizes change.
const SIZES: u64 = 0;

/// The ledgers that this process uses, by their paths.
static LEDGERS: PerProcess<Mutex<HashMap<PathBuf, Weak<Locks>>>> = PerProcess::new();

/// Describes a collection, for display.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub feedline_cache: u32,
    pub source: String,
    #[serde(rename = "steps")]
    pub transforms: Vec<String>,
    pub version: Option<String>,
}

pub struct Folder {
    pub path: PathBuf,
    pub locks: Arc<Locks>,
}

#[derive(Clone, Copy)]
pub struct Ledger {
    /// An upper bound on the size of all files.
    pub used: u64,
    /// It increases whenever a segment is added or deleted.
    pub changes: u64,
}

/// The files in one collection's folder.
pub struct CollectionFiles {
    pub name: String,
    pub path: PathBuf,
    pub last_used: u64,
    pub bytes: u64,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Copy)]
pub struct Segment {
    pub number: u32,
    /// Including its index.
    pub bytes: u64,
    pub last_used: u64,
}

pub fn segment_path(collection: &Path, number: u32, extension: &str) -> PathBuf {
    collection.join(format!("{number:08x}.{extension}"))
}

pub fn choice_path(collection: &Path, id: u64) -> PathBuf {
    collection.join(format!("{id:016x}.choice"))
}

/// The files in a collection's folder that are ours, each with its segment's number if it has one.
fn own_files(path: &Path) -> impl Iterator<Item = (fs::DirEntry, Option<u32>)> {
    entries(path).filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let is_file = entry.file_type().is_ok_and(|kind| kind.is_file());
        let number = match name.split_once('.').filter(|_| is_file)? {
            (stem, "segment" | "index") if is_hex(stem, 8) => u32::from_str_radix(stem, 16).ok(),
            (stem, "choice") if is_hex(stem, 16) => None,
            _ if name == DESCRIPTION => None,
            _ => return None,
        };
        Some((entry, number))
    })
}

/// The numbers of a collection's segments, in ascending order.
pub fn segment_numbers(collection: &Path) -> Vec<u32> {
    let mut numbers: Vec<u32> = own_files(collection).filter_map(|(_, number)| number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

impl Folder {
    pub fn path_in(dir: &Path) -> PathBuf {
        dir.join(format!("samples-{}", geteuid().as_raw()))
    }

    /// Opens this user's folder in `dir`, and creates it if needed. A read-only one can still be
    /// read.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let path = Self::path_in(dir);
        // Other users may create their own folders beside this one.
        fs::create_dir_all(dir).and_then(|()| create_private_folder(&path))?;
        let found = path.symlink_metadata()?;
        if !found.is_dir() || found.uid() != geteuid().as_raw() {
            let problem = format!("{} is not a folder that this user owns", path.display());
            return Err(io::Error::other(problem));
        }
        if found.mode() & 0o077 != 0 {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
        }
        Ok(Self { locks: Self::locks_of(path.canonicalize()?.join(LEDGER)), path })
    }

    /// A process has only one descriptor of each ledger, as POSIX locks require.
    fn locks_of(ledger: PathBuf) -> Arc<Locks> {
        let mut open = lock(LEDGERS.get());
        open.retain(|_, locks| locks.strong_count() > 0);
        let known = open.get(&ledger).and_then(Weak::upgrade);
        if let Some(locks) = known.filter(|locks| is_linked(locks)) {
            return locks;
        }
        let path = ledger.clone();
        let reopen = move || private().open(&path).or_else(|_| File::open(&path));
        let _ = private().create_new(true).open(&ledger);
        let locks =
            if ledger.exists() { Locks::pooled(Box::new(reopen)) } else { Locks::new(None) };
        open.insert(ledger, Arc::downgrade(&locks));
        locks
    }

    /// Whether this process uses so many folders that it cannot keep a lock in each.
    pub fn are_too_many() -> bool {
        lock(LEDGERS.get()).len() > pinned_descriptor_budget()
    }

    /// Whether someone has deleted the folder, so that it must be opened again.
    pub fn is_deleted(&self) -> bool {
        self.locks.had_file() && !is_linked(&self.locks)
    }

    /// The bytes that this user may still write to its disk.
    pub fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.path)
            .map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Takes the lock that guards the size of every file, and the ledger.
    pub fn lock_sizes(&self, timeout: Duration) -> Option<Guard> {
        self.locks.take(SIZES, timeout)
    }

    /// Reads the ledger. Returns `None` if it is new or damaged.
    pub fn ledger(&self) -> Option<Ledger> {
        let mut words = [0u64; 4];
        self.locks.file()?.read_exact_at(bytemuck::bytes_of_mut(&mut words), 0).ok()?;
        let ledger = Ledger { used: words[1], changes: words[2] };
        (words == ledger.words()).then_some(ledger)
    }

    pub fn ledger_or_recount(&self) -> Ledger {
        self.ledger().unwrap_or_else(|| self.recounted(&self.collections()))
    }

    pub fn write(&self, ledger: Ledger) -> io::Result<()> {
        let Some(file) = self.locks.file() else {
            // This gives the reason why it could not be opened.
            private().create(true).open(self.path.join(LEDGER))?;
            return Err(io::ErrorKind::NotFound.into());
        };
        file.write_all_at(bytemuck::bytes_of(&ledger.words()), 0)
    }

    /// All collections, the least recently used first.
    pub fn collections(&self) -> Vec<CollectionFiles> {
        let folders =
            entries(&self.path).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let names = folders.filter_map(|entry| entry.file_name().into_string().ok());
        let mut collections: Vec<CollectionFiles> = names
            .filter(|name| is_hex(name, 32))
            .map(|name| CollectionFiles::at(self.path.join(&name), name))
            .collect();
        collections.sort_by_key(|collection| collection.last_used);
        collections
    }

    /// The ledger that matches the files of `collections`.
    pub fn recounted(&self, collections: &[CollectionFiles]) -> Ledger {
        let changes = self.ledger().map_or_else(now, |ledger| ledger.changes);
        let bytes: u64 = collections.iter().map(|collection| collection.bytes).sum();
        Ledger { used: size_of::<[u64; 4]>() as u64 + bytes, changes }
    }
}

fn is_linked(locks: &Locks) -> bool {
    locks.file().is_some_and(|file| file.metadata().is_ok_and(|file| file.nlink() > 0))
}

impl Ledger {
    fn words(self) -> [u64; 4] {
        let words = [LEDGER_MAGIC, self.used, self.changes];
        [LEDGER_MAGIC, self.used, self.changes, checksum(bytemuck::bytes_of(&words)).into()]
    }
}

impl CollectionFiles {
    pub fn description(&self) -> Option<Description> {
        serde_json::from_slice(&fs::read(self.path.join(DESCRIPTION)).ok()?).ok()
    }

    pub fn at(path: PathBuf, name: String) -> Self {
        let mut last_used = 0;
        let mut bytes = 0;
        let mut segments = HashMap::<u32, Segment>::new();
        for (entry, number) in own_files(&path) {
            let Ok(file) = entry.metadata() else { continue };
            let time = file.modified().map_or(0, milliseconds);
            last_used = last_used.max(time);
            bytes += file.len();
            if let Some(number) = number {
                let segment =
                    segments.entry(number).or_insert(Segment { number, bytes: 0, last_used: 0 });
                segment.bytes += file.len();
                segment.last_used = segment.last_used.max(time);
            }
        }
        let mut segments: Vec<Segment> = segments.into_values().collect();
        segments.sort_by_key(|segment| (segment.last_used, segment.number));
        Self { name, path, last_used, bytes, segments }
    }

    /// The number of distinct entries that its indexes list.
    pub fn count_entries(&self) -> u64 {
        let mut ids = HashSet::new();
        let mut index_entries = Vec::new();
        for segment in &self.segments {
            if let Ok(index) = File::open(segment_path(&self.path, segment.number, "index")) {
                IndexReader::default().read_new(&index, &mut index_entries);
                ids.extend(index_entries.drain(..).map(|entry| entry.id));
            }
        }
        ids.len() as u64
    }

    /// Requires the lock on sizes, as does `shrink`.
    pub fn remove_segment(&mut self, number: u32, ledger: &mut Ledger) -> io::Result<()> {
        // Without its index, a segment is only ever deleted.
        for extension in ["index", "segment"] {
            remove_if_exists(&segment_path(&self.path, number, extension))?;
        }
        let removed = self.segments.extract_if(.., |segment| segment.number == number);
        let bytes: u64 = removed.map(|segment| segment.bytes).sum();
        self.bytes -= bytes;
        *ledger = Ledger { used: ledger.used.saturating_sub(bytes), changes: ledger.changes + 1 };
        Ok(())
    }

    /// Removes segments, the least recently used first, until the ledger is down to `target`. After
    /// the last one, it removes the other files too, and the folder unless that holds foreign
    /// files.
    pub fn shrink(&mut self, target: u64, ledger: &mut Ledger) -> io::Result<()> {
        while let Some(oldest) = self.segments.first().filter(|_| ledger.used > target) {
            self.remove_segment(oldest.number, ledger)?;
        }
        if self.segments.is_empty() {
            own_files(&self.path).try_for_each(|(entry, _)| remove_if_exists(&entry.path()))?;
            let _ = fs::remove_dir(&self.path);
            ledger.used = ledger.used.saturating_sub(std::mem::take(&mut self.bytes));
        }
        Ok(())
    }
}
