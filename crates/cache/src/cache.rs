//! A cache: its budgets, its memory, and the folders that it uses.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

use feedline_core::{PerProcess, Result, cache_root};

use crate::arena::Arena;
use crate::backlog::Backlog;
use crate::board::Board;
use crate::disk::{Extent, Folder, Site};
use crate::nameless::Role;
use crate::tier::Level;
use crate::{CacheOptions, CacheStats, Ticket};

/// The caches of this process and of those that it was forked from, by their tokens.
static LIVING: RwLock<Option<HashMap<u64, Weak<Cache>>>> = RwLock::new(None);

/// What this process may use.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// All memory that it and the other ranks may use.
    pub memory: u64,
    /// Its budget for a cache in memory, if none is given.
    pub default_budget: u64,
    /// The ranks that share all of this.
    pub ranks: u64,
    /// Its share of the cores.
    pub cores: usize,
}

impl Machine {
    pub(crate) fn keeps_in_page_cache(&self, bytes: f64) -> bool {
        bytes < page_cache_share(self.memory) as f64
    }
}

/// How much of its files a cache may expect to stay in RAM, on a machine with so much `memory`.
pub fn page_cache_share(memory: u64) -> u64 {
    memory / 2
}

/// Tells all caches of this process that a pass over some data begins. User code may have changed
/// since the last one, so they validate their next hits again.
pub fn begin_pass() {
    let Ok(living) = LIVING.try_read() else { return };
    for cache in living.iter().flatten().filter_map(|(_, cache)| cache.upgrade()) {
        cache.board.passes.fetch_add(1, Relaxed);
    }
}

/// The arena with `role` that the process of `ticket` has, or else a new one.
fn open_arena(
    board: &Board,
    ticket: Ticket,
    role: &Role,
    budget: u64,
    entries: u64,
) -> io::Result<Arc<Arena>> {
    if let Some(region) = board.find_region(role, ticket.process) {
        return Arena::attach(role, region);
    }
    let arena = Arena::create(role, budget, entries)?;
    if ticket.process == std::process::id() {
        board.publish_region(role, &arena.region);
    }
    Ok(arena)
}

/// The tiers that one call of `cache` has set up.
pub struct Cache {
    pub(crate) options: CacheOptions,
    pub(crate) is_automatic: bool,
    pub(crate) machine: Machine,
    pub(crate) board: Board,
    pub(crate) memory: Option<Arc<Arena>>,
    pub(crate) sites: Vec<(Level, Site)>,
    pub(crate) backlog: PerProcess<Mutex<Backlog<Extent>>>,
    pub(crate) ticket: Ticket,
    entries: u64,
    spill: OnceLock<Option<Arc<Arena>>>,
}

impl Cache {
    /// A cache for about `entries` entries. With a `ticket` that is still good, it is that one.
    pub fn new(
        options: &CacheOptions,
        is_automatic: bool,
        entries: u64,
        machine: Machine,
        ticket: Option<Ticket>,
    ) -> Result<Arc<Self>> {
        options.check(is_automatic)?;
        // Never waiting for the lock keeps a forked child safe.
        let living =
            |ticket: Ticket| LIVING.try_read().ok()?.as_ref()?.get(&ticket.token)?.upgrade();
        if let Some(cache) = ticket.and_then(living) {
            return Ok(cache);
        }
        let (ticket, region) = ticket
            .and_then(|ticket| Some((ticket, Some(ticket.find_board(Board::LEN)?))))
            .unwrap_or_else(|| Ticket::with_board(Board::LEN));
        let (board, mut sites) = (Board::new(region)?, Vec::new());
        if options.has_disk(is_automatic) {
            match options.dir.clone().map_or_else(cache_root, Ok).and_then(std::path::absolute) {
                Ok(dir) => {
                    sites.push((Level::Disk, Site { dir, budget: options.disk, is_shared: false }))
                }
                Err(error) => board.warn(&format!("nothing is cached on disk: {error}; pass dir=")),
            }
        }
        let shared =
            options.shared.as_ref().map(|dir| std::path::absolute(dir).unwrap_or(dir.clone()));
        sites.extend(shared.map(|dir| {
            (Level::Shared, Site { dir, budget: options.shared_size, is_shared: true })
        }));
        // Beside a disk, the page cache is the copy in memory, and all ranks share it.
        let by_default = if is_automatic || sites.is_empty() { machine.default_budget } else { 0 };
        let memory = Some(options.memory.unwrap_or(by_default))
            .filter(|&budget| budget > 0)
            .and_then(|budget| {
                open_arena(&board, ticket, &Role::Memory, budget, entries)
                    .map_err(|error| board.warn(&format!("nothing is cached in memory: {error}")))
                    .ok()
            });
        let (options, spill) = (options.clone(), OnceLock::new());
        let cache = Arc::new(Self {
            options,
            is_automatic,
            machine,
            board,
            memory,
            sites,
            backlog: PerProcess::new(),
            ticket,
            entries,
            spill,
        });
        if let Ok(mut living) = LIVING.try_write() {
            let living = living.get_or_insert_default();
            living.retain(|_, cache| cache.strong_count() > 0);
            living.insert(ticket.token, Arc::downgrade(&cache));
        }
        Ok(cache)
    }

    /// What it was made with.
    pub fn options(&self) -> &CacheOptions {
        &self.options
    }

    /// Whether it chooses by itself what to keep.
    pub fn is_automatic(&self) -> bool {
        self.is_automatic
    }

    /// What a worker process needs to use this cache's memory.
    pub fn ticket(&self) -> Ticket {
        Ticket { process: std::process::id(), ..self.ticket }
    }

    /// What it has done so far, in all its processes.
    pub fn stats(&self) -> CacheStats {
        CacheStats::of(&self.board)
    }

    /// The first thing that went wrong.
    pub fn warning(&self) -> Option<String> {
        self.board.warning()
    }

    /// The same, unless it has been taken.
    pub fn take_warning(&self) -> Option<String> {
        self.board.take_warning()
    }

    /// The folder of each tier that has one: the local one, and the shared one.
    pub fn dirs(&self) -> [Option<&Path>; 2] {
        [Level::Disk, Level::Shared].map(|level| self.site(level).map(|site| &*site.dir))
    }

    /// Whether `file` is on the disk of its local folder, so that a copy there is no quicker to read.
    pub fn shares_disk_with(&self, file: &Path) -> bool {
        let device = |path: &Path| Some(path.metadata().ok()?.dev());
        let own = self.site(Level::Disk).and_then(|site| site.dir.ancestors().find_map(device));
        own.is_some() && own == device(file)
    }

    fn site(&self, level: Level) -> Option<&Site> {
        self.sites.iter().find(|(own, _)| *own == level).map(|(_, site)| site)
    }

    pub(crate) fn dir_of(&self, level: Level) -> &Path {
        self.site(level).map_or(Path::new("memory"), |site| &site.dir)
    }

    pub(crate) fn warn_of(&self, dir: &Path, error: &io::Error) {
        let dir = dir.display();
        self.board.warn(&format!(
            "cannot write to the cache in {dir}: {error}. What is not there is made again each time"
        ));
    }

    /// The disk tier of what must not outlive this run: a file with no name.
    pub(crate) fn spill(&self) -> Option<&Arc<Arena>> {
        let open = |site: &Site| {
            let arena = Folder::open(&site.dir).and_then(|folder| {
                let budget = site.budget.unwrap_or(folder.free_bytes() / 2) / self.machine.ranks;
                let role = Role::Spill(folder.path);
                open_arena(&self.board, self.ticket, &role, budget, self.entries)
            });
            arena.map_err(|error| self.warn_of(&site.dir, &error)).ok()
        };
        self.spill.get_or_init(|| self.site(Level::Disk).and_then(open)).as_ref()
    }

    /// Its tier at `level`, if that has a default budget, which is for all caches of a process.
    fn pooled(&self, level: Level) -> Option<&Arc<Arena>> {
        match level {
            Level::Memory => self.memory.as_ref().filter(|_| self.options.memory.is_none()),
            _ => self.spill.get()?.as_ref().filter(|_| self.options.disk.is_none()),
        }
    }

    pub(crate) fn has_room_beside_others(&self, level: Level, bytes: u64) -> bool {
        let (Some(own), Ok(living)) = (self.pooled(level), LIVING.try_read()) else { return true };
        let caches = living.iter().flatten().filter_map(|(_, cache)| cache.upgrade());
        let used: u64 = caches.filter_map(|cache| Some(cache.pooled(level)?.used())).sum();
        let Machine { memory, ranks, .. } = self.machine;
        used + bytes <= if level == Level::Memory { memory / 4 / ranks } else { own.budget() }
    }
}
