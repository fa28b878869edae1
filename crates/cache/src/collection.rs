//! The entries of one source after some steps, across the tiers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use feedline_core::PerProcess;
use feedline_core::seed::combine;

use crate::board::{Notices, UsageOnBoard};
use crate::disk::{About, FORMAT, SharedUsage, Site, Stakes, Store, Usage};
use crate::entry::{Draft, Found, Key, Making};
use crate::locks::{Guard, Locks};
use crate::pace::{Pace, READ_MARGIN, is_read_whole};
use crate::tier::{Level, Medium, Tier};
use crate::validation::Validation;
use crate::{Cache, Hit, now};

/// How long to wait for another's work on an entry: at least this, or so many times the usual.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_FACTOR: u32 = 10;
/// Typical seconds for a byte from a disk.
pub const DISK_READ: f64 = 1e-9;
/// The same from a shared folder.
const SHARED_READ: f64 = 5e-9;

/// The question that a collection answers if it was filled by hand.
pub const WARMED: u64 = 0;

/// What a collection is of.
#[derive(Clone, Debug, Default)]
pub struct Label {
    /// All that its entries depend on, beside their keys.
    pub identity: String,
    /// Whether that holds in other runs too.
    pub persists: bool,
    /// Where the data lies, for people.
    pub source: String,
    /// What was done to it, for people.
    pub steps: Vec<String>,
    /// About how many entries it has when it is full.
    pub entries: u64,
    /// Whether a miss waits for a server, so that no disk is slower.
    pub is_remote: bool,
    /// The age at which an entry is made again.
    pub ttl: Option<Duration>,
    /// Whether user code makes its entries, so that some must be recomputed and compared.
    pub needs_validation: bool,
}

/// The entries of one source after some steps.
pub struct Collection {
    pub(crate) cache: Arc<Cache>,
    pub(crate) label: Label,
    pub(crate) name: String,
    pub(crate) salt: u64,
    pub(crate) pace: Pace,
    /// Its slot on the board, and what it uses if the board has none left.
    pub(crate) validation_slot: Option<usize>,
    pub(crate) local_validation: Validation,
    /// The count, the bytes and the microseconds of the entries that this process has seen whole.
    seen: [AtomicU64; 3],
    tiers: PerProcess<OnceLock<Vec<Tier>>>,
}

/// What a lookup gives.
pub enum Lookup {
    /// The entry.
    Hit(Arc<Hit>),
    /// There is none. With a claim, it is wanted.
    Miss(Option<Claim>),
}

/// The task of making an entry. Others who want it wait until this is dropped.
pub struct Claim {
    pub(crate) collection: Arc<Collection>,
    key: Key,
    time: u64,
    pub(crate) started: Instant,
    _guard: Option<Guard>,
}

impl Collection {
    /// Nothing is opened until it is used.
    pub fn new(cache: &Arc<Cache>, label: Label) -> Arc<Self> {
        let text = format!("{FORMAT} {:?} {}", cache.options.version, label.identity);
        let hash = xxhash_rust::xxh3::xxh3_128(text.as_bytes());
        if !label.persists {
            // Workers that are forked later must find it there.
            cache.spill();
        }
        let (name, pace) = (format!("{hash:032x}"), Pace::new(cache.machine.cores));
        let (seen, tiers) = Default::default();
        let salt = hash as u64;
        Arc::new(Self {
            cache: cache.clone(),
            validation_slot: cache.board.validation_slot(salt),
            local_validation: Validation::default(),
            label,
            name,
            salt,
            pace,
            seen,
            tiers,
        })
    }

    /// The cache that it is in.
    pub fn cache(&self) -> &Arc<Cache> {
        &self.cache
    }

    /// What it is of.
    pub fn label(&self) -> &Label {
        &self.label
    }

    pub(crate) fn board(&self) -> &Notices {
        &self.cache.board
    }

    pub(crate) fn sites(&self) -> impl Iterator<Item = &(Level, Site)> {
        self.cache.sites.iter().filter(|_| self.label.persists)
    }

    pub(crate) fn tiers(&self) -> &[Tier] {
        self.tiers.get().get_or_init(|| {
            let (cache, label) = (&self.cache, &self.label);
            let spill = (!label.persists).then(|| cache.spill()).flatten();
            let arenas = [(Level::Memory, cache.memory.as_ref()), (Level::Disk, spill)].into_iter();
            let arenas = arenas
                .filter_map(|(level, arena)| Some(Tier::new(level, Medium::Arena(arena?.clone()))));
            let about = About {
                feedline_cache: FORMAT,
                source: label.source.clone(),
                steps: label.steps.clone(),
                version: cache.options.version.clone(),
            };
            let stores = self.sites().filter_map(|(level, site)| {
                let usage: SharedUsage = match self.validation_slot {
                    Some(slot) => {
                        Box::new(UsageOnBoard { cache: cache.clone(), slot, level: *level })
                    }
                    None => Box::new(Box::<Usage>::default()),
                };
                let store = Store::open(site, &self.name, &about, label.entries, usage);
                let store = store.map_err(|error| cache.warn_of(&site.dir, &error)).ok()?;
                cache.board.damaged.fetch_add(store.catch_up(), Relaxed);
                Some(Tier::new(*level, Medium::Files(store)))
            });
            arenas.chain(stores).inspect(|tier| self.show_fill(tier)).collect()
        })
    }

    fn show_fill(&self, tier: &Tier) {
        let (counts, (bytes, budget)) = (&self.board().tiers[tier.level as usize], tier.fill());
        counts.bytes.store(bytes, Relaxed);
        counts.budget.store(budget, Relaxed);
    }

    /// The locks that the most processes share.
    pub(crate) fn locks(&self) -> Arc<Locks> {
        let local =
            self.tiers().iter().filter(|tier| tier.level == Level::Disk).find_map(Tier::store);
        local.map_or_else(|| self.cache.board.locks.clone(), |store| store.locks())
    }

    /// The time before which an entry is too old.
    pub(crate) fn oldest(&self) -> u64 {
        let valid_since = self.validation().map_or(0, |own| own.valid_since.load(Relaxed));
        self.lifetime().map_or(0, |lifetime| now().saturating_sub(lifetime)).max(valid_since)
    }

    fn lifetime(&self) -> Option<u64> {
        self.label.ttl.map(|ttl| ttl.as_millis().min(u64::MAX.into()) as u64)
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

    /// Learns what other processes have added.
    pub fn catch_up(&self) {
        for (tier, store) in self.tiers().iter().filter_map(|tier| Some((tier, tier.store()?))) {
            self.board().damaged.fetch_add(store.catch_up(), Relaxed);
            self.show_fill(tier);
        }
    }

    /// Whether a lookup would find it, as far as is known without reading.
    pub fn has(&self, key: Key) -> bool {
        let (key, oldest) = (self.salted(key), self.oldest());
        self.tiers().iter().any(|tier| tier.has(key, oldest))
    }

    /// The entry of `key`. If someone is making it, this waits for that.
    pub fn look_up(self: &Arc<Self>, key: Key) -> Lookup {
        let usual = Duration::from_micros(self.mean(2) as u64);
        let found = self.look_up_within(key, LEAST_PATIENCE.max(PATIENCE_FACTOR * usual));
        found.unwrap_or_else(|| self.miss(None))
    }

    /// `None` if someone is still making it after `patience`.
    pub(crate) fn look_up_within(self: &Arc<Self>, key: Key, patience: Duration) -> Option<Lookup> {
        let key = self.salted(key);
        let avoids_disk = self.avoids_disk(key);
        if let Some(hit) = self.find(key, avoids_disk) {
            return Some(Lookup::Hit(hit));
        } else if avoids_disk {
            self.board().bypassed.fetch_add(1, Relaxed);
            return Some(self.miss(None));
        }
        let is_wanted = self.tiers().iter().any(|tier| tier.wants(key.id));
        let guard = if is_wanted { Some(self.locks().take(key.id, patience)?) } else { None };
        self.catch_up();
        Some(match self.find(key, false) {
            Some(hit) => Lookup::Hit(hit),
            None => self.miss(guard.map(|guard| self.claim(key, Some(guard)))),
        })
    }

    fn claim(self: &Arc<Self>, key: Key, guard: Option<Guard>) -> Claim {
        Claim { collection: self.clone(), key, time: now(), started: Instant::now(), _guard: guard }
    }

    /// The task of making an entry that nobody has looked up, unless it is there.
    pub fn offer(self: &Arc<Self>, key: Key) -> Option<Claim> {
        (!self.has(key)).then(|| self.claim(self.salted(key), None))
    }

    /// Counts a sample that was made without asking.
    pub fn miss(&self, claim: Option<Claim>) -> Lookup {
        self.count(None, 0);
        Lookup::Miss(claim)
    }

    /// Counts a lookup that `answered` met, after the tiers before it had not.
    pub(crate) fn count(&self, answered: Option<Level>, bytes: u64) {
        let board = self.board();
        for tier in self.tiers().iter().take_while(|tier| Some(tier.level) != answered) {
            board.tiers[tier.level as usize].misses.fetch_add(1, Relaxed);
        }
        let Some(level) = answered else {
            board.misses.fetch_add(1, Relaxed);
            return;
        };
        board.tiers[level as usize].hits.fetch_add(1, Relaxed);
        board.tiers[level as usize].bytes_read.fetch_add(bytes, Relaxed);
    }

    fn find(self: &Arc<Self>, key: Key, avoids_disk: bool) -> Option<Arc<Hit>> {
        let (tiers, oldest) = (self.tiers(), self.oldest());
        for (at, tier) in
            tiers.iter().enumerate().filter(|(_, tier)| !avoids_disk || tier.level == Level::Memory)
        {
            let started = (tier.level != Level::Memory).then(Instant::now);
            let count = match tier.find(key, oldest) {
                Found::Entry(held) => {
                    let hit = Hit::new(held, key.stamp, Some((self.clone(), tier.level)));
                    let readers = self.pace.readers.load(Relaxed) + 1;
                    hit.add_time(
                        started.map_or(0, |started| self.pace.share_of(started.elapsed(), readers)),
                    );
                    if self.promote(key, &hit, &tiers[..at]) {
                        return Some(Arc::new(hit));
                    }
                    continue;
                }
                Found::Stale => &self.board().stale,
                Found::Damaged => &self.board().damaged,
                Found::Nothing => continue,
            };
            count.fetch_add(1, Relaxed);
        }
        None
    }

    /// The entry of `key`, without waiting for it, counting it or copying it to another tier.
    pub fn peek(self: &Arc<Self>, key: Key) -> Option<Arc<Hit>> {
        let (key, oldest) = (self.salted(key), self.oldest());
        let tier = self.tiers().iter().find(|tier| tier.has(key, oldest))?;
        match tier.find(key, oldest) {
            Found::Entry(held) => {
                let mut hit = Hit::new(held, key.stamp, Some((self.clone(), tier.level)));
                hit.is_peeked = true;
                return Some(Arc::new(hit));
            }
            Found::Damaged => _ = self.board().damaged.fetch_add(1, Relaxed),
            Found::Stale | Found::Nothing => {}
        }
        None
    }

    /// Copies `hit` into the `nearer` tiers that want it, and says whether it is sound.
    fn promote(&self, key: Key, hit: &Hit, nearer: &[Tier]) -> bool {
        if nearer.is_empty() {
            return true;
        }
        self.see(hit.bytes(), hit.making().cost);
        let wants = |tier: &Tier| {
            tier.wants(key.id) && (tier.level != Level::Memory || self.memory_mirrors())
        };
        if !nearer.iter().any(wants) {
            return true;
        }
        let Ok(parts) = hit.copy_all() else { return !hit.has_failed() };
        let parts: Vec<&[u8]> = parts.iter().map(|part| &part[..]).collect();
        self.put_into(
            nearer,
            Draft { key, making: hit.making(), parts: &parts },
            nearer.len() == 1,
        );
        true
    }

    fn see(&self, bytes: u64, cost: Duration) {
        for (sum, value) in self.seen.iter().zip([1, bytes, cost.as_micros() as u64]) {
            sum.fetch_add(value, Relaxed);
        }
    }

    fn mean(&self, which: usize) -> f64 {
        self.seen[which].load(Relaxed) as f64 / self.seen[0].load(Relaxed).max(1) as f64
    }

    fn expected_bytes(&self) -> f64 {
        self.mean(1) * self.label.entries as f64
    }

    /// Whether memory has copies of what is on disk. If the disk cannot hold all, it adds to it.
    fn memory_mirrors(&self) -> bool {
        let disk = self.tiers().iter().find(|tier| tier.level == Level::Disk);
        disk.is_none_or(|disk| {
            self.cache.options.memory.is_some() && self.expected_bytes() <= disk.fill().1 as f64
        })
    }

    fn put_into(&self, tiers: &[Tier], draft: Draft<'_>, mut is_on_disk: bool) {
        for tier in tiers.iter().rev().filter(|tier| tier.wants(draft.key.id)) {
            if tier.level == Level::Memory && is_on_disk && !self.memory_mirrors() {
                continue;
            }
            let read = match tier.level {
                Level::Shared => SHARED_READ,
                _ if self.cache.machine.keeps_in_page_cache(self.expected_bytes()) => 0.0,
                _ => DISK_READ,
            };
            let stakes = Stakes { fitting: tier.fill().1 as f64 / self.expected_bytes(), read };
            match tier.put(draft, stakes, self.oldest(), &self.cache) {
                Ok(Some(bytes)) => {
                    is_on_disk |= tier.level == Level::Disk;
                    self.board().tiers[tier.level as usize].bytes_written.fetch_add(bytes, Relaxed);
                }
                Ok(None) => {
                    self.board().tiers[tier.level as usize].refused.fetch_add(1, Relaxed);
                }
                Err(error) => self.cache.warn_of(self.cache.dir_of(tier.level), &error),
            }
            self.show_fill(tier);
        }
    }

    pub(crate) fn mark_choice(&self, question: u64) {
        self.tiers().iter().filter_map(Tier::store).for_each(|store| store.mark_choice(question));
    }

    /// Notes that it was filled on purpose, so that an automatic cache uses it.
    pub fn mark_as_warmed(&self) {
        self.mark_choice(WARMED);
    }

    /// The bytes that fit in memory, and on the local disk or else the shared one.
    pub fn room(&self) -> [u64; 2] {
        let budgets = |in_memory| {
            self.tiers().iter().filter(move |tier| (tier.level == Level::Memory) == in_memory)
        };
        [true, false]
            .map(|in_memory| budgets(in_memory).map(|tier| tier.fill().1).max().unwrap_or(0))
    }

    /// The seconds that a hit on disk must spare to be of use, if it uses so many bytes of an entry
    /// of `size`, and the collection has `total` in all.
    pub fn price_on_disk(&self, used: f64, size: f64, total: f64) -> f64 {
        if self.cache.machine.keeps_in_page_cache(total) {
            return used * DISK_READ / 8.0;
        }
        let read = if is_read_whole(used, size) { size } else { used };
        READ_MARGIN as f64 * read * DISK_READ
    }
}

impl Claim {
    /// Lets the entry expire no later than `source`, which it is made from.
    pub fn expire_with(&mut self, source: &Hit) {
        let theirs = source.origin.as_ref().and_then(|(collection, _)| collection.lifetime());
        if let Some((theirs, own)) = theirs.zip(self.collection.lifetime()) {
            self.time =
                self.time.min(source.making().time.saturating_add(theirs.saturating_sub(own)));
        }
    }

    /// Stores `parts`, whose making took `cost`, wherever there is room.
    pub(crate) fn fulfil(self, parts: &[&[u8]], cost: Duration) {
        let draft = Draft { key: self.key, making: Making { time: self.time, cost }, parts };
        self.collection.see(draft.bytes(), cost);
        self.collection.put_into(self.collection.tiers(), draft, false);
    }

    /// Gives it up because the sample cannot be stored, as `why` says.
    pub fn refuse(self, why: &str) {
        let board = self.collection.board();
        board.unstorable.fetch_add(1, Relaxed);
        board.warn(&format!("some samples are not cached: {why}"));
    }
}
