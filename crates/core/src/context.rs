//! What a transform gets besides its input: its RNG, scratch memory and timers.

use std::borrow::{Borrow, Cow};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::meter::Probe;
use crate::seed::{Rng, combine};
use crate::{Buffer, Fault, FileReader, FilesRead, Meter, Scratch, SeekIndexStore, SeekIndexes};

/// The timer of reading from the source.
pub const READ: usize = 0;
/// The timer of copying values into batches.
pub const COLLATE: usize = 1;

/// The position of a transform in its pipeline.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpPosition {
    /// The timer that its time is charged to.
    pub timer: usize,
    /// The number of random transforms before it, which selects its stream of random numbers.
    pub draw: u64,
}

/// One worker's state, which is passed to each transform that it runs.
pub struct Context {
    /// The hash of the seed, the epoch, the sample's key and its occurrence.
    pub sample_seed: u64,
    /// Buffers left from earlier samples.
    pub scratch: Scratch,
    /// The in-memory store of JPEG seek indexes, if there is one.
    pub seek_indexes: Option<Arc<SeekIndexes>>,
    /// The store of seek indexes in the cache's folder, which other processes and runs share.
    pub disk_seek_indexes: Option<Arc<dyn SeekIndexStore>>,
    /// What has been measured since it was last collected.
    pub meter: Meter,
    /// The timer of the running transform. A watchdog reads it, possibly from another process.
    pub stage: Arc<dyn Borrow<AtomicUsize> + Send + Sync>,
    /// The files read so far. It is only set while a sample is being loaded for a cache.
    pub files_read: Option<FilesRead>,
    /// The folder of the table that has the sample's row. It is set for transforms that read files.
    pub table_folder: Option<String>,
    /// Whether a file that is now decoded whole for a cache may later be decoded again as a crop.
    pub may_crop_later: bool,
    /// Whether laps are timed. It is only turned off to measure the overhead of timing.
    pub times_laps: bool,
    lap_start: Instant,
    probe: Option<Probe>,
}

impl Default for Context {
    fn default() -> Self {
        Self {
            sample_seed: 0,
            scratch: Scratch::default(),
            meter: Meter::default(),
            stage: Arc::new(AtomicUsize::new(READ)),
            seek_indexes: SeekIndexes::adopted(),
            disk_seek_indexes: None,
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
    /// The current sample's seed for the transform at `place`.
    #[inline]
    pub fn seed_at(&self, place: OpPosition) -> u64 {
        combine(self.sample_seed, place.draw)
    }

    /// The current sample's RNG for the transform at `place`.
    #[inline]
    pub fn rng(&self, place: OpPosition) -> Rng {
        Rng::new(self.seed_at(place))
    }

    /// Whether there is any store for seek indexes.
    pub fn stores_seek_indexes(&self) -> bool {
        self.seek_indexes.is_some() || self.disk_seek_indexes.is_some()
    }

    /// The seek index of the file with `hash`, from memory or else from disk.
    pub fn seek_index_of(&self, hash: u128) -> Option<Arc<[u8]>> {
        self.seek_indexes.as_ref().and_then(|memory| memory.get(hash)).or_else(|| {
            let index = self.disk_seek_indexes.as_ref()?.get(hash)?;
            self.seek_indexes.iter().for_each(|memory| memory.offer(hash, &index));
            Some(index)
        })
    }

    /// Saves a seek index in each store that has space for it.
    pub fn store_seek_index(&self, hash: u128, bytes: &[u8]) {
        self.seek_indexes.iter().for_each(|memory| memory.offer(hash, bytes));
        self.disk_seek_indexes.iter().for_each(|disk| disk.offer(hash, bytes));
    }

    /// Starts a new lap, which is an interval charged to one timer, and returns its start.
    pub fn start_lap(&mut self) -> Instant {
        self.lap_start = Instant::now();
        self.lap_start
    }

    /// When the last lap ended.
    pub fn last_lap(&self) -> Instant {
        self.lap_start
    }

    /// Records that the transform with `timer` is starting.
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

    /// Starts a new lap, and splits the next few into CPU time and waiting time.
    pub fn start_probe(&mut self) {
        self.probe = Some(Probe::start());
        self.start_lap();
    }

    /// Adds the results of the running probe, if any, to the meter.
    pub fn end_probe(&mut self) {
        if let Some(probe) = self.probe.take() {
            probe.finish(&mut self.meter.usage);
        }
    }

    /// Charges the time since the last lap to the transform that was entered last.
    pub fn lap_running_stage(&mut self) {
        self.lap((*self.stage).borrow().load(Ordering::Relaxed));
    }

    /// Counts an event for the loader's statistics.
    pub fn count(&mut self, event: &'static str) {
        self.meter.count(event, 1);
    }
}

impl dyn FileReader {
    /// Resolves a `path` in the current sample, and records the file as a dependency for caches.
    pub fn locate_for_sample<'a>(
        &self,
        path: &'a str,
        cx: &mut Context,
    ) -> Result<Cow<'a, str>, Fault> {
        let path = self.locate(path, cx.table_folder.as_deref())?;
        if let Some(read) = &mut cx.files_read {
            read.add(self, &path);
        }
        Ok(path)
    }

    /// Reads the file at a `path` in the current sample.
    pub fn read_for_sample(&self, path: &str, cx: &mut Context) -> Result<Buffer, Fault> {
        self.read(&self.locate_for_sample(path, cx)?)
    }
}
