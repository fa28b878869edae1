//! Read access to one loader's measurements, from which every output is rendered.

use std::sync::{Arc, Mutex};

use feedline_core::{lock, machine};
use feedline_sys::PerProcess;
use feedline_telemetry::{Counters, Front, Metrics, MetricsRecorder, StageKind, gpu};

use crate::diagnosis::{Profile, Setup, Tail, costs};
use crate::stats::{MachineStats, QueueStats, SlowSampleStats, StageStats, Stats, TransferStats};
use crate::view::EngineView;

/// The engine being measured, and the kind of loader that drives it.
type Attached = (Arc<dyn EngineView>, Front);

/// A loader's identity, its recorded metrics and its current engine.
pub struct Measurements {
    pub rank: u64,
    pub world_size: u64,
    /// How many loaders this process created before this one.
    pub number: u64,
    /// The kind of loader while no engine is attached.
    pub default_front: Front,
    /// Where the workers and the training loop record their measurements.
    pub recorder: Arc<MetricsRecorder>,
    pub attached: PerProcess<Mutex<Option<Attached>>>,
}

impl Measurements {
    pub fn engine(&self) -> Option<Arc<dyn EngineView>> {
        lock(self.attached.get()).as_ref().map(|(engine, _)| engine.clone())
    }

    fn front(&self) -> Front {
        lock(self.attached.get()).as_ref().map_or(self.default_front, |(_, front)| *front)
    }

    /// Adds the counters of the sources and caches to `totals`.
    pub fn with_io_counters(&self, totals: Counters) -> Counters {
        let Some(engine) = self.engine() else { return totals };
        let (traffic, cache) = engine.io_counters();
        Counters {
            loads: traffic.loads as f64,
            load_seconds: traffic.load_nanoseconds as f64 / 1e9,
            loaded_rows: traffic.loaded_rows as f64,
            fetched_bytes: traffic.bytes as f64,
            cache_hits: cache.hits as f64,
            cache_misses: cache.misses as f64,
            ..totals
        }
    }

    /// The total time that the training loop was blocked on data.
    pub fn stalled_seconds(&self) -> f64 {
        let Counters { waited, waited_inline, transfer, .. } = self.recorder.open().counters;
        waited + waited_inline + transfer
    }

    /// Gathers statistics from the recorder, the engine and the machine, and runs the diagnosis.
    pub fn stats(&self) -> Stats {
        let engine = self.engine();
        let totals = self.recorder.open().totals();
        let totals = self.with_io_counters(totals);
        let metrics = self.recorder.open();
        let mut stats = Stats::from_metrics(&metrics, &totals);
        let recent = metrics.timeline.recent(&totals);
        let stages = metrics.stages.iter().zip(&metrics.stage_times);
        let calls = stages.filter(|(stage, _)| stage.kind == StageKind::Callable);
        let mut profile = Profile {
            cores: machine::workers(None).unwrap_or(1),
            costs: costs(&metrics.stages, &recent),
            min_call_seconds: calls.map(|(_, times)| times.quantile(0.0)).sum(),
            tail: Tail::of(&metrics.sample_times),
            setup: Setup { workers: metrics.levels.workers, ..Setup::default() },
            recent,
            ..Profile::default()
        };
        let slowest = metrics.slowest.clone();
        let shards = metrics.shards.clone();
        drop(metrics);

        if let Some(engine) = &engine {
            engine.add_stats(&mut stats);
            let described = slowest.iter().filter_map(|sample| {
                let key = engine.key(sample.index)?;
                let stage = stats.stages.get(sample.stage)?.name.clone();
                let index = engine.public_index(sample.index);
                Some(SlowSampleStats { index, key, seconds: sample.seconds, stage })
            });
            stats.slowest_samples = described.collect();
            stats.slowest_shards = engine.slowest_shards(&shards);
            profile.setup = engine.setup();
        }
        profile.front = self.front();
        profile.slowest =
            stats.slowest_samples.first().map(|sample| (sample.key.clone(), sample.stage.clone()));
        stats.verdict = profile.diagnose();
        let gpus = gpu::read();
        stats.machine = MachineStats {
            cores: profile.cores,
            busy_cores: profile.busy_cores(),
            resident_bytes: feedline_sys::host::resident_bytes(),
            gpu_note: gpus.as_ref().err().cloned(),
            gpus: gpus.unwrap_or_default(),
        };
        stats
    }
}

impl Stats {
    fn from_metrics(metrics: &Metrics, totals: &Counters) -> Self {
        let costs = costs(&metrics.stages, totals).into_iter();
        let stages = costs.zip(&metrics.stage_times).zip(&totals.stages);
        let stages = stages.map(|((cost, times), &(seconds, _))| StageStats {
            seconds,
            microseconds_per_sample: 1e6 * cost.wall,
            blocked: cost.blocked() / cost.wall.max(f64::MIN_POSITIVE),
            latency: times.percentiles(),
            kind: cost.stage.kind,
            name: cost.stage.name,
        });
        let batches = totals.batches.max(1.0);
        let lookups = totals.cache_hits + totals.cache_misses;
        Self {
            epoch: metrics.epoch,
            batches: totals.batches as u64,
            samples: totals.samples as u64,
            stand_ins: metrics.stand_ins,
            errors: metrics.errors,
            recent_errors: metrics.recent_errors.iter().cloned().collect(),
            seconds: totals.seconds,
            wait_seconds: totals.waited + totals.waited_inline + metrics.waiting,
            utilisation: 1.0 - totals.stalled_share(),
            wait: metrics.waits.percentiles(),
            transfer: TransferStats {
                seconds: totals.transfer,
                latency: metrics.transfers.percentiles(),
            },
            samples_per_second: totals.rate(),
            first_batch_seconds: metrics.first_batch,
            workers: metrics.levels.workers,
            peak_workers: metrics.levels.workers,
            stages: stages.collect(),
            sample_seconds: metrics.sample_times.percentiles(),
            events: metrics.meter.events.iter().copied().collect(),
            accelerated_seconds: metrics.meter.usage.accelerated,
            queues: QueueStats {
                mean_busy_workers: totals.running / batches,
                mean_ready_batches: totals.ready / batches,
                ..QueueStats::default()
            },
            cache_hit_rate: (lookups > 0.0).then(|| totals.cache_hits / lookups),
            ..Self::default()
        }
    }
}
