//! Opens batches ahead of the training loop, as far as the prefetch depth and the memory budget
//! allow, and keeps them until they are yielded.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use feedline_core::Result;
use feedline_dataset::Batch;
use feedline_dataset::batch::{Assembly, Chunk, Claims, Guess, Layout, Pool};

use super::Limits;
use crate::stream::{MAX_ROWS, SeqNo};

/// Batches ahead of the user, to ride out jitter. More would only cost memory and cache.
const DEPTH: usize = 4;
/// Small batches are prefetched further, so that workers can sleep and wake in bursts.
const SMALL_BATCH_DEPTH: usize = 32;
const SMALL_BATCH_WINDOW: usize = 8 << 20;
/// How many batches a slow sample may add to the depth.
const MAX_ADDED: usize = 64;
/// One of those goes again after this many batches for which the user did not wait.
const CALM_BATCHES: u32 = 256;

/// A batch that was opened and has not been yielded.
#[derive(Default)]
struct Entry {
    /// The memory counted against the budget: a forecast, until more is really used.
    charge: usize,
    used: usize,
    claims: Option<Claims>,
    placed: usize,
    result: Option<Result<Batch>>,
    /// Whether it was yielded before an earlier batch.
    overtook: bool,
}

pub struct Window {
    pub limits: Limits,
    pool: Arc<Pool>,
    layout: Arc<Layout>,
    /// The bytes that a batch is expected to hold outside its columns, once that is known.
    listed_bytes: Option<usize>,
    added_depth: usize,
    calm: u32,

    /// The step of the oldest entry.
    front: u64,
    entries: VecDeque<Entry>,
    /// How many of them overtook.
    gone: usize,
    /// The charge for each sample that was started before its batch was opened.
    early: BTreeMap<SeqNo, usize>,
    early_bytes: usize,
    charged: usize,
    peak: usize,
}

impl Window {
    pub fn new(limits: Limits, layout: Layout, pool: Arc<Pool>) -> Self {
        Self {
            limits,
            pool,
            listed_bytes: layout.is_complete.then_some(0),
            layout: Arc::new(layout),
            added_depth: 0,
            calm: 0,
            front: 0,
            entries: VecDeque::new(),
            gone: 0,
            early: BTreeMap::new(),
            early_bytes: 0,
            charged: 0,
            peak: 0,
        }
    }

    /// Starts again at step 0, and returns the old batches.
    pub fn clear(&mut self) -> impl Sized + use<> {
        self.front = 0;
        self.gone = 0;
        self.charged = 0;
        self.early_bytes = 0;
        self.early.clear();
        self.settle();
        std::mem::take(&mut self.entries)
    }

    /// What was learned of a batch's size is forgotten.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.listed_bytes = self.layout.is_complete.then_some(0);
        self.settle();
    }

    /// The steps that are open.
    pub fn steps(&self) -> Range<u64> {
        self.front..self.front + self.entries.len() as u64
    }

    /// Whether a sample of the open `step` may start. The oldest batch always continues, or nothing
    /// would ever free memory.
    pub fn may_fill(&self, step: u64) -> bool {
        step <= self.front || self.charged <= self.budget()
    }

    /// Whether the next `count` batches may be opened. With `deeper`, the depth may grow for them.
    pub fn may_open(&self, count: u64, deeper: bool) -> bool {
        let len = (self.entries.len() - self.gone).saturating_add(count as usize);
        if [self.limits.batches, self.limits.span].into_iter().flatten().any(|max| len > max) {
            return false;
        }
        let Some(bytes) = self.forecast() else {
            // Until a sample has shown its size, each worker gets one. One more waits, so that
            // a pool that could grow sees a reason to.
            return (len - 1).saturating_mul(self.limits.rows) <= self.limits.workers;
        };
        let depth = self.base_depth() + if deeper { MAX_ADDED } else { self.added_depth };
        let opened = (self.steps().end + count).saturating_mul(MAX_ROWS);
        let released = || self.early.range(..opened).map(|(_, charge)| charge).sum::<usize>();
        let needed = bytes.saturating_mul(count as usize);
        len == 1
            || len <= depth && (self.charged - released()).saturating_add(needed) <= self.budget()
    }

    /// Opens the next batch.
    pub fn open(&mut self, rows: usize) -> Result<()> {
        let step = self.steps().end;
        let capacity = self.limits.rows;
        let assembly = Assembly::open(step, rows, capacity, self.layout.clone(), &self.pool)?;
        let used = self.layout.bytes(capacity);
        let claims = Some(Claims::new(assembly));
        let charge = self.forecast().unwrap_or(used);
        self.entries.push_back(Entry { charge, used, claims, ..Entry::default() });
        self.charged += charge;
        while let Some(early) = self.early.first_entry()
            && *early.key() / MAX_ROWS <= step
        {
            let charge = early.remove();
            self.charged -= charge;
            self.early_bytes -= charge;
        }
        let beyond_base = (self.entries.len() - self.gone).saturating_sub(self.base_depth());
        self.added_depth = self.added_depth.max(beyond_base);
        self.settle();
        Ok(())
    }

    /// Whether a sample may start before its batch is open. Such samples leave the batches half of
    /// the budget, and take no more than the depth's worth.
    pub fn may_start_early(&self) -> bool {
        let Limits { memory, rows, .. } = self.limits;
        self.forecast().is_some_and(|batch| {
            let row = batch.div_ceil(rows);
            let room = (memory / 2).min(memory.saturating_sub(batch));
            self.early.len() < self.depth() * rows
                && self.early_bytes + row <= room
                && self.charged + row <= memory
        })
    }

    /// Charges a sample whose batch is not open: with `bytes` once it is loaded, or else the
    /// forecast.
    pub fn charge_early(&mut self, seq: SeqNo, bytes: Option<usize>) {
        let charge = bytes.unwrap_or(self.forecast().unwrap_or(0).div_ceil(self.limits.rows));
        let old = self.early.insert(seq, charge).unwrap_or(0);
        self.early_bytes = self.early_bytes - old + charge;
        self.charged = self.charged - old + charge;
        self.settle();
    }

    /// Hands out `count` rows of the open `step`: from `row` on, or else the next free ones.
    pub fn batch_slot(&mut self, step: u64, row: Option<usize>, count: usize) -> Option<Chunk> {
        let entry = self.entry(step)?;
        let row = row.unwrap_or(entry.placed);
        let (chunk, rest) = entry.claims.take()?.take(row..row + count);
        entry.claims = rest;
        entry.placed += count;
        Some(chunk)
    }

    /// Takes the first rows that were loaded, and their bytes outside columns, as a first forecast.
    pub fn learn(&mut self, rows: usize, loose_bytes: usize) {
        if self.listed_bytes.is_none() && rows > 0 {
            self.listed_bytes = Some(loose_bytes.div_ceil(rows).saturating_mul(self.limits.rows));
            let forecast = self.forecast().unwrap_or(0);
            for step in self.steps() {
                self.recharge(step, forecast);
            }
        }
    }

    /// Records that rows of `step` hold `loose_bytes` outside the columns.
    pub fn add_loose(&mut self, step: u64, loose_bytes: usize) {
        if loose_bytes > 0
            && let Some(entry) = self.entry(step).filter(|entry| entry.result.is_none())
        {
            entry.used += loose_bytes;
            let charge = entry.charge.max(entry.used);
            self.recharge(step, charge);
        }
    }

    /// Records the finished batch of `step`, and learns from it what later batches will need.
    pub fn finish(&mut self, step: u64, mut result: Result<Batch>) {
        if let Ok(batch) = &mut result
            && !self.layout.certain
        {
            self.learn_from(step, batch);
        }
        if let Some(entry) = self.entry(step) {
            entry.result.get_or_insert(result);
        }
    }

    fn learn_from(&mut self, step: u64, batch: &mut Batch) {
        let rows = self.limits.rows;
        let guess = std::mem::take(&mut batch.guess);
        // A short batch may stack by luck, and says little about the size of a full one.
        let is_telling = batch.rows() == rows || !matches!(guess, Guess::LikeFields);
        let layout = match guess {
            Guess::LikeFields => Arc::new(Layout::like(batch)),
            Guess::Columns(layout) => layout,
            Guess::Unchanged => self.layout.clone(),
        };
        let stacked = layout.bytes(batch.rows());
        let listed = batch.byte_len().saturating_sub(stacked);
        self.recharge(step, layout.bytes(rows) + listed);
        if is_telling {
            // The forecast rises at once, and falls slowly.
            let earlier = self.forecast().map_or(0, |bytes| bytes - bytes.div_ceil(8));
            self.listed_bytes = Some(listed.max(earlier.saturating_sub(layout.bytes(rows))));
            self.layout = layout;
        }
    }

    /// Yields the next finished batch with its step. It then no longer counts against the budget.
    pub fn take(&mut self) -> Option<(u64, Result<Batch>)> {
        let candidates = if self.gone < self.limits.overtaking { self.entries.len() } else { 1 };
        let Some(at) =
            self.entries.iter().take(candidates).position(|entry| entry.result.is_some())
        else {
            self.calm = 0;
            return None;
        };
        let step = self.front + at as u64;
        let entry = &mut self.entries[at];
        let result = entry.result.take();
        self.charged -= std::mem::take(&mut entry.charge);
        entry.overtook = true;
        self.gone += 1;
        while self.entries.pop_front_if(|entry| entry.overtook).is_some() {
            self.front += 1;
            self.gone -= 1;
        }
        self.calm = (self.calm + 1) % CALM_BATCHES;
        self.added_depth = self.added_depth.saturating_sub((self.calm == 0).into());
        self.settle();
        Some((step, result?))
    }

    /// The batches that the user can take without waiting.
    pub fn ready(&self) -> usize {
        let finished = || self.waiting().map(|entry| entry.result.is_some());
        let in_turn = finished().take_while(|&finished| finished).count();
        match self.limits.overtaking.saturating_sub(self.gone) {
            0 => in_turn,
            room => in_turn + finished().skip(in_turn).filter(|&is| is).take(room).count(),
        }
    }

    /// The finished batches, with their steps. They stay in the window.
    pub fn finished(&mut self) -> impl Iterator<Item = (u64, &mut Batch)> {
        let entries = (self.front..).zip(&mut self.entries);
        entries.filter_map(|(step, entry)| Some((step, entry.result.as_mut()?.as_mut().ok()?)))
    }

    /// Whether every open batch is finished.
    pub fn is_finished(&self) -> bool {
        self.waiting().all(|entry| entry.result.is_some())
    }

    fn waiting(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.overtook)
    }

    /// Whether the budget has no room for another batch.
    pub fn is_full(&self) -> bool {
        self.forecast().is_some_and(|bytes| self.charged.saturating_add(bytes) > self.budget())
    }

    /// Whether the user may soon have to wait.
    pub fn is_low(&self) -> bool {
        self.ready() < self.capacity().div_ceil(4)
    }

    /// The most memory that samples not yet yielded have been charged.
    pub fn peak_bytes(&self) -> usize {
        self.peak
    }

    pub fn charged_bytes(&self) -> usize {
        self.charged
    }

    pub fn has_columns(&self) -> bool {
        !self.layout.columns.is_empty()
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// How many batches may be open or waiting, before the budget is considered.
    pub fn depth(&self) -> usize {
        self.limits.batches.unwrap_or(self.base_depth() + self.added_depth)
    }

    /// The bytes that batches may take.
    fn budget(&self) -> usize {
        self.limits.memory.saturating_sub(self.pool.seek_indexes.bytes())
    }

    /// How many may be within the budget.
    pub fn capacity(&self) -> usize {
        let fitting = self.budget() / self.forecast().unwrap_or(0).max(1);
        self.depth().min(fitting).min(self.limits.span.unwrap_or(usize::MAX)).max(1)
    }

    /// The bytes that the next batch will take, if anything is known of that.
    pub fn forecast(&self) -> Option<usize> {
        Some(self.layout.bytes(self.limits.rows).saturating_add(self.listed_bytes?))
    }

    fn base_depth(&self) -> usize {
        if let Some(batches) = self.limits.batches {
            return batches;
        }
        let to_fill_workers = (DEPTH * self.limits.workers).div_ceil(self.limits.rows) + 1;
        let if_small = self.forecast().map_or(0, |bytes| SMALL_BATCH_WINDOW / bytes.max(1));
        DEPTH.max(to_fill_workers).max(if_small.min(SMALL_BATCH_DEPTH))
    }

    fn entry(&mut self, step: u64) -> Option<&mut Entry> {
        self.entries.get_mut(step.checked_sub(self.front)? as usize).filter(|entry| !entry.overtook)
    }

    fn recharge(&mut self, step: u64, charge: usize) {
        if let Some(entry) = self.entry(step) {
            let old = std::mem::replace(&mut entry.charge, charge);
            self.charged = self.charged - old + charge;
            self.settle();
        }
    }

    /// Leaves the pool what is left of the budget, but no more than a loop can use again:
    /// the window, the batch in the user's hands, and the one that they are about to drop.
    fn settle(&mut self) {
        self.peak = self.peak.max(self.charged);
        let useful = self.forecast().unwrap_or(0).saturating_mul(self.depth() + 2);
        self.pool.set_room(useful.min(self.budget()).saturating_sub(self.charged));
        // Indexes get only what batches have no use for, which the first of those shows.
        let needed = self.forecast().map_or(usize::MAX, |_| useful.max(self.peak));
        let memory = self.limits.memory;
        self.pool.seek_indexes.set_room(memory.saturating_sub(needed).min(memory / 2));
    }
}
