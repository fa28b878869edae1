//! The progress of validating one collection, in atomics that all processes of a cache share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use feedline_sys::atomic_struct;

atomic_struct! {
    /// What has been validated of one collection. All zeros is the initial state.
    #[derive(Default)]
    pub struct Validation {
        /// The salt of the collection that uses this slot of the shared counters.
        pub owner: AtomicU64,
        pub audit: Audit,
        pub matched_hits: PassCount,
        pub misses: AtomicU64,
        pub matched_repeats: AtomicU64,
        /// When the next periodic check is due, in milliseconds since 1970.
        pub next_check: AtomicU64,
        /// Entries from before this time are stale.
        pub valid_since: AtomicU64,
        pub is_random: AtomicU64,
    }
}

atomic_struct! {
    /// The progress of the audit at the start of a pass.
    #[derive(Default)]
    pub struct Audit {
        pub begun: PassCount,
        pub ended: PassCount,
        pub matched: PassCount,
        pub candidates: PassCount,
        /// Above 0 once hits may be served.
        pub closed: PassCount,
        /// Above 0 if too few probes matched, so that hits are checked as they come instead.
        pub incomplete: PassCount,
        pub hits: PassCount,
    }
}

atomic_struct! {
    /// A count that restarts at 0 in every pass.
    #[derive(Default)]
    pub struct PassCount {
        /// The number of the pass in the high half, and the count in the low half.
        word: AtomicU64,
    }
}

impl PassCount {
    /// A pass that a later one has superseded sees the count of the later one.
    fn count_in(word: u64, pass: u32) -> u32 {
        if (word >> 32) as u32 >= pass { word as u32 } else { 0 }
    }

    pub fn get(&self, pass: u32) -> u32 {
        Self::count_in(self.word.load(Acquire), pass)
    }

    /// Returns the previous count. A superseded pass adds nothing.
    pub fn increment(&self, pass: u32) -> u32 {
        let next = |word: u64| {
            let count = Self::count_in(word, pass).saturating_add(1);
            ((word >> 32) as u32 <= pass).then_some(u64::from(pass) << 32 | u64::from(count))
        };
        let (Ok(word) | Err(word)) = self.word.fetch_update(AcqRel, Acquire, next);
        Self::count_in(word, pass)
    }
}
