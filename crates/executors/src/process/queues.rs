//! Workers that each read a stream of their own, and whose batches are taken in turn.
//!
//! There is nothing to schedule here: only its own worker can give a stream's next batch.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process};

use feedline_core::{Fault, Result, SeekIndexes, Value, lock, machine};
use feedline_engine::workers::{PoolEvent, ProcessPool, Reminder, spawn};
use feedline_sys::Arena;
use feedline_telemetry::ProcessStats;

use super::link::Answer;
use super::proxy::{Proxy, Strikes};
use super::wire::Request;
use super::{Payload, WorkerProcesses};

/// A batch that takes longer, in seconds, is reported.
const SLOW_BATCH: f64 = 30.0;

/// How far a pass has come.
#[derive(Default)]
pub struct QueuesPosition {
    /// The batches taken from each worker.
    pub taken: Vec<u64>,
    /// The worker that is next.
    pub turn: usize,
}

/// The state of the next batch.
pub enum Turn {
    /// With its worker's number.
    Ready(usize, Result<Payload, Fault>),
    Pending,
    Ended,
}

pub struct WorkerQueues(Arc<Shared>);

struct Shared {
    process_pool: Arc<WorkerProcesses>,
    /// The batches that each worker may be ahead.
    depth: usize,
    in_order: bool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Tells a pass's results from those of an earlier one.
    pass: u64,
    epoch: u64,
    position: QueuesPosition,
    queues: Vec<Queue>,
    reports: Vec<String>,
    stopped: bool,
}

#[derive(Default)]
struct Queue {
    loaded: VecDeque<Result<Payload, Fault>>,
    ended: bool,
}

impl WorkerQueues {
    /// The workers inherit the seek indexes of `earlier` ones.
    pub fn new(
        workers: usize,
        depth: usize,
        in_order: bool,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let inherited = earlier.map(|earlier| earlier.process_pool().seek_indexes.clone());
        let seek_indexes = inherited.unwrap_or_else(|| SeekIndexes::shared().into());
        seek_indexes.set_room(machine::default_memory() / 2);
        let process_pool =
            WorkerProcesses::new(workers, Arena::new(machine::default_memory())?, seek_indexes);
        let state = Mutex::default();
        let shared = Shared { process_pool, depth, in_order, state, changed: Condvar::new() };
        let queues = Self(Arc::new(shared));
        for number in 0..workers {
            let shared = queues.0.clone();
            spawn(format!("feedline-{number}"), move || shared.work(number))?;
        }
        Ok(queues)
    }

    pub fn process_pool(&self) -> &Arc<WorkerProcesses> {
        &self.0.process_pool
    }

    /// Starts a pass over `epoch` from `position`, and ends any earlier one.
    pub fn begin(&self, epoch: u64, mut position: QueuesPosition) {
        let workers = self.0.process_pool.len();
        let mut state = lock(&self.0.state);
        position.taken.resize(workers, 0);
        state.pass += 1;
        state.epoch = epoch;
        state.position = position;
        state.queues = (0..workers).map(|_| Queue::default()).collect();
        self.0.changed.notify_all();
    }

    /// Appends the pending warnings to `reports`.
    pub fn take_reports(&self, reports: &mut Vec<String>) {
        reports.append(&mut lock(&self.0.state).reports);
    }

    /// The next batch, without waiting.
    pub fn take(&self) -> Turn {
        let mut state = lock(&self.0.state);
        let number = match self.0.due(&state) {
            Ok(number) => number,
            Err(turn) => return turn,
        };
        state.position.taken[number] += 1;
        state.position.turn = number + 1;
        self.0.changed.notify_all();
        let next = state.queues[number].loaded.pop_front();
        next.map_or(Turn::Pending, |loaded| Turn::Ready(number, loaded))
    }

    /// Returns when there is a batch or a warning, or `timeout` is over.
    pub fn wait(&self, timeout: Duration) {
        let is_pending = |state: &mut State| {
            state.reports.is_empty() && matches!(self.0.due(state), Err(Turn::Pending))
        };
        drop(self.0.changed.wait_timeout_while(lock(&self.0.state), timeout, is_pending));
    }

    pub fn stats(&self) -> ProcessStats {
        self.0.process_pool.stats()
    }

    /// Dismisses the workers and frees their batches.
    pub fn close(&self) {
        if self.0.process_pool.process == process::id() {
            let mut state = lock(&self.0.state);
            state.stopped = true;
            state.queues = Vec::new();
            drop(state);
            self.0.process_pool.dismiss();
            self.0.process_pool.arena().close();
            self.0.changed.notify_all();
        }
    }
}

impl Drop for WorkerQueues {
    fn drop(&mut self) {
        if self.0.process_pool.process != process::id() {
            mem::forget(self.0.clone());
        }
        self.close();
    }
}

impl Shared {
    /// The queue whose batch is next, if that is loaded.
    fn due(&self, state: &State) -> Result<usize, Turn> {
        let queues = &state.queues;
        let turn = state.position.turn;
        let in_turn = (0..queues.len()).map(|step| (turn % queues.len() + step) % queues.len());
        let mut live =
            in_turn.filter(|&at| !queues[at].ended || !queues[at].loaded.is_empty()).peekable();
        live.peek().ok_or(Turn::Ended)?;
        let mut candidates = live.take(if self.in_order { 1 } else { usize::MAX });
        candidates.find(|&at| !queues[at].loaded.is_empty()).ok_or(Turn::Pending)
    }

    fn notify(&self, report: String) {
        lock(&self.state).reports.push(report);
        self.changed.notify_all();
    }

    fn work(self: Arc<Self>, number: usize) {
        let shared = self.clone();
        let mut proxy = Proxy::new(self.process_pool.clone(), number, None, move |news| {
            if let PoolEvent::Report(report) = news {
                shared.notify(report);
            }
        });
        while let Some(state) = self.wait_for_room(number) {
            let pass = state.pass;
            let epoch = state.epoch;
            let batch = state.position.taken[number] + state.queues[number].loaded.len() as u64;
            drop(state);
            let (loaded, ended) = self.fetch(&mut proxy, number, epoch, batch);
            let mut state = lock(&self.state);
            if state.pass == pass && !state.stopped {
                state.queues[number].loaded.extend(loaded);
                state.queues[number].ended = ended;
                self.changed.notify_all();
            }
        }
    }

    fn wait_for_room(&self, number: usize) -> Option<MutexGuard<'_, State>> {
        let is_full = |queue: &Queue| queue.ended || queue.loaded.len() >= self.depth;
        let rests =
            |state: &mut State| !state.stopped && state.queues.get(number).is_none_or(is_full);
        let state = self.changed.wait_while(lock(&self.state), rests);
        Some(state.unwrap_or_else(PoisonError::into_inner)).filter(|state| !state.stopped)
    }

    /// The worker's `batch`, if it has one, and whether its stream ends there.
    fn fetch(
        &self,
        proxy: &mut Proxy,
        worker: usize,
        epoch: u64,
        batch: u64,
    ) -> (Option<Result<Payload, Fault>>, bool) {
        let mut strikes = Strikes::default();
        let started = Instant::now();
        let mut reminder = Reminder::default();
        let mut watch = |_, _| {
            let seconds = started.elapsed().as_secs();
            if reminder.is_due(started.elapsed().as_secs_f64(), SLOW_BATCH) {
                self.notify(format!(
                    "worker process {worker} is still at its batch {batch} after {seconds} s"
                ));
            }
        };
        loop {
            match proxy.ask(|_, _| Request::Next { epoch, number: batch }, None, &mut watch) {
                Ok(Answer { fault: Some(fault), .. }) => return (Some(Err(fault)), false),
                Ok(Answer { loaded, .. }) => {
                    let cells = loaded.into_iter().flat_map(|(_, cells)| cells);
                    let parts = cells.filter_map(|(_, value)| match value? {
                        Value::Array(part) => Some(part),
                        _ => None,
                    });
                    let payload: Payload = parts.collect();
                    let has_ended = payload.is_empty();
                    return ((!has_ended).then_some(Ok(payload)), has_ended);
                }
                Err(loss) => {
                    let row = loss.sight.row;
                    if let Some(fault) = strikes.add(loss, row) {
                        let subject = format!("batch {batch} of worker {worker}");
                        return (Some(Err(fault.about(&subject))), true);
                    }
                }
            }
        }
    }
}
