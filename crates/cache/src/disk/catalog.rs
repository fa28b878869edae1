//! The index of a collection in memory: the location of each entry that this process has read
//! about.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use feedline_sys::page_cache::disable_readahead;
use feedline_sys::{OpenFiles, ReopenCost, lock};

use super::folder::{segment_numbers, segment_path};
use super::index::{ENTRY_LEN, IndexEntry, IndexReader};
use crate::clock::milliseconds;
use crate::entry::Key;

/// Records start and end at multiples of this.
pub const UNIT: u64 = 64;
/// How often the modification time of a segment that is being read is updated, in milliseconds.
pub const TOUCH_INTERVAL: u64 = 30_000;

#[derive(Clone, Copy, PartialEq)]
pub struct Location {
    stamp: u64,
    pub time: u64,
    pub segment: u32,
    offset: u32,
    len: u32,
}

impl Location {
    pub fn is_current(&self, key: Key, oldest: u64) -> bool {
        self.stamp == key.stamp && self.time >= oldest
    }

    pub fn offset(&self) -> u64 {
        u64::from(self.offset) * UNIT
    }

    pub fn len(&self) -> u64 {
        u64::from(self.len) * UNIT
    }
}

#[derive(Default)]
pub struct Catalog {
    pub path: PathBuf,
    locations: RwLock<HashMap<u64, Location>>,
    indexes: Mutex<BTreeMap<u32, IndexReader>>,
    /// The indexes that may still grow.
    index_files: OpenFiles,
    files: OpenFiles,
    /// When the modification time of each segment that has been read was last updated.
    touched: Mutex<HashMap<u32, u64>>,
    /// The bytes that have been invalidated since the last eviction.
    pub garbage: AtomicU64,
}

impl Catalog {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn get(&self, id: u64) -> Option<Location> {
        self.locations.read().unwrap_or_else(PoisonError::into_inner).get(&id).copied()
    }

    fn update<T>(&self, update: impl FnOnce(&mut HashMap<u64, Location>) -> T) -> T {
        update(&mut self.locations.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Adds a segment's index entries. Of two with the same id, the newer one wins.
    pub fn add(&self, segment: u32, entries: &[IndexEntry]) {
        self.update(|locations| {
            for &IndexEntry { id, stamp, time, offset, len, .. } in entries {
                let offset = offset.div_ceil(UNIT) as u32;
                let len = len.div_ceil(UNIT) as u32;
                if locations.get(&id).is_none_or(|known| known.time <= time) {
                    locations.insert(id, Location { stamp, time, segment, offset, len });
                }
            }
        });
    }

    pub fn invalidate(&self, id: u64, location: Location) {
        self.update(|locations| {
            if locations.get(&id) == Some(&location) {
                locations.remove(&id);
                self.garbage.fetch_add(location.len(), Relaxed);
            }
        });
    }

    /// For each segment, the bytes of the entries created since `oldest`, including their index
    /// entries.
    pub fn live_bytes(&self, oldest: u64) -> HashMap<u32, u64> {
        let mut sums: HashMap<u32, u64> =
            lock(&self.indexes).keys().map(|&number| (number, 0)).collect();
        let locations = self.locations.read().unwrap_or_else(PoisonError::into_inner);
        for location in locations.values().filter(|location| location.time >= oldest) {
            *sums.entry(location.segment).or_default() += location.len() + ENTRY_LEN;
        }
        sums
    }

    /// The segments that may be appended to.
    pub fn unsealed(&self) -> Vec<u32> {
        let indexes = lock(&self.indexes);
        indexes.iter().filter(|(_, index)| index.is_open()).map(|(&number, _)| number).collect()
    }

    /// Reads the new index entries, and returns the number of damaged ones. With `relists`, it also
    /// looks for segments that were added or deleted.
    pub fn refresh(&self, relists: bool) -> u64 {
        let mut indexes = lock(&self.indexes);
        if relists {
            let numbers = segment_numbers(&self.path);
            let is_there = |number: &u32| numbers.binary_search(number).is_ok();
            if indexes.extract_if(.., |number, _| !is_there(number)).count() > 0 {
                self.update(|locations| {
                    locations.retain(|_, location| is_there(&location.segment))
                });
                self.files.retain(|number| is_there(&(number as u32)));
                lock(&self.touched).retain(|number, _| is_there(number));
            }
            // Over a network, only opening a file again shows what others have added.
            self.index_files.retain(|_| false);
            for number in numbers {
                indexes.entry(number).or_default();
            }
        }
        let mut damaged = 0;
        let mut entries = Vec::new();
        for (&number, reader) in indexes.iter_mut().filter(|(_, index)| !index.is_sealed) {
            let open = || File::open(segment_path(&self.path, number, "index"));
            let index = self.index_files.get_or_open(number.into(), ReopenCost::Cheap, open);
            damaged += index.map_or(0, |index| reader.read_new(&index, &mut entries));
            if reader.is_sealed {
                self.index_files.retain(|other| other != u64::from(number));
            }
            if !entries.is_empty() {
                self.add(number, &std::mem::take(&mut entries));
            }
        }
        damaged
    }

    /// The segment's file, unless it has been deleted.
    pub fn open(&self, segment: u32, now: u64) -> Option<Arc<File>> {
        let open =
            || File::open(segment_path(&self.path, segment, "segment")).inspect(disable_readahead);
        let file = self.files.get_or_open(segment.into(), ReopenCost::Cheap, open).ok()?;
        let modified = || file.metadata().and_then(|file| file.modified()).map_or(0, milliseconds);
        let mut times = lock(&self.touched);
        let touched = times.entry(segment).or_insert_with(modified);
        let is_due = now > *touched + TOUCH_INTERVAL;
        *touched = if is_due { now } else { *touched };
        drop(times);
        if is_due {
            let _ = file.set_modified(std::time::SystemTime::now());
        }
        file.metadata().is_ok_and(|found| found.nlink() > 0).then_some(file)
    }
}
