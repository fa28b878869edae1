//! What a decoder has learnt of each file, by which it is quicker the next time.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::lock;

/// So many locks keep workers from waiting for one another.
const SHELVES: usize = 64;
/// What the table and the allocator add to each entry.
const OVERHEAD: usize = 96;

/// Bytes by the hash of their file's contents, so that none is ever stale.
pub trait ShortcutStore: Send + Sync {
    /// Those of the file with `hash`.
    fn get(&self, hash: u128) -> Option<Arc<[u8]>>;

    /// Keeps `bytes` if there is room.
    fn offer(&self, hash: u128, bytes: &[u8]);
}

/// Those that a loader has in memory.
///
/// Once it is full it keeps what it has: under a shuffle, evicting would only lose hits.
pub struct Shortcuts {
    shelves: [Mutex<HashMap<u128, Arc<[u8]>>>; SHELVES],
    bytes: AtomicUsize,
    room: AtomicUsize,
}

impl Default for Shortcuts {
    fn default() -> Self {
        Self { shelves: std::array::from_fn(|_| Mutex::default()), bytes: 0.into(), room: 0.into() }
    }
}

impl ShortcutStore for Shortcuts {
    fn get(&self, hash: u128) -> Option<Arc<[u8]>> {
        lock(&self.shelves[hash as usize % SHELVES]).get(&hash).cloned()
    }

    fn offer(&self, hash: u128, bytes: &[u8]) {
        let mut shelf = lock(&self.shelves[hash as usize % SHELVES]);
        let room = self.room.load(Ordering::Relaxed);
        let grown = |used: usize| Some(used + bytes.len() + OVERHEAD).filter(|&used| used <= room);
        if !shelf.contains_key(&hash)
            && self.bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grown).is_ok()
        {
            shelf.insert(hash, bytes.into());
        }
    }
}

impl Shortcuts {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Limits how far it may grow.
    pub fn set_room(&self, room: usize) {
        self.room.store(room, Ordering::Relaxed);
    }
}
