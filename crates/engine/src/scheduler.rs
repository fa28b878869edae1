//! When to start what: the window of batches between the workers and the user.
//!
//! This is plain state, with no threads and no clock. Batches open in order while the memory
//! budget and the prefetch depth allow, and their rows are handed out in order, in chunks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::Result;
use feedline_plan::Epoch;

use crate::batch::{Assembly, Batch, Chunk, Claims, Layout, Pool};

/// Long enough to hide the cost of scheduling, and short enough to share a batch among workers.
const CHUNK_TIME: Duration = Duration::from_micros(200);
/// Batches ahead of the user, to ride out jitter. More would only cost memory and cache.
const DEPTH: usize = 4;
/// Small batches are prefetched further, so that workers can sleep and wake in bursts.
const DEEPEST: usize = 32;
const SMALL_BATCH_WINDOW: usize = 8 << 20;

/// What the scheduler may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: usize,
    pub workers: usize,
    /// The rows of the largest batch.
    pub rows: usize,
}

/// A batch that was opened and has not been handed over.
struct Entry {
    /// The memory counted against the budget: a forecast, until more is really used.
    charge: usize,
    used: usize,
    result: Option<Result<Batch>>,
}

pub struct Scheduler {
    limits: Limits,
    pool: Arc<Pool>,
    layout: Arc<Layout>,
    /// The bytes that a batch is expected to hold outside its columns, once that is known.
    listed_bytes: Option<usize>,
    row_time: Option<Duration>,

    epoch: Option<Epoch>,
    /// The steps that have not been opened yet.
    unopened: Range<u64>,
    /// The entries of the steps just before those.
    window: VecDeque<Entry>,
    /// The newest entry's unclaimed rows.
    claims: Option<Claims>,
    charged: usize,
    peak: usize,
}

impl Scheduler {
    pub fn new(limits: Limits, layout: Layout) -> Self {
        Self {
            limits,
            pool: Pool::new(),
            listed_bytes: layout.certain.then_some(0),
            layout: Arc::new(layout),
            row_time: None,
            epoch: None,
            unopened: 0..0,
            window: VecDeque::new(),
            claims: None,
            charged: 0,
            peak: 0,
        }
    }

    /// Forgets all work, and takes on `steps` of `epoch`.
    ///
    /// The old batches are returned, since dropping them may run user code.
    #[must_use]
    pub fn restart(&mut self, epoch: Option<Epoch>, steps: Range<u64>) -> impl Sized + use<> {
        (self.epoch, self.unopened, self.charged) = (epoch, steps, 0);
        self.settle();
        (std::mem::take(&mut self.window), self.claims.take())
    }

    /// Whether `claim` would do anything.
    pub fn has_work(&self) -> bool {
        match self.claims {
            // The oldest batch always goes on, or nothing would ever free memory.
            Some(_) => self.window.len() == 1 || self.charged <= self.limits.memory,
            None if self.unopened.is_empty() => false,
            None if self.window.is_empty() => true,
            None => self.forecast().is_some_and(|bytes| {
                self.window.len() < self.depth()
                    && self.charged.saturating_add(bytes) <= self.limits.memory
            }),
        }
    }

    /// Whether there is enough work to be worth waking a worker for.
    pub fn wants_worker(&self) -> bool {
        let depth = self.depth();
        self.has_work() && (self.claims.is_some() || self.window.len() <= depth - depth / 4)
    }

    /// The next rows to make.
    pub fn claim(&mut self) -> Option<Chunk> {
        if !self.has_work() {
            return None;
        }
        let claims = self.claims.take().or_else(|| self.open())?;
        let rows = self.row_time.map_or(1, |time| CHUNK_TIME.as_nanos() / time.as_nanos().max(1));
        let (chunk, rest) = claims.take(rows.max(1) as usize);
        self.claims = rest;
        Some(chunk)
    }

    /// Opens the next batch. If there is no memory for it, that becomes its result.
    fn open(&mut self) -> Option<Claims> {
        let (step, epoch) = (self.unopened.next()?, self.epoch.as_ref()?);
        let (layout, capacity) = (self.layout.clone(), self.limits.rows);
        let used = layout.bytes(capacity);
        let (claims, result) =
            match Assembly::open(step, epoch.rows(step), capacity, layout, &self.pool) {
                Ok(assembly) => (Some(Claims::new(assembly)), None),
                Err(error) => (None, Some(Err(error))),
            };
        let charge = if claims.is_some() { self.forecast().unwrap_or(used) } else { 0 };
        self.window.push_back(Entry { charge, used, result });
        self.charged += charge;
        self.settle();
        claims
    }

    /// Records that `rows` rows of `step` took `time`, and hold `loose_bytes` outside the columns.
    pub fn chunk_done(&mut self, step: u64, rows: usize, time: Duration, loose_bytes: usize) {
        let latest = time / rows.max(1) as u32;
        self.row_time = Some(self.row_time.map_or(latest, |earlier| (3 * earlier + latest) / 4));
        if loose_bytes > 0
            && let Some(entry) = self.entry(step).filter(|entry| entry.result.is_none())
        {
            entry.used += loose_bytes;
            let charge = entry.charge.max(entry.used);
            self.recharge(step, charge);
        }
    }

    /// Records the finished batch of `step`, and learns from it what later batches will need.
    pub fn batch_done(&mut self, step: u64, result: Result<Batch>) {
        if let Ok(batch) = &result
            && !self.layout.certain
        {
            let (layout, listed) = (Layout::like(batch), batch.listed_bytes());
            self.recharge(step, layout.bytes(self.limits.rows) + listed);
            // A short batch may stack by luck, and says little about the size of a full one.
            if batch.rows() == self.limits.rows {
                // The forecast rises at once, and falls slowly.
                let earlier = self.listed_bytes.map_or(0, |bytes| bytes - bytes.div_ceil(8));
                self.listed_bytes = Some(listed.max(earlier));
                self.layout = Arc::new(layout);
            }
        }
        if let Some(entry) = self.entry(step) {
            entry.result.get_or_insert(result);
        }
    }

    /// Whether the oldest batch is finished.
    pub fn is_ready(&self) -> bool {
        self.window.front().is_some_and(|entry| entry.result.is_some())
    }

    /// Whether the finished batches are worth waking the user for, if the next are sure to be quick.
    ///
    /// A switch of threads costs a good part of a tiny batch, so those are handed over in bursts.
    pub fn has_burst(&self) -> bool {
        let ready = self.window.iter().take_while(|entry| entry.result.is_some()).count();
        let work = self.row_time.map(|time| time.saturating_mul((ready * self.limits.rows) as u32));
        ready > 0
            && (work.is_none_or(|work| work >= CHUNK_TIME)
                || 2 * ready >= self.depth()
                || !self.has_work())
    }

    /// Hands over the oldest batch if it is finished. It then no longer counts against the budget.
    pub fn take(&mut self) -> Option<Result<Batch>> {
        let entry = self.window.pop_front_if(|entry| entry.result.is_some())?;
        self.charged -= entry.charge;
        self.settle();
        entry.result
    }

    /// The finished batches that wait for the user.
    pub fn ready_batches(&self) -> usize {
        self.window.iter().filter(|entry| entry.result.is_some()).count()
    }

    /// The most memory that batches not yet handed over have been charged.
    pub fn peak_bytes(&self) -> usize {
        self.peak
    }

    pub fn charged_bytes(&self) -> usize {
        self.charged
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// How many batches may be open or waiting, before the budget is considered.
    pub fn depth(&self) -> usize {
        let to_fill_workers = (DEPTH * self.limits.workers).div_ceil(self.limits.rows) + 1;
        let if_small = self.forecast().map_or(0, |bytes| SMALL_BATCH_WINDOW / bytes.max(1));
        DEPTH.max(to_fill_workers).max(if_small.min(DEEPEST))
    }

    /// The bytes that the next batch will take, if anything is known of that.
    pub fn forecast(&self) -> Option<usize> {
        Some(self.layout.bytes(self.limits.rows).saturating_add(self.listed_bytes?))
    }

    fn entry(&mut self, step: u64) -> Option<&mut Entry> {
        let first = self.unopened.start - self.window.len() as u64;
        self.window.get_mut(step.checked_sub(first)? as usize)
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
        self.pool.set_room(useful.min(self.limits.memory).saturating_sub(self.charged));
    }
}
