//! Stores for JPEG seek indexes, which let a decoder skip to a crop when it sees a file again.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use feedline_sys::atomic_struct;
use feedline_sys::shared_region::{SharedAtomics, SharedTable, TableLocation};

use crate::{lock, machine};

/// The number of locks, which keeps workers from waiting for one another.
const LOCK_STRIPES: usize = 64;
/// What the table and the allocator add to each entry.
const OVERHEAD: usize = 96;
/// They take 2 MB. A million files make chains of four.
const SHARED_BUCKETS: u64 = 1 << 18;

type Stripe = Mutex<HashMap<u128, Arc<[u8]>>>;

/// Seek indexes by the hash of their file's contents, so that none is ever stale.
pub trait SeekIndexStore: Send + Sync {
    /// The index of the file with `hash`.
    fn get(&self, hash: u128) -> Option<Arc<[u8]>>;

    /// Stores `bytes` if there is space. They may replace an index of the same length.
    fn offer(&self, hash: u128, bytes: &[u8]);
}

/// A loader's in-memory store.
///
/// Once it is full it keeps what it has: under a shuffle, evicting would only lose hits.
pub struct SeekIndexes(Storage);

enum Storage {
    Private {
        stripes: Box<[Stripe; LOCK_STRIPES]>,
        bytes: AtomicUsize,
        capacity: AtomicUsize,
    },
    /// Worker processes map it too, and it outlives them.
    Shared {
        header: SharedAtomics<Header>,
        table: Arc<SharedTable>,
    },
}

atomic_struct! {
    struct Header {
        bytes: AtomicU64,
        capacity: AtomicU64,
        location: TableLocation,
    }
}

/// The store of the loader that this process works for.
static OF_PARENT: OnceLock<Arc<SeekIndexes>> = OnceLock::new();

impl Default for SeekIndexes {
    fn default() -> Self {
        let stripes = Box::new(std::array::from_fn(|_| Mutex::default()));
        Self(Storage::Private { stripes, bytes: 0.into(), capacity: 0.into() })
    }
}

impl SeekIndexStore for SeekIndexes {
    fn get(&self, hash: u128) -> Option<Arc<[u8]>> {
        match &self.0 {
            Storage::Private { stripes, .. } => {
                lock(&stripes[hash as usize % LOCK_STRIPES]).get(&hash).cloned()
            }
            Storage::Shared { table, .. } => {
                let entry = table.pin(hash as u64)?;
                let is_same = entry.metadata()[0].load(Relaxed) == (hash >> 64) as u64;
                Some(entry.part(0).filter(|_| is_same)?.into())
            }
        }
    }

    fn offer(&self, hash: u128, index: &[u8]) {
        match &self.0 {
            Storage::Private { stripes, bytes, capacity } => {
                let mut stripe = lock(&stripes[hash as usize % LOCK_STRIPES]);
                let capacity = capacity.load(Relaxed);
                let grown = |used: usize| {
                    Some(used + index.len() + OVERHEAD).filter(|&used| used <= capacity)
                };
                let is_replaced = stripe.get(&hash).is_some_and(|old| old.len() == index.len());
                if is_replaced || bytes.fetch_update(Relaxed, Relaxed, grown).is_ok() {
                    stripe.insert(hash, index.into());
                }
            }
            Storage::Shared { header, table } => {
                let fits =
                    (self.bytes() + index.len() + OVERHEAD) as u64 <= header.capacity.load(Relaxed);
                let metadata = [(hash >> 64) as u64, 0, 0];
                let is_new = !table.contains(hash as u64);
                if let Ok(Some(len)) = table.put(hash as u64, metadata, &[index], is_new && fits) {
                    header.bytes.fetch_add(len * u64::from(is_new), Relaxed);
                }
            }
        }
    }
}

impl SeekIndexes {
    /// A store for worker processes. If the system has no shared memory to spare, they keep none.
    pub fn shared() -> Self {
        let shared =
            SharedAtomics::create().and_then(|header| Self::map(header, std::process::id()));
        shared.unwrap_or_default()
    }

    fn map(header: SharedAtomics<Header>, process: u32) -> io::Result<Self> {
        let max_bytes = machine::default_memory() as u64 / 2;
        let table = SharedTable::open_or_create(
            &header.location,
            process,
            None,
            max_bytes,
            SHARED_BUCKETS,
        )?;
        Ok(Self(Storage::Shared { header, table }))
    }

    /// The number by which worker processes open it.
    pub fn token(&self) -> Option<u64> {
        let Storage::Shared { header, .. } = &self.0 else { return None };
        Some(header.token())
    }

    /// Makes every new [`Context`](crate::Context) in this process use the store of `parent`.
    pub fn adopt(parent: u32, token: u64) {
        let header = SharedAtomics::open(parent, token).and_then(Result::ok);
        if let Some(store) = header.and_then(|header| Self::map(header, parent).ok()) {
            OF_PARENT.get_or_init(|| Arc::new(store));
        }
    }

    pub(crate) fn adopted() -> Option<Arc<Self>> {
        OF_PARENT.get().cloned()
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        match &self.0 {
            Storage::Private { bytes, .. } => bytes.load(Relaxed),
            Storage::Shared { header, .. } => header.bytes.load(Relaxed) as usize,
        }
    }

    /// Limits its size in bytes.
    pub fn set_room(&self, bytes: usize) {
        match &self.0 {
            Storage::Private { capacity, .. } => capacity.store(bytes, Relaxed),
            Storage::Shared { header, .. } => header.capacity.store(bytes as u64, Relaxed),
        }
    }
}
