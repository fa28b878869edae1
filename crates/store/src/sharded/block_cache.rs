//! The rows that are in memory or on their way, and the threads that load them.
//!
//! The shelf owns no rows, beyond the few that were last read by surprise. A unit lives while
//! something holds it, and one that is let go before its turn is never loaded.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use feedline_core::{Access, Block, BlockPin, Fault, LoadLimit, Result, Shards, lock};
use feedline_sys::descriptor_budget;

use super::{Cursor, Loaded, Shard};
use crate::file::guarded;
use crate::{Counters, Stores};

/// Wanted rows are fetched together across a gap of up to this, until they have that.
const LARGEST_GAP: u64 = 64 << 10;
const LARGEST_RANGE: u64 = 4 << 20;
/// The latest units that nobody asked for in advance stay, up to this or at least two.
const RECENT_BYTES: u64 = 64 << 20;
const MOST_RECENT: usize = 1024;
/// Runs whose decoders are kept, and the places in one run at which they are.
const MOST_RUNS: usize = 256;
const MOST_CURSORS: usize = 32;
/// A store may be back by the time that rows which it failed to give are wanted.
const STALE_FAILURE: Duration = Duration::from_secs(1);

/// The loads from a server that are under way at first, and the most that the tuner may allow.
const FIRST_REQUESTS: usize = 64;
const MOST_REQUESTS: usize = 512;
const MOST_LOCAL_LOADS: usize = 64;

/// The shards, and what never changes about them.
pub struct ShardSet {
    pub shards: Vec<Box<dyn Shard>>,
    /// Each shard's blocks, with the row that each ends before.
    blocks: Vec<Vec<(u64, Block)>>,
    /// The bounds on the loads that are under way at once.
    flight: LoadLimit,
    /// For each shard, the nanoseconds that its loads took, and their rows.
    loaded: Vec<[AtomicU64; 2]>,
    pub counters: Arc<Counters>,
}

impl ShardSet {
    pub fn new(shards: Vec<Box<dyn Shard>>, stores: &Stores) -> Result<Self> {
        let with_ends = |blocks: Vec<Block>| {
            let ends = blocks.into_iter().scan(0, |end, block| {
                *end += block.rows;
                Some((*end, block))
            });
            ends.collect()
        };
        let is_remote = shards.iter().any(|shard| shard.is_remote());
        let fixed = if is_remote { stores.options.requests()? } else { None };
        let (limit, most) = match fixed {
            Some(count) => (count, count),
            None if is_remote => (FIRST_REQUESTS, MOST_REQUESTS.min(descriptor_budget())),
            // Some wait for the disk while the others decode.
            None => (2 + thread::available_parallelism().map_or(1, usize::from), MOST_LOCAL_LOADS),
        };
        Ok(Self {
            blocks: shards.iter().map(|shard| with_ends(shard.blocks())).collect(),
            flight: LoadLimit { limit, max: most.max(limit), queued: 0, is_fixed: fixed.is_some() },
            loaded: shards.iter().map(|_| Default::default()).collect(),
            shards,
            counters: stores.counters.clone(),
        })
    }

    /// The blocks that have any of `rows`, each with all its rows.
    pub fn blocks_in(
        &self,
        shard: usize,
        rows: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, Block)> {
        let blocks = &self.blocks[shard];
        let from = blocks[blocks.partition_point(|&(end, _)| end <= rows.start)..].iter();
        from.map(|&(end, block)| (end - block.rows..end, block))
            .take_while(move |(own, _)| own.start < rows.end)
    }

    /// The rows of the run that has `row`, if that is more than a block.
    fn run_of(&self, shard: usize, row: u64) -> Option<Range<u64>> {
        let blocks = &self.blocks[shard];
        let at = blocks.partition_point(|&(end, _)| end <= row);
        let first = blocks[..=at].iter().rposition(|(_, block)| !block.continues).unwrap_or(0);
        let last = at + blocks[at + 1..].iter().take_while(|(_, block)| block.continues).count();
        (first < last).then(|| blocks[first].0 - blocks[first].1.rows..blocks[last].0)
    }
}

/// Each request has a connection of its own.
/// Rows that are loaded together.
pub struct Unit {
    shard: usize,
    pub rows: Range<u64>,
    bytes: u64,
    run: Option<Range<u64>>,
    result: OnceLock<Result<Loaded, (Fault, Instant)>>,
}

/// The decoders of one run, each after the row that it has reached.
type Cursors = Arc<Mutex<Vec<(u64, Cursor)>>>;

#[derive(Default)]
struct Units {
    /// By shard and first row. The living ones do not overlap.
    by_start: BTreeMap<(usize, u64), Weak<Unit>>,
    /// The size at which the dead are cleared out.
    sweep_at: usize,
}

struct Queue {
    waiting: VecDeque<Weak<Unit>>,
    threads: usize,
    limit: usize,
}

pub struct BlockCache {
    this: Weak<BlockCache>,
    stock: Arc<ShardSet>,
    units: RwLock<Units>,
    recent: Mutex<VecDeque<Arc<Unit>>>,
    runs: Mutex<VecDeque<((usize, u64), Cursors)>>,
    queue: Mutex<Queue>,
}

impl Units {
    fn find(&self, shard: usize, row: u64) -> Option<Arc<Unit>> {
        let unit = self.by_start.range(..=(shard, row)).next_back()?.1.upgrade()?;
        (unit.shard == shard && unit.rows.contains(&row)).then_some(unit)
    }

    fn starting_in(&self, shard: usize, rows: Range<u64>) -> impl Iterator<Item = Arc<Unit>> {
        self.by_start
            .range((shard, rows.start)..(shard, rows.end))
            .filter_map(|(_, unit)| unit.upgrade())
    }

    fn add(&mut self, unit: Unit) -> Arc<Unit> {
        if self.by_start.len() >= self.sweep_at {
            self.by_start.retain(|_, unit| unit.strong_count() > 0);
            self.sweep_at = 2 * self.by_start.len() + 256;
        }
        let start = (unit.shard, unit.rows.start);
        let end = (unit.shard, unit.rows.end);
        let unit = Arc::new(unit);
        self.by_start.extract_if(start..end, |_, _| true).for_each(drop);
        self.by_start.insert(start, Arc::downgrade(&unit));
        unit
    }
}

impl BlockCache {
    pub fn new(stock: Arc<ShardSet>) -> Arc<Self> {
        let (units, recent, runs, waiting) = Default::default();
        let queue = Mutex::new(Queue { waiting, threads: 0, limit: stock.flight.limit });
        Arc::new_cyclic(|this| Self { this: this.clone(), stock, units, recent, runs, queue })
    }

    /// A unit that starts at the first of `wanted`, and takes in as much of the others as pays.
    fn new_unit(
        &self,
        units: &Units,
        number: usize,
        wanted: &[(usize, Range<u64>)],
        row: u64,
    ) -> Unit {
        let shard = &self.stock.shards[number];
        let result = OnceLock::new();
        let span = |rows| shard.span(rows).unwrap_or(0);
        let (block_rows, block) =
            self.stock.blocks_in(number, row..row + 1).next().expect("blocks hold all rows");
        let mut end = row + 1;
        match shard.access() {
            Access::Blocks => {
                let run = self.stock.run_of(number, row);
                return Unit { shard: number, rows: block_rows, bytes: block.bytes, run, result };
            }
            Access::Ranges => {
                let blocks = self.stock.blocks_in(number, row..u64::MAX).map(|(rows, _)| rows.end);
                let limit = blocks
                    .take_while(|&end| span(row..end) <= LARGEST_RANGE)
                    .last()
                    .unwrap_or(block_rows.end);
                let limit = units
                    .starting_in(number, row..limit)
                    .next()
                    .map_or(limit, |next| next.rows.start);
                for (_, rows) in wanted.iter().take_while(|(of, rows)| {
                    *of == number && (row < rows.end && rows.start < limit)
                }) {
                    if rows.start > end && span(end..rows.start) > LARGEST_GAP {
                        break;
                    }
                    end = rows.end.clamp(end, limit);
                }
            }
            Access::Direct | Access::Objects => {}
        }
        Unit { shard: number, rows: row..end, bytes: span(row..end), run: None, result }
    }

    /// Holds the `wanted` rows of each shard, and has those loaded that are not.
    pub fn hold(&self, wanted: &[(usize, Range<u64>)], holds: &mut Vec<BlockPin>) {
        let mut units = self.units.write().unwrap_or_else(PoisonError::into_inner);
        let mut fresh = Vec::new();
        let mut latest: Option<Arc<Unit>> = None;
        for (at, (shard, rows)) in wanted.iter().enumerate() {
            let covered = latest
                .as_ref()
                .filter(|unit| unit.shard == *shard && unit.rows.contains(&rows.start));
            let mut row = covered.map_or(rows.start, |unit| unit.rows.end);
            while row < rows.end {
                let unit = units.find(*shard, row).unwrap_or_else(|| {
                    let unit = self.new_unit(&units, *shard, &wanted[at..], row);
                    let follows = |(_, last): &&(usize, Arc<Unit>)| {
                        last.shard == *shard && unit.run.is_some() && last.run == unit.run
                    };
                    let turn = fresh.last().filter(follows).map_or(0, |(turn, _)| turn + 1);
                    fresh.push_mut((turn, units.add(unit))).1.clone()
                });
                holds.push(BlockPin { unit: unit.clone(), bytes: unit.bytes });
                row = latest.insert(unit).rows.end;
            }
        }
        drop(units);
        // One run loads a block at a time, so the runs take turns.
        fresh.sort_by_key(|&(turn, _)| turn);
        let mut queue = lock(&self.queue);
        queue.waiting.extend(fresh.iter().map(|(_, unit)| Arc::downgrade(unit)));
        self.hire(&mut queue, fresh.len());
    }

    fn hire(&self, queue: &mut Queue, wanted: usize) {
        for _ in 0..wanted.min(queue.limit.saturating_sub(queue.threads)) {
            let Some(shelf) = self.this.upgrade() else { return };
            // Without a thread, a unit is loaded by the first that needs it.
            let started =
                thread::Builder::new().name("feedline-load".into()).spawn(move || shelf.work());
            queue.threads += usize::from(started.is_ok());
        }
    }

    fn work(&self) {
        loop {
            let mut queue = lock(&self.queue);
            let is_wanted = queue.threads <= queue.limit;
            let Some(next) = queue.waiting.pop_front_if(|_| is_wanted) else {
                return queue.threads -= 1;
            };
            drop(queue);
            next.upgrade().iter().for_each(|unit| self.fill(unit));
        }
    }

    /// The unit that has `row`, which is made if none is held.
    pub fn unit(&self, shard: usize, row: u64) -> Arc<Unit> {
        if let Some(unit) =
            self.units.read().unwrap_or_else(PoisonError::into_inner).find(shard, row)
        {
            return unit;
        }
        let mut units = self.units.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(unit) = units.find(shard, row) {
            return unit;
        }
        let unit = self.new_unit(&units, shard, &[], row);
        let unit = units.add(unit);
        drop(units);
        self.stock.counters.unplanned_loads.fetch_add(1, Relaxed);
        if self.stock.shards[shard].access() == Access::Blocks {
            let mut recent = lock(&self.recent);
            recent.push_front(unit.clone());
            let sums = recent.iter().scan(0, |sum, unit| {
                *sum += unit.bytes;
                Some(*sum)
            });
            let kept = sums.take_while(|&sum| sum <= RECENT_BYTES).count();
            recent.truncate(kept.clamp(2, MOST_RECENT));
        }
        unit
    }

    /// The unit's rows. This waits for them, or loads them if no thread has begun to.
    pub fn loaded(&self, unit: &Arc<Unit>) -> Result<Loaded, Fault> {
        if unit.result.get().is_none() {
            self.fill(unit);
        }
        match unit.result.get().expect("it was filled") {
            Ok(loaded) => Ok(loaded.clone()),
            Err((fault, _)) if fault.is_bad_data() => Err(fault.clone()),
            Err((fault, time)) => {
                // The next to ask gets a new unit.
                lock(&self.recent).retain(|other| !Arc::ptr_eq(other, unit));
                let mut units = self.units.write().unwrap_or_else(PoisonError::into_inner);
                let key = (unit.shard, unit.rows.start);
                units
                    .by_start
                    .extract_if(key..=key, |_, listed| listed.as_ptr() == Arc::as_ptr(unit))
                    .for_each(drop);
                drop(units);
                if time.elapsed() < STALE_FAILURE {
                    Err(fault.clone())
                } else {
                    self.load(unit, &mut None).map_err(|(fault, _)| fault)
                }
            }
        }
    }

    fn load(&self, unit: &Unit, cursor: &mut Cursor) -> Result<Loaded, (Fault, Instant)> {
        self.stock.counters.loads.fetch_add(1, Relaxed);
        let started = Instant::now();
        let loaded = guarded(|| self.stock.shards[unit.shard].load(unit.rows.clone(), cursor));
        let time = started.elapsed().as_nanos() as u64;
        let [nanoseconds, rows] = &self.stock.loaded[unit.shard];
        self.stock.counters.load_nanoseconds.fetch_add(time, Relaxed);
        self.stock.counters.loaded_rows.fetch_add(unit.rows.end - unit.rows.start, Relaxed);
        nanoseconds.fetch_add(time, Relaxed);
        rows.fetch_add(unit.rows.end - unit.rows.start, Relaxed);
        loaded.map_err(|fault| (fault, Instant::now())).inspect_err(|_| *cursor = None)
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
        let (from, mut cursor) = behind
            .max_by_key(|&at| cursors[at].0)
            .map_or((run.start, None), |at| cursors.remove(at));
        // The decoder cannot go back, so it serves whatever is wanted on its way.
        let units = self.units.read().unwrap_or_else(PoisonError::into_inner);
        let on_the_way: Vec<_> = units.starting_in(unit.shard, from..unit.rows.start).collect();
        drop(units);
        for unit in on_the_way.iter().chain([unit]) {
            unit.result.get_or_init(|| self.load(unit, &mut cursor));
        }
        if cursor.is_some() && unit.rows.end < run.end {
            cursors.insert(0, (unit.rows.end, cursor));
            cursors.truncate(MOST_CURSORS);
        }
    }

    fn cursors(&self, shard: usize, first_row: u64) -> Cursors {
        let mut runs = lock(&self.runs);
        let known = runs
            .iter()
            .position(|(run, _)| *run == (shard, first_row))
            .and_then(|at| runs.remove(at));
        runs.push_front(known.unwrap_or_else(|| ((shard, first_row), Cursors::default())));
        runs.truncate(MOST_RUNS);
        runs[0].1.clone()
    }
}

impl Shards for BlockCache {
    fn count(&self) -> usize {
        self.stock.shards.len()
    }

    fn name(&self, shard: usize) -> String {
        self.stock.shards[shard].name().into()
    }

    fn loaded(&self, shard: usize) -> (f64, u64) {
        let [nanoseconds, rows] = &self.stock.loaded[shard];
        (nanoseconds.load(Relaxed) as f64 / 1e9, rows.load(Relaxed))
    }

    fn flight(&self) -> Option<LoadLimit> {
        let queue = lock(&self.queue);
        let flight =
            LoadLimit { limit: queue.limit, queued: queue.waiting.len(), ..self.stock.flight };
        (self.stock.counters.loads.load(Relaxed) > 0).then_some(flight)
    }

    fn allow(&self, loads: usize) {
        let mut queue = lock(&self.queue);
        queue.limit = loads.clamp(self.stock.flight.limit, self.stock.flight.max);
        let waiting = queue.waiting.len();
        self.hire(&mut queue, waiting);
    }
}
