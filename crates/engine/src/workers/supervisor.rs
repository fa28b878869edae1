//! The thread that runs the watchdog and sizes the pool. It sleeps while the workers do.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::sizing::{Period, Sizing};
use super::{Shared, State};
use crate::{lock, machine};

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
    /// A worker's thread, and the seconds that it has waited for a core.
    queued: Option<(i32, f64)>,
}

impl Shared {
    pub(super) fn supervise(self: &Arc<Self>) {
        let limits = self.settings.limits;
        let mut sizing = self.settings.most_workers.map(|most| Sizing::new(limits.workers, most));
        let mut last = self.start_watching(&lock(&self.state));
        loop {
            let state = lock(&self.state);
            let woken = self.supervisor_wanted.wait_timeout_while(state, TICK, |s| !s.stopped);
            let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
            let has_grown = sizing.as_ref().is_some_and(Sizing::has_grown);
            let made = state.scheduler.counts().made;
            if !has_grown && state.busy_workers() == 0 && made == last.made {
                state.supervisor_sleeps = true;
                let sleeps = |state: &mut State| state.supervisor_sleeps && !state.stopped;
                let woken = self.supervisor_wanted.wait_while(state, sleeps);
                state = woken.unwrap_or_else(PoisonError::into_inner);
                last = self.start_watching(&state);
            }
            if state.stopped {
                return;
            }
            let (mut now, before) = (self.read(&state), (state.timeouts, state.reports.len()));
            if now.time - last.time > SUSPENSION {
                state.crew.iter().for_each(|beacon| beacon.excuse(now.time - last.time, now.time));
            }
            self.watch(&mut state, now.time);
            let mut changed = before != (state.timeouts, state.reports.len());
            if let Some(sizing) = &mut sizing {
                let mut period = self.period(&state, &last, &now);
                let thread = state.crew.first().map(|first| first.thread.load(Ordering::Relaxed));
                drop(state);
                now.queued = thread
                    .filter(|_| period.starved > 0.0)
                    .and_then(|thread| Some((thread, machine::seconds_queued(thread)?)));
                if let Some(((old, earlier), (new, later))) = last.queued.zip(now.queued) {
                    period.queued = if old == new { later - earlier } else { 0.0 };
                }
                state = lock(&self.state);
                changed |= state.resize(sizing.observe(period));
            }
            last = now;
            drop(state);
            if changed {
                // With a worker or more left, the loader goes on; with none, the next poll fails.
                let _ = self.hire();
                self.work_available.notify_all();
                self.batch_ready.notify_all();
            }
        }
    }

    /// The samples have only just begun, however long the process has been stopped since.
    fn start_watching(&self, state: &State) -> Reading {
        let now = self.read(state);
        state.crew.iter().for_each(|beacon| beacon.excuse(now.time - self.origin, now.time));
        now
    }

    fn read(&self, state: &State) -> Reading {
        let (made, busy) = (state.scheduler.counts().made, state.busy_seconds);
        Reading { time: Instant::now(), made, busy, cpu: machine::cpu_seconds(), queued: None }
    }

    fn period(&self, state: &State, last: &Reading, now: &Reading) -> Period {
        let (seconds, clock) = ((now.time - last.time).as_secs_f64(), self.clock(now.time));
        let (scheduler, workers) = (&state.scheduler, state.crew.len());
        let starved = state.busy_workers() == workers && scheduler.is_short_of_workers(clock);
        let held_by_slow = starved && scheduler.running_slow(clock) >= workers;
        // If samples take turns at something, twice the workers make each take twice as long.
        let times = scheduler.spread().zip(self.settings.timeout);
        let near_timeout = times.is_some_and(|(spread, timeout)| 4.0 * spread.p90 > timeout);
        Period {
            seconds,
            samples: (now.made - last.made) as f64,
            // Long samples are counted while they run, and short ones when they end.
            busy: (state.busy_workers() as f64 * seconds)
                .max((now.busy - last.busy).min(seconds * workers as f64)),
            starved: seconds * f64::from(starved),
            held_by_slow: seconds * f64::from(held_by_slow),
            cpu: now.cpu - last.cpu,
            queued: 0.0,
            near_timeout: seconds * f64::from(near_timeout),
        }
    }
}
