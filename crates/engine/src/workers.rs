//! The worker threads, and the meeting point between them and the user's thread.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use feedline_core::{Error, Meter, Result};

use crate::batch::{Batch, Chunk, Layout};
use crate::pipeline::{COLLATE, catch_panic};
use crate::scheduler::{Limits, Scheduler};
use crate::task::{Job, Workbench};
use crate::{Dataset, lock};

/// As much as a main thread has, since user code runs here.
const STACK_BYTES: usize = 8 << 20;

/// Everything that the workers and the user's thread share, under one lock.
pub struct State {
    pub scheduler: Scheduler,
    pub meter: Meter,
    /// The rows made, whether or not they were handed over.
    pub rows_made: u64,
    /// The time that the user spent waiting for batches.
    pub waited: Duration,
    job: Option<Arc<Job>>,
    idle_workers: usize,
    waiting_users: usize,
    stopped: bool,
}

struct Shared {
    dataset: Dataset,
    limits: Limits,
    process: u32,
    state: Mutex<State>,
    work_available: Condvar,
    batch_ready: Condvar,
}

/// A pool of threads, which start with its first job.
pub struct Workers {
    shared: Arc<Shared>,
    started: usize,
}

impl Workers {
    pub fn new(dataset: Dataset, limits: Limits) -> Self {
        let state = Mutex::new(State {
            scheduler: Scheduler::new(limits, Layout::declared(dataset.schema())),
            meter: Meter::default(),
            rows_made: 0,
            waited: Duration::ZERO,
            job: None,
            idle_workers: 0,
            waiting_users: 0,
            stopped: false,
        });
        let (work_available, batch_ready) = Default::default();
        let shared =
            Shared { dataset, limits, process: process::id(), state, work_available, batch_ready };
        Self { shared: Arc::new(shared), started: 0 }
    }

    /// Whether this is a forked child's copy. Its threads are gone, and its locks may be stuck.
    pub fn is_inherited(&self) -> bool {
        self.shared.process != process::id()
    }

    /// Drops all earlier work, and starts on `steps` of `job`.
    pub fn start(&mut self, job: Job, steps: Range<u64>) -> Result<()> {
        self.shared.set_job(Some(job), steps);
        while self.started < self.shared.limits.workers {
            let shared = self.shared.clone();
            let builder = thread::Builder::new().name(format!("feedline-{}", self.started));
            let work = move || match shared.dataset.pipeline.first_callable() {
                Some(callable) => callable.host_thread(&mut || shared.work()),
                None => shared.work(),
            };
            builder.stack_size(STACK_BYTES).spawn(work).map_err(|error| {
                Error::Resources(format!(
                    "could not start a worker thread ({error}); lower workers"
                ))
            })?;
            self.started += 1;
        }
        Ok(())
    }

    /// Drops all work, and leaves the threads idle.
    pub fn cancel(&self) {
        self.shared.set_job(None, 0..0);
    }

    /// Drops all work and memory, and lets the threads end. It never waits for them, since one
    /// may be stuck in user code; each holds what it needs until it is done.
    pub fn stop(&self) {
        self.cancel();
        let mut state = self.state();
        state.stopped = true;
        state.scheduler.pool().set_room(0);
        self.shared.work_available.notify_all();
    }

    /// The next batch, if it is finished.
    pub fn take(&self) -> Option<Result<Batch>> {
        let mut state = self.state();
        let batch = state.scheduler.take()?;
        let wake = state.idle_workers > 0 && state.scheduler.wants_worker();
        drop(state);
        if wake {
            self.shared.work_available.notify_one();
        }
        Some(batch)
    }

    pub fn waiter(&self) -> Waiter {
        Waiter(self.shared.clone())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.shared.state)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.is_inherited() {
            mem::forget(self.shared.clone());
        } else {
            self.stop();
        }
    }
}

impl Shared {
    fn set_job(&self, job: Option<Job>, steps: Range<u64>) {
        let mut state = lock(&self.state);
        let old_batches = state.scheduler.restart(job.as_ref().map(|job| job.epoch.clone()), steps);
        if let Some(old) = mem::replace(&mut state.job, job.map(Arc::new)) {
            old.cancel();
        }
        drop(state);
        drop(old_batches);
        self.work_available.notify_one();
        self.batch_ready.notify_all();
    }

    fn work(&self) {
        let mut bench = Workbench::default();
        let mut state = lock(&self.state);
        while !state.stopped {
            let worked;
            (state, worked) = self.work_once(state, &mut bench);
            if !worked {
                state.idle_workers += 1;
                state = self.work_available.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.idle_workers -= 1;
            }
        }
    }

    /// Does one chunk, with the lock released, and says whether there was one.
    fn work_once<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        bench: &mut Workbench,
    ) -> (MutexGuard<'a, State>, bool) {
        let Some((chunk, job)) = state.scheduler.claim().zip(state.job.clone()) else {
            // Opening a batch may have failed, which finishes it.
            if state.waiting_users > 0 && state.scheduler.is_ready() {
                self.batch_ready.notify_all();
            }
            return (state, false);
        };
        // Each worker wakes the next, so that none wakes for nothing.
        let wake = state.idle_workers > 0 && state.scheduler.has_work();
        drop(state);
        if wake {
            self.work_available.notify_one();
        }

        let (step, rows, started) =
            (chunk.assembly().step, chunk.rows().len(), bench.cx.start_lap());
        let (loose_bytes, batch) =
            catch_panic(|| Ok(self.run(chunk, &job, bench))).unwrap_or_else(|fault| {
                (
                    0,
                    Some(Err(Error::Stopped(format!(
                        "a worker failed, which is a bug: {fault:?}"
                    )))),
                )
            });
        let time = started.elapsed();

        let mut state = lock(&self.state);
        if job.is_cancelled() {
            drop((state, batch));
            return (lock(&self.state), true);
        }
        state.meter.absorb(&mut bench.cx.meter);
        state.rows_made += rows as u64;
        state.scheduler.chunk_done(step, rows, time, loose_bytes);
        if let Some(batch) = batch {
            state.scheduler.batch_done(step, batch);
            // Only gathers from memory are sure to be quick.
            let wake = if self.dataset.pipeline.columnar {
                Scheduler::has_burst
            } else {
                Scheduler::is_ready
            };
            if state.waiting_users > 0 && wake(&state.scheduler) {
                drop(state);
                self.batch_ready.notify_all();
                state = lock(&self.state);
            }
        }
        (state, true)
    }

    /// The bytes that the chunk holds outside its batch, and the batch if this completed it.
    fn run(
        &self,
        mut chunk: Chunk,
        job: &Job,
        bench: &mut Workbench,
    ) -> (usize, Option<Result<Batch>>) {
        let outcome = bench.fill(&self.dataset, job, &mut chunk);
        let loose_bytes = outcome.loose_bytes();
        chunk.assembly().record(chunk.rows().start, outcome);
        // A cancelled batch has rows that nobody filled.
        let batch = chunk.release().filter(|_| !job.is_cancelled()).map(|assembly| {
            let batch = assembly.finish(&self.dataset);
            bench.cx.lap(COLLATE);
            batch
        });
        (loose_bytes, batch)
    }
}

/// Waits for a batch without borrowing its loader, which other threads can use meanwhile.
#[doc(hidden)]
pub struct Waiter(Arc<Shared>);

impl Waiter {
    /// Returns when the next batch is finished, the pass has changed, or `timeout` is over.
    pub fn wait(&self, timeout: Duration) {
        let (shared, started) = (&self.0, Instant::now());
        let mut state = lock(&shared.state);
        let pending = |state: &State| state.job.is_some() && !state.scheduler.is_ready();
        if shared.limits.workers == 0 {
            let (mut bench, mut worked) = (Workbench::default(), true);
            while worked && pending(&state) && started.elapsed() < timeout {
                (state, worked) = shared.work_once(state, &mut bench);
            }
        } else if pending(&state) {
            state.waiting_users += 1;
            let woken = shared.batch_ready.wait_timeout(state, timeout);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            state.waiting_users -= 1;
        }
        state.waited += started.elapsed();
    }
}
