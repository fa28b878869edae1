//! A worker thread's life: starting, taking work from the scheduler, and leaving.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use feedline_core::{Error, Result, catch_panic, lock};
use feedline_dataset::batch::{Outcome, Pool};
use feedline_scheduler::{Assignment, Attempt, Done, OnError, Task, Work};
use feedline_sys::recycle_through;

use super::context::WorkerContext;
use super::watchdog::Heartbeat;
use super::{News, ProcessPool, Shared, State};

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

impl Shared {
    /// Starts threads until there are as many workers as there should be.
    pub(super) fn spawn_workers(self: &Arc<Self>) -> Result<()> {
        loop {
            let mut state = lock(&self.state);
            if state.stopped || state.threads.len() >= state.workers() {
                return Ok(());
            }
            let shared = self.clone();
            let heartbeat = Arc::<Heartbeat>::default();
            let number = state.threads.len();
            state.threads.push(heartbeat.clone());
            drop(state);
            let name = format!("feedline-{number}");
            let own = heartbeat.clone();
            let work = move || {
                IS_THREAD_SAFE.set(shared.settings.is_thread_safe);
                let local = || WorkerContext::local(&shared.dataset, own.clone());
                match (shared.process_pool.clone(), shared.dataset.pipeline.first_callable()) {
                    (Some(process_pool), _) => {
                        shared.work(shared.remote_context(process_pool, number, own.clone()))
                    }
                    (None, Some(callable)) => callable.host_thread(&mut || shared.work(local())),
                    (None, None) => shared.work(local()),
                }
            };
            spawn(name, work).inspect_err(|_| {
                lock(&self.state).threads.retain(|other| !Arc::ptr_eq(other, &heartbeat));
            })?;
        }
    }

    /// A bench whose samples are made by the worker process `number`.
    fn remote_context(
        self: &Arc<Self>,
        process_pool: Arc<dyn ProcessPool>,
        number: usize,
        heartbeat: Arc<Heartbeat>,
    ) -> WorkerContext {
        let shared = self.clone();
        let tell = Box::new(move |news| {
            match (news, lock(&shared.state)) {
                (News::Report(report), mut state) => state.reports.push(report),
                (News::TimedOut, mut state) => state.timeouts += 1,
            }
            shared.batch_ready.notify_all();
        });
        let executor =
            process_pool.executor(number, &self.dataset, &self.settings, heartbeat.clone(), tell);
        WorkerContext::new(executor, heartbeat)
    }

    fn work(&self, mut worker: WorkerContext) {
        let heartbeat = &worker.heartbeat.clone();
        heartbeat.thread.store(feedline_sys::host::thread_number(), Ordering::Relaxed);
        let mut state = lock(&self.state);
        if self.process_pool.is_none() {
            recycle_through(Arc::<Pool>::downgrade(state.scheduler.window().pool()));
        }
        state.spawned += 1;
        (worker.track, worker.cx.times_laps) = (state.spawned, self.settings.measures);
        while !state.stopped {
            let Some(number) = state.threads.iter().position(|other| Arc::ptr_eq(other, heartbeat))
            else {
                // The watchdog gave this thread up, and another has its place.
                state.stuck.retain(|(other, _)| !Arc::ptr_eq(other, heartbeat));
                break;
            };
            if state.threads.len() > state.workers() {
                state.threads.remove(number);
                self.work_available.notify_one();
                break;
            }
            if !worker.executor.is_ready() {
                drop(state);
                // This thread may have been woken for work that it cannot take.
                self.work_available.notify_one();
                worker.executor.get_ready();
                state = lock(&self.state);
                continue;
            }
            let now = self.clock(worker.cx.start_lap());
            let claimed = state.scheduler.claim(now);
            self.channel.iter().for_each(|channel| channel.wake_if_assigned(&mut state));
            if let Some(mut work) = claimed {
                if let (_, Work::Load(task)) = &mut work
                    && task.job.on_error == OnError::Replace
                {
                    task.timed_out.extend(state.hopeless().cloned());
                }
                state = self.carry_out(state, work, &mut worker);
                continue;
            }
            // Opening a batch may have failed, which the user must hear of.
            if state.waiting_users > 0 && state.scheduler.is_ready() {
                self.batch_ready.notify_all();
            }
            state.idle_workers += 1;
            state = self.work_available.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.idle_workers -= 1;
        }
        // What is left on the bench may run user code when it is dropped.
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
        worker
            .cx
            .seek_indexes
            .get_or_insert_with(|| state.scheduler.window().pool().seek_indexes.clone());
        let read_ahead = self.read_ahead.as_ref().map(|read_ahead| {
            state.scheduler.unread_from = read_ahead.covered();
            (read_ahead, state.scheduler.first_unfinished())
        });
        worker.readahead.workers = if state.uses_readahead { state.workers().max(1) } else { 0 };
        // A worker process probes itself.
        let probes = self.clock(started) >= state.next_probe
            && self.settings.measures
            && self.process_pool.is_none();
        if probes {
            state.next_probe = self.clock(started) + PROBE_INTERVAL;
        }
        self.release_waking(state, self.clock(started));
        if probes {
            worker.cx.start_probe();
        }
        if let (Some((read_ahead, front)), Work::Load(task)) = (read_ahead, &work.1) {
            read_ahead.advance(&self.dataset, &task.job, task.stream_step, front);
        }
        let mut failure = None;
        let mut planned = 0;
        if let (Some(channel), Work::Load(Task { job, step, rows, assigned, .. })) =
            (&self.channel, &mut work.1)
            && let Assignment::Here { coming, failure: elsewhere } = assigned
        {
            channel.read_ahead(coming);
            (failure, planned) = (elsewhere.take(), job.row(*step, rows.start).index);
        }
        let mut ask = || {
            let mut state = lock(&self.state);
            let chunk = state.scheduler.batch_slot(attempt);
            self.release_waking(state, self.clock(Instant::now()));
            chunk
        };
        worker.observations.clear();
        worker.made = (0, 0);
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
            let (rows, index) = worker.made;
            let observations = &worker.observations;
            let task = feedline_telemetry::Task {
                track: worker.track,
                started,
                ended,
                rows,
                index,
                observations,
            };
            self.record(&task, &mut worker.cx.meter);
        }

        let mut state = lock(&self.state);
        state.busy_seconds += (ended - started).as_secs_f64();
        // Only a sample that was made is observed.
        if let Some((actor, error)) =
            failure.filter(|_| worker.observations.iter().any(|seen| seen.index == planned))
        {
            state.disprove(actor, &error, now);
        }
        if let Some(unwanted) = state.scheduler.finish(attempt, done, &worker.observations, now) {
            drop((state, unwanted));
            return lock(&self.state);
        }
        if state.waiting_users > 0 && state.scheduler.is_worth_waking_user(now) {
            drop(state);
            self.batch_ready.notify_all();
            state = lock(&self.state);
        }
        state
    }

    /// Each worker wakes the next, so that none wakes for nothing.
    fn release_waking(&self, mut state: MutexGuard<'_, State>, now: f64) {
        let worker = state.idle_workers > 0 && state.scheduler.has_work(now);
        let supervisor = std::mem::take(&mut state.supervisor_sleeps);
        drop(state);
        if worker {
            self.work_available.notify_one();
        }
        if supervisor {
            self.supervisor_wanted.notify_one();
        }
    }
}
