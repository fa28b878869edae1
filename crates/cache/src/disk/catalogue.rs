//! What this process knows of a collection's segments: where each entry is, as far as it has read.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use feedline_core::{OpenFiles, Reopening};

use super::folder::{segment_numbers, segment_path};
use super::index::{LINE, Line, Progress};
use crate::lock;

/// Records start and end at multiples of this.
pub const UNIT: u64 = 64;
/// A segment that is read gets a new time this often, in milliseconds.
pub const TOUCH_INTERVAL: u64 = 30_000;

#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub stamp: u64,
    pub time: u64,
    pub segment: u32,
    offset: u32,
    len: u32,
}

impl Place {
    pub fn offset(&self) -> u64 {
        u64::from(self.offset) * UNIT
    }

    pub fn len(&self) -> u64 {
        u64::from(self.len) * UNIT
    }
}

pub struct Catalogue {
    pub path: PathBuf,
    places: RwLock<HashMap<u64, Place>>,
    indexes: Mutex<BTreeMap<u32, Progress>>,
    /// The indexes that may still grow.
    index_files: OpenFiles,
    files: OpenFiles,
    /// When each segment that has been read was last given a new time.
    touched: Mutex<HashMap<u32, u64>>,
    /// The bytes that have become useless since this was last cleared.
    pub wasted: AtomicU64,
}

impl Catalogue {
    pub fn new(path: PathBuf) -> Self {
        let (places, indexes, index_files, files, touched, wasted) = Default::default();
        Self { path, places, indexes, index_files, files, touched, wasted }
    }

    pub fn get(&self, id: u64) -> Option<Place> {
        self.places.read().unwrap_or_else(PoisonError::into_inner).get(&id).copied()
    }

    fn change<T>(&self, change: impl FnOnce(&mut HashMap<u64, Place>) -> T) -> T {
        change(&mut self.places.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Of two entries with one id, the one that was made later counts.
    pub fn add(&self, segment: u32, lines: &[Line]) {
        self.change(|places| {
            for &Line { id, stamp, time, offset, len, .. } in lines {
                let [offset, len] = [offset, len].map(|bytes| bytes.div_ceil(UNIT) as u32);
                if places.get(&id).is_none_or(|known| known.time <= time) {
                    places.insert(id, Place { stamp, time, segment, offset, len });
                }
            }
        });
    }

    pub fn forget(&self, id: u64, place: Place) {
        if self.change(|places| places.get(&id) == Some(&place) && places.remove(&id).is_some()) {
            self.wasted.fetch_add(place.len(), Relaxed);
        }
    }

    /// For each segment, the bytes of its entries that were made from `oldest` on, with their lines.
    pub fn useful_bytes(&self, oldest: u64) -> HashMap<u32, u64> {
        let mut sums: HashMap<u32, u64> =
            lock(&self.indexes).keys().map(|&number| (number, 0)).collect();
        let places = self.places.read().unwrap_or_else(PoisonError::into_inner);
        for place in places.values().filter(|place| place.time >= oldest) {
            *sums.entry(place.segment).or_default() += place.len() + LINE;
        }
        sums
    }

    /// The segments that may be added to.
    pub fn unsealed(&self) -> Vec<u32> {
        let indexes = lock(&self.indexes);
        indexes.iter().filter(|(_, index)| index.is_open()).map(|(&number, _)| number).collect()
    }

    /// Reads what the indexes have gained, and counts their damaged lines. With `relists`, it also
    /// looks for segments that have come or gone.
    pub fn catch_up(&self, relists: bool) -> u64 {
        let mut indexes = lock(&self.indexes);
        if relists {
            let numbers = segment_numbers(&self.path);
            let is_there = |number: &u32| numbers.binary_search(number).is_ok();
            if indexes.extract_if(.., |number, _| !is_there(number)).count() > 0 {
                self.change(|places| places.retain(|_, place| is_there(&place.segment)));
                self.files.retain(|number| is_there(&(number as u32)));
                lock(&self.touched).retain(|number, _| is_there(number));
            }
            // Over a network, only opening a file again shows what others have added.
            self.index_files.retain(|_| false);
            for number in numbers {
                indexes.entry(number).or_default();
            }
        }
        let (mut damaged, mut lines) = (0, Vec::new());
        for (&number, progress) in indexes.iter_mut().filter(|(_, index)| !index.is_sealed) {
            let open = || File::open(segment_path(&self.path, number, "index"));
            let index = self.index_files.get_or_open(number.into(), Reopening::Cheap, open);
            damaged += index.map_or(0, |index| progress.read_on(&index, &mut lines));
            if progress.is_sealed {
                self.index_files.retain(|other| other != u64::from(number));
            }
            if !lines.is_empty() {
                self.add(number, &std::mem::take(&mut lines));
            }
        }
        damaged
    }

    /// The segment's file, unless it has been deleted.
    pub fn open(&self, segment: u32, now: u64) -> Option<Arc<File>> {
        let open =
            || File::open(segment_path(&self.path, segment, "segment")).inspect(read_at_random);
        let file = self.files.get_or_open(segment.into(), Reopening::Cheap, open).ok()?;
        let modified =
            || file.metadata().and_then(|file| file.modified()).map_or(0, crate::milliseconds);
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

/// Otherwise the system would also read the records that follow.
fn read_at_random(file: &File) {
    #[cfg(target_os = "linux")]
    // SAFETY: it is only advice, on an open descriptor.
    unsafe {
        libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(file), 0, 0, libc::POSIX_FADV_RANDOM);
    }
    let _ = file;
}
