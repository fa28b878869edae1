//! The thread that runs the watchdog and the tuner. It sleeps while the workers do.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use feedline_core::machine;
use feedline_sys::clock::{cpu_seconds, seconds_queued};

use super::tuner::{Period, Tuner, Tuning};
use super::{MAX_TICK, Shared, State};

/// Also how late a timeout may come.
const TICK: Duration = Duration::from_millis(20);

/// The running totals at a tick.
#[derive(Clone, Copy)]
struct Reading {
    time: Instant,
    loaded: u64,
    busy: f64,
    cpu: f64,
    loads: u64,
    /// A worker's thread, and the seconds that it has waited for a core.
    queued: Option<(i32, f64)>,
}

impl Shared {
    pub(super) fn supervise(self: &Arc<Self>) {
        let cores = machine::workers(None).unwrap_or(1);
        let mut tuner = Tuner::new(cores, self.settings.limits.workers, self.settings.max_workers);
        let mut last = self.start_watching(&self.state());
        loop {
            let state = self.state();
            let woken = self.supervisor_wanted.wait_timeout_while(state, TICK, |s| !s.stopped);
            let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
            let loaded = state.scheduler.counts().loaded;
            if !tuner.has_grown() && state.threads.busy() == 0 && loaded == last.loaded {
                state.sleepers.supervisor = true;
                let sleeps = |state: &mut State| state.sleepers.supervisor && !state.stopped;
                let woken = self.supervisor_wanted.wait_while(state, sleeps);
                state = woken.unwrap_or_else(PoisonError::into_inner);
                last = self.start_watching(&state);
            }
            if state.stopped {
                return;
            }
            let mut now = self.reading(&state);
            let before = (state.watchdog.stuck.len(), state.reports.len());
            if now.time - last.time > MAX_TICK {
                state.threads.excuse(now.time - last.time, now.time);
            }
            self.watch(&mut state, now.time);
            let mut changed = before != (state.watchdog.stuck.len(), state.reports.len());
            self.note_stall(&state, now.time);
            let mut period = self.period(&state, &last, &now);
            let is_low = state.scheduler.window().is_low();
            let first = state.threads.running.first();
            let thread = first.map(|first| first.thread.load(Ordering::Relaxed));
            drop(state);
            let may_grow = period.starved > 0.0 && self.settings.max_workers.is_some();
            if let Some(thread) = thread.filter(|_| tuner.has_grown() || may_grow) {
                now.queued = Some(thread).zip(seconds_queued(&format!("self/task/{thread}")));
            }
            if let Some(((old, earlier), (new, later))) = last.queued.zip(now.queued) {
                period.queued = if old == new { later - earlier } else { 0.0 };
            }
            let flight = self.prefetch_limits().and_then(|_| self.dataset.storage().flight());
            period.backlog = period.seconds
                * f64::from(is_low && flight.is_some_and(|flight| flight.queued > 0));
            let Tuning { workers, requests } = tuner.observe(period, flight);
            if let Some(requests) = requests {
                for shards in self.dataset.storage().shards() {
                    shards.allow(requests);
                }
            }
            if let Some(workers) = workers {
                changed |= self.state().resize(workers);
            }
            last = now;
            if changed {
                // With a worker or more left, the loader continues; with none, the next poll fails.
                let _ = self.spawn_workers();
                self.work_available.notify_all();
                self.batch_ready.notify_all();
            }
        }
    }

    /// The samples have only just begun, however long the process has been stopped since.
    fn start_watching(&self, state: &State) -> Reading {
        let now = self.reading(state);
        state.threads.excuse(now.time - self.origin, now.time);
        now
    }

    fn note_stall(&self, state: &State, now: Instant) {
        if state.sleepers.users > 0 {
            let counters = &mut self.recorder.open().counters;
            counters.stalls += 1.0;
            counters.stalls_for_memory +=
                f64::from(state.scheduler.is_short_of_memory(self.clock(now)));
        }
    }

    fn reading(&self, state: &State) -> Reading {
        let loaded = state.scheduler.counts().loaded;
        let busy = state.threads.busy_seconds;
        let loads = self.prefetch_limits().map_or(0, |_| self.dataset.storage().traffic().loads);
        Reading { time: Instant::now(), loaded, busy, cpu: cpu_seconds(), loads, queued: None }
    }

    fn period(&self, state: &State, last: &Reading, now: &Reading) -> Period {
        let seconds = (now.time - last.time).as_secs_f64();
        let clock = self.clock(now.time);
        let scheduler = &state.scheduler;
        let workers = state.threads.running.len();
        let starved = state.threads.busy() == workers && scheduler.is_short_of_workers(clock);
        let blocked_by_slow = starved && scheduler.running_slow(clock) >= workers;
        // If samples take turns at something, twice the workers make each take twice as long.
        let times = scheduler.spread().zip(self.settings.timeout);
        let near_timeout = times.is_some_and(|(spread, timeout)| 4.0 * spread.p90 > timeout);
        Period {
            seconds,
            // `renew` takes the counts away before it dismisses this supervisor.
            samples: now.loaded.saturating_sub(last.loaded) as f64,
            // Long samples are counted while they run, and short ones when they end.
            busy: (state.threads.busy() as f64 * seconds)
                .max((now.busy - last.busy).min(seconds * workers as f64)),
            starved: seconds * f64::from(starved),
            blocked_by_slow: seconds * f64::from(blocked_by_slow),
            cpu: now.cpu - last.cpu,
            no_trial: seconds * f64::from(near_timeout),
            loads: now.loads.saturating_sub(last.loads) as f64,
            ..Period::default()
        }
    }
}
