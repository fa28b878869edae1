//! A worker thread's life: starting, taking work from the scheduler, and leaving.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use feedline_core::{Error, Result, recycle_through};

use super::watchdog::Beacon;
use super::workbench::Workbench;
use super::{Placement, Shared, State};
use crate::batch::{Outcome, Pool};
use crate::measure;
use crate::pipeline::catch_panic;
use crate::process::{Fleet, News, Proxy, Remote};
use crate::scheduler::{Attempt, Dealt, Done, Task, Work};
use crate::{OnError, lock, machine};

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
    pub(super) fn hire(self: &Arc<Self>) -> Result<()> {
        loop {
            let mut state = lock(&self.state);
            if state.stopped || state.crew.len() >= state.workers() {
                return Ok(());
            }
            let (shared, beacon) = (self.clone(), Arc::<Beacon>::default());
            let number = state.crew.len();
            state.crew.push(beacon.clone());
            drop(state);
            let (name, own) = (format!("feedline-{number}"), beacon.clone());
            let work = move || {
                IS_THREAD_SAFE.set(shared.settings.is_thread_safe);
                let local = || Workbench::local(&shared.dataset, own.clone());
                match (shared.fleet.clone(), shared.dataset.pipeline.first_callable()) {
                    (Some(fleet), _) => {
                        shared.work(shared.remote_bench(fleet, number, own.clone()))
                    }
                    (None, Some(callable)) => callable.host_thread(&mut || shared.work(local())),
                    (None, None) => shared.work(local()),
                }
            };
            spawn(name, work).inspect_err(|_| {
                lock(&self.state).crew.retain(|other| !Arc::ptr_eq(other, &beacon));
            })?;
        }
    }

    /// A bench whose samples are made by the worker process `number`.
    fn remote_bench(
        self: &Arc<Self>,
        fleet: Arc<Fleet>,
        number: usize,
        beacon: Arc<Beacon>,
    ) -> Workbench {
        let shared = self.clone();
        let proxy = Proxy::new(fleet, number, self.settings.timeout, move |news| {
            match (news, lock(&shared.state)) {
                (News::Report(report), mut state) => state.reports.push(report),
                (News::TimedOut, mut state) => state.timeouts += 1,
            }
            shared.batch_ready.notify_all();
        });
        let collates = self.settings.placement == Placement::CollatingProcess;
        let remote = Remote::new(proxy, self.dataset.clone(), beacon.clone(), collates);
        Workbench::new(Box::new(remote), beacon)
    }

    fn work(&self, mut bench: Workbench) {
        let beacon = &bench.beacon.clone();
        beacon.thread.store(machine::thread_number(), Ordering::Relaxed);
        let mut state = lock(&self.state);
        if self.fleet.is_none() {
            recycle_through(Arc::<Pool>::downgrade(state.scheduler.window().pool()));
        }
        state.hired += 1;
        (bench.lane, bench.cx.times_laps) = (state.hired, self.settings.measures);
        while !state.stopped {
            let Some(number) = state.crew.iter().position(|other| Arc::ptr_eq(other, beacon))
            else {
                // The watchdog gave this thread up, and another has its place.
                state.stuck.retain(|(other, _)| !Arc::ptr_eq(other, beacon));
                break;
            };
            if state.crew.len() > state.workers() {
                state.crew.remove(number);
                self.work_available.notify_one();
                break;
            }
            if !bench.executor.is_ready() {
                drop(state);
                // This thread may have been woken for work that it cannot take.
                self.work_available.notify_one();
                bench.executor.get_ready();
                state = lock(&self.state);
                continue;
            }
            let now = self.clock(bench.cx.start_lap());
            let claimed = state.scheduler.claim(now);
            self.post.iter().for_each(|post| post.wake_if_dealt(&mut state));
            if let Some(mut work) = claimed {
                if let (_, Work::Make(task)) = &mut work
                    && task.job.on_error == OnError::Replace
                {
                    task.timed_out.extend(state.hopeless().cloned());
                }
                state = self.carry_out(state, work, &mut bench);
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
        bench: &mut Workbench,
    ) -> MutexGuard<'a, State> {
        let (attempt, started) = (work.0, bench.cx.last_lap());
        bench.cx.shortcuts.get_or_insert_with(|| state.scheduler.window().pool().shortcuts.clone());
        let read_ahead = self.read_ahead.as_ref().map(|read_ahead| {
            state.scheduler.unread_from = read_ahead.covered();
            (read_ahead, state.scheduler.first_unfinished())
        });
        bench.hints.workers = if state.gives_hints { state.workers().max(1) } else { 0 };
        // A worker process probes itself.
        let probes = self.clock(started) >= state.next_probe
            && self.settings.measures
            && self.fleet.is_none();
        if probes {
            state.next_probe = self.clock(started) + PROBE_INTERVAL;
        }
        self.release_waking(state, self.clock(started));
        if probes {
            bench.cx.start_probe();
        }
        if let (Some((read_ahead, front)), Work::Make(task)) = (read_ahead, &work.1) {
            read_ahead.advance(&self.dataset, &task.job, task.stream_step, front);
        }
        let (mut failure, mut planned) = (None, 0);
        if let (Some(post), Work::Make(Task { job, step, rows, dealt, .. })) =
            (&self.post, &mut work.1)
            && let Dealt::Here { coming, failure: elsewhere } = dealt
        {
            post.read_ahead(coming);
            (failure, planned) = (elsewhere.take(), job.row(*step, rows.start).index);
        }
        let mut ask = || {
            let mut state = lock(&self.state);
            let chunk = state.scheduler.seat(attempt);
            self.release_waking(state, self.clock(Instant::now()));
            chunk
        };
        bench.observations.clear();
        bench.made = (0, 0);
        let done = catch_panic(|| Ok(bench.run(&self.dataset, work, &mut ask, &self.journal)));
        let done = done.unwrap_or_else(|fault| {
            bench.beacon.rest();
            let error = Error::Stopped(format!("a worker failed, which is a bug: {fault:?}"));
            Done::Loose(Outcome { error: Some(error), ..Outcome::default() })
        });
        let ended = bench.cx.end_of_work();
        let now = self.clock(ended);
        if self.settings.measures {
            bench.cx.end_probe();
            let ((rows, index), observations) = (bench.made, &bench.observations);
            let task =
                measure::Task { lane: bench.lane, started, ended, rows, index, observations };
            self.journal.open().add_task(&self.dataset, &task, &mut bench.cx.meter);
        }

        let mut state = lock(&self.state);
        state.busy_seconds += (ended - started).as_secs_f64();
        // Only a sample that was made is observed.
        if let Some((actor, error)) =
            failure.filter(|_| bench.observations.iter().any(|seen| seen.index == planned))
        {
            state.disprove(actor, &error, now);
        }
        if let Some(unwanted) = state.scheduler.finish(attempt, done, &bench.observations, now) {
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
