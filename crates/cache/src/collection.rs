//! The entries of one source after some transforms: its tiers, and which of them store an entry.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use feedline_core::seed::combine;
use feedline_sys::PerProcess;
use feedline_sys::locks::Locks;

use crate::cache::Cache;
use crate::clock::now;
use crate::cost_estimate::{CostEstimate, DISK_READ, READ_MARGIN, SHARED_READ, is_read_whole};
use crate::counters::SharedCounters;
use crate::disk::{Description, FORMAT, FolderConfig, SharedUsage, StorageCosts, Store, Usage};
use crate::entry::{Key, Level, NewEntry};
use crate::hit::{Accounting, Hit};
use crate::tier::{Backend, Tier};
use crate::validation_state::Validation;

/// Describes a collection.
#[derive(Clone, Debug, Default)]
pub struct Label {
    /// Everything that its entries depend on, apart from their keys.
    pub identity: String,
    /// Whether the identity is valid in other runs too, so that entries may outlive this one.
    pub persists: bool,
    /// Where the data is, for display.
    pub source: String,
    /// The transforms that were applied to it, for display.
    pub steps: Vec<String>,
    /// About how many entries it has when it is full.
    pub entries: u64,
    /// Whether a miss waits for a server, so that any disk is faster.
    pub is_remote: bool,
    /// The age at which an entry expires.
    pub ttl: Option<Duration>,
    /// Whether user code computes its entries, so that some must be recomputed and compared.
    pub needs_validation: bool,
}

/// The entries of one source after some transforms.
pub struct Collection {
    pub(crate) cache: Arc<Cache>,
    pub(crate) label: Label,
    pub(crate) name: String,
    pub(crate) salt: u64,
    pub(crate) accounting: Arc<Accounting>,
    /// Its slot in the shared counters. If none was free, it uses `local_validation`.
    slot: Option<usize>,
    local_validation: Validation,
    /// Totals over the entries that this process has stored or found in a slower tier.
    seen_entries: AtomicU64,
    seen_bytes: AtomicU64,
    seen_microseconds: AtomicU64,
    tiers: PerProcess<OnceLock<Vec<Tier>>>,
}

/// One collection's usage of one tier, in the shared counters of its cache.
struct UsageSlot {
    cache: Arc<Cache>,
    slot: usize,
    level: Level,
}

impl std::ops::Deref for UsageSlot {
    type Target = Usage;

    fn deref(&self) -> &Usage {
        &self.cache.counters.usages[self.slot][self.level as usize]
    }
}

impl Collection {
    /// Creates a collection. Its tiers are opened on first use.
    pub fn new(cache: &Arc<Cache>, label: Label) -> Arc<Self> {
        let text = format!("{FORMAT} {:?} {}", cache.options.version, label.identity);
        let hash = xxhash_rust::xxh3::xxh3_128(text.as_bytes());
        if !label.persists {
            // The spill file must exist before workers are forked.
            cache.spill();
        }
        let salt = hash as u64;
        let costs = CostEstimate::new(cache.machine.cores);
        let lifetime = label.ttl.map(|ttl| ttl.as_millis().min(u64::MAX.into()) as u64);
        Arc::new(Self {
            cache: cache.clone(),
            label,
            name: format!("{hash:032x}"),
            salt,
            accounting: Arc::new(Accounting { cache: cache.clone(), costs, lifetime }),
            slot: cache.counters.collection_slot(salt),
            local_validation: Validation::default(),
            seen_entries: 0.into(),
            seen_bytes: 0.into(),
            seen_microseconds: 0.into(),
            tiers: PerProcess::new(),
        })
    }

    /// The cache that it belongs to.
    pub fn cache(&self) -> &Arc<Cache> {
        &self.cache
    }

    /// Its description.
    pub fn label(&self) -> &Label {
        &self.label
    }

    pub(crate) fn counters(&self) -> &SharedCounters {
        &self.cache.counters
    }

    pub(crate) fn costs(&self) -> &CostEstimate {
        &self.accounting.costs
    }

    /// The number of the current pass.
    pub(crate) fn pass(&self) -> u32 {
        self.counters().passes.load(Relaxed) as u32
    }

    /// `None` if no user code contributes to its entries.
    pub(crate) fn validation(&self) -> Option<&Validation> {
        let shared = |slot: usize| &self.counters().validations[slot];
        self.label.needs_validation.then(|| self.slot.map_or(&self.local_validation, shared))
    }

    pub(crate) fn folders(&self) -> impl Iterator<Item = &FolderConfig> {
        self.cache.folders.iter().filter(|_| self.label.persists)
    }

    pub(crate) fn tiers(&self) -> &[Tier] {
        self.tiers.get().get_or_init(|| {
            let spill = (!self.label.persists).then(|| self.cache.spill()).flatten();
            let tables = [(Level::Memory, self.cache.memory.as_ref()), (Level::Disk, spill)];
            let tables = tables.into_iter().filter_map(|(level, table)| {
                Some(Tier::new(level, Backend::Table(table?.clone())))
            });
            let stores = self.folders().filter_map(|config| self.open_store(config));
            tables.chain(stores).inspect(|tier| self.publish_size(tier)).collect()
        })
    }

    fn open_store(&self, config: &FolderConfig) -> Option<Tier> {
        let level = config.level;
        let description = Description {
            feedline_cache: FORMAT,
            source: self.label.source.clone(),
            transforms: self.label.steps.clone(),
            version: self.cache.options.version.clone(),
        };
        let usage: SharedUsage = match self.slot {
            Some(slot) => Box::new(UsageSlot { cache: self.cache.clone(), slot, level }),
            None => Box::new(Box::<Usage>::default()),
        };
        let store = Store::open(config, &self.name, description, self.label.entries, usage);
        let store = store.map_err(|error| self.cache.warn_unwritable(level, &error)).ok()?;
        self.counters().damaged.fetch_add(store.refresh(), Relaxed);
        Some(Tier::new(level, Backend::Files(store)))
    }

    pub(crate) fn local_disk(&self) -> Option<&Tier> {
        self.tiers().iter().find(|tier| tier.level == Level::Disk)
    }

    fn publish_size(&self, tier: &Tier) {
        let counters = self.counters().tier(tier.level);
        counters.bytes.store(tier.used(), Relaxed);
        counters.budget.store(tier.budget(), Relaxed);
    }

    /// The locks that the most processes share: those of the local folder, if there is one.
    pub(crate) fn locks(&self) -> Arc<Locks> {
        let local = self.local_disk().and_then(Tier::store);
        local.map_or_else(|| self.cache.counters.locks().clone(), |store| store.locks())
    }

    /// The time before which entries are stale.
    pub(crate) fn oldest(&self) -> u64 {
        let valid_since = self.validation().map_or(0, |state| state.valid_since.load(Relaxed));
        let lifetime = self.accounting.lifetime;
        lifetime.map_or(0, |lifetime| now().saturating_sub(lifetime)).max(valid_since)
    }

    /// Whether both have the same entries in the same folder.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.name == other.name && Arc::ptr_eq(&self.locks(), &other.locks())
    }

    pub(crate) fn salted(&self, key: Key) -> Key {
        Key {
            id: combine(self.salt, key.id),
            stamp: combine(combine(key.id, key.stamp), self.salt),
        }
    }

    /// Reads the index entries that other processes have added.
    pub fn catch_up(&self) {
        for (tier, store) in self.tiers().iter().filter_map(|tier| Some((tier, tier.store()?))) {
            self.counters().damaged.fetch_add(store.refresh(), Relaxed);
            self.publish_size(tier);
        }
    }

    /// Whether a lookup would find `key`, as far as is known without reading the entry.
    pub fn has(&self, key: Key) -> bool {
        self.fastest_tier_with(self.salted(key)).is_some()
    }

    pub(crate) fn fastest_tier_with(&self, salted: Key) -> Option<&Tier> {
        let oldest = self.oldest();
        self.tiers().iter().find(|tier| tier.has(salted, oldest))
    }

    /// Copies `hit` into the `faster` tiers that want it. Returns false if it turns out to be damaged.
    pub(crate) fn promote(&self, key: Key, hit: &Hit, faster: &[Tier]) -> bool {
        if faster.is_empty() {
            return true;
        }
        self.observe_entry(hit.bytes(), hit.creation().cost);
        let wants = |tier: &Tier| {
            tier.wants(key.id) && (tier.level != Level::Memory || self.memory_mirrors_disk())
        };
        if !faster.iter().any(wants) {
            return true;
        }
        let Ok(parts) = hit.copy_all() else { return !hit.has_failed() };
        let parts: Vec<&[u8]> = parts.iter().map(|part| &part[..]).collect();
        let entry = NewEntry { key, creation: hit.creation(), parts: &parts };
        self.put_into(faster, entry, faster.len() == 1);
        true
    }

    /// Stores a new entry in the tiers that have space.
    pub(crate) fn put(&self, entry: NewEntry<'_>) {
        self.observe_entry(entry.bytes(), entry.creation.cost);
        self.put_into(self.tiers(), entry, false);
    }

    fn observe_entry(&self, bytes: u64, cost: Duration) {
        self.seen_entries.fetch_add(1, Relaxed);
        self.seen_bytes.fetch_add(bytes, Relaxed);
        self.seen_microseconds.fetch_add(cost.as_micros() as u64, Relaxed);
    }

    fn mean(&self, total: &AtomicU64) -> f64 {
        total.load(Relaxed) as f64 / self.seen_entries.load(Relaxed).max(1) as f64
    }

    pub(crate) fn mean_cost(&self) -> Duration {
        Duration::from_micros(self.mean(&self.seen_microseconds) as u64)
    }

    fn expected_bytes(&self) -> f64 {
        self.mean(&self.seen_bytes) * self.label.entries as f64
    }

    /// Whether memory holds copies of the entries on disk. If the disk cannot hold all entries,
    /// memory holds others instead.
    fn memory_mirrors_disk(&self) -> bool {
        self.local_disk().is_none_or(|disk| {
            self.cache.options.memory.is_some() && self.expected_bytes() <= disk.budget() as f64
        })
    }

    fn put_into(&self, tiers: &[Tier], entry: NewEntry<'_>, mut is_on_disk: bool) {
        for tier in tiers.iter().rev().filter(|tier| tier.wants(entry.key.id)) {
            if tier.level == Level::Memory && is_on_disk && !self.memory_mirrors_disk() {
                continue;
            }
            let read = match tier.level {
                Level::Shared => SHARED_READ,
                _ if self.cache.machine.keeps_in_page_cache(self.expected_bytes()) => 0.0,
                _ => DISK_READ,
            };
            let costs =
                StorageCosts { fitting: tier.budget() as f64 / self.expected_bytes(), read };
            let counters = self.counters().tier(tier.level);
            match tier.put(entry, costs, self.oldest(), &self.cache) {
                Ok(Some(bytes)) => {
                    is_on_disk |= tier.level == Level::Disk;
                    counters.bytes_written.fetch_add(bytes, Relaxed);
                }
                Ok(None) => _ = counters.refused.fetch_add(1, Relaxed),
                Err(_) => {}
            }
            self.publish_size(tier);
        }
    }

    /// The budget in memory, and the larger of those on the local and the shared disk, in bytes.
    pub fn capacity(&self) -> [u64; 2] {
        [true, false].map(|in_memory| {
            let tiers =
                self.tiers().iter().filter(|tier| (tier.level == Level::Memory) == in_memory);
            tiers.map(Tier::budget).max().unwrap_or(0)
        })
    }

    /// The seconds that a hit on disk must save to be worthwhile, if it reads `used` bytes of an
    /// entry of `size` bytes, and the whole collection has `total` bytes.
    pub fn price_on_disk(&self, used: f64, size: f64, total: f64) -> f64 {
        if self.cache.machine.keeps_in_page_cache(total) {
            return used * DISK_READ / 8.0;
        }
        let read = if is_read_whole(used, size) { size } else { used };
        READ_MARGIN as f64 * read * DISK_READ
    }
}
