//! The thread that runs the watchdog and the tuner. It sleeps while the workers do.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use feedline_core::{lock, machine};
use feedline_sys::clock::{cpu_seconds, seconds_queued};

use super::tuner::{Period, Tuner, Tuning};
use super::{Shared, State};

/// Also how late a time-out may come.
const TICK: Duration = Duration::from_millis(20);

/// A tick that takes longer means that the whole process was stopped, which is no sample's fault.
const SUSPENSION: Duration = Duration::from_millis(500);

/// The running totals at a tick.
#[derive(Clone, Copy)]
struct Reading {
    time: Instant,
    made: u64,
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
        let mut last = self.start_watching(&lock(&self.state));
        loop {
            let state = lock(&self.state);
            let woken = self.supervisor_wanted.wait_timeout_while(state, TICK, |s| !s.stopped);
            let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
            let made = state.scheduler.counts().made;
            if !tuner.has_grown() && state.busy_workers() == 0 && made == last.made {
                state.supervisor_sleeps = true;
                let sleeps = |state: &mut State| state.supervisor_sleeps && !state.stopped;
                let woken = self.supervisor_wanted.wait_while(state, sleeps);
                state = woken.unwrap_or_else(PoisonError::into_inner);
                last = self.start_watching(&state);
            }
            if state.stopped {
                return;
            }
            let mut now = self.reading(&state);
            let before = (state.stuck.len(), state.reports.len());
            if now.time - last.time > SUSPENSION {
                state
                    .threads
                    .iter()
                    .for_each(|heartbeat| heartbeat.excuse(now.time - last.time, now.time));
            }
            self.watch(&mut state, now.time);
            let mut changed = before != (state.stuck.len(), state.reports.len());
            self.note_stall(&state, now.time);
            let mut period = self.period(&state, &last, &now);
            let is_low = state.scheduler.window().is_low();
            let first = state.threads.first();
            let thread = first.map(|first| first.thread.load(Ordering::Relaxed));
            drop(state);
            now.queued = thread
                .filter(|_| {
                    tuner.has_grown() || period.starved > 0.0 && self.settings.max_workers.is_some()
                })
                .and_then(|thread| Some((thread, seconds_queued(&format!("self/task/{thread}"))?)));
            if let Some(((old, earlier), (new, later))) = last.queued.zip(now.queued) {
                period.queued = if old == new { later - earlier } else { 0.0 };
            }
            let flight = self.read_ahead.as_ref().and_then(|_| self.dataset.storage().flight());
            period.backlog = period.seconds
                * f64::from(is_low && flight.is_some_and(|flight| flight.queued > 0));
            let Tuning { workers, requests } = tuner.observe(period, flight);
            if let Some(requests) = requests {
                self.dataset.storage().shards().iter().for_each(|shards| shards.allow(requests));
            }
            changed |= workers.is_some_and(|workers| lock(&self.state).resize(workers));
            last = now;
            if changed {
                // With a worker or more left, the loader goes on; with none, the next poll fails.
                let _ = self.spawn_workers();
                self.work_available.notify_all();
                self.batch_ready.notify_all();
            }
        }
    }

    /// The samples have only just begun, however long the process has been stopped since.
    fn start_watching(&self, state: &State) -> Reading {
        let now = self.reading(state);
        state
            .threads
            .iter()
            .for_each(|heartbeat| heartbeat.excuse(now.time - self.origin, now.time));
        now
    }

    fn note_stall(&self, state: &State, now: Instant) {
        if state.waiting_users > 0 {
            let counters = &mut self.recorder.open().counters;
            counters.stalls += 1.0;
            counters.stalls_for_memory +=
                f64::from(state.scheduler.is_short_of_memory(self.clock(now)));
        }
    }

    fn reading(&self, state: &State) -> Reading {
        let made = state.scheduler.counts().made;
        let busy = state.busy_seconds;
        let loads = self.read_ahead.as_ref().map_or(0, |_| self.dataset.storage().traffic().loads);
        Reading { time: Instant::now(), made, busy, cpu: cpu_seconds(), loads, queued: None }
    }

    fn period(&self, state: &State, last: &Reading, now: &Reading) -> Period {
        let seconds = (now.time - last.time).as_secs_f64();
        let clock = self.clock(now.time);
        let scheduler = &state.scheduler;
        let workers = state.threads.len();
        let starved = state.busy_workers() == workers && scheduler.is_short_of_workers(clock);
        let held_by_slow = starved && scheduler.running_slow(clock) >= workers;
        // If samples take turns at something, twice the workers make each take twice as long.
        let times = scheduler.spread().zip(self.settings.timeout);
        let near_timeout = times.is_some_and(|(spread, timeout)| 4.0 * spread.p90 > timeout);
        Period {
            seconds,
            // `renew` takes the counts away before it dismisses this supervisor.
            samples: now.made.saturating_sub(last.made) as f64,
            // Long samples are counted while they run, and short ones when they end.
            busy: (state.busy_workers() as f64 * seconds)
                .max((now.busy - last.busy).min(seconds * workers as f64)),
            starved: seconds * f64::from(starved),
            held_by_slow: seconds * f64::from(held_by_slow),
            cpu: now.cpu - last.cpu,
            no_trial: seconds * f64::from(near_timeout),
            loads: now.loads.saturating_sub(last.loads) as f64,
            ..Period::default()
        }
    }
}
