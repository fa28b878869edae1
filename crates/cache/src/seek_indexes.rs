//! Stores JPEG seek indexes in a cache's folders. Their lookups count as neither hits nor misses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use feedline_core::{Buffer, SeekIndexStore};

use crate::cache::Cache;
use crate::clock::now;
use crate::collection::{Collection, Label};
use crate::disk::{SEEK_INDEXES, StorageCosts};
use crate::entry::{Creation, Key, Miss, NewEntry};
use crate::hit::Hit;
use crate::tier::Tier;

/// Seek indexes are too small to gain from compression.
const COSTS: StorageCosts = StorageCosts { fitting: f64::INFINITY, read: 0.0 };

struct SeekIndexes(Arc<Collection>);

impl Cache {
    /// A store for the seek indexes of about `entries` files of `source`, if this cache has a
    /// folder.
    pub fn for_seek_indexes(
        self: &Arc<Self>,
        source: String,
        entries: u64,
    ) -> Option<Arc<dyn SeekIndexStore>> {
        let label = Label {
            // The text is hashed into the name of the folder, so it must not change.
            identity: format!("{source:?} as shortcuts"),
            persists: true,
            source,
            steps: vec![SEEK_INDEXES.into()],
            entries,
            ..Label::default()
        };
        (!self.folders.is_empty()).then(|| Arc::new(SeekIndexes(Collection::new(self, label))) as _)
    }
}

fn key_of(hash: u128) -> Key {
    Key { id: hash as u64, stamp: (hash >> 64) as u64 }
}

impl SeekIndexes {
    /// The loader has its own copies in memory.
    fn folders(&self) -> impl Iterator<Item = &Tier> {
        self.0.tiers().iter().filter(|tier| tier.store().is_some())
    }

    fn find(&self, key: Key) -> Option<Buffer> {
        self.folders().find_map(|tier| {
            let whole = match tier.find(key, 0) {
                Ok(data) => Hit::new(data, key.stamp, None).copy(0, Buffer::default()).ok(),
                Err(Miss::Damaged) => None,
                Err(Miss::Stale | Miss::Absent) => return None,
            };
            if whole.is_none() {
                self.0.counters().damaged.fetch_add(1, Relaxed);
            }
            whole
        })
    }
}

impl SeekIndexStore for SeekIndexes {
    fn get(&self, hash: u128) -> Option<Arc<[u8]>> {
        let found = self.find(key_of(hash)).or_else(|| {
            self.0.catch_up();
            self.find(key_of(hash))
        });
        found.map(|bytes| bytes[..].into())
    }

    fn offer(&self, hash: u128, bytes: &[u8]) {
        let creation = Creation { time: now(), ..Creation::default() };
        let entry = NewEntry { key: key_of(hash), creation, parts: &[bytes] };
        for tier in self.folders().filter(|tier| tier.wants(entry.key.id)) {
            let _ = tier.put(entry, COSTS, 0, self.0.cache());
        }
    }
}
