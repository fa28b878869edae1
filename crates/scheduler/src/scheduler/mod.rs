//! When to start what, and which batch a finished sample goes into.
//!
//! This is plain state. It has no threads, and is given the time, in seconds from any origin.

mod choice;
mod cost;
mod offload;
mod queue;
mod running;
mod slot_allocator;
#[cfg(test)]
mod tests;
mod timing;
mod window;
mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

use feedline_core::{CostFeatures, Error, Result};
use feedline_dataset::Batch;
use feedline_dataset::batch::{Layout, Outcome, Pool};

use self::choice::Choice;
use self::cost::CostModel;
pub use self::cost::MIN_NOTABLE;
pub use self::offload::Offload;
use self::queue::Queue;
pub use self::running::Counts;
use self::running::Running;
use self::slot_allocator::SlotAllocator;
pub use self::timing::Spread;
use self::timing::Timing;
use self::window::Window;
pub use self::work::{Assignment, Attempt, Destination, Done, Task, Work};
use crate::Job;
use crate::stream::{SeqNo, Stream, first_of, step_of};

/// Long enough to hide the cost of scheduling, and short enough to share a batch among workers.
const CHUNK_TIME: f64 = 200e-6;
/// The same for a worker process, which idles for a round trip between two chunks.
const REMOTE_CHUNK_TIME: f64 = 4e-3;
/// For quicker samples, the trip to the process that collates costs more than sharing could gain.
const MIN_SHARED_TIME: f64 = 500e-6;

/// What the scheduler may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: usize,
    pub workers: usize,
    /// The rows of the largest batch.
    pub rows: usize,
    /// The batches that may be open or waiting, if the user has fixed that.
    pub batches: Option<usize>,
    /// How many whole batches may be yielded before an earlier one.
    pub overtaking: usize,
    /// The most steps that may be open, if later ones would need more of the source in memory.
    pub span: Option<usize>,
}

/// How rows are grouped into pieces of work. A slow row holds up the rest of its chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Chunks {
    #[default]
    Single,
    ForThreads,
    ForProcesses,
    /// For processes that collate, and so can keep a batch's small samples to themselves.
    ForCollating,
    Fixed(usize),
}

/// How the scheduler works.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// How many steps a sample may be from its own. `None` keeps the order.
    pub slip: Option<u64>,
    /// Whether rows are gathered from memory, and so are sure to be quick.
    pub columnar: bool,
    pub chunks: Chunks,
    /// Whether an error fails only its own batch, and the later ones continue.
    pub isolates_errors: bool,
    /// Whether a worker may be abandoned, and so must have no batch slot while it loads a sample.
    pub has_timeout: bool,
    /// Whether slow samples are predicted, and started early.
    pub predicts: bool,
}

/// The cost features of the sample at an index, under an epoch's RNG root.
pub type Estimate = Box<dyn FnMut(u64, u64) -> CostFeatures + Send>;

pub struct Scheduler {
    policy: Policy,
    estimate: Estimate,
    timing: Timing,
    costs: CostModel,
    observed: usize,
    unused_observations: usize,
    counts: Counts,
    attempts: u64,

    stream: Stream,
    window: Window,
    queue: Queue,
    /// `None` if batches keep the planned order.
    allocator: Option<SlotAllocator>,
    running: Vec<Running>,
    /// Rows that were loaded and have no batch slot yet, by their first sequence number.
    parked: BTreeMap<SeqNo, Outcome>,
    /// The first row that cannot be loaded. No later one is started.
    failure: Option<(SeqNo, Error)>,
    /// When the user got their batch, unless they have asked for the next.
    yielded_at: Option<f64>,
    user_waits: bool,
    /// No sample of this step or a later one starts early, since its data is not on its way yet.
    pub unread_from: u64,
    /// Present if actors load some of the rows.
    pub offload: Option<Offload>,
}

impl Scheduler {
    pub fn new(
        limits: Limits,
        policy: Policy,
        layout: Layout,
        pool: Arc<Pool>,
        estimate: Estimate,
    ) -> Self {
        Self {
            policy,
            estimate,
            timing: Timing::default(),
            costs: CostModel::default(),
            observed: 0,
            unused_observations: 0,
            counts: Counts::default(),
            attempts: 0,
            stream: Stream::default(),
            window: Window::new(limits, layout, pool),
            queue: Queue::default(),
            allocator: policy.slip.map(SlotAllocator::new),
            running: Vec::new(),
            parked: BTreeMap::new(),
            failure: None,
            yielded_at: None,
            user_waits: false,
            unread_from: u64::MAX,
            offload: None,
        }
    }

    /// Forgets all work, but not what was learned from it.
    ///
    /// The old samples are returned, since dropping them may run user code.
    #[must_use]
    pub fn clear(&mut self) -> impl Sized + use<> {
        use std::mem::take;
        self.stream.cancel();
        self.stream = Stream::default();
        self.allocator = self.policy.slip.map(SlotAllocator::new);
        self.yielded_at = None;
        self.user_waits = false;
        let samples = (self.window.clear(), take(&mut self.parked), self.failure.take());
        let arrived = self.offload.as_mut().map(|offload| offload.dispatcher.clear());
        (samples, arrived, take(&mut self.queue), take(&mut self.running))
    }

    /// Adds the steps of `job` after all others.
    pub fn push(&mut self, job: impl Into<Arc<Job>>) {
        let job = job.into();
        let rows = &mut self.window.limits.rows;
        *rows = job.rows(0).max(*rows);
        // A sampler's steps come one at a time, too often to predict again for each.
        if job.epoch().is_some() || self.stream.end == 0 {
            self.unused_observations = self.observed;
        }
        self.stream.push(job);
    }

    pub fn set_workers(&mut self, workers: usize) {
        self.window.limits.workers = workers;
    }

    /// Sets the rows of the largest batch and the budget, while there is no work.
    pub fn set_batches(&mut self, rows: usize, memory: usize) {
        self.window.set_limits(Limits { rows, memory, ..self.window.limits });
    }

    /// Whether `claim` would do anything.
    pub fn has_work(&self, now: f64) -> bool {
        self.choose(now).is_some()
    }

    /// Whether there is enough work to be worth waking a worker for.
    pub fn wants_worker(&self, now: f64) -> bool {
        let open = self.window.steps();
        let depth = self.window.depth();
        match self.choose(now) {
            Some(Choice::Open) if self.policy.columnar => {
                (open.end - open.start) as usize <= depth - depth / 4
            }
            choice => choice.is_some(),
        }
    }

    /// Whether the buffer is low, and more workers would help.
    pub fn is_short_of_workers(&self, now: f64) -> bool {
        let Limits { workers, rows, .. } = self.window.limits;
        let lags = self.timing.can_fall_behind(rows, workers) || self.running_slow(now) >= workers;
        lags && self.window.is_low() && self.has_work(now)
    }

    /// Whether a free worker would have nothing to do, only because the budget is used up.
    pub fn is_short_of_memory(&self, now: f64) -> bool {
        self.window.steps().end < self.stream.end && self.window.is_full() && !self.has_work(now)
    }

    /// The next thing for a free worker to do.
    pub fn claim(&mut self, now: f64) -> Option<(Attempt, Work)> {
        if self.policy.predicts {
            self.renew_predictions();
        }
        self.assign();
        loop {
            let (seqs, timed_out, is_slow) = match self.choose(now)? {
                Choice::Place => return self.start_placing(now),
                Choice::Arrived => return self.start_arrived(now),
                Choice::Local(seq) => return self.start_local(seq, now),
                Choice::Open => {
                    self.open();
                    continue;
                }
                Choice::Again => {
                    let (seq, timed_out) = self.queue.again.pop_first()?;
                    (seq..seq + 1, timed_out, false)
                }
                Choice::Slow(seq) => {
                    self.queue.slow.remove(&seq);
                    self.counts.started_early += u64::from(seq > self.queue.next);
                    (seq..seq + 1, Vec::new(), true)
                }
                Choice::Next => {
                    (self.queue.take_next(self.chunk_rows(), &self.stream), Vec::new(), false)
                }
            };
            return Some(self.start_loading(seqs, timed_out, is_slow, Assignment::No, now));
        }
    }

    /// How many rows the next piece of work may have.
    pub fn chunk_rows(&self) -> usize {
        let Some((time, spread)) = self.timing.latest.zip(self.spread()) else { return 1 };
        let Limits { rows, workers, .. } = self.window.limits;
        let batches = self.window.capacity();
        let usual = time.max(spread.p75);
        let is_small = usual < MIN_SHARED_TIME && !self.window.has_columns();
        let rows = match self.policy.chunks {
            Chunks::Single => 1.0,
            Chunks::Fixed(rows) => rows as f64,
            Chunks::ForThreads => CHUNK_TIME / time,
            Chunks::ForCollating if is_small && batches >= workers => f64::INFINITY,
            // The open batches must have work for every worker.
            _ => (REMOTE_CHUNK_TIME / usual).min((rows * batches) as f64 / (2 * workers) as f64),
        };
        (rows as usize).max(1)
    }

    /// The copying of rows that were loaded before they had a batch slot, if there is any to do.
    pub fn claim_copying(&mut self, now: f64) -> Option<(Attempt, Work)> {
        let first = *self.parked.first_key_value()?.0;
        if self.window.steps().is_empty() {
            self.open();
        }
        self.offer(first).and_then(|_| self.start_placing(now))
    }

    /// Opens the next batch. If there is no memory for it, its first row fails.
    fn open(&mut self) {
        let step = self.window.steps().end;
        if let Err(error) = self.window.open(self.stream.rows_at(step)) {
            self.fail(first_of(step), error);
        } else if let Some(allocator) = &mut self.allocator {
            allocator.advance(&self.stream, step + 1);
        }
    }

    fn fail(&mut self, seq: SeqNo, error: Error) {
        if seq < self.stop() {
            self.failure = Some((seq, error));
        }
    }

    /// The first sequence number that is not to be started.
    fn stop(&self) -> SeqNo {
        let end = first_of(self.stream.end);
        self.failure.as_ref().map_or(end, |&(seq, _)| seq)
    }

    /// The failure, once every row before it is in its batch. So in order, it is always the same.
    fn due_failure(&self) -> Option<&Error> {
        let (failed, error) = self.failure.as_ref()?;
        let unfinished = self.running.iter().map(|running| running.seqs.start);
        let assigned = self.offload.as_ref().and_then(|offload| offload.dispatcher.first());
        let parked = self.parked.keys().take(1).copied();
        let mut unfinished = unfinished.chain(assigned).chain(parked).chain([self.queue.first()]);
        unfinished.all(|seq| seq >= *failed).then_some(error)
    }

    /// Whether `take` would return anything.
    pub fn is_ready(&self) -> bool {
        self.window.ready() > 0 || self.due_failure().is_some()
    }

    /// Whether the user should be woken for what is ready.
    ///
    /// A switch of threads costs a good part of a tiny batch, so those are yielded in bursts.
    pub fn is_worth_waking_user(&self, now: f64) -> bool {
        let ready = self.window.ready();
        let work = self.timing.latest.map(|time| time * (ready * self.window.limits.rows) as f64);
        let is_enough =
            work.is_none_or(|work| work >= CHUNK_TIME) || 2 * ready >= self.window.depth();
        self.is_ready() && (!self.policy.columnar || is_enough || !self.has_work(now))
    }

    /// Yields the next finished batch, with its step. After an error that is not isolated, only
    /// `clear` is of use.
    pub fn take(&mut self, now: f64) -> Option<(u64, Result<Batch>)> {
        if let Some(then) = self.yielded_at.take() {
            self.timing.add_user_step(now - then);
        }
        let oldest = self.window.steps().start;
        let result =
            self.window.take().or_else(|| Some((oldest, Err(self.due_failure()?.clone()))));
        self.user_waits = result.is_none();
        self.yielded_at = result.as_ref().map(|_| now);
        // Out of order, the slot allocator may still have to skip sequence numbers of the last
        // batches.
        let in_use = match &self.allocator {
            None => self.window.steps().start,
            Some(allocator) => step_of(allocator.provided_for),
        };
        self.stream.forget_before(in_use.min(self.window.steps().start));
        result
    }

    /// The finished batches, with their steps. They are not yielded.
    pub fn finished(&mut self) -> impl Iterator<Item = (u64, &mut Batch)> {
        self.window.finished()
    }

    /// The first step that is neither yielded nor finished.
    pub fn first_unfinished(&self) -> u64 {
        self.window.steps().start + self.window.ready() as u64
    }

    /// Whether any step has not been yielded.
    pub fn has_steps(&self) -> bool {
        self.window.steps().start < self.stream.end
    }

    /// Whether every step that has not been yielded is finished.
    pub fn has_loaded_all(&self) -> bool {
        self.window.steps().end == self.stream.end && self.window.is_finished()
    }

    pub fn window(&self) -> &Window {
        &self.window
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Continues from another scheduler's counts.
    pub fn count_from(&mut self, counts: Counts) {
        self.counts = counts;
    }

    /// The times of recent samples.
    pub fn spread(&self) -> Option<Spread> {
        self.timing.spread
    }

    /// The seconds that a sample took in earlier epochs, if that is remembered.
    pub fn recall(&self, index: u64) -> Option<f64> {
        self.costs.last_time(index)
    }

    fn batch_interval(&self) -> f64 {
        self.timing.batch_interval(self.window.limits.rows, self.window.limits.workers).max(1e-9)
    }
}
