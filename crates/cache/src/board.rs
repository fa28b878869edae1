//! What a cache's processes all see: its counts, its one warning, and the choices that were made.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use feedline_core::{Error, Result};
use memmap2::{MmapOptions, MmapRaw};

use crate::Cache;
use crate::disk::Usage;
use crate::locks::Locks;
use crate::nameless::{Region, Role};
use crate::tier::Level;
use crate::validation::Validation;

const MOST_CHOICES: usize = 4096;
/// Far more than are foreseen at once.
const MOST_PASSED: usize = 1 << 14;
const MAX_VALIDATIONS: usize = 1 << 12;
const CHOICE_BITS: u64 = 0xffff;

/// The states of the warning, after 0.
const BEING_WRITTEN: u64 = 1;
const WRITTEN: u64 = 2;
const TOLD: u64 = 3;

#[repr(C)]
pub struct TierCounts {
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    pub refused: AtomicU64,
    pub bytes_read: AtomicU64,
    pub bytes_written: AtomicU64,
    /// What it held and might hold, when a process last looked.
    pub bytes: AtomicU64,
    pub budget: AtomicU64,
}

#[repr(C)]
pub struct Notices {
    pub tiers: [TierCounts; 3],
    pub misses: AtomicU64,
    pub stale: AtomicU64,
    pub damaged: AtomicU64,
    pub unstorable: AtomicU64,
    pub bypassed: AtomicU64,
    pub is_hurried: AtomicU64,
    /// How many passes over any data have begun.
    pub passes: AtomicU64,
    /// The file id, offset and length of the memory tier and of the nameless disk tier.
    regions: [[AtomicU64; 3]; 2],
    warning_state: AtomicU64,
    warning: [AtomicU8; 1024],
    /// Each has a question's high bits, and one more than its answer.
    choices: [AtomicU64; MOST_CHOICES],
    /// The ids of the entries that their next lookup is to pass over.
    passed: [AtomicU64; MOST_PASSED],
    validations: [Validation; MAX_VALIDATIONS],
    /// For the collection in the same slot of `validations`, and each tier.
    usages: [[Usage; 3]; MAX_VALIDATIONS],
}

pub struct Board {
    map: MmapRaw,
    pub locks: Arc<Locks>,
}

impl Board {
    pub const LEN: u64 = size_of::<Notices>() as u64;

    /// Without a usable region, only this process sees it.
    pub fn new(region: Option<Region>) -> Result<Self> {
        let len = size_of::<Notices>();
        let shared = region.and_then(|region| {
            let map = MmapOptions::new().offset(region.offset).len(len).map_raw(&*region.file);
            Some((map.ok()?, Some(region.file)))
        });
        let private = || MmapOptions::new().len(len).map_anon().map(|map| (map.into(), None));
        let (map, file) = shared.map_or_else(private, Ok).map_err(|error| {
            Error::Resources(format!("could not get memory for a cache: {error}"))
        })?;
        Ok(Self { map, locks: Locks::new(file) })
    }
}

impl std::ops::Deref for Board {
    type Target = Notices;

    fn deref(&self) -> &Notices {
        // SAFETY: the map is aligned and long enough, and any bytes are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

/// One tier's usage of one collection, on the board of its cache.
pub struct UsageOnBoard {
    pub cache: Arc<Cache>,
    pub slot: usize,
    pub level: Level,
}

impl std::ops::Deref for UsageOnBoard {
    type Target = Usage;

    fn deref(&self) -> &Usage {
        &self.cache.board.usages[self.slot][self.level as usize]
    }
}

impl Notices {
    fn region_of(&self, role: &Role) -> &[AtomicU64; 3] {
        &self.regions[usize::from(matches!(role, Role::Spill(_)))]
    }

    /// Tells other processes where the tier with `role` lies.
    pub fn publish_region(&self, role: &Role, region: &Region) {
        let [file_id, offset, len] = self.region_of(role);
        offset.store(region.offset, Relaxed);
        len.store(region.len, Relaxed);
        file_id.store(region.file_id, Release);
    }

    /// The region that was published for `role`, if `process` still has it.
    pub fn find_region(&self, role: &Role, process: u32) -> Option<Region> {
        let [file_id, offset, len] = self.region_of(role);
        let file_id = Some(file_id.load(Acquire)).filter(|&id| id != 0)?;
        let file = role.find_file(process, file_id)?;
        Some(Region { file, file_id, offset: offset.load(Relaxed), len: len.load(Relaxed) })
    }

    /// Only the first is kept.
    pub fn warn(&self, text: &str) {
        if self.warning_state.compare_exchange(0, BEING_WRITTEN, AcqRel, Acquire).is_ok() {
            self.warning
                .iter()
                .zip(text.bytes())
                .for_each(|(cell, byte)| cell.store(byte, Relaxed));
            self.warning_state.store(WRITTEN, Release);
        }
    }

    pub fn warning(&self) -> Option<String> {
        (self.warning_state.load(Acquire) >= WRITTEN).then(|| {
            let bytes = self.warning.iter().map(|cell| cell.load(Relaxed));
            String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into()
        })
    }

    /// The warning, for the first to ask.
    pub fn take_warning(&self) -> Option<String> {
        let is_new = self.warning_state.load(Relaxed) == WRITTEN
            && self.warning_state.compare_exchange(WRITTEN, TOLD, AcqRel, Acquire).is_ok();
        is_new.then(|| self.warning())?
    }

    pub fn pass_over(&self, id: u64) {
        self.passed[id as usize % MOST_PASSED].store(id, Relaxed);
    }

    /// Whether `id` was to be passed over, which it then no longer is.
    pub fn take_passed(&self, id: u64) -> bool {
        self.passed[id as usize % MOST_PASSED].compare_exchange(id, 0, Relaxed, Relaxed).is_ok()
    }

    /// The slot of the collection with `salt`, unless too many others have taken theirs.
    pub fn validation_slot(&self, salt: u64) -> Option<usize> {
        let owner = salt | 1;
        let mut slots =
            (0..16).map(|step| (salt as usize % MAX_VALIDATIONS + step) % MAX_VALIDATIONS);
        slots.find(|&slot| {
            let taken = self.validations[slot].owner.compare_exchange(0, owner, Relaxed, Relaxed);
            taken.is_ok() || taken == Err(owner)
        })
    }

    pub fn validation(&self, slot: usize) -> &Validation {
        &self.validations[slot]
    }

    fn slots_for(&self, question: u64) -> impl Iterator<Item = &AtomicU64> {
        self.choices.iter().cycle().skip(question as usize % MOST_CHOICES).take(16)
    }

    pub fn answer(&self, question: u64) -> Option<u16> {
        let mut words = self.slots_for(question).map(|slot| slot.load(Relaxed));
        let word = words.find(|word| (word ^ question) & !CHOICE_BITS == 0)?;
        (word as u16).checked_sub(1)
    }

    pub fn settle(&self, question: u64, answer: u16) {
        let word = question & !CHOICE_BITS | (u64::from(answer) + 1);
        let _ = self
            .slots_for(question)
            .any(|slot| slot.compare_exchange(0, word, Relaxed, Relaxed).is_ok());
    }
}
