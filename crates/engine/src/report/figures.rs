//! Gathering the statistics from the journal, the workers and the machine.

use std::collections::HashMap;

use feedline_core::Traffic;

use super::verdict::{Facts, Setup, Tail, costs};
use super::{
    IoStats, MachineStats, MemoryStats, QueueStats, ShardStats, SlowSampleStats, SlowStats,
    StageStats, Stats, TransferStats, TuningStats,
};
use crate::measure::{Book, Monitor, StageKind, Tally, gpu};
use crate::workers::Shared;
use crate::{Dataset, machine};

const SHARDS_NAMED: usize = 10;

impl Stats {
    pub(crate) fn new(monitor: &Monitor) -> Self {
        let (engine, totals) = (monitor.engine(), monitor.journal.open().totals());
        let totals = monitor.with_traffic(totals);
        let book = monitor.journal.open();
        let mut stats = Self::from_book(&book, &totals);
        let recent = book.timeline.recent(&totals);
        let calls = book
            .stages
            .iter()
            .zip(&book.stage_times)
            .filter(|(stage, _)| stage.kind == StageKind::Callable);
        let mut facts = Facts {
            cores: machine::workers(None).unwrap_or(1),
            costs: costs(&book.stages, &recent),
            quickest_call: calls.map(|(_, times)| times.quantile(0.0)).sum(),
            tail: Tail::of(&book.sample_times),
            setup: Setup { workers: book.levels.workers, ..Setup::default() },
            recent,
            ..Facts::default()
        };
        let (slowest, shards) = (book.slowest.clone(), book.shards.clone());
        drop(book);

        if let Some(engine) = &engine {
            stats.add_engine(engine);
            let dataset = engine.dataset();
            let described = slowest.iter().filter_map(|sample| {
                let key = dataset.key_at_hand(sample.index)?;
                let stage = stats.stages.get(sample.stage)?.name.clone();
                let index = dataset.public_index(sample.index);
                Some(SlowSampleStats { index, key, seconds: sample.seconds, stage })
            });
            stats.slowest_samples = described.collect();
            stats.slowest_shards = slowest_shards(dataset, &shards);
            facts.setup = Setup::of(engine);
        }
        facts.front = monitor.front();
        facts.slowest =
            stats.slowest_samples.first().map(|sample| (sample.key.clone(), sample.stage.clone()));
        stats.verdict = facts.verdict();
        let gpus = gpu::read();
        stats.machine = MachineStats {
            cores: facts.cores,
            busy_cores: facts.busy_cores(),
            resident_bytes: machine::resident_bytes(),
            gpu_note: gpus.as_ref().err().cloned(),
            gpus: gpus.unwrap_or_default(),
        };
        stats
    }

    fn from_book(book: &Book, totals: &Tally) -> Self {
        let stages =
            costs(&book.stages, totals).into_iter().zip(&book.stage_times).zip(&totals.stages);
        let stages = stages.map(|((cost, times), &(seconds, _))| StageStats {
            seconds,
            microseconds_per_sample: 1e6 * cost.wall,
            blocked: cost.blocked() / cost.wall.max(f64::MIN_POSITIVE),
            latency: times.percentiles(),
            kind: cost.stage.kind,
            name: cost.stage.name,
        });
        let (batches, lookups) = (totals.batches.max(1.0), totals.cache_hits + totals.cache_misses);
        Self {
            epoch: book.epoch,
            batches: totals.batches as u64,
            samples: totals.samples as u64,
            stand_ins: book.stand_ins,
            errors: book.errors,
            recent_errors: book.recent_errors.iter().cloned().collect(),
            seconds: totals.seconds,
            wait_seconds: totals.waited + totals.aside + book.waiting,
            utilisation: 1.0 - totals.stalled_share(),
            wait: book.waits.percentiles(),
            transfer: TransferStats {
                seconds: totals.transfer,
                latency: book.transfers.percentiles(),
            },
            samples_per_second: totals.rate(),
            first_batch_seconds: book.first_batch,
            workers: book.levels.workers,
            peak_workers: book.levels.workers,
            stages: stages.collect(),
            sample_seconds: book.sample_times.percentiles(),
            events: book.meter.events.iter().copied().collect(),
            queues: QueueStats {
                mean_busy_workers: totals.running / batches,
                mean_ready_batches: totals.ready / batches,
                ..QueueStats::default()
            },
            cache_hit_rate: (lookups > 0.0).then(|| totals.cache_hits / lookups),
            ..Self::default()
        }
    }

    fn add_engine(&mut self, engine: &Shared) {
        let flight = engine.dataset().flight();
        (self.processes, self.remote) =
            (engine.fleet().map(|fleet| fleet.stats()), engine.remote_stats());
        (self.io, self.cache) = (IoStats::new(engine), engine.caching());
        self.queues.loads = flight.map_or(0, |flight| flight.queued);
        engine.read(|state| {
            let (counts, window) = (state.scheduler.counts(), state.scheduler.window());
            let (pool, open) = (window.pool().counts(), window.steps());
            (self.workers, self.peak_workers) = (state.workers(), state.peak_workers);
            self.ready_batches = window.ready();
            (self.queues.busy_workers, self.queues.open_batches) =
                (state.busy_workers(), open.end - open.start);
            self.tuning = TuningStats {
                requests: flight.map(|flight| flight.limit),
                chunk_rows: state.scheduler.chunk_rows().min(window.limits.rows),
                prefetch_batches: window.capacity(),
            };
            self.slow = SlowStats {
                threshold_seconds: state.scheduler.spread().map(|spread| spread.slow),
                samples: counts.slow,
                started_early: counts.started_early,
                overtaken: counts.overtaken,
                largest_slip: counts.largest_slip,
                stragglers: state.stragglers_seen,
                running_stragglers: engine.stragglers(state),
                timeouts: state.timeouts,
                stuck_threads: state.stuck_threads(),
            };
            self.memory = MemoryStats {
                budget: engine.settings().limits.memory,
                prefetched: window.charged_bytes(),
                idle: pool.idle_bytes,
                jpeg_indexes: window.pool().shortcuts.bytes(),
                peak: window.peak_bytes(),
                buffers_allocated: pool.allocated,
                buffers_reused: pool.reused,
            };
        });
    }
}

impl IoStats {
    fn new(engine: &Shared) -> Self {
        let Traffic {
            requests,
            bytes,
            retries,
            hedges,
            failovers,
            loads,
            unplanned_loads,
            load_nanoseconds,
            ..
        } = engine.traffic();
        let [read_ahead_budget, read_ahead, read_ahead_peak] = engine.read_ahead_bytes();
        let load_seconds = load_nanoseconds as f64 / 1e9;
        Self {
            requests,
            bytes,
            retries,
            hedges,
            failovers,
            loads,
            unplanned_loads,
            load_seconds,
            read_ahead_budget,
            read_ahead,
            read_ahead_peak,
        }
    }
}

/// `worked` has the workers' seconds and samples, by branch and shard.
fn slowest_shards(
    dataset: &Dataset,
    worked: &HashMap<(usize, Option<usize>), (f64, u64)>,
) -> Vec<ShardStats> {
    let mut all = Vec::new();
    for (number, branch) in dataset.pipeline.branches().enumerate() {
        let source = &*branch.source;
        let shards =
            source.shards().pop().filter(|_| source.rows() > 0 && source.shard_of(0).is_some());
        let numbers = shards.map_or(vec![None], |shards| (0..shards.count()).map(Some).collect());
        for shard in numbers {
            let own = shards.zip(shard);
            let parts = [
                worked.get(&(number, shard)).copied(),
                own.map(|(shards, shard)| shards.loaded(shard)),
            ];
            let parts = || parts.iter().flatten().filter(|(_, samples)| *samples > 0);
            let seconds: f64 = parts().map(|(seconds, samples)| seconds / *samples as f64).sum();
            all.extend(parts().next().map(|&(_, samples)| (seconds, samples, source, own)));
        }
    }
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    let named =
        all.into_iter().take(SHARDS_NAMED).map(|(seconds_per_sample, samples, source, own)| {
            let name =
                own.map(|(shards, shard)| shards.name(shard)).filter(|name| !name.is_empty());
            ShardStats {
                name: name.unwrap_or_else(|| source.summary().location.clone()),
                samples,
                seconds_per_sample,
            }
        });
    named.collect()
}
