//! A reference-counted cache of loaded and in-flight blocks, and the threads that load them.
//!
//! The cache owns no rows, except a few that were recently read without being prefetched. A unit
//! lives while something pins it, and one that is unpinned while still queued is never loaded.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{
    Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak,
};
use std::thread;
use std::time::{Duration, Instant};

use feedline_core::{Access, Block, BlockPin, Fault, LoadLimit, Result, Shards, lock};
use feedline_sys::descriptor_budget;

use super::shard::{Cursor, Loaded, Shard, running_sums};
use crate::file::guarded;
use crate::{Counters, Stores};

/// Requested rows are fetched together across gaps up to the first size, in ranges up to the
/// second.
const MAX_GAP_BYTES: u64 = 64 << 10;
const MAX_RANGE_BYTES: u64 = 4 << 20;
/// The latest units that were not prefetched are kept up to this size, and always at least two.
const MAX_RECENT_BYTES: u64 = 64 << 20;
const MAX_RECENT_UNITS: usize = 1024;
/// How many runs keep their decoders, and at how many positions in one run.
const MAX_RUNS: usize = 256;
const MAX_CURSORS: usize = 32;
/// An older failure is retried, since the store may have recovered before its rows were needed.
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

/// The initial limit on concurrent remote loads, and the most that the autotuner may allow.
const INITIAL_REMOTE_LOADS: usize = 64;
const MAX_REMOTE_LOADS: usize = 512;
const MAX_LOCAL_LOADS: usize = 64;

/// The shards and their block layout, which forked processes share.
pub struct ShardSet {
    pub shards: Vec<Box<dyn Shard>>,
    /// Each shard's blocks, with the row that each ends before.
    blocks: Vec<Vec<(u64, Block)>>,
    /// The bounds on concurrent loads.
    load_limit: LoadLimit,
    /// For each shard, the nanoseconds that its loads took, and their rows.
    loaded: Vec<[AtomicU64; 2]>,
    pub counters: Arc<Counters>,
}

impl ShardSet {
    pub fn new(shards: Vec<Box<dyn Shard>>, stores: &Stores) -> Result<Self> {
        let with_ends = |blocks: Vec<Block>| {
            running_sums(blocks.iter().map(|block| block.rows))
                .zip(blocks.iter().copied())
                .collect()
        };
        let is_remote = shards.iter().any(|shard| shard.is_remote());
        let fixed = if is_remote { stores.options.requests()? } else { None };
        let is_fixed = fixed.is_some();
        let (limit, max) = match fixed {
            Some(count) => (count, count),
            None if is_remote => (INITIAL_REMOTE_LOADS, MAX_REMOTE_LOADS.min(descriptor_budget())),
            // Some wait for the disk while the others decode.
            None => (2 + thread::available_parallelism().map_or(1, usize::from), MAX_LOCAL_LOADS),
        };
        Ok(Self {
            blocks: shards.iter().map(|shard| with_ends(shard.blocks())).collect(),
            load_limit: LoadLimit { limit, max: max.max(limit), queued: 0, is_fixed },
            loaded: shards.iter().map(|_| Default::default()).collect(),
            shards,
            counters: stores.counters.clone(),
        })
    }

    /// The blocks that overlap `rows`, each with its whole range of rows.
    pub fn blocks_in(
        &self,
        shard: usize,
        rows: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, Block)> {
        let blocks = &self.blocks[shard];
        let from = blocks[blocks.partition_point(|&(end, _)| end <= rows.start)..].iter();
        from.map(|&(end, block)| (end - block.rows..end, block))
            .take_while(move |(block_rows, _)| block_rows.start < rows.end)
    }

    /// The rows of the run that contains `row`, if that is more than a block. A run is a sequence
    /// of blocks that must be decoded in order.
    fn run_of(&self, shard: usize, row: u64) -> Option<Range<u64>> {
        let blocks = &self.blocks[shard];
        let at = blocks.partition_point(|&(end, _)| end <= row);
        let first = blocks[..=at].iter().rposition(|(_, block)| !block.continues).unwrap_or(0);
        let last = at + blocks[at + 1..].iter().take_while(|(_, block)| block.continues).count();
        (first < last).then(|| blocks[first].0 - blocks[first].1.rows..blocks[last].0)
    }
}

/// Rows that are loaded together.
pub struct Unit {
    shard: usize,
    pub rows: Range<u64>,
    bytes: u64,
    run: Option<Range<u64>>,
    result: OnceLock<Result<Loaded, (Fault, Instant)>>,
}

impl Unit {
    fn contains(&self, shard: usize, row: u64) -> bool {
        self.shard == shard && self.rows.contains(&row)
    }
}

/// The decoders of one run, each after the row that it has reached.
type Cursors = Arc<Mutex<Vec<(u64, Cursor)>>>;

#[derive(Default)]
struct Units {
    /// By shard and first row. Live units do not overlap.
    by_start: BTreeMap<(usize, u64), Weak<Unit>>,
    /// The size at which dropped units are cleared out.
    sweep_at: usize,
}

struct Queue {
    waiting: VecDeque<Weak<Unit>>,
    threads: usize,
    limit: usize,
}

pub struct BlockCache {
    this: Weak<BlockCache>,
    set: Arc<ShardSet>,
    units: RwLock<Units>,
    recent: Mutex<VecDeque<Arc<Unit>>>,
    runs: Mutex<VecDeque<((usize, u64), Cursors)>>,
    queue: Mutex<Queue>,
}

impl Units {
    fn find(&self, shard: usize, row: u64) -> Option<Arc<Unit>> {
        let unit = self.by_start.range(..=(shard, row)).next_back()?.1.upgrade()?;
        unit.contains(shard, row).then_some(unit)
    }

    fn starting_in(&self, shard: usize, rows: Range<u64>) -> impl Iterator<Item = Arc<Unit>> {
        let units = self.by_start.range((shard, rows.start)..(shard, rows.end));
        units.filter_map(|(_, unit)| unit.upgrade())
    }

    fn add(&mut self, unit: Unit) -> Arc<Unit> {
        if self.by_start.len() >= self.sweep_at {
            self.by_start.retain(|_, unit| unit.strong_count() > 0);
            self.sweep_at = 2 * self.by_start.len() + 256;
        }
        let start = (unit.shard, unit.rows.start);
        let end = (unit.shard, unit.rows.end);
        let unit = Arc::new(unit);
        while let Some((&dropped, _)) = self.by_start.range(start..end).next() {
            self.by_start.remove(&dropped);
        }
        self.by_start.insert(start, Arc::downgrade(&unit));
        unit
    }
}

impl BlockCache {
    pub fn new(set: Arc<ShardSet>) -> Arc<Self> {
        let queue = Queue { waiting: VecDeque::new(), threads: 0, limit: set.load_limit.limit };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            set,
            units: RwLock::default(),
            recent: Mutex::default(),
            runs: Mutex::default(),
            queue: Mutex::new(queue),
        })
    }

    fn units(&self) -> RwLockReadGuard<'_, Units> {
        self.units.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn units_mut(&self) -> RwLockWriteGuard<'_, Units> {
        self.units.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// A unit that starts at `row`, and includes as many of the `wanted` rows as pays off.
    fn new_unit(
        &self,
        units: &Units,
        number: usize,
        wanted: &[(usize, Range<u64>)],
        row: u64,
    ) -> Unit {
        let shard = &self.set.shards[number];
        let result = OnceLock::new();
        let span = |rows| shard.span(rows).unwrap_or(0);
        let (block_rows, block) =
            self.set.blocks_in(number, row..row + 1).next().expect("every row is in a block");
        let mut end = row + 1;
        match shard.access() {
            Access::Blocks => {
                let run = self.set.run_of(number, row);
                return Unit { shard: number, rows: block_rows, bytes: block.bytes, run, result };
            }
            Access::Ranges => {
                let blocks = self.set.blocks_in(number, row..u64::MAX).map(|(rows, _)| rows.end);
                let fitting = blocks.take_while(|&end| span(row..end) <= MAX_RANGE_BYTES);
                let limit = fitting.last().unwrap_or(block_rows.end);
                let next_unit = units.starting_in(number, row..limit).next();
                let limit = next_unit.map_or(limit, |next| next.rows.start);
                let overlaps = |rows: &Range<u64>| row < rows.end && rows.start < limit;
                for (_, rows) in
                    wanted.iter().take_while(|(of, rows)| *of == number && overlaps(rows))
                {
                    if rows.start > end && span(end..rows.start) > MAX_GAP_BYTES {
                        break;
                    }
                    end = rows.end.clamp(end, limit);
                }
            }
            Access::Direct | Access::Objects => {}
        }
        Unit { shard: number, rows: row..end, bytes: span(row..end), run: None, result }
    }

    /// Pins the `wanted` rows of each shard, and queues the loads of those that are missing.
    pub fn pin(&self, wanted: &[(usize, Range<u64>)], pins: &mut Vec<BlockPin>) {
        let mut units = self.units_mut();
        let mut fresh = Vec::new();
        let mut latest: Option<Arc<Unit>> = None;
        for (at, (shard, rows)) in wanted.iter().enumerate() {
            let covered = latest.as_ref().filter(|unit| unit.contains(*shard, rows.start));
            let mut row = covered.map_or(rows.start, |unit| unit.rows.end);
            while row < rows.end {
                let unit = units.find(*shard, row).unwrap_or_else(|| {
                    let unit = self.new_unit(&units, *shard, &wanted[at..], row);
                    let follows = |(_, last): &&(usize, Arc<Unit>)| {
                        last.shard == *shard && unit.run.is_some() && last.run == unit.run
                    };
                    let turn = fresh.last().filter(follows).map_or(0, |(turn, _)| turn + 1);
                    let unit = units.add(unit);
                    fresh.push((turn, unit.clone()));
                    unit
                });
                pins.push(BlockPin { unit: unit.clone(), bytes: unit.bytes });
                row = unit.rows.end;
                latest = Some(unit);
            }
        }
        drop(units);
        // One run loads a block at a time, so the runs take turns.
        fresh.sort_by_key(|&(turn, _)| turn);
        let mut queue = lock(&self.queue);
        queue.waiting.extend(fresh.iter().map(|(_, unit)| Arc::downgrade(unit)));
        self.spawn_loaders(&mut queue, fresh.len());
    }

    /// Loader threads exit when the queue is empty, so an idle source has none. Tokio's blocking pool
    /// would not do: loads that filled it would wait for DNS lookups that need it too.
    fn spawn_loaders(&self, queue: &mut Queue, wanted: usize) {
        for _ in 0..wanted.min(queue.limit.saturating_sub(queue.threads)) {
            let Some(cache) = self.this.upgrade() else { return };
            // Without a thread, a unit is loaded by the first that needs it.
            let started =
                thread::Builder::new().name("feedline-load".into()).spawn(move || cache.work());
            queue.threads += usize::from(started.is_ok());
        }
    }

    fn work(&self) {
        loop {
            let mut queue = lock(&self.queue);
            let is_wanted = queue.threads <= queue.limit;
            let Some(next) = queue.waiting.pop_front_if(|_| is_wanted) else {
                queue.threads -= 1;
                return;
            };
            drop(queue);
            if let Some(unit) = next.upgrade() {
                self.fill(&unit);
            }
        }
    }

    /// The unit that contains `row`, which is created if none is pinned.
    pub fn unit(&self, shard: usize, row: u64) -> Arc<Unit> {
        if let Some(unit) = self.units().find(shard, row) {
            return unit;
        }
        let mut units = self.units_mut();
        if let Some(unit) = units.find(shard, row) {
            return unit;
        }
        let unit = self.new_unit(&units, shard, &[], row);
        let unit = units.add(unit);
        drop(units);
        self.set.counters.unplanned_loads.fetch_add(1, Relaxed);
        if self.set.shards[shard].access() == Access::Blocks {
            let mut recent = lock(&self.recent);
            recent.push_front(unit.clone());
            let sums = running_sums(recent.iter().map(|unit| unit.bytes));
            let kept = sums.take_while(|&sum| sum <= MAX_RECENT_BYTES).count();
            recent.truncate(kept.clamp(2, MAX_RECENT_UNITS));
        }
        unit
    }

    /// The unit's rows. This waits for them, or loads them if no thread has started to.
    pub fn loaded(&self, unit: &Arc<Unit>) -> Result<Loaded, Fault> {
        if unit.result.get().is_none() {
            self.fill(unit);
        }
        match unit.result.get().expect("it was filled") {
            Ok(loaded) => Ok(loaded.clone()),
            Err((fault, _)) if fault.is_bad_data() => Err(fault.clone()),
            Err((fault, time)) => {
                // The next caller gets a new unit.
                lock(&self.recent).retain(|other| !Arc::ptr_eq(other, unit));
                let mut units = self.units_mut();
                let key = (unit.shard, unit.rows.start);
                let listed = units.by_start.get(&key);
                if listed.is_some_and(|listed| listed.as_ptr() == Arc::as_ptr(unit)) {
                    units.by_start.remove(&key);
                }
                drop(units);
                if time.elapsed() < FAILURE_LIFETIME {
                    Err(fault.clone())
                } else {
                    self.load(unit, &mut None).map_err(|(fault, _)| fault)
                }
            }
        }
    }

    fn load(&self, unit: &Unit, cursor: &mut Cursor) -> Result<Loaded, (Fault, Instant)> {
        self.set.counters.loads.fetch_add(1, Relaxed);
        let started = Instant::now();
        let loaded = guarded(|| self.set.shards[unit.shard].load(unit.rows.clone(), cursor));
        let time = started.elapsed().as_nanos() as u64;
        let [nanoseconds, rows] = &self.set.loaded[unit.shard];
        self.set.counters.load_nanoseconds.fetch_add(time, Relaxed);
        self.set.counters.loaded_rows.fetch_add(unit.rows.end - unit.rows.start, Relaxed);
        nanoseconds.fetch_add(time, Relaxed);
        rows.fetch_add(unit.rows.end - unit.rows.start, Relaxed);
        if loaded.is_err() {
            *cursor = None;
        }
        loaded.map_err(|fault| (fault, Instant::now()))
    }

    fn fill(&self, unit: &Arc<Unit>) {
        let Some(run) = &unit.run else {
            unit.result.get_or_init(|| self.load(unit, &mut None));
            return;
        };
        let cursors = self.cursors(unit.shard, run.start);
        let mut cursors = lock(&cursors);
        if unit.result.get().is_some() {
            return;
        }
        let behind = (0..cursors.len()).filter(|&at| cursors[at].0 <= unit.rows.start);
        let nearest = behind.max_by_key(|&at| cursors[at].0);
        let (from, mut cursor) = nearest.map_or((run.start, None), |at| cursors.remove(at));
        // The decoder cannot go back, so it also loads the pinned units on its way.
        let on_the_way: Vec<_> =
            self.units().starting_in(unit.shard, from..unit.rows.start).collect();
        for unit in on_the_way.iter().chain([unit]) {
            unit.result.get_or_init(|| self.load(unit, &mut cursor));
        }
        if cursor.is_some() && unit.rows.end < run.end {
            cursors.insert(0, (unit.rows.end, cursor));
            cursors.truncate(MAX_CURSORS);
        }
    }

    fn cursors(&self, shard: usize, first_row: u64) -> Cursors {
        let mut runs = lock(&self.runs);
        let position = runs.iter().position(|(run, _)| *run == (shard, first_row));
        let known = position.and_then(|at| runs.remove(at));
        runs.push_front(known.unwrap_or_else(|| ((shard, first_row), Cursors::default())));
        runs.truncate(MAX_RUNS);
        runs[0].1.clone()
    }
}

impl Shards for BlockCache {
    fn count(&self) -> usize {
        self.set.shards.len()
    }

    fn name(&self, shard: usize) -> String {
        self.set.shards[shard].name().into()
    }

    fn loaded(&self, shard: usize) -> (f64, u64) {
        let [nanoseconds, rows] = &self.set.loaded[shard];
        (nanoseconds.load(Relaxed) as f64 / 1e9, rows.load(Relaxed))
    }

    fn flight(&self) -> Option<LoadLimit> {
        let queue = lock(&self.queue);
        let flight =
            LoadLimit { limit: queue.limit, queued: queue.waiting.len(), ..self.set.load_limit };
        (self.set.counters.loads.load(Relaxed) > 0).then_some(flight)
    }

    fn allow(&self, loads: usize) {
        let mut queue = lock(&self.queue);
        queue.limit = loads.clamp(self.set.load_limit.limit, self.set.load_limit.max);
        let waiting = queue.waiting.len();
        self.spawn_loaders(&mut queue, waiting);
    }
}
