//! A worker thread's life: starting, taking work from the scheduler, and leaving.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use feedline_core::{Error, Result, catch_panic};
use feedline_dataset::batch::{Outcome, Pool};
use feedline_scheduler::{Assignment, Attempt, Done, OnError, Task, Work};
use feedline_sys::recycle_through;

use super::context::WorkerContext;
use super::watchdog::Heartbeat;
use super::{PoolEvent, Shared, State};

/// As much as a main thread has, since user code runs here.
const STACK_BYTES: usize = 8 << 20;
/// A probe costs about a five-hundredth of these seconds.
const PROBE_INTERVAL: f64 = 0.01;

thread_local! {
    static IS_THREAD_SAFE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread works for a loader whose callables may run on several threads at once.
pub fn callables_are_thread_safe() -> bool {
    IS_THREAD_SAFE.get()
}

pub fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(work);
    started.map(drop).map_err(|error| {
        Error::Resources(format!("could not start a worker thread ({error}); lower workers"))
    })
}

#[derive(Default)]
pub struct Threads {
    pub running: Vec<Arc<Heartbeat>>,
    pub idle: usize,
    pub peak: usize,
    pub busy_seconds: f64,
    /// How many have ever started, which numbers their tracks in traces.
    pub(super) spawned: u32,
}

impl Threads {
    pub fn busy(&self) -> usize {
        self.running.len().saturating_sub(self.idle)
    }

    /// Does not count `pause` against the running samples.
    pub fn excuse(&self, pause: Duration, now: Instant) {
        for thread in &self.running {
            thread.excuse(pause, now);
        }
    }

    fn position(&self, thread: &Arc<Heartbeat>) -> Option<usize> {
        self.running.iter().position(|other| Arc::ptr_eq(other, thread))
    }
}

impl Shared {
    /// Starts threads until there are as many workers as there should be.
    pub(super) fn spawn_workers(self: &Arc<Self>) -> Result<()> {
        loop {
            let mut state = self.state();
            if state.stopped || state.threads.running.len() >= state.workers() {
                return Ok(());
            }
            let shared = self.clone();
            let heartbeat = Arc::<Heartbeat>::default();
            let number = state.threads.running.len();
            state.threads.running.push(heartbeat.clone());
            drop(state);
            let name = format!("feedline-{number}");
            let own = heartbeat.clone();
            let work = move || {
                IS_THREAD_SAFE.set(shared.settings.is_thread_safe);
                let local = || WorkerContext::local(&shared.dataset, own.clone());
                match (shared.process_pool.clone(), shared.dataset.pipeline.first_callable()) {
                    (Some(pool), _) => {
                        let executor = pool.executor(number, shared.clone(), own.clone());
                        shared.work(WorkerContext::new(executor, own));
                    }
                    (None, Some(callable)) => callable.host_thread(&mut || shared.work(local())),
                    (None, None) => shared.work(local()),
                }
            };
            spawn(name, work).inspect_err(|_| {
                self.state().threads.running.retain(|other| !Arc::ptr_eq(other, &heartbeat));
            })?;
        }
    }

    /// Passes an event of the worker processes on to the user.
    pub fn notify(&self, event: PoolEvent) {
        match event {
            PoolEvent::Report(report) => self.state().reports.push(report),
            PoolEvent::TimedOut => self.state().watchdog.timeouts += 1,
        }
        self.batch_ready.notify_all();
    }

    fn work(&self, mut worker: WorkerContext) {
        let heartbeat = &worker.heartbeat.clone();
        heartbeat.thread.store(feedline_sys::host::thread_number(), Ordering::Relaxed);
        let mut state = self.state();
        if self.process_pool.is_none() {
            recycle_through(Arc::<Pool>::downgrade(state.scheduler.window().pool()));
        }
        state.threads.spawned += 1;
        worker.track = state.threads.spawned;
        worker.cx.times_laps = self.settings.measures;
        while !state.stopped {
            let Some(number) = state.threads.position(heartbeat) else {
                // The watchdog abandoned this thread, and another has its place.
                state.watchdog.stuck.retain(|(other, _)| !Arc::ptr_eq(other, heartbeat));
                break;
            };
            if state.threads.running.len() > state.workers() {
                state.threads.running.remove(number);
                self.work_available.notify_one();
                break;
            }
            if !worker.executor.is_ready() {
                drop(state);
                // This thread may have been woken for work that it cannot take.
                self.work_available.notify_one();
                worker.executor.get_ready();
                state = self.state();
                continue;
            }
            let now = self.clock(worker.cx.start_lap());
            let claimed = state.scheduler.claim(now);
            if let Some(channel) = &self.channel {
                channel.wake_if_assigned(&mut state);
            }
            if let Some(mut work) = claimed {
                if let (_, Work::Load(task)) = &mut work
                    && task.job.on_error == OnError::Replace
                {
                    task.timed_out.extend(state.watchdog.hopeless().cloned());
                }
                state = self.carry_out(state, work, &mut worker);
                continue;
            }
            // Opening a batch may have failed, which the user must hear of.
            if state.sleepers.users > 0 && state.scheduler.is_ready() {
                self.batch_ready.notify_all();
            }
            state.threads.idle += 1;
            state = self.work_available.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.threads.idle -= 1;
        }
        // Dropping the worker context may run user code.
        drop(state);
    }

    /// Does `work` with the lock released, and reports it.
    pub(super) fn carry_out<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        mut work: (Attempt, Work),
        worker: &mut WorkerContext,
    ) -> MutexGuard<'a, State> {
        let attempt = work.0;
        let started = worker.cx.last_lap();
        let pool = state.scheduler.window().pool();
        worker.cx.seek_indexes.get_or_insert_with(|| pool.seek_indexes.clone());
        let prefetch =
            self.prefetch_limits().map(|limits| (limits, state.scheduler.first_unfinished()));
        if prefetch.is_some() {
            state.scheduler.unread_from = self.prefetcher.covered();
        }
        worker.readahead.workers = if state.uses_readahead { state.workers().max(1) } else { 0 };
        // A worker process probes itself.
        let probes = self.settings.measures
            && self.process_pool.is_none()
            && state.probes.is_due(self.clock(started), PROBE_INTERVAL);
        self.release_waking(state, self.clock(started));
        if probes {
            worker.cx.start_probe();
        }
        let mut failure = None;
        if let Work::Load(Task { job, step, stream_step, rows, assigned, .. }) = &mut work.1 {
            if let Some((limits, front)) = prefetch {
                self.prefetcher.advance(&self.dataset, limits, job, *stream_step, front);
            }
            if let Assignment::Here { coming, failure: remote } = assigned
                && let Some(channel) = &self.channel
            {
                channel.prefetch(&self.prefetcher, &self.dataset, coming);
                failure = remote.take().map(|failure| (job.row(*step, rows.start).index, failure));
            }
        }
        let mut ask = || {
            let mut state = self.state();
            let chunk = state.scheduler.batch_slot(attempt);
            self.release_waking(state, self.clock(Instant::now()));
            chunk
        };
        worker.observations.clear();
        worker.loaded = (0, 0);
        let done = catch_panic(|| Ok(worker.run(&self.dataset, work, &mut ask, &self.recorder)));
        let done = done.unwrap_or_else(|fault| {
            worker.heartbeat.rest();
            let error = Error::Stopped(format!("a worker failed, which is a bug: {fault:?}"));
            Done::Loose(Outcome { error: Some(error), ..Outcome::default() })
        });
        let ended = worker.cx.end_of_work();
        let now = self.clock(ended);
        if self.settings.measures {
            worker.cx.end_probe();
            let (rows, index) = worker.loaded;
            let observations = &worker.observations;
            let track = worker.track;
            let task =
                feedline_telemetry::Task { track, started, ended, rows, index, observations };
            self.record(&task, &mut worker.cx.meter);
        }

        let mut state = self.state();
        state.threads.busy_seconds += (ended - started).as_secs_f64();
        // Only a sample that was loaded is observed.
        if let Some((index, (id, error))) = failure
            && worker.observations.iter().any(|seen| seen.index == index)
            && let Some((pool, dispatcher)) = state.remote_workers()
        {
            pool.disprove(dispatcher, id, &error, now);
        }
        if let Some(unwanted) = state.scheduler.finish(attempt, done, &worker.observations, now) {
            drop(state);
            drop(unwanted);
            return self.state();
        }
        if state.sleepers.users > 0 && state.scheduler.is_worth_waking_user(now) {
            drop(state);
            self.batch_ready.notify_all();
            state = self.state();
        }
        state
    }

    /// Each worker wakes the next, so that none wakes for nothing.
    fn release_waking(&self, mut state: MutexGuard<'_, State>, now: f64) {
        let worker = state.threads.idle > 0 && state.scheduler.has_work(now);
        let supervisor = std::mem::take(&mut state.sleepers.supervisor);
        drop(state);
        if worker {
            self.work_available.notify_one();
        }
        if supervisor {
            self.supervisor_wanted.notify_one();
        }
    }
}
