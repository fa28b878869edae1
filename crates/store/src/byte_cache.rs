//! The link from a source's stores to the cache of remote bytes, which a loader may set later.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use feedline_core::ByteCache;

/// The cache that a source's remote reads go through.
#[derive(Default)]
pub struct ByteCacheSlot(Mutex<Option<Weak<dyn ByteCache>>>);

impl ByteCacheSlot {
    pub fn set(&self, cache: Option<Weak<dyn ByteCache>>) {
        if let Some(mut slot) = try_lock(&self.0) {
            *slot = cache;
        }
    }

    pub(crate) fn get(&self) -> Option<Arc<dyn ByteCache>> {
        try_lock(&self.0)?.as_ref()?.upgrade()
    }
}

/// Waits only briefly, since a fork may have left the mutex locked.
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..1000).find_map(|_| mutex.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}
