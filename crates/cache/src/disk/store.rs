//! One process's view of a collection on disk: finding entries, and appending them within a budget.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use feedline_sys::lock;
use feedline_sys::locks::Locks;
use feedline_sys::page_cache::FileRange;

use super::catalog::{Catalog, Location, UNIT};
use super::compression::{CodecSelector, StorageCosts};
use super::eviction::{Evictor, SharedUsage};
use super::folder::{DESCRIPTION, Description, Folder, Ledger, choice_path};
use super::index::{ENTRY_LEN, IndexEntry};
use super::record::{Encoded, Record};
use super::writer::{Files, OVERHEAD, Writer};
use crate::clock::now;
use crate::entry::{Key, Level, Miss, NewEntry};
use crate::files::{create_private_folder, private};

/// A budget is divided into about this many segments, which are the unit of eviction.
const SEGMENTS: u64 = 16;
const MAX_SEGMENT: u64 = 1 << 30;
/// The system serialises the writes to one file, so a process writes to several.
const WRITERS: usize = 4;
/// This much of the budget stays free, for index entries that are still being written.
const SLACK: u64 = 2048;
const SIZES_TIMEOUT: Duration = Duration::from_secs(2);
/// In milliseconds: how often the time of last use is updated, and how often a shared folder is
/// listed.
const USE_INTERVAL: u64 = 200;
const SHARED_INTERVAL: u64 = 2000;
/// Over a network, an index entry may become visible this long before its record.
const SHARED_DELAY: u64 = 60_000;

/// The folder of a tier, and its budget.
#[derive(Clone)]
pub struct FolderConfig {
    pub dir: PathBuf,
    pub budget: Option<u64>,
    pub level: Level,
}

/// A record, and what is needed to invalidate it.
pub struct DiskEntry {
    pub record: Record,
    store: Arc<Store>,
    id: u64,
    location: Location,
}

/// One process's view of a collection in one folder.
pub struct Store {
    config: FolderConfig,
    pub budget: u64,
    folder: Mutex<Arc<Folder>>,
    catalog: Catalog,
    writers: [Mutex<Option<Writer>>; WRITERS],
    codecs: CodecSelector,
    evictor: Evictor,
    /// At the latest listing: the ledger's change count, or for a shared folder the number of the
    /// interval.
    listed: Mutex<Option<u64>>,
    last_use: AtomicU64,
    reports_residency: OnceLock<bool>,
    /// The size of the folder, as last seen.
    pub used: AtomicU64,
}

impl FolderConfig {
    pub fn has_choice(&self, name: &str, id: u64) -> bool {
        choice_path(&Folder::path_in(&self.dir).join(name), id).exists()
    }

    /// The configured budget, or else the default for the folder's current size and free space.
    fn budget_in(&self, folder: &Folder) -> u64 {
        let used = || folder.ledger_or_recount().used;
        // The default never evicts, since an earlier run may have had a larger budget on purpose.
        self.budget.unwrap_or_else(|| (folder.free_bytes().saturating_add(used()) / 2).max(used()))
    }
}

impl Store {
    /// Opens the collection `name`, whose source has `rows` rows. Its folder is created with its
    /// first entry.
    pub fn open(
        config: &FolderConfig,
        name: &str,
        description: Description,
        rows: u64,
        usage: SharedUsage,
    ) -> io::Result<Arc<Self>> {
        let folder = Folder::open(&config.dir)?;
        let store = Self {
            config: config.clone(),
            budget: config.budget_in(&folder),
            catalog: Catalog::new(folder.path.join(name)),
            evictor: Evictor::new(name, description, rows, usage),
            folder: Mutex::new(Arc::new(folder)),
            writers: Default::default(),
            codecs: CodecSelector::default(),
            listed: Mutex::default(),
            last_use: 0.into(),
            reports_residency: OnceLock::new(),
            used: 0.into(),
        };
        store.reconcile();
        Ok(Arc::new(store))
    }

    /// Corrects a ledger that killed writers have left too high, and evicts if the budget has been
    /// lowered.
    fn reconcile(&self) {
        let folder = self.folder();
        if let Some(_sizes) = folder.lock_sizes(SIZES_TIMEOUT) {
            let budget = self.config.budget.unwrap_or(u64::MAX);
            // If the folder is not writable, storing the first entry reports that.
            let ledger = self.evictor.evict(&folder, budget, 0, &HashMap::new());
            let _ = ledger.and_then(|ledger| self.write_ledger(&folder, ledger));
        }
    }

    /// Whether other machines write there too.
    fn is_shared(&self) -> bool {
        self.config.level == Level::Shared
    }

    fn folder(&self) -> Arc<Folder> {
        lock(&self.folder).clone()
    }

    fn path(&self) -> &Path {
        &self.catalog.path
    }

    pub fn locks(&self) -> Arc<Locks> {
        self.folder().locks.clone()
    }

    fn write_ledger(&self, folder: &Folder, ledger: Ledger) -> io::Result<()> {
        self.used.store(ledger.used, Relaxed);
        folder.write(ledger)
    }

    /// Reads the index entries that other processes have added. Returns the number of damaged ones.
    pub fn refresh(&self) -> u64 {
        let mut listed = lock(&self.listed);
        let generation = if self.is_shared() {
            now() / SHARED_INTERVAL
        } else if let Some(ledger) = self.folder().ledger() {
            self.used.store(ledger.used, Relaxed);
            ledger.changes
        } else {
            0
        };
        let relists = listed.replace(generation) != Some(generation);
        if relists || !self.is_shared() { self.catalog.refresh(relists) } else { 0 }
    }

    fn location_of(&self, key: Key, oldest: u64) -> Option<Location> {
        self.catalog.get(key.id).filter(|location| location.is_current(key, oldest))
    }

    pub fn has(&self, key: Key, oldest: u64) -> bool {
        self.location_of(key, oldest).is_some()
    }

    /// The entry's bytes on disk, if the system reports which of them are in the page cache.
    pub fn file_range(&self, key: Key, oldest: u64) -> Option<FileRange> {
        let location = self.location_of(key, oldest)?;
        let file = self.catalog.open(location.segment, now())?;
        let weak = Arc::downgrade(&file);
        let range = FileRange { file: weak, offset: location.offset(), len: location.len() };
        if self.reports_residency.get().is_none() {
            let _ = self.reports_residency.set(range.reports_residency()?);
        }
        self.reports_residency.get()?.then_some(range)
    }

    /// Looks up `key`. An entry that was created before `oldest` is stale.
    pub fn find(self: &Arc<Self>, key: Key, oldest: u64) -> Result<DiskEntry, Miss> {
        let location = self.catalog.get(key.id).ok_or(Miss::Absent)?;
        let now = now();
        self.evictor.count_lookup(now);
        if now > self.last_use.load(Relaxed) + USE_INTERVAL {
            self.last_use.store(now, Relaxed);
            let _ = File::open(self.path().join(DESCRIPTION))
                .and_then(|description| description.set_modified(SystemTime::now()));
        }
        let open = || {
            let file = self.catalog.open(location.segment, now).ok_or(Miss::Absent)?;
            let may_be_late = self.is_shared() && now < location.time + SHARED_DELAY;
            let miss = if may_be_late { Miss::Absent } else { Miss::Damaged };
            Record::open(file, location.offset(), location.len(), key).or(Err(miss))
        };
        let record = if location.is_current(key, oldest) { open() } else { Err(Miss::Stale) };
        let record = record.inspect_err(|_| self.catalog.invalidate(key.id, location))?;
        Ok(DiskEntry { record, store: self.clone(), id: key.id, location })
    }

    fn segment_limit(&self) -> u64 {
        (self.budget / SEGMENTS).min(MAX_SEGMENT)
    }

    /// Whether enough entries have been invalidated that another eviction may free space.
    pub fn has_garbage(&self) -> bool {
        self.catalog.garbage.load(Relaxed) > self.segment_limit() / 2
    }

    /// Stores an entry, and returns its size, or `None` if it does not fit. It evicts only with
    /// `may_evict`.
    pub fn put(
        &self,
        entry: NewEntry<'_>,
        costs: StorageCosts,
        oldest: u64,
        may_evict: bool,
    ) -> io::Result<Option<u64>> {
        let record = Encoded::new(entry, &self.codecs.choose(entry, costs));
        let len = record.len().next_multiple_of(UNIT);
        let idle = self.writers.iter().find_map(|slot| slot.try_lock().ok());
        let mut slot = idle.unwrap_or_else(|| lock(&self.writers[0]));
        let Some((number, files, offset)) =
            self.reserve(&mut slot, len, may_evict.then_some(oldest))?
        else {
            return Ok(None);
        };
        let index_entry =
            IndexEntry::new([entry.key.id, entry.key.stamp, entry.creation.time, offset, len]);
        if let Err(error) =
            record.write(&files.segment, offset).and_then(|()| index_entry.append_to(&files.index))
        {
            let _ = files.segment.set_len(offset);
            return Err(error);
        }
        self.catalog.add(number, &[index_entry]);
        if !self.is_shared() && Folder::are_too_many() {
            // A writer's lock keeps the ledger open, so release it. The next entry adopts the
            // segment again.
            self.refresh();
            *slot = None;
        }
        Ok(Some(len))
    }

    /// Extends a segment by `len`, within the budget, and returns its number, its files and the
    /// offset. It evicts only if it is given `oldest`, the time before which entries are stale.
    fn reserve(
        &self,
        slot: &mut Option<Writer>,
        len: u64,
        oldest: Option<u64>,
    ) -> io::Result<Option<(u32, Files, u64)>> {
        let mut folder = self.folder();
        if folder.is_deleted() {
            folder = Arc::new(Folder::open(&self.config.dir)?);
            *lock(&self.folder) = folder.clone();
        }
        let Some(_sizes) = folder.lock_sizes(SIZES_TIMEOUT) else { return Ok(None) };
        let mut ledger = folder.ledger_or_recount();
        let needed = len + ENTRY_LEN + OVERHEAD + SLACK;
        if let Some(oldest) =
            oldest.filter(|_| ledger.used + needed > self.budget && needed <= self.budget)
        {
            self.catalog.garbage.store(0, Relaxed);
            self.catalog.refresh(true);
            let mut live = self.catalog.live_bytes(oldest);
            for number in self.catalog.unsealed() {
                let is_ours = slot.as_ref().is_some_and(|writer| writer.number == number);
                if !is_ours && Writer::is_in_use(&folder, self.path(), number) {
                    live.remove(&number);
                }
            }
            ledger = self.evictor.evict(&folder, self.budget, needed, &live)?;
            self.write_ledger(&folder, ledger)?;
        }
        if ledger.used + needed > self.budget {
            return Ok(None);
        }
        // Other machines may not see this one's locks, so a shared folder's segments are not adopted.
        let unsealed = || if self.is_shared() { Vec::new() } else { self.catalog.unsealed() };
        let mut orphans = std::iter::once_with(unsealed).flatten();
        let (writer, files, offset) = loop {
            let adopt = || orphans.find_map(|number| Writer::adopt(&folder, self.path(), number));
            let writer = match slot.take().or_else(adopt) {
                Some(writer) => writer,
                None => {
                    self.write_description(&mut ledger)?;
                    Writer::create(&folder, self.path(), &mut ledger)?
                }
            };
            if let Some((files, offset)) = writer.next_offset(len, self.segment_limit())? {
                break (writer, files, offset);
            }
        };
        ledger.used += len + ENTRY_LEN;
        self.write_ledger(&folder, ledger)?;
        files.segment.set_len(offset + len)?;
        Ok(Some((slot.insert(writer).number, files, offset)))
    }

    /// Creates the collection's folder and its description, unless they exist.
    fn write_description(&self, ledger: &mut Ledger) -> io::Result<()> {
        let path = self.path().join(DESCRIPTION);
        let text = serde_json::to_vec(&self.evictor.description)?;
        if fs::read(&path).ok().as_ref() != Some(&text) {
            create_private_folder(self.path())?;
            private().create(true).truncate(true).open(path)?.write_all(&text)?;
            ledger.used += text.len() as u64;
        }
        Ok(())
    }

    /// Records that this collection is the result of the choice `id`.
    pub fn record_choice(&self, id: u64) {
        let create = || private().create(true).open(choice_path(self.path(), id));
        let _ = create_private_folder(self.path()).and_then(|()| create());
    }
}

impl DiskEntry {
    pub fn invalidate(&self) {
        self.store.catalog.invalidate(self.id, self.location);
    }
}
