//! Stores for JPEG seek indexes, which let a decoder skip to a crop when it sees a file again.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::lock;

/// The number of locks, which keeps workers from waiting for one another.
const LOCK_STRIPES: usize = 64;
/// What the table and the allocator add to each entry.
const OVERHEAD: usize = 96;

/// Seek indexes by the hash of their file's contents, so that none is ever stale.
pub trait SeekIndexStore: Send + Sync {
    /// The index of the file with `hash`.
    fn get(&self, hash: u128) -> Option<Arc<[u8]>>;

    /// Stores `bytes` if there is space.
    fn offer(&self, hash: u128, bytes: &[u8]);
}

/// A loader's in-memory store.
///
/// Once it is full it keeps what it has: under a shuffle, evicting would only lose hits.
pub struct SeekIndexes {
    stripes: [Mutex<HashMap<u128, Arc<[u8]>>>; LOCK_STRIPES],
    bytes: AtomicUsize,
    capacity: AtomicUsize,
}

impl Default for SeekIndexes {
    fn default() -> Self {
        let stripes = std::array::from_fn(|_| Mutex::default());
        Self { stripes, bytes: 0.into(), capacity: 0.into() }
    }
}

impl SeekIndexStore for SeekIndexes {
    fn get(&self, hash: u128) -> Option<Arc<[u8]>> {
        lock(&self.stripes[hash as usize % LOCK_STRIPES]).get(&hash).cloned()
    }

    fn offer(&self, hash: u128, bytes: &[u8]) {
        let mut stripe = lock(&self.stripes[hash as usize % LOCK_STRIPES]);
        let capacity = self.capacity.load(Ordering::Relaxed);
        let grown =
            |used: usize| Some(used + bytes.len() + OVERHEAD).filter(|&used| used <= capacity);
        if !stripe.contains_key(&hash)
            && self.bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grown).is_ok()
        {
            stripe.insert(hash, bytes.into());
        }
    }
}

impl SeekIndexes {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Limits its size in bytes.
    pub fn set_room(&self, capacity: usize) {
        self.capacity.store(capacity, Ordering::Relaxed);
    }
}
