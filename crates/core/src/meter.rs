//! Time by stage, and how much of it was computing.

use std::cell::Cell;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What some steps have measured.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    /// Time spent, by timer.
    pub spent: Vec<Duration>,
    /// Things that happened, by name.
    pub events: Vec<(&'static str, u64)>,
    /// What the time went to.
    pub usage: Usage,
}

/// What tells computing from waiting.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// By timer, the laps that were probed.
    pub probed: Vec<Probed>,
    /// The CPU seconds of probed threads, between their probes too.
    pub computed: f64,
    /// The same of their waits for a core.
    pub queued: f64,
    /// The CPU seconds of worker processes.
    pub cpu_elsewhere: f64,
    /// What the decoded images would take whole, as a cache keeps them.
    pub decoded_bytes: u64,
}

/// The seconds of some laps. In the rest of `wall` they were blocked.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Probed {
    /// All of them.
    pub wall: f64,
    /// Those on a core.
    pub cpu: f64,
    /// Those in which the thread was ready to run, and had no core.
    pub queued: f64,
}

impl Probed {
    /// Each figure combined with that of `other`.
    pub fn merged(self, other: Self, how: fn(f64, f64) -> f64) -> Self {
        Self {
            wall: how(self.wall, other.wall),
            cpu: how(self.cpu, other.cpu),
            queued: how(self.queued, other.queued),
        }
    }
}

fn slot<T: Clone + Default>(by_timer: &mut Vec<T>, timer: usize) -> &mut T {
    if timer >= by_timer.len() {
        by_timer.resize(timer + 1, T::default());
    }
    &mut by_timer[timer]
}

impl Meter {
    pub(crate) fn charge(&mut self, timer: usize, time: Duration) {
        *slot(&mut self.spent, timer) += time;
    }

    /// Counts `event` so many more `times`.
    pub fn count(&mut self, event: &'static str, times: u64) {
        match self.events.iter_mut().find(|(name, _)| *name == event) {
            Some((_, count)) => *count += times,
            None => self.events.push((event, times)),
        }
    }

    /// Moves the events that `other` has counted into this meter.
    pub fn absorb_events(&mut self, other: &mut Meter) {
        other.events.drain(..).for_each(|(event, times)| self.count(event, times));
    }

    /// Moves everything that `other` has measured into this meter.
    pub fn absorb(&mut self, other: &mut Meter) {
        other.spent.drain(..).enumerate().for_each(|(timer, time)| self.charge(timer, time));
        self.absorb_events(other);
        let (own, other) = (&mut self.usage, &mut other.usage);
        other.probed.drain(..).enumerate().for_each(|(timer, laps)| own.add(timer, laps));
        own.computed += std::mem::take(&mut other.computed);
        own.queued += std::mem::take(&mut other.queued);
        own.cpu_elsewhere += std::mem::take(&mut other.cpu_elsewhere);
        own.decoded_bytes += std::mem::take(&mut other.decoded_bytes);
    }
}

impl Usage {
    fn add(&mut self, timer: usize, laps: Probed) {
        let sum = slot(&mut self.probed, timer);
        *sum = sum.merged(laps, |a, b| a + b);
    }
}

/// Asks the system what a few laps were spent on. That is too costly to do for all.
pub(crate) struct Probe {
    cpu: f64,
    queued: f64,
    laps: Vec<(usize, Probed)>,
}

impl Probe {
    const MOST_LAPS: usize = 32;

    pub fn start() -> Self {
        let (laps, queued) = (Vec::with_capacity(Self::MOST_LAPS), seconds_queued("thread-self"));
        Self { laps, queued: queued.unwrap_or(0.0), cpu: thread_cpu_seconds() }
    }

    /// Says whether it has room for another.
    pub fn lap(&mut self, timer: usize, time: Duration) -> bool {
        let wall = time.as_secs_f64();
        let cpu = (thread_cpu_seconds() - self.cpu).min(wall);
        self.cpu += cpu;
        self.laps.push((timer, Probed { wall, cpu, queued: 0.0 }));
        self.laps.len() < Self::MOST_LAPS
    }

    /// The wait for a core is known only for all laps together. It goes to those that computed.
    pub fn finish(self, usage: &mut Usage) {
        thread_local!(static LAST_PROBE: Cell<Option<(f64, f64)>> = const { Cell::new(None) });
        let now = seconds_queued("thread-self").unwrap_or(self.queued);
        let probed: f64 = self.laps.iter().map(|(_, laps)| laps.cpu).sum();
        let (earlier_cpu, earlier) =
            LAST_PROBE.replace(Some((self.cpu, now))).unwrap_or((self.cpu - probed, self.queued));
        usage.computed += (self.cpu - earlier_cpu).max(0.0);
        usage.queued += (now - earlier).max(0.0);
        let queued = now - self.queued;
        let weight = |laps: &Probed| (laps.wall - laps.cpu).min(16.0 * laps.cpu);
        let total: f64 = self.laps.iter().map(|(_, laps)| weight(laps)).sum();
        for (timer, laps) in self.laps {
            let share = queued * weight(&laps) / total.max(f64::MIN_POSITIVE);
            usage.add(timer, Probed { queued: share.min(laps.wall - laps.cpu), ..laps });
        }
    }
}

fn clock(which: libc::clockid_t) -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`.
    unsafe { libc::clock_gettime(which, &raw mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The CPU seconds that this process has used.
pub fn cpu_seconds() -> f64 {
    clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// The CPU seconds that this thread has used.
pub fn thread_cpu_seconds() -> f64 {
    clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// The seconds that the thread at `/proc/{thread}` has been ready to run and had no core.
pub fn seconds_queued(thread: &str) -> Option<f64> {
    let counts = std::fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?;
    Some(counts.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1e9)
}
