//! A collection on disk: large segment files, which any number of processes fill and read.
//!
//! Nothing is synced, and nothing is trusted: a record is used only if its checksums hold.

mod catalogue;
mod extent;
mod folder;
mod index;
pub mod manage;
mod packing;
mod record;
mod room;
mod writer;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use self::catalogue::{Catalogue, Place, UNIT};
pub use self::extent::Extent;
use self::folder::{ABOUT, Ledger, choice_path, make_private_folder, private};
pub use self::folder::{Folder, is_hex, remove_if_there};
use self::index::{LINE, Line};
use self::packing::Packer;
pub use self::packing::Stakes;
use self::record::Encoded;
pub use self::record::Record;
use self::room::{Horizon, Tenant};
pub use self::room::{SharedUsage, Usage};
use self::writer::{Files, OVERHEAD, Writer};
use crate::entry::{Draft, Found, Key};
use crate::locks::Locks;
use crate::{lock, now};

pub const FORMAT: u32 = 1;
/// A budget is cut into about so many segments, which is how finely room is made.
const SEGMENTS: u64 = 16;
const LARGEST_SEGMENT: u64 = 1 << 30;
/// The system writes to one file at a time, so a process has a few.
const WRITERS: usize = 4;
/// The budget keeps this much free, for lines that are on their way.
const SLACK: u64 = 2048;
const SIZES_PATIENCE: Duration = Duration::from_secs(2);
/// In milliseconds: how often the time of use is noted, and a shared folder looked at again.
const USE_INTERVAL: u64 = 200;
const SHARED_INTERVAL: u64 = 2000;
/// Over a network, a line may arrive this long before its record.
const SHARED_DELAY: u64 = 60_000;

/// What a collection is, for people.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct About {
    pub feedline_cache: u32,
    pub source: String,
    pub steps: Vec<String>,
    pub version: Option<String>,
}

/// Where a collection is to be.
#[derive(Clone)]
pub struct Site {
    pub dir: PathBuf,
    pub budget: Option<u64>,
    /// Whether other machines write there too.
    pub is_shared: bool,
}

/// A record, and what it takes to forget it.
pub struct Filed {
    pub record: Record,
    store: Arc<Store>,
    id: u64,
    place: Place,
}

/// One process's use of a collection.
pub struct Store {
    site: Site,
    name: String,
    about: About,
    pub budget: u64,
    folder: Mutex<Arc<Folder>>,
    catalogue: Catalogue,
    writers: [Mutex<Option<Writer>>; WRITERS],
    packer: Packer,
    horizon: Horizon,
    /// As of the latest look: the ledger's changes, or for a shared folder the time.
    listed: Mutex<Option<u64>>,
    last_use: AtomicU64,
    shows_reads: OnceLock<bool>,
    /// The folder's bytes at the latest look.
    pub used: AtomicU64,
}

impl Site {
    /// The folder of the collection `name`, which may not exist.
    pub fn path_of(&self, name: &str) -> PathBuf {
        Folder::path_in(&self.dir).join(name)
    }

    pub fn has_choice(&self, name: &str, question: u64) -> bool {
        choice_path(&self.path_of(name), question).exists()
    }

    /// The budget, given what the folder has now.
    pub fn budget_in(&self, folder: &Folder) -> u64 {
        let used = || folder.ledger().unwrap_or_else(|| folder.recounted(&folder.stocks())).used;
        // Nothing is deleted for a default, since a larger budget may have been given on purpose.
        self.budget.unwrap_or_else(|| (folder.free_bytes().saturating_add(used()) / 2).max(used()))
    }
}

impl Store {
    /// The source has `rows` rows. Nothing is made for the collection until its first entry.
    pub fn open(
        site: &Site,
        name: &str,
        about: &About,
        rows: u64,
        usage: SharedUsage,
    ) -> io::Result<Arc<Self>> {
        let folder = Folder::open(&site.dir)?;
        let (writers, packer, listed, last_use, shows_reads, used) = Default::default();
        let store = Self {
            site: site.clone(),
            name: name.into(),
            about: about.clone(),
            budget: site.budget_in(&folder),
            catalogue: Catalogue::new(folder.path.join(name)),
            horizon: Horizon::new(rows, now(), usage),
            folder: Mutex::new(Arc::new(folder)),
            writers,
            packer,
            listed,
            last_use,
            shows_reads,
            used,
        };
        store.settle_in();
        Ok(Arc::new(store))
    }

    /// Corrects a ledger that killed writers have left too high, and meets a lowered budget.
    fn settle_in(&self) {
        let folder = self.folder();
        if let Some(_sizes) = folder.lock_sizes(SIZES_PATIENCE) {
            let tenant = self.tenant(HashMap::new());
            // A folder that cannot be written to says so at the first entry.
            let _ = tenant
                .make_room(&folder, self.site.budget.unwrap_or(u64::MAX), 0)
                .and_then(|ledger| self.note(&folder, ledger));
        }
    }

    fn tenant(&self, useful: HashMap<u32, u64>) -> Tenant<'_> {
        Tenant { name: &self.name, about: &self.about, horizon: &self.horizon, useful }
    }

    fn folder(&self) -> Arc<Folder> {
        lock(&self.folder).clone()
    }

    pub fn path(&self) -> &Path {
        &self.catalogue.path
    }

    pub fn locks(&self) -> Arc<Locks> {
        self.folder().locks.clone()
    }

    fn note(&self, folder: &Folder, ledger: Ledger) -> io::Result<()> {
        self.used.store(ledger.used, Relaxed);
        folder.write(ledger)
    }

    /// Learns what other processes have added, and counts the damaged lines.
    pub fn catch_up(&self) -> u64 {
        let mut listed = lock(&self.listed);
        let mark = match self.site.is_shared {
            true => now() / SHARED_INTERVAL,
            false => {
                let ledger = self.folder().ledger();
                ledger
                    .inspect(|ledger| self.used.store(ledger.used, Relaxed))
                    .unwrap_or_default()
                    .changes
            }
        };
        let relists = listed.replace(mark) != Some(mark);
        if relists || !self.site.is_shared { self.catalogue.catch_up(relists) } else { 0 }
    }

    fn place_of(&self, key: Key, oldest: u64) -> Option<Place> {
        self.catalogue.get(key.id).filter(|place| place.stamp == key.stamp && place.time >= oldest)
    }

    pub fn has(&self, key: Key, oldest: u64) -> bool {
        self.place_of(key, oldest).is_some()
    }

    /// Where the entry lies, if the system tells what is in memory.
    pub fn extent(&self, key: Key, oldest: u64) -> Option<Extent> {
        let place = self.place_of(key, oldest)?;
        let file = self.catalogue.open(place.segment, now())?;
        let extent =
            Extent { file: Arc::downgrade(&file), offset: place.offset(), len: place.len() };
        if self.shows_reads.get().is_none() {
            let _ = self.shows_reads.set(extent.shows_reads()?);
        }
        self.shows_reads.get()?.then_some(extent)
    }

    /// What was made before `oldest` is stale.
    pub fn find(self: &Arc<Self>, key: Key, oldest: u64) -> Found<Filed> {
        let Some(place) = self.catalogue.get(key.id) else { return Found::Nothing };
        let now = now();
        self.horizon.count_lookup(now);
        if now > self.last_use.load(Relaxed) + USE_INTERVAL {
            self.last_use.store(now, Relaxed);
            let _ = File::open(self.path().join(ABOUT))
                .and_then(|about| about.set_modified(SystemTime::now()));
        }
        let failure = if place.stamp != key.stamp || place.time < oldest {
            Found::Stale
        } else {
            match self
                .catalogue
                .open(place.segment, now)
                .map(|file| Record::open(file, place.offset(), place.len(), key))
            {
                Some(Ok(record)) => {
                    return Found::Entry(Filed { record, store: self.clone(), id: key.id, place });
                }
                Some(Err(_)) if self.site.is_shared && now < place.time + SHARED_DELAY => {
                    Found::Nothing
                }
                Some(Err(_)) => Found::Damaged,
                None => Found::Nothing,
            }
        };
        self.catalogue.forget(key.id, place);
        failure
    }

    fn segment_limit(&self) -> u64 {
        (self.budget / SEGMENTS).min(LARGEST_SEGMENT)
    }

    /// Whether so much has become useless that looking for room again may pay.
    pub fn has_waste(&self) -> bool {
        self.catalogue.wasted.load(Relaxed) > self.segment_limit() / 2
    }

    /// The bytes that it took, or `None` if there is no room. Room is made only if it `may_evict`.
    pub fn put(
        &self,
        draft: Draft<'_>,
        stakes: Stakes,
        oldest: u64,
        may_evict: bool,
    ) -> io::Result<Option<u64>> {
        let record = Encoded::new(draft, &self.packer.choose(draft, stakes));
        let len = record.len().next_multiple_of(UNIT);
        let mut own = self
            .writers
            .iter()
            .find_map(|own| own.try_lock().ok())
            .unwrap_or_else(|| lock(&self.writers[0]));
        let Some((number, files, offset)) =
            self.reserve(&mut own, len, may_evict.then_some(oldest))?
        else {
            return Ok(None);
        };
        let line = Line::new([draft.key.id, draft.key.stamp, draft.making.time, offset, len]);
        if let Err(error) =
            record.write(&files.segment, offset).and_then(|()| line.append_to(&files.index))
        {
            let _ = files.segment.set_len(offset);
            return Err(error);
        }
        self.catalogue.add(number, &[line]);
        if !self.site.is_shared && Folder::are_too_many() {
            // A writer's lock keeps the ledger open. The next entry adopts the segment again.
            self.catch_up();
            *own = None;
        }
        Ok(Some(len))
    }

    /// Lengthens a segment by `len`, within the budget, and gives its number, its files and the
    /// offset. With `oldest`, it may make room.
    fn reserve(
        &self,
        own: &mut Option<Writer>,
        len: u64,
        oldest: Option<u64>,
    ) -> io::Result<Option<(u32, Files, u64)>> {
        let mut folder = self.folder();
        if folder.is_gone() {
            folder = Arc::new(Folder::open(&self.site.dir)?);
            *lock(&self.folder) = folder.clone();
        }
        let Some(_sizes) = folder.lock_sizes(SIZES_PATIENCE) else { return Ok(None) };
        let mut ledger = folder.ledger().unwrap_or_else(|| folder.recounted(&folder.stocks()));
        let needed = len + LINE + OVERHEAD + SLACK;
        if let Some(oldest) =
            oldest.filter(|_| ledger.used + needed > self.budget && needed <= self.budget)
        {
            self.catalogue.wasted.store(0, Relaxed);
            self.catalogue.catch_up(true);
            let mut useful = self.catalogue.useful_bytes(oldest);
            for number in self.catalogue.unsealed() {
                let is_own = own.as_ref().is_some_and(|own| own.number == number);
                if !is_own && Writer::is_at_work(&folder, self.path(), number) {
                    useful.remove(&number);
                }
            }
            ledger = self.tenant(useful).make_room(&folder, self.budget, needed)?;
            self.note(&folder, ledger)?;
        }
        if ledger.used + needed > self.budget {
            return Ok(None);
        }
        let mut orphans = None;
        let (writer, files, offset) = loop {
            let writer = match own.take() {
                Some(writer) => writer,
                None => {
                    // Other machines may not see this one's locks.
                    let unsealed =
                        || if self.site.is_shared { Vec::new() } else { self.catalogue.unsealed() };
                    let orphans = orphans.get_or_insert_with(|| unsealed().into_iter());
                    match orphans.find_map(|number| Writer::adopt(&folder, self.path(), number)) {
                        Some(writer) => writer,
                        None => {
                            self.introduce(&mut ledger)?;
                            Writer::create(&folder, self.path(), &mut ledger)?
                        }
                    }
                }
            };
            if let Some((files, offset)) = writer.next_offset(len, self.segment_limit())? {
                break (writer, files, offset);
            }
        };
        ledger.used += len + LINE;
        self.note(&folder, ledger)?;
        files.segment.set_len(offset + len)?;
        Ok(Some((own.insert(writer).number, files, offset)))
    }

    /// Makes the collection's folder and its description, unless they are there.
    fn introduce(&self, ledger: &mut Ledger) -> io::Result<()> {
        let (path, text) = (self.path().join(ABOUT), serde_json::to_vec(&self.about)?);
        if fs::read(&path).ok().as_ref() != Some(&text) {
            make_private_folder(self.path())?;
            private().create(true).truncate(true).open(path)?.write_all(&text)?;
            ledger.used += text.len() as u64;
        }
        Ok(())
    }

    /// Notes that this collection is the answer to `question`.
    pub fn mark_choice(&self, question: u64) {
        let create = || private().create(true).open(choice_path(self.path(), question));
        let _ = make_private_folder(self.path()).and_then(|()| create());
    }
}

impl Filed {
    pub fn forget(&self) {
        self.store.catalogue.forget(self.id, self.place);
    }
}
