//! Each stage's time, split into CPU time and waiting time.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use feedline_sys::clock::{seconds_queued, thread_cpu_seconds};
use serde::{Deserialize, Serialize};

/// What a worker has measured.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    /// Time spent, by timer.
    pub spent: Vec<Duration>,
    /// The count of each event, by name.
    pub events: Vec<(&'static str, u64)>,
    /// How much of the time was CPU time.
    pub usage: Usage,
}

/// The measurements that separate CPU time from waiting time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// By timer, the laps that were probed.
    pub probed: Vec<Probed>,
    /// The CPU seconds of probed threads, including the time between probes.
    pub computed: f64,
    /// The seconds that those threads waited for a core.
    pub queued: f64,
    /// The CPU seconds of worker processes.
    pub cpu_elsewhere: f64,
    /// The seconds that user code spent in native kernels, in place of Pillow's and torchvision's.
    pub accelerated: f64,
    /// The size of the images if they were decoded whole, as a cache stores them.
    pub decoded_bytes: u64,
}

/// The seconds of some laps. For the rest of `wall`, the thread was blocked.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Probed {
    /// Wall-clock time.
    pub wall: f64,
    /// CPU time.
    pub cpu: f64,
    /// Time in which the thread was ready to run, but had no core.
    pub queued: f64,
}

impl Probed {
    /// Combines each field with that of `other`.
    pub fn merged(self, other: Self, how: fn(f64, f64) -> f64) -> Self {
        Self {
            wall: how(self.wall, other.wall),
            cpu: how(self.cpu, other.cpu),
            queued: how(self.queued, other.queued),
        }
    }
}

/// The name of an event that comes from outside. Each is leaked once, and there are only a handful.
pub fn interned(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = feedline_sys::lock(&NAMES);
    let name = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
    names.insert(name);
    name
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

    /// Adds `times` to the count of `event`.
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
        let own = &mut self.usage;
        let other = &mut other.usage;
        other.probed.drain(..).enumerate().for_each(|(timer, laps)| own.add(timer, laps));
        own.computed += std::mem::take(&mut other.computed);
        own.queued += std::mem::take(&mut other.queued);
        own.cpu_elsewhere += std::mem::take(&mut other.cpu_elsewhere);
        own.accelerated += std::mem::take(&mut other.accelerated);
        own.decoded_bytes += std::mem::take(&mut other.decoded_bytes);
    }
}

impl Usage {
    fn add(&mut self, timer: usize, laps: Probed) {
        let sum = slot(&mut self.probed, timer);
        *sum = sum.merged(laps, |a, b| a + b);
    }
}

/// Measures the CPU time of a few laps. The system calls are too slow to do that for all.
pub(crate) struct Probe {
    cpu: f64,
    queued: f64,
    laps: Vec<(usize, Probed)>,
}

impl Probe {
    const MAX_LAPS: usize = 32;

    pub fn start() -> Self {
        let laps = Vec::with_capacity(Self::MAX_LAPS);
        let queued = seconds_queued("thread-self");
        Self { laps, queued: queued.unwrap_or(0.0), cpu: thread_cpu_seconds() }
    }

    /// Records a lap, and returns whether there is space for another.
    pub fn lap(&mut self, timer: usize, time: Duration) -> bool {
        let wall = time.as_secs_f64();
        let cpu = (thread_cpu_seconds() - self.cpu).min(wall);
        self.cpu += cpu;
        self.laps.push((timer, Probed { wall, cpu, queued: 0.0 }));
        self.laps.len() < Self::MAX_LAPS
    }

    /// The wait for a core is only known for all laps together. It is charged to those that used
    /// the CPU.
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
