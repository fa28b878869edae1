//! A loader's measurements, and the ways in which they leave it.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use feedline_core::{ArrayView, PerProcess, Result};
use serde::Deserialize;

use super::{Book, Journal, Levels, Picture, Point, Stage, Tally, gpu};
use crate::report::{self, Outputs};
use crate::workers::{Shared, Workers};
use crate::{Batch, Stats, lock, machine};

/// Turns off all that is not needed to run, for measuring what it costs.
const SWITCH: &str = "_FEEDLINE_MEASURE";
/// A shorter run is not worth waking the GPU's driver for.
const LEAST_SECONDS_FOR_GPU: f64 = 1.0;

/// Whose arguments a remedy has to name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Front {
    /// A loader with a plan.
    #[default]
    Loader,
    /// A loader whose dataset is an iterable.
    Iterable,
    /// The drop-in DataLoader, which counts its batches itself.
    DropIn,
}

/// Whose measurements they are, and where to serve them.
#[derive(Clone, Debug, Default, Deserialize)]
#[allow(missing_docs, reason = "they are as in `LoaderOptions`")]
pub struct MonitorOptions {
    pub front: Front,
    pub rank: u64,
    pub world_size: u64,
    pub metrics_port: Option<u16>,
    pub metrics_host: Option<String>,
}

/// The workers that are measured, and whose they are.
type Engine = (Arc<Shared>, Front);

/// One loader's measurements. They outlast its workers, which may be replaced.
pub struct Monitor {
    pub(crate) options: MonitorOptions,
    /// How many loaders this process has made before.
    pub(crate) number: u64,
    pub(crate) journal: Arc<Journal>,
    pub(crate) is_on: bool,
    engine: PerProcess<Mutex<Option<Engine>>>,
    outputs: PerProcess<Mutex<Outputs>>,
}

impl Monitor {
    /// It serves metrics at once, if the options or the environment ask for that.
    pub fn new(mut options: MonitorOptions) -> Arc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        // A loader of the whole dataset still belongs to one rank of its job.
        let job = ["RANK", "WORLD_SIZE"].map(|name| machine::env_number(name).ok().flatten());
        if let (1, [Some(rank), Some(world_size)]) = (options.world_size, job) {
            (options.rank, options.world_size) = (rank, world_size);
        }
        let (journal, engine, outputs) = Default::default();
        let (number, is_on) = (MADE.fetch_add(1, Ordering::Relaxed), Self::is_switched_on());
        let monitor = Arc::new(Self { options, number, journal, is_on, engine, outputs });
        let outputs = Outputs::start(&monitor);
        *lock(monitor.outputs.get()) = outputs;
        monitor
    }

    pub(crate) fn is_switched_on() -> bool {
        machine::env_number(SWITCH).ok().flatten() != Some(0)
    }

    pub(crate) fn watch(&self, workers: &Workers, front: Front) {
        let earlier = lock(self.engine.get()).replace((workers.shared().clone(), front));
        let pipeline = &workers.dataset().pipeline;
        if earlier.is_none_or(|(earlier, _)| !Arc::ptr_eq(&earlier.dataset().pipeline, pipeline)) {
            let stages = Stage::all_of(pipeline);
            self.journal.open().use_stages(stages);
        }
    }

    /// From now on the batches come from so many workers that are not the engine's.
    pub fn watch_others(&self, workers: usize) {
        let earlier = lock(self.engine.get()).take();
        let mut book = self.journal.open();
        book.use_stages(Vec::new());
        book.levels = Levels { workers, ..Levels::default() };
        drop((book, earlier));
    }

    pub(crate) fn engine(&self) -> Option<Arc<Shared>> {
        lock(self.engine.get()).as_ref().map(|(engine, _)| engine.clone())
    }

    pub(crate) fn front(&self) -> Front {
        lock(self.engine.get()).as_ref().map_or(self.options.front, |(_, front)| *front)
    }

    /// Every kind of loader calls this before each pass. The time until now does not count.
    pub fn begin_pass(&self, epoch: u64) {
        feedline_cache::begin_pass();
        self.journal.open().begin_pass(epoch);
    }

    pub(crate) fn count(self: &Arc<Self>, batch: &Batch) {
        self.deliver(|book| book.inspect(batch));
    }

    /// The loop has asked for a batch that no workers of the engine's may make.
    pub fn begin_wait(&self) {
        self.journal.open().waiting_since.get_or_insert_with(Instant::now);
    }

    /// The loop has got `samples`, after so many seconds in all, the copy to a device aside.
    pub fn hand_over(self: &Arc<Self>, samples: u64, waited: f64) {
        self.deliver(|book| {
            book.waiting_aside = (waited - book.waiting).max(0.0);
            samples
        });
    }

    fn deliver(self: &Arc<Self>, count: impl FnOnce(&mut Book) -> u64) {
        let mut book = self.journal.open();
        let samples = count(&mut book);
        book.hand_over(samples, self.is_on);
        if self.is_on && book.timeline.is_due(book.tally.seconds) {
            book.count_cpu();
            let (totals, levels) = (book.totals(), book.levels);
            drop(book);
            let gpu = (totals.seconds > LEAST_SECONDS_FOR_GPU).then(gpu::latest).flatten();
            let tally = self.with_traffic(totals);
            self.journal.open().timeline.add(Point { tally, levels, gpu });
            lock(self.outputs.get()).refresh(self);
        }
    }

    /// Adds to `totals` what the sources and the caches have counted.
    pub(crate) fn with_traffic(&self, totals: Tally) -> Tally {
        let Some(engine) = self.engine() else { return totals };
        let (traffic, cache) = (engine.traffic(), engine.caching().unwrap_or_default());
        Tally {
            loads: traffic.loads as f64,
            load_seconds: traffic.load_nanoseconds as f64 / 1e9,
            loaded_rows: traffic.loaded_rows as f64,
            fetched_bytes: traffic.bytes as f64,
            cache_hits: cache.hits as f64,
            cache_misses: cache.misses as f64,
            ..totals
        }
    }

    /// The loop has waited so long for something other than the workers.
    pub fn add_aside(&self, seconds: f64) {
        self.journal.open().waiting_aside += seconds;
    }

    /// The latest batch has kept the loop so long on its way to the device.
    pub fn add_transfer(&self, seconds: f64) {
        self.journal.open().add_transfer(seconds);
    }

    /// The loop got an error in place of a batch, or with `None`, the end of its pass.
    pub fn end_wait(&self, failure: Option<String>) {
        let mut book = self.journal.open();
        (book.failure, book.waiting_since) = (failure, None);
    }

    /// Keeps small copies of `images`, whose first dimension is the sample, for the page.
    pub fn show(&self, images: ArrayView<'_>) {
        let pictures = Picture::all_in(images);
        self.journal.open().pictures = Some(pictures);
    }

    /// The seconds in which the loop has stood still for want of data.
    pub fn stalled_seconds(&self) -> f64 {
        let Tally { waited, aside, transfer, .. } = self.journal.open().tally;
        waited + aside + transfer
    }

    /// All figures so far.
    pub fn stats(&self) -> Stats {
        Stats::new(self)
    }

    /// Where the time goes and what limits the loop, in words.
    pub fn explain(&self) -> String {
        report::table(report::findings(&self.stats()))
    }

    /// Writes a page, or only the figures if the name ends in `.json`.
    pub fn write_report(&self, path: &Path) -> Result<()> {
        report::write_report(self, path)
    }

    /// Writes the latest spans.
    pub fn write_trace(&self, path: &Path) -> Result<()> {
        report::write_trace(self, path)
    }

    /// The port that metrics are served on.
    pub fn metrics_port(&self) -> Option<u16> {
        lock(self.outputs.get()).port()
    }

    /// What has gone wrong with an output since this was last called.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.journal.open().warnings)
    }

    /// Writes what the environment asks for, and stops serving.
    pub fn close(&self) {
        let outputs = std::mem::take(&mut *lock(self.outputs.get()));
        outputs.finish(self);
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.close();
        self.take_warnings().iter().for_each(|warning| log::warn!(target: "feedline", "{warning}"));
    }
}
