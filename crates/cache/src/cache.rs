//! A cache: its budgets, its shared memory and its folders.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

use feedline_core::{Error, Result, cache_root};
use feedline_sys::PerProcess;
use feedline_sys::page_cache::FileRange;
use feedline_sys::shared_region::{SharedAtomics, SharedTable};

use crate::counters::SharedCounters;
use crate::disk::{Folder, FolderConfig};
use crate::entry::Level;
use crate::options::CacheOptions;
use crate::read_queue::ReadQueue;
use crate::stats::CacheStats;

/// The open caches of this process and of those that it was forked from, by token.
static OPEN_CACHES: RwLock<BTreeMap<u64, Weak<Cache>>> = RwLock::new(BTreeMap::new());

/// The resources that this process may use.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The memory for this rank and the other local ranks together.
    pub memory: u64,
    /// The default budget of the memory tier.
    pub default_budget: u64,
    /// The number of ranks on this machine.
    pub ranks: u64,
    /// This rank's share of the cores.
    pub cores: usize,
}

impl Machine {
    pub(crate) fn keeps_in_page_cache(&self, bytes: f64) -> bool {
        bytes < page_cache_share(self.memory) as f64
    }
}

/// How many bytes of its files a cache may expect to stay in the page cache, given `memory` bytes.
pub fn page_cache_share(memory: u64) -> u64 {
    memory / 2
}

/// Tells all caches of this process that a pass over some data begins. User code may have changed
/// since the last pass, so they validate their next hits again.
pub fn begin_pass() {
    let Ok(open) = OPEN_CACHES.try_read() else { return };
    for cache in open.values().filter_map(Weak::upgrade) {
        cache.counters.passes.fetch_add(1, Relaxed);
    }
}

/// Lets another process on this machine open a cache's shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedHandle {
    /// A process that has the cache open.
    pub process: u32,
    /// A random number that identifies the cache.
    pub token: u64,
}

/// The tiers that one call of `Dataset::cache` has set up.
pub struct Cache {
    pub(crate) options: CacheOptions,
    pub(crate) is_automatic: bool,
    pub(crate) machine: Machine,
    pub(crate) counters: SharedAtomics<SharedCounters>,
    pub(crate) memory: Option<Arc<SharedTable>>,
    pub(crate) folders: Vec<FolderConfig>,
    pub(crate) read_queue: PerProcess<Mutex<ReadQueue<FileRange>>>,
    /// The process from which others open its shared memory.
    creator: u32,
    entries: u64,
    spill: OnceLock<Option<Arc<SharedTable>>>,
}

impl Cache {
    /// Creates a cache for about `entries` entries, or opens the one that `shared_handle` refers to if
    /// that still exists.
    pub fn new(
        options: &CacheOptions,
        is_automatic: bool,
        entries: u64,
        machine: Machine,
        shared_handle: Option<SharedHandle>,
    ) -> Result<Arc<Self>> {
        options.check(is_automatic)?;
        // A forked child may inherit the lock while it is held, so never wait for it.
        let open = |shared_handle: SharedHandle| {
            OPEN_CACHES.try_read().ok()?.get(&shared_handle.token)?.upgrade()
        };
        if let Some(cache) = shared_handle.and_then(open) {
            return Ok(cache);
        }
        let opened = shared_handle.and_then(|SharedHandle { process, token }| {
            Some((process, SharedAtomics::<SharedCounters>::open(process, token)?))
        });
        let (creator, counters) =
            opened.unwrap_or_else(|| (std::process::id(), SharedAtomics::create()));
        let counters = counters.map_err(|error| {
            Error::Resources(format!("could not allocate memory for a cache: {error}"))
        })?;
        let mut folders = Vec::new();
        if options.has_disk(is_automatic) {
            let level = Level::Disk;
            match options.dir.clone().map_or_else(cache_root, Ok).and_then(std::path::absolute) {
                Ok(dir) => folders.push(FolderConfig { dir, budget: options.disk, level }),
                Err(why) => counters.warn(&format!("nothing is cached on disk: {why}; pass dir=")),
            }
        }
        if let Some(dir) = &options.shared {
            let dir = std::path::absolute(dir).unwrap_or(dir.clone());
            folders.push(FolderConfig { dir, budget: options.shared_size, level: Level::Shared });
        }
        // With a disk tier, the page cache is the copy in memory, and all ranks share it.
        let default = if is_automatic || folders.is_empty() { machine.default_budget } else { 0 };
        let budget = options.memory.unwrap_or(default);
        let open =
            || SharedTable::open_or_create(&counters.memory_table, creator, None, budget, entries);
        let warn = |error| counters.warn(&format!("nothing is cached in memory: {error}"));
        let memory = if budget > 0 { open().map_err(warn).ok() } else { None };
        let cache = Arc::new(Self {
            options: options.clone(),
            is_automatic,
            machine,
            counters,
            memory,
            folders,
            read_queue: PerProcess::new(),
            creator,
            entries,
            spill: OnceLock::new(),
        });
        if let Ok(mut open) = OPEN_CACHES.try_write() {
            open.retain(|_, cache| cache.strong_count() > 0);
            open.insert(cache.counters.token(), Arc::downgrade(&cache));
        }
        Ok(cache)
    }

    /// The options that it was created with.
    pub fn options(&self) -> &CacheOptions {
        &self.options
    }

    /// Whether it chooses by itself what to store.
    pub fn is_automatic(&self) -> bool {
        self.is_automatic
    }

    /// What a worker process needs to open this cache.
    pub fn shared_handle(&self) -> SharedHandle {
        SharedHandle { process: std::process::id(), token: self.counters.token() }
    }

    /// Its statistics so far, over all its processes.
    pub fn stats(&self) -> CacheStats {
        CacheStats::of(&self.counters)
    }

    /// The first warning that any of its processes has recorded.
    pub fn warning(&self) -> Option<String> {
        self.counters.warning()
    }

    /// Returns that warning to the first caller only.
    pub fn take_warning(&self) -> Option<String> {
        self.counters.take_warning()
    }

    /// The local folder and the shared folder, where it has them.
    pub fn dirs(&self) -> [Option<&Path>; 2] {
        [Level::Disk, Level::Shared].map(|level| self.folder(level).map(|config| &*config.dir))
    }

    /// Whether `file` is on the same device as the local folder, so that a cached copy is no faster
    /// to read.
    pub fn shares_disk_with(&self, file: &Path) -> bool {
        let device = |path: &Path| Some(path.metadata().ok()?.dev());
        let own =
            self.folder(Level::Disk).and_then(|config| config.dir.ancestors().find_map(device));
        own.is_some() && own == device(file)
    }

    fn folder(&self, level: Level) -> Option<&FolderConfig> {
        self.folders.iter().find(|config| config.level == level)
    }

    pub(crate) fn warn_unwritable(&self, level: Level, error: &io::Error) {
        let dir = self.folder(level).map_or(Path::new("memory"), |config| &config.dir).display();
        self.counters.warn(&format!(
            "cannot write to the cache in {dir}: {error}. Uncached samples are recomputed each time"
        ));
    }

    /// The disk tier for entries that must not outlive this run. It is an unlinked file.
    pub(crate) fn spill(&self) -> Option<&Arc<SharedTable>> {
        let open = |config: &FolderConfig| {
            let folder = Folder::open(&config.dir)?;
            let budget = config.budget.unwrap_or(folder.free_bytes() / 2) / self.machine.ranks;
            let location = &self.counters.spill_table;
            let path = Some(folder.path);
            SharedTable::open_or_create(location, self.creator, path, budget, self.entries)
        };
        let warn = |error| self.warn_unwritable(Level::Disk, &error);
        self.spill.get_or_init(|| open(self.folder(Level::Disk)?).map_err(warn).ok()).as_ref()
    }

    /// Its tier at `level`, if that has the default budget, which all caches of a process share.
    fn pooled(&self, level: Level) -> Option<&Arc<SharedTable>> {
        match level {
            Level::Memory => self.memory.as_ref().filter(|_| self.options.memory.is_none()),
            _ => self.spill.get()?.as_ref().filter(|_| self.options.disk.is_none()),
        }
    }

    /// Whether `bytes` more fit the default budget, counting what the process's other caches use.
    pub(crate) fn fits_shared_budget(&self, level: Level, bytes: u64) -> bool {
        let (Some(own), Ok(open)) = (self.pooled(level), OPEN_CACHES.try_read()) else {
            return true;
        };
        let caches = open.values().filter_map(Weak::upgrade);
        let used: u64 = caches.filter_map(|cache| Some(cache.pooled(level)?.used())).sum();
        let Machine { memory, ranks, .. } = self.machine;
        used + bytes <= if level == Level::Memory { memory / 4 / ranks } else { own.budget() }
    }
}
