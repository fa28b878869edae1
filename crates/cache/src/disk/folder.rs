//! A user's part of a cache folder: the names of its files, and the ledger of their size.
//!
//! ```text
//! samples-UID/ledger
//! samples-UID/COLLECTION/{about.json, NUMBER.segment, NUMBER.index, QUESTION.choice}
//! ```

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use feedline_core::PerProcess;

use super::About;
use super::record::checksum;
use crate::locks::{Guard, Locks};
use crate::nameless::pinned_budget;
use crate::{lock, milliseconds};

pub const ABOUT: &str = "about.json";
const LEDGER: &str = "ledger";
const LEDGER_MARK: u64 = u64::from_le_bytes(*b"FLedger\x01");
/// The name of the lock under which sizes change.
const SIZES: u64 = 0;

/// The ledgers that this process uses, by their paths.
static LEDGERS: PerProcess<Mutex<HashMap<PathBuf, Weak<Locks>>>> = PerProcess::new();

pub struct Folder {
    pub path: PathBuf,
    pub locks: Arc<Locks>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ledger {
    /// The bytes of all files, or more.
    pub used: u64,
    /// It rises whenever a segment comes or goes.
    pub changes: u64,
}

/// What lies in one collection's folder.
pub struct Stock {
    pub name: String,
    pub path: PathBuf,
    pub last_used: u64,
    pub bytes: u64,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Copy, Default)]
pub struct Segment {
    pub number: u32,
    /// With its index.
    pub bytes: u64,
    pub last_used: u64,
}

/// Never through a link, and for this user alone.
pub fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn segment_path(collection: &Path, number: u32, extension: &str) -> PathBuf {
    collection.join(format!("{number:08x}.{extension}"))
}

pub fn choice_path(collection: &Path, question: u64) -> PathBuf {
    collection.join(format!("{question:016x}.choice"))
}

pub fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|letter| matches!(letter, b'0'..=b'9' | b'a'..=b'f'))
}

/// The files in a collection's folder that are ours, each with its segment's number if it has one.
fn own_files(path: &Path) -> impl Iterator<Item = (fs::DirEntry, Option<u32>)> {
    fs::read_dir(path).into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let number = match name
            .split_once('.')
            .filter(|_| entry.file_type().is_ok_and(|kind| kind.is_file()))?
        {
            (stem, "segment" | "index") if is_hex(stem, 8) => u32::from_str_radix(stem, 16).ok(),
            (stem, "choice") if is_hex(stem, 16) => None,
            _ if name == ABOUT => None,
            _ => return None,
        };
        Some((entry, number))
    })
}

/// The numbers of a collection's segments, rising.
pub fn segment_numbers(collection: &Path) -> Vec<u32> {
    let mut numbers: Vec<u32> = own_files(collection).filter_map(|(_, number)| number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

fn user() -> u32 {
    // SAFETY: the call has no effect, and cannot fail.
    unsafe { libc::geteuid() }
}

impl Folder {
    pub fn path_in(dir: &Path) -> PathBuf {
        dir.join(format!("samples-{}", user()))
    }

    /// Makes it if it is not there. One that is read-only can still be read.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let path = Self::path_in(dir);
        // Other users may make their own parts beside this one.
        fs::create_dir_all(dir).and_then(|()| make_private_folder(&path))?;
        let found = path.symlink_metadata()?;
        if !found.is_dir() || found.uid() != user() {
            let problem = format!("{} is not a folder of this user's own", path.display());
            return Err(io::Error::other(problem));
        }
        if found.mode() & 0o077 != 0 {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
        }
        Ok(Self { locks: Self::locks_of(path.canonicalize()?.join(LEDGER)), path })
    }

    /// All users of a folder in one process share one descriptor, as its locks need.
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
        lock(LEDGERS.get()).len() > pinned_budget()
    }

    /// Whether someone has deleted the folder, so that it must be opened again.
    pub fn is_gone(&self) -> bool {
        self.locks.had_file() && !is_linked(&self.locks)
    }

    /// The bytes that this user may still write to its disk.
    pub fn free_bytes(&self) -> u64 {
        let Ok(folder) = File::open(&self.path) else { return 0 };
        // SAFETY: all zeros is a valid description, which the call fills or leaves.
        let disk = unsafe {
            let mut disk: libc::statvfs = std::mem::zeroed();
            libc::fstatvfs(folder.as_raw_fd(), &raw mut disk);
            disk
        };
        (disk.f_bavail as u64).saturating_mul(disk.f_frsize as u64)
    }

    /// The right to change any file's size, and the ledger with it.
    pub fn lock_sizes(&self, patience: Duration) -> Option<Guard> {
        self.locks.take(SIZES, patience)
    }

    /// `None` if it is new or damaged.
    pub fn ledger(&self) -> Option<Ledger> {
        let mut words = [0u64; 4];
        self.locks.file()?.read_exact_at(bytemuck::bytes_of_mut(&mut words), 0).ok()?;
        let ledger = Ledger { used: words[1], changes: words[2] };
        (words == ledger.words()).then_some(ledger)
    }

    pub fn write(&self, ledger: Ledger) -> io::Result<()> {
        match self.locks.file() {
            Some(file) => file.write_all_at(bytemuck::bytes_of(&ledger.words()), 0),
            // This gives the reason why it could not be opened.
            None => private()
                .create(true)
                .open(self.path.join(LEDGER))
                .and(Err(io::ErrorKind::NotFound.into())),
        }
    }

    /// All collections, the least recently used first.
    pub fn stocks(&self) -> Vec<Stock> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let names = folders.filter_map(|entry| entry.file_name().into_string().ok());
        let mut stocks: Vec<Stock> = names
            .filter(|name| is_hex(name, 32))
            .map(|name| Stock::at(self.path.join(&name), name))
            .collect();
        stocks.sort_by_key(|stock| stock.last_used);
        stocks
    }

    /// The ledger that `stocks` call for.
    pub fn recounted(&self, stocks: &[Stock]) -> Ledger {
        let changes = self.ledger().map_or_else(crate::now, |ledger| ledger.changes);
        Ledger {
            used: size_of::<[u64; 4]>() as u64
                + stocks.iter().map(|stock| stock.bytes).sum::<u64>(),
            changes,
        }
    }
}

fn is_linked(locks: &Locks) -> bool {
    locks.file().is_some_and(|file| file.metadata().is_ok_and(|file| file.nlink() > 0))
}

impl Ledger {
    fn words(self) -> [u64; 4] {
        let words = [LEDGER_MARK, self.used, self.changes];
        [LEDGER_MARK, self.used, self.changes, checksum(bytemuck::bytes_of(&words)).into()]
    }
}

impl Stock {
    pub fn about(&self) -> Option<About> {
        serde_json::from_slice(&fs::read(self.path.join(ABOUT)).ok()?).ok()
    }

    pub fn at(path: PathBuf, name: String) -> Self {
        let (mut last_used, mut bytes, mut segments) = (0, 0, HashMap::<u32, Segment>::new());
        for (entry, number) in own_files(&path) {
            let Ok(file) = entry.metadata() else { continue };
            let time = file.modified().map_or(0, milliseconds);
            (last_used, bytes) = (last_used.max(time), bytes + file.len());
            if let Some(number) = number {
                let segment = segments.entry(number).or_default();
                *segment = Segment {
                    number,
                    bytes: segment.bytes + file.len(),
                    last_used: segment.last_used.max(time),
                };
            }
        }
        let mut segments: Vec<Segment> = segments.into_values().collect();
        segments.sort_by_key(|segment| (segment.last_used, segment.number));
        Self { name, path, last_used, bytes, segments }
    }

    /// Needs the lock on sizes, as does `remove`.
    pub fn remove_segment(&mut self, number: u32, ledger: &mut Ledger) -> io::Result<()> {
        // Without its index, a segment is only ever deleted.
        for extension in ["index", "segment"] {
            remove_if_there(&segment_path(&self.path, number, extension))?;
        }
        let removed = self.segments.extract_if(.., |segment| segment.number == number);
        let bytes: u64 = removed.map(|segment| segment.bytes).sum();
        self.bytes -= bytes;
        *ledger = Ledger { used: ledger.used.saturating_sub(bytes), changes: ledger.changes + 1 };
        Ok(())
    }

    /// Removes segments, the least recently used first, until the ledger is at `target`. With the
    /// last one go the other files, and the folder unless something else lies in it.
    pub fn shrink(&mut self, target: u64, ledger: &mut Ledger) -> io::Result<()> {
        while let Some(oldest) = self.segments.first().filter(|_| ledger.used > target) {
            self.remove_segment(oldest.number, ledger)?;
        }
        if self.segments.is_empty() {
            own_files(&self.path).try_for_each(|(entry, _)| remove_if_there(&entry.path()))?;
            let _ = fs::remove_dir(&self.path);
            ledger.used = ledger.used.saturating_sub(std::mem::take(&mut self.bytes));
        }
        Ok(())
    }
}

pub fn remove_if_there(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
