//! The state that all processes of a cache share: its counters, its warning and its choices.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use feedline_sys::atomic_struct;
use feedline_sys::shared_region::TableLocation;

use crate::disk::Usage;
use crate::entry::Level;
use crate::validation_state::Validation;

const MAX_CHOICES: usize = 4096;
/// Far more than are prefetched at once.
const MAX_BYPASSED: usize = 1 << 14;
const MAX_COLLECTIONS: usize = 1 << 12;
const CHOICE_BITS: u64 = 0xffff;

/// The states of the warning, after 0.
const BEING_WRITTEN: u64 = 1;
const WRITTEN: u64 = 2;
const TAKEN: u64 = 3;

atomic_struct! {
    pub struct TierCounters {
        pub hits: AtomicU64,
        pub misses: AtomicU64,
        pub refused: AtomicU64,
        pub bytes_read: AtomicU64,
        pub bytes_written: AtomicU64,
        /// The tier's size and budget, as a process last saw them.
        pub bytes: AtomicU64,
        pub budget: AtomicU64,
    }
}

atomic_struct! {
    pub struct SharedCounters {
        pub tiers: [TierCounters; 3],
        pub misses: AtomicU64,
        pub stale: AtomicU64,
        pub damaged: AtomicU64,
        pub unstorable: AtomicU64,
        pub bypassed: AtomicU64,
        /// Above 0 if samples have a timeout.
        pub has_timeout: AtomicU64,
        /// How many passes over any data have begun.
        pub passes: AtomicU64,
        pub memory_table: TableLocation,
        pub spill_table: TableLocation,
        warning_state: AtomicU64,
        warning: [AtomicU8; 1024],
        /// Each word has the high bits of a choice's id, and its result plus 1.
        choices: [AtomicU64; MAX_CHOICES],
        /// The ids of the entries that their next lookup must bypass.
        to_bypass: [AtomicU64; MAX_BYPASSED],
        /// By the slot of a collection.
        pub validations: [Validation; MAX_COLLECTIONS],
        /// By the slot of a collection, and then by tier.
        pub usages: [[Usage; 3]; MAX_COLLECTIONS],
    }
}

impl SharedCounters {
    pub fn tier(&self, level: Level) -> &TierCounters {
        &self.tiers[level as usize]
    }

    /// Records a warning, unless there is one already.
    pub fn warn(&self, text: &str) {
        if self.warning_state.compare_exchange(0, BEING_WRITTEN, AcqRel, Acquire).is_ok() {
            for (cell, byte) in self.warning.iter().zip(text.bytes()) {
                cell.store(byte, Relaxed);
            }
            self.warning_state.store(WRITTEN, Release);
        }
    }

    pub fn warning(&self) -> Option<String> {
        (self.warning_state.load(Acquire) >= WRITTEN).then(|| {
            let bytes = self.warning.iter().map(|cell| cell.load(Relaxed));
            String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into()
        })
    }

    /// Returns the warning to the first caller only.
    pub fn take_warning(&self) -> Option<String> {
        let is_new = self.warning_state.load(Relaxed) == WRITTEN
            && self.warning_state.compare_exchange(WRITTEN, TAKEN, AcqRel, Acquire).is_ok();
        is_new.then(|| self.warning())?
    }

    /// Makes the next lookup of `id` skip the disk.
    pub fn request_bypass(&self, id: u64) {
        self.to_bypass[id as usize % MAX_BYPASSED].store(id, Relaxed);
    }

    /// Returns whether a bypass was requested for `id`, and clears the request.
    pub fn take_bypass_request(&self, id: u64) -> bool {
        self.to_bypass[id as usize % MAX_BYPASSED].compare_exchange(id, 0, Relaxed, Relaxed).is_ok()
    }

    /// Finds or takes the slot of the collection with `salt`. Returns `None` if all that it probes
    /// are taken.
    pub fn collection_slot(&self, salt: u64) -> Option<usize> {
        let owner = salt | 1;
        let mut slots =
            (0..16).map(|probe| (salt as usize % MAX_COLLECTIONS + probe) % MAX_COLLECTIONS);
        slots.find(|&slot| {
            let taken = self.validations[slot].owner.compare_exchange(0, owner, Relaxed, Relaxed);
            taken.is_ok() || taken == Err(owner)
        })
    }

    fn choice_slots(&self, id: u64) -> impl Iterator<Item = &AtomicU64> {
        self.choices.iter().cycle().skip(id as usize % MAX_CHOICES).take(16)
    }

    pub fn choice(&self, id: u64) -> Option<u16> {
        let mut words = self.choice_slots(id).map(|slot| slot.load(Relaxed));
        let word = words.find(|word| (word ^ id) & !CHOICE_BITS == 0)?;
        (word as u16).checked_sub(1)
    }

    pub fn record_choice(&self, id: u64, result: u16) {
        let word = id & !CHOICE_BITS | (u64::from(result) + 1);
        for slot in self.choice_slots(id) {
            if slot.compare_exchange(0, word, Relaxed, Relaxed).is_ok() {
                return;
            }
        }
    }
}
