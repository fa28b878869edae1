//! What a step is given beside its input: its random draws, spare memory and a stopwatch.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::meter::Probe;
use crate::seed::{Rng, combine};
use crate::{FilesRead, Meter, ShortcutStore, Shortcuts, Spares};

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

/// One worker's state, lent to each step that it runs.
pub struct Context {
    /// The hash of the seed, the epoch, the sample's key and its occurrence.
    pub sample_seed: u64,
    /// Buffers left from earlier samples.
    pub spares: Spares,
    /// Where decoders keep what makes a file quicker the next time, if there is such a place.
    pub shortcuts: Option<Arc<Shortcuts>>,
    /// The same in the folder of the sample's cache, where other processes and runs find it.
    pub filed_shortcuts: Option<Arc<dyn ShortcutStore>>,
    /// What has been measured since it was last collected.
    pub meter: Meter,
    /// The timer of the step that is running, for a watchdog to read, even in another process.
    pub stage: Arc<dyn Borrow<AtomicUsize> + Send + Sync>,
    /// It is there while a sample is being made for a cache.
    pub files_read: Option<FilesRead>,
    /// The folder of the table that has the sample's row. It is set for steps that read files.
    pub table_folder: Option<String>,
    /// Whether what is now decoded whole for a cache may later be decoded again, in part.
    pub may_crop_later: bool,
    /// Whether laps are timed. False is only for measuring what that costs.
    pub times_laps: bool,
    lap_start: Instant,
    probe: Option<Probe>,
}

impl Default for Context {
    fn default() -> Self {
        let ((spares, meter), stage) = (Default::default(), Arc::new(AtomicUsize::new(READ)));
        Self {
            sample_seed: 0,
            spares,
            meter,
            stage,
            shortcuts: None,
            filed_shortcuts: None,
            files_read: None,
            table_folder: None,
            may_crop_later: false,
            times_laps: true,
            lap_start: Instant::now(),
            probe: None,
        }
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

    /// Whether there is any place for shortcuts.
    pub fn keeps_shortcuts(&self) -> bool {
        self.shortcuts.is_some() || self.filed_shortcuts.is_some()
    }

    /// The shortcuts of the file with `hash`, from the nearest place that has them.
    pub fn shortcuts_of(&self, hash: u128) -> Option<Arc<[u8]>> {
        self.shortcuts.as_ref().and_then(|near| near.get(hash)).or_else(|| {
            let filed = self.filed_shortcuts.as_ref()?.get(hash)?;
            self.shortcuts.iter().for_each(|near| near.offer(hash, &filed));
            Some(filed)
        })
    }

    /// Keeps them wherever there is room.
    pub fn keep_shortcuts(&self, hash: u128, bytes: &[u8]) {
        self.shortcuts.iter().for_each(|near| near.offer(hash, bytes));
        self.filed_shortcuts.iter().for_each(|filed| filed.offer(hash, bytes));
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
        if self.times_laps {
            let start = self.lap_start;
            let time = self.start_lap() - start;
            self.charge(timer, time);
        }
    }

    /// Charges `part` of the running lap to `timer`.
    pub fn lap_of(&mut self, part: Duration, timer: usize) {
        self.lap_start += part;
        self.charge(timer, part);
    }

    fn charge(&mut self, timer: usize, time: Duration) {
        self.meter.charge(timer, time);
        if self.probe.as_mut().is_some_and(|probe| !probe.lap(timer, time)) {
            self.end_probe();
        }
    }

    /// When the work so far ended.
    pub fn end_of_work(&mut self) -> Instant {
        if self.times_laps { self.lap_start } else { self.start_lap() }
    }

    /// Starts timing afresh, and has the next laps told apart into computing and waiting.
    pub fn start_probe(&mut self) {
        self.probe = Some(Probe::start());
        self.start_lap();
    }

    /// Adds what any probe has found to the meter.
    pub fn end_probe(&mut self) {
        if let Some(probe) = self.probe.take() {
            probe.finish(&mut self.meter.usage);
        }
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
