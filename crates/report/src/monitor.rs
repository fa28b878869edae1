//! The handle through which a loader records its measurements and produces its reports.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use feedline_core::{ArrayView, Result, SampleError, lock, machine};
use feedline_sys::PerProcess;
use feedline_telemetry::{Front, Levels, Metrics, Picture, Point, gpu};
use serde::Deserialize;

use crate::measurements::Measurements;
use crate::outputs::Outputs;
use crate::view::EngineView;
use crate::{explain, report_file, trace};

/// Set to 0, this turns off all optional measuring, so that its overhead can be benchmarked.
const SWITCH: &str = "_FEEDLINE_MEASURE";
/// A shorter run does not justify initialising the GPU driver.
const MIN_SECONDS_FOR_GPU: f64 = 1.0;

/// Identifies a loader, and says where to serve its metrics.
#[derive(Clone, Debug, Default, Deserialize)]
#[allow(missing_docs, reason = "they are as in `LoaderOptions`")]
pub struct MonitorOptions {
    pub front: Front,
    pub rank: u64,
    pub world_size: u64,
    pub metrics_port: Option<u16>,
    pub metrics_host: Option<String>,
}

/// One loader's measurements and outputs. It outlives the loader's workers, which may be replaced.
#[derive(derive_more::Deref)]
pub struct Monitor {
    #[deref(forward)]
    measurements: Arc<Measurements>,
    is_enabled: bool,
    outputs: PerProcess<Mutex<Outputs>>,
}

impl Monitor {
    /// Creates a monitor, and starts serving metrics if the options or the environment ask for it.
    pub fn new(mut options: MonitorOptions) -> Arc<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        // A loader that reads the whole dataset still belongs to one rank of its job.
        let job = ["RANK", "WORLD_SIZE"].map(|name| machine::env_number(name).ok().flatten());
        if let (1, [Some(rank), Some(world_size)]) = (options.world_size, job) {
            options.rank = rank;
            options.world_size = world_size;
        }
        let measurements = Arc::new(Measurements {
            rank: options.rank,
            world_size: options.world_size,
            number: CREATED.fetch_add(1, Ordering::Relaxed),
            default_front: options.front,
            recorder: Arc::default(),
            attached: PerProcess::new(),
        });
        let outputs = Outputs::start(&measurements, options.metrics_host, options.metrics_port);
        let monitor = Arc::new(Self {
            measurements,
            is_enabled: Self::is_switched_on(),
            outputs: PerProcess::new(),
        });
        *lock(monitor.outputs.get()) = outputs;
        monitor
    }

    /// Whether optional measuring is enabled.
    pub fn is_switched_on() -> bool {
        machine::env_number(SWITCH).ok().flatten() != Some(0)
    }

    /// Starts measuring `engine`, in place of any previous one.
    pub fn watch(&self, engine: Arc<dyn EngineView>, front: Front) {
        let earlier = lock(self.attached.get()).replace((engine.clone(), front));
        if earlier.is_none_or(|(earlier, _)| earlier.pipeline_id() != engine.pipeline_id()) {
            let stages = engine.stages();
            self.recorder.open().use_stages(stages);
        }
    }

    /// Detaches the engine. Batches now come from `workers` workers outside it.
    pub fn watch_external_workers(&self, workers: usize) {
        let earlier = lock(self.attached.get()).take();
        let mut metrics = self.recorder.open();
        metrics.use_stages(Vec::new());
        metrics.levels = Levels { workers, ..Levels::default() };
        drop((metrics, earlier));
    }

    /// Starts a pass over the data. The time since the previous pass is not counted.
    pub fn begin_pass(&self, epoch: u64) {
        feedline_cache::begin_pass();
        self.recorder.open().begin_pass(epoch);
    }

    /// Counts a batch that the training loop has received.
    pub fn count(&self, is_valid: &[bool], replaced: &[SampleError]) {
        self.record_batch(|metrics| metrics.count_rows(is_valid, replaced));
    }

    /// Records that the training loop has asked for a batch, which may come from outside the
    /// engine.
    pub fn begin_wait(&self) {
        self.recorder.open().waiting_since.get_or_insert_with(Instant::now);
    }

    /// Records a yielded batch of `samples`. `waited` is the whole wait in seconds, excluding the
    /// device transfer.
    pub fn record_yield(&self, samples: u64, waited: f64) {
        self.record_batch(|metrics| {
            metrics.waiting_inline = (waited - metrics.waiting).max(0.0);
            samples
        });
    }

    fn record_batch(&self, count: impl FnOnce(&mut Metrics) -> u64) {
        let mut metrics = self.recorder.open();
        let samples = count(&mut metrics);
        metrics.record_yield(samples, self.is_enabled);
        if self.is_enabled && metrics.timeline.is_due(metrics.counters.seconds) {
            metrics.count_cpu();
            let totals = metrics.totals();
            let levels = metrics.levels;
            drop(metrics);
            let gpu = (totals.seconds > MIN_SECONDS_FOR_GPU).then(gpu::latest).flatten();
            let counters = self.with_io_counters(totals);
            self.recorder.open().timeline.add(Point { counters, levels, gpu });
            lock(self.outputs.get()).refresh(&self.measurements);
        }
    }

    /// Adds time that the training loop waited for something other than the workers.
    pub fn add_source_wait(&self, seconds: f64) {
        self.recorder.open().waiting_inline += seconds;
    }

    /// Adds the time that the latest batch's device transfer blocked the training loop.
    pub fn add_transfer(&self, seconds: f64) {
        self.recorder.open().add_transfer(seconds);
    }

    /// Ends a wait that produced no batch: with an error, or with `None` at the end of a pass.
    pub fn end_wait(&self, failure: Option<String>) {
        let mut metrics = self.recorder.open();
        metrics.failure = failure;
        metrics.waiting_since = None;
    }

    /// Keeps thumbnails of `images` for the HTML report. The first dimension is the batch.
    pub fn show(&self, images: ArrayView<'_>) {
        let pictures = Picture::all_in(images);
        self.recorder.open().pictures = Some(pictures);
    }

    /// Describes the stage times and the bottleneck.
    pub fn explain(&self) -> String {
        explain::table(explain::findings(&self.stats()))
    }

    /// Writes the HTML report, or JSON if `path` ends in `.json`.
    pub fn write_report(&self, path: &Path) -> Result<()> {
        report_file::write(&self.measurements, path)
    }

    /// Writes a trace of the most recent spans.
    pub fn write_trace(&self, path: &Path) -> Result<()> {
        trace::write(&self.measurements, path)
    }

    /// The port that metrics are served on.
    pub fn metrics_port(&self) -> Option<u16> {
        lock(self.outputs.get()).port()
    }

    /// Takes the warnings about failed outputs since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.recorder.open().warnings)
    }

    /// Writes the files that the environment asks for, and stops serving metrics.
    pub fn close(&self) {
        let outputs = std::mem::take(&mut *lock(self.outputs.get()));
        outputs.finish(&self.measurements);
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.close();
        self.take_warnings().iter().for_each(|warning| log::warn!(target: "feedline", "{warning}"));
    }
}
