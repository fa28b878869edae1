//! What a step is given beside its input: its random draws, spare memory and a stopwatch.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::seed::{Rng, combine};
use crate::{FilesRead, Spares};

/// The timer of reading from the source.
pub const READ: usize = 0;
/// The timer of copying values into batches.
pub const COLLATE: usize = 1;

/// Where a step stands in its pipeline.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// The timer that its time is charged to.
    pub timer: usize,
    /// How many random steps come before it.
    pub draw: u64,
}

/// Time by stage and counts by event.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    /// Time spent, by timer.
    pub spent: Vec<Duration>,
    /// Things that happened, by name.
    pub events: Vec<(&'static str, u64)>,
}

impl Meter {
    fn charge(&mut self, timer: usize, time: Duration) {
        if timer >= self.spent.len() {
            self.spent.resize(timer + 1, Duration::ZERO);
        }
        self.spent[timer] += time;
    }

    /// Counts `event` so many more `times`.
    pub fn count(&mut self, event: &'static str, times: u64) {
        match self.events.iter_mut().find(|(name, _)| *name == event) {
            Some((_, count)) => *count += times,
            None => self.events.push((event, times)),
        }
    }

    /// Moves everything that `other` has measured into this meter.
    pub fn absorb(&mut self, other: &mut Meter) {
        other.spent.drain(..).enumerate().for_each(|(timer, time)| self.charge(timer, time));
        other.events.drain(..).for_each(|(event, times)| self.count(event, times));
    }
}

/// One worker's state, lent to each step that it runs.
pub struct Context {
    /// The hash of the seed, the epoch, the sample's key and its occurrence.
    pub sample_seed: u64,
    /// Buffers left from earlier samples.
    pub spares: Spares,
    /// What has been measured since it was last collected.
    pub meter: Meter,
    /// The timer of the step that is running, for a watchdog to read, even in another process.
    pub stage: Arc<dyn Borrow<AtomicUsize> + Send + Sync>,
    /// It is there while a sample is being made for a cache.
    pub files_read: Option<FilesRead>,
    lap_start: Instant,
}

impl Default for Context {
    fn default() -> Self {
        let ((spares, meter), stage) = (Default::default(), Arc::new(AtomicUsize::new(READ)));
        Self { sample_seed: 0, spares, meter, stage, files_read: None, lap_start: Instant::now() }
    }
}

impl Context {
    /// The seed of the current sample for the step at `place`.
    #[inline]
    pub fn seed_at(&self, place: Place) -> u64 {
        combine(self.sample_seed, place.draw)
    }

    /// The generator of the current sample for the step at `place`.
    #[inline]
    pub fn rng(&self, place: Place) -> Rng {
        Rng::new(self.seed_at(place))
    }

    /// Starts timing afresh, and says when.
    pub fn start_lap(&mut self) -> Instant {
        self.lap_start = Instant::now();
        self.lap_start
    }

    /// When the last lap ended.
    pub fn last_lap(&self) -> Instant {
        self.lap_start
    }

    /// Says that the step with `timer` starts.
    #[inline]
    pub fn enter(&self, timer: usize) {
        (*self.stage).borrow().store(timer, Ordering::Relaxed);
    }

    /// Charges the time since the last lap to `timer`.
    pub fn lap(&mut self, timer: usize) {
        let start = self.lap_start;
        let time = self.start_lap() - start;
        self.meter.charge(timer, time);
    }

    /// Charges `part` of the running lap to `timer`.
    pub fn lap_of(&mut self, part: Duration, timer: usize) {
        self.lap_start += part;
        self.meter.charge(timer, part);
    }

    /// Charges the time since the last lap to the step that was entered last.
    pub fn lap_running_stage(&mut self) {
        self.lap((*self.stage).borrow().load(Ordering::Relaxed));
    }

    /// Counts an event for the loader's statistics.
    pub fn count(&mut self, event: &'static str) {
        self.meter.count(event, 1);
    }
}
