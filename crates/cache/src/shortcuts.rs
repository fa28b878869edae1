//! The indexes that decoders make of files, in a cache's folders. They count as neither hits nor misses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use feedline_core::{Buffer, ShortcutStore};

use crate::disk::Stakes;
use crate::entry::{Draft, Found, Key, Making};
use crate::tier::Tier;
use crate::{Cache, Collection, Hit, Label, now};

/// What tells their collections from those of samples.
pub const STEP: &str = "JPEG indexes";
/// Too small to gain from compressing.
const STAKES: Stakes = Stakes { fitting: f64::INFINITY, read: 0.0 };

struct Filed(Arc<Collection>);

impl Cache {
    /// A home for the indexes of about `entries` files of `source`, if this cache has a folder.
    pub fn for_shortcuts(
        self: &Arc<Self>,
        source: String,
        entries: u64,
    ) -> Option<Arc<dyn ShortcutStore>> {
        let label = Label {
            identity: format!("{source:?} as shortcuts"),
            persists: true,
            source,
            steps: vec![STEP.into()],
            entries,
            ..Label::default()
        };
        (!self.sites.is_empty()).then(|| Arc::new(Filed(Collection::new(self, label))) as _)
    }
}

fn key_of(hash: u128) -> Key {
    Key { id: hash as u64, stamp: (hash >> 64) as u64 }
}

impl Filed {
    /// The loader has its own copies in memory.
    fn folders(&self) -> impl Iterator<Item = &Tier> {
        self.0.tiers().iter().filter(|tier| tier.store().is_some())
    }

    fn find(&self, key: Key) -> Option<Buffer> {
        self.folders().find_map(|tier| {
            let whole = match tier.find(key, 0) {
                Found::Entry(held) => {
                    Hit::new(held, key.stamp, None).copy(0, Buffer::default()).ok()
                }
                Found::Damaged => None,
                Found::Stale | Found::Nothing => return None,
            };
            if whole.is_none() {
                self.0.board().damaged.fetch_add(1, Relaxed);
            }
            whole
        })
    }
}

impl ShortcutStore for Filed {
    fn get(&self, hash: u128) -> Option<Arc<[u8]>> {
        let found = self.find(key_of(hash)).or_else(|| {
            self.0.catch_up();
            self.find(key_of(hash))
        });
        found.map(|bytes| bytes[..].into())
    }

    fn offer(&self, hash: u128, bytes: &[u8]) {
        let (cache, making) = (self.0.cache(), Making { time: now(), ..Making::default() });
        let draft = Draft { key: key_of(hash), making, parts: &[bytes] };
        for tier in self.folders().filter(|tier| tier.wants(draft.key.id)) {
            if let Err(error) = tier.put(draft, STAKES, 0, cache) {
                cache.warn_of(cache.dir_of(tier.level), &error);
            }
        }
    }
}
