//! The measurements that a diagnosis is based on, and the throughput ceilings that they imply.

use feedline_core::LoadLimit;
use feedline_telemetry::{Counters, DurationHistogram, Front, RemoteStats, Stage, StageKind};

/// A sample is in the latency tail if it takes this many times the median, and at least
/// `MIN_TAIL_SECONDS`.
const TAIL_FACTOR: f64 = 8.0;
const MIN_TAIL_SECONDS: f64 = 5e-3;
/// A tail counts only if it takes at least this share of the workers' time.
const MIN_TAIL_WORK: f64 = 0.15;
/// The cost of a cache hit, measured on images: a lookup, plus verifying and reading its bytes.
const HIT_SECONDS: f64 = 20e-6;
const HIT_SECONDS_PER_BYTE: f64 = 1e-10;

/// A stage's seconds per sample: wall-clock, on a CPU, and waiting for a CPU.
#[derive(Clone, Debug)]
pub struct StageCost {
    pub stage: Stage,
    pub wall: f64,
    pub cpu: f64,
    pub queued: f64,
}

impl StageCost {
    pub fn blocked(&self) -> f64 {
        (self.wall - self.cpu - self.queued).max(0.0)
    }
}

/// The point in the pipeline whose output a cache stores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CachePoint {
    /// The samples as they are stored.
    Records,
    /// The samples after the last cacheable transform.
    Prefix,
}

impl CachePoint {
    fn saves(self, stage: &Stage) -> bool {
        stage.kind == StageKind::Cache
            || stage.is_cacheable && (self == Self::Prefix || stage.kind == StageKind::Read)
    }
}

/// The latency tail: the few samples that take far longer than the rest.
#[derive(Clone, Copy, Debug)]
pub struct Tail {
    pub median: f64,
    pub max: f64,
    /// The tail's share of all samples.
    pub share: f64,
    /// The tail's share of the workers' time.
    pub work: f64,
}

impl Tail {
    pub fn of(times: &DurationHistogram) -> Option<Self> {
        let median = times.quantile(0.5);
        let slow =
            times.recorded().filter(|&(time, _)| time > MIN_TAIL_SECONDS.max(TAIL_FACTOR * median));
        let (count, sum) = slow
            .fold((0, 0.0), |(all, sum), (time, count)| (all + count, sum + time * count as f64));
        let share = count as f64 / times.count() as f64;
        let work = (sum / times.sum).min(1.0);
        (work >= MIN_TAIL_WORK).then(|| Self { median, max: times.quantile(1.0), share, work })
    }
}

/// The engine's configuration, as far as the diagnosis depends on it.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "it is internal")]
pub struct Setup {
    pub workers: usize,
    /// Set if the pool is autoscaled.
    pub max_workers: Option<usize>,
    pub in_processes: bool,
    pub remote: Option<RemoteStats>,
    pub slip: Option<u64>,
    pub in_order: bool,
    pub rows: usize,
    pub batch_bytes: u64,
    pub batch_budget: u64,
    pub fixed_depth: Option<usize>,
    /// The prefetch budget and its peak use, in bytes.
    pub read_ahead: (u64, u64),
    pub flight: Option<LoadLimit>,
    pub reads_directly: bool,
    pub is_remote: bool,
    pub is_sql: bool,
    /// The number of samples, not counting repeats.
    pub samples: u64,
    /// The stored size of one sample.
    pub stored_bytes: f64,
    /// `None` without a cache, and otherwise whether the cache is full.
    pub cache: Option<bool>,
    /// The disk space that a new cache may use.
    pub cache_room: u64,
    /// How much of a new cache would stay in the page cache.
    pub page_cache: u64,
    /// The size of a sample after the last cacheable transform, if the schema gives it.
    pub declared_cached_bytes: Option<usize>,
}

/// Everything that the diagnosis reads.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub front: Front,
    pub cores: usize,
    pub recent: Counters,
    pub costs: Vec<StageCost>,
    /// The minimum time that a sample has spent in user code.
    pub min_call_seconds: f64,
    pub tail: Option<Tail>,
    /// The slowest sample's key, and the stage in which it spent the most time.
    pub slowest: Option<(String, String)>,
    pub setup: Setup,
}

/// Computes each stage's cost per sample from the `recent` counters.
pub fn costs(stages: &[Stage], recent: &Counters) -> Vec<StageCost> {
    let cost = |(stage, (seconds, probed)): (&Stage, &(f64, feedline_core::meter::Probed))| {
        let wall = seconds.max(0.0) / recent.processed.max(1.0);
        let share =
            |part: f64, unknown| if probed.wall > 0.0 { part / probed.wall } else { unknown };
        StageCost {
            stage: stage.clone(),
            wall,
            cpu: wall * share(probed.cpu, 1.0),
            queued: wall * share(probed.queued, 0.0),
        }
    };
    let mut costs: Vec<StageCost> = stages.iter().zip(&recent.stages).map(cost).collect();
    // Sampling may have missed a few long waits. The system's clocks miss none, so correct by them.
    let sum = |part: fn(&StageCost) -> f64| costs.iter().map(part).sum::<f64>();
    let cpu = sum(|cost| cost.cpu);
    let queued = sum(|cost| cost.queued);
    // Without workers, the thread's clocks also count the training step.
    let has_workers = recent.worker_seconds > 0.0;
    let share = measured_cpu(recent).map_or(1.0, |all| all / cpu);
    if share < 0.8 {
        let missed = (1.0 - share) * (cpu + queued);
        let all_queued = if has_workers { recent.queued / recent.processed } else { 0.0 };
        let waiting_for_core = (all_queued - share * queued).max(0.0).min(missed);
        for cost in &mut costs {
            let part = (cost.cpu + cost.queued) / (cpu + queued);
            cost.cpu *= share;
            cost.queued = share * cost.queued + part * waiting_for_core;
        }
    }
    // Sampling may also have hit too many waits, as happens under the GIL.
    let share = recent.computed / recent.processed / cpu;
    if share > 1.25 && share.is_finite() && has_workers {
        for cost in &mut costs {
            cost.cpu = (share * cost.cpu).min(cost.wall - cost.queued);
        }
    }
    costs
}

fn measured_cpu(recent: &Counters) -> Option<f64> {
    (recent.cpu_processed > 0.0)
        .then(|| recent.cpu / recent.cpu_processed + recent.cpu_elsewhere / recent.processed)
}

impl Profile {
    pub fn sum(&self, part: impl Fn(&StageCost) -> f64) -> f64 {
        self.costs.iter().map(part).sum()
    }

    pub fn sum_of(&self, kind: StageKind, part: impl Fn(&StageCost) -> f64) -> f64 {
        self.sum(|cost| if cost.stage.kind == kind { part(cost) } else { 0.0 })
    }

    pub fn costliest(&self, part: impl Fn(&StageCost) -> f64) -> Option<&StageCost> {
        self.costs.iter().max_by(|a, b| part(a).total_cmp(&part(b)))
    }

    /// A worker's seconds per sample.
    pub fn work(&self) -> f64 {
        self.sum(|cost| cost.wall).max(f64::MIN_POSITIVE)
    }

    /// A worker's seconds per sample if it never waited for a core.
    pub fn uncontended_work(&self) -> f64 {
        self.sum(|cost| cost.wall - cost.queued).max(f64::MIN_POSITIVE)
    }

    /// CPU seconds per sample, summed over the workers, the training loop and all other threads.
    pub fn cpu(&self) -> f64 {
        let without_workers =
            (self.recent.processed == 0.0).then(|| self.busy_cores() / self.recent.rate());
        let cpu = without_workers
            .or(measured_cpu(&self.recent))
            .unwrap_or_else(|| self.sum(|cost| cost.cpu));
        if cpu.is_finite() { cpu.max(1e-12) } else { 1e-12 }
    }

    pub fn loop_cpu(&self) -> f64 {
        let Counters { loop_cpu, cpu_span, .. } = self.recent;
        // Without workers, the training thread does their work too.
        let has_own_thread = cpu_span > 0.0 && self.setup.workers > 0;
        if has_own_thread {
            loop_cpu / cpu_span / self.recent.rate().max(f64::MIN_POSITIVE)
        } else {
            0.0
        }
    }

    pub fn busy_cores(&self) -> f64 {
        let Counters { cpu, cpu_span, cpu_elsewhere, seconds, .. } = self.recent;
        // Actors have cores of their own.
        [(cpu, cpu_span), (if self.setup.remote.is_some() { 0.0 } else { cpu_elsewhere }, seconds)]
            .iter()
            .filter(|(_, span)| *span > 0.0)
            .map(|(cpu, span)| cpu / span)
            .sum()
    }

    /// The number of cores, minus what other programs use.
    pub fn usable_cores(&self) -> f64 {
        let cpu = self.sum(|cost| cost.cpu);
        let queued = self.sum(|cost| cost.queued);
        let cores = self.cores as f64;
        // Threads that wake for a moment queue briefly on any machine.
        let is_contended = queued > 0.25 * cpu && cpu + queued > 0.3 * self.work();
        let share = if is_contended { cpu / (cpu + queued) } else { 1.0 };
        (share * cores).max(self.busy_cores()).min(cores)
    }

    /// The duration of a training step, excluding the wait for data.
    pub fn step_seconds(&self) -> f64 {
        (self.recent.seconds - self.recent.stalled()) / self.recent.batches
    }

    /// The throughput that the training loop would reach if it never waited for the workers.
    pub fn demand(&self) -> f64 {
        let Counters { samples, seconds, waited, .. } = self.recent;
        samples / (seconds - waited).max(1e-9)
    }

    /// The throughput at which the cores are saturated.
    pub fn cpu_ceiling(&self) -> f64 {
        self.usable_cores() / self.cpu()
    }

    /// The maximum number of workers.
    pub fn allowed_workers(&self) -> usize {
        self.setup.max_workers.unwrap_or(self.setup.workers).max(1)
    }

    /// The throughput of `workers` fully busy workers, capped by the cores and the training loop.
    pub fn rate_with(&self, workers: usize) -> f64 {
        (workers as f64 / self.uncontended_work()).min(self.cpu_ceiling()).min(self.demand())
    }

    /// The bytes of one sample in a cache.
    pub fn cached_bytes(&self) -> f64 {
        let cacheable = || self.costs.iter().filter(|cost| cost.stage.is_cacheable);
        let decodes = cacheable().any(|cost| cost.stage.name == "DecodeImage");
        let decoded = if decodes { self.recent.decoded_bytes / self.missed() } else { 0.0 };
        // The size of a callable's output is known only from the batches.
        let has_callable = cacheable().any(|cost| cost.stage.kind == StageKind::Callable);
        let row_bytes = self.setup.batch_bytes as f64 / self.setup.rows.max(1) as f64;
        let estimate = if has_callable { row_bytes } else { decoded.max(self.setup.stored_bytes) };
        self.setup.declared_cached_bytes.map_or(estimate, |bytes| bytes as f64)
    }

    fn missed(&self) -> f64 {
        let Counters { processed, cache_misses, .. } = self.recent;
        if self.setup.cache.is_some() { cache_misses.min(processed) } else { processed }.max(1.0)
    }

    /// The `part` of a sample's time that remains on a cache hit, including the hit itself.
    pub fn after_cache(&self, point: CachePoint, part: impl Fn(&StageCost) -> f64) -> f64 {
        let left = self.sum(|cost| if point.saves(&cost.stage) { 0.0 } else { part(cost) });
        HIT_SECONDS + HIT_SECONDS_PER_BYTE * self.bytes_of(point) + left
    }

    pub fn bytes_of(&self, point: CachePoint) -> f64 {
        match point {
            CachePoint::Records => self.setup.stored_bytes,
            CachePoint::Prefix => self.cached_bytes(),
        }
    }

    /// The throughput of remote storage, if it is saturated and slower than the workers.
    pub fn storage_rate(&self) -> Option<f64> {
        let recent = &self.recent;
        let setup = &self.setup;
        let is_busy = setup
            .flight
            .is_some_and(|concurrency| self.loads_in_flight() > 0.8 * concurrency.limit as f64);
        let is_uncached = setup.is_remote && setup.cache.is_none();
        let lags = recent.loaded_rows < 0.8 * recent.processed;
        (is_busy && is_uncached && lags).then(|| recent.loaded_rows / recent.seconds)
    }

    /// The mean number of concurrent loads.
    pub fn loads_in_flight(&self) -> f64 {
        self.recent.load_seconds / self.recent.seconds
    }
}
