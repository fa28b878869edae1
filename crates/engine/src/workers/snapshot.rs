//! The engine's state as the plain values that reports read.

use std::collections::HashMap;

use feedline_cache::CacheStats;
use feedline_core::{Access, COLLATE, READ, Step, Traffic, cache_root, machine};
use feedline_dataset::pipeline::{Branch, Pipeline, is_auto_cacheable, transforms_of};
use feedline_dataset::{Batch, Values};
use feedline_report::{EngineView, Setup, ShardStats, Stats};
use feedline_telemetry::{MAX_PICTURES, Picture, Stage, StageKind};

use super::{Placement, Shared, describe};

const SHARDS_NAMED: usize = 10;

impl EngineView for Shared {
    fn io_counters(&self) -> (Traffic, CacheStats) {
        (self.traffic(), self.caching().unwrap_or_default())
    }

    fn pipeline_id(&self) -> usize {
        std::sync::Arc::as_ptr(&self.dataset.pipeline).addr()
    }

    fn stages(&self) -> Vec<Stage> {
        stages_of(&self.dataset.pipeline)
    }

    fn key(&self, index: u64) -> Option<String> {
        self.dataset.samples().key_without_fetch(index)
    }

    fn public_index(&self, index: u64) -> u64 {
        self.dataset.rotation().public_index(index)
    }

    fn location(&self) -> Option<String> {
        self.dataset.sources().next().map(|source| source.location.clone())
    }

    fn describe(&self, stats: &Stats) -> Vec<(&'static str, Vec<String>)> {
        describe::sections(self, stats).into()
    }

    fn add_stats(&self, stats: &mut Stats) {
        let flight = self.dataset.storage().flight();
        stats.processes = self.process_pool().map(|process_pool| process_pool.stats());
        stats.remote = self.remote_stats();
        stats.cache = self.caching();
        let traffic = self.traffic();
        stats.io.requests = traffic.requests;
        stats.io.bytes = traffic.bytes;
        stats.io.retries = traffic.retries;
        stats.io.hedges = traffic.hedges;
        stats.io.failovers = traffic.failovers;
        stats.io.loads = traffic.loads;
        stats.io.unplanned_loads = traffic.unplanned_loads;
        stats.io.load_seconds = traffic.load_nanoseconds as f64 / 1e9;
        [stats.io.read_ahead_budget, stats.io.read_ahead, stats.io.read_ahead_peak] =
            self.read_ahead_bytes();
        stats.queues.loads = flight.map_or(0, |flight| flight.queued);
        self.read(|state| {
            let counts = state.scheduler.counts();
            let window = state.scheduler.window();
            let pool = window.pool().counts();
            let open = window.steps();
            stats.workers = state.workers();
            stats.peak_workers = state.threads.peak;
            stats.ready_batches = window.ready();
            stats.queues.busy_workers = state.threads.busy();
            stats.queues.open_batches = open.end - open.start;
            stats.tuning.requests = flight.map(|flight| flight.limit);
            stats.tuning.chunk_rows = state.scheduler.chunk_rows().min(window.limits.rows);
            stats.tuning.prefetch_batches = window.capacity();
            stats.slow.threshold_seconds = state.scheduler.spread().map(|spread| spread.slow);
            stats.slow.samples = counts.slow;
            stats.slow.started_early = counts.started_early;
            stats.slow.overtaken = counts.overtaken;
            stats.slow.largest_slip = counts.largest_slip;
            stats.slow.stragglers = state.watchdog.stragglers;
            stats.slow.running_stragglers = self.stragglers(state);
            stats.slow.timeouts = state.watchdog.timeouts;
            stats.slow.stuck_threads = state.watchdog.stuck.len();
            stats.memory.budget = self.settings.limits.memory;
            stats.memory.prefetched = window.charged_bytes();
            stats.memory.idle = pool.idle_bytes;
            stats.memory.jpeg_indexes = window.pool().seek_indexes.bytes();
            stats.memory.peak = window.peak_bytes();
            stats.memory.buffers_allocated = pool.allocated;
            stats.memory.buffers_reused = pool.reused;
        });
    }

    fn setup(&self) -> Setup {
        let settings = &self.settings;
        let dataset = &self.dataset;
        let [budget, _, peak] = self.read_ahead_bytes();
        let (workers, limits, batch_bytes) = self.read(|state| {
            let window = state.scheduler.window();
            (state.workers(), window.limits, window.forecast().unwrap_or(0) as u64)
        });
        let (samples, stored_bytes) = dataset.storage().footprint();
        let free = cache_root().ok().and_then(|root| feedline_sys::host::free_bytes(&root));
        let is_full = |stats: CacheStats| {
            stats.disk.refused > 0 || stats.disk.budget == 0 && stats.memory.refused > 0
        };
        Setup {
            workers,
            max_workers: settings.max_workers,
            in_processes: settings.placement != Placement::Thread,
            remote: self.remote_stats(),
            slip: settings.policy.slip,
            in_order: settings.policy.slip.is_none() && limits.overtaking == 0,
            rows: limits.rows,
            batch_bytes,
            batch_budget: limits.memory as u64,
            fixed_depth: limits.batches,
            read_ahead: (budget, peak),
            flight: dataset.storage().flight(),
            reads_directly: dataset.storage().access() == Access::Direct,
            is_remote: dataset.storage().is_remote(),
            is_sql: dataset.sources().any(|source| source.has_query),
            samples,
            stored_bytes,
            cache: self.caching().map(is_full),
            declared_cached_bytes: dataset
                .pipeline
                .branches()
                .next()
                .and_then(Branch::declared_cached_bytes),
            cache_room: free.unwrap_or(0) / 2,
            page_cache: feedline_cache::page_cache_share(machine::allowed_memory() as u64),
        }
    }

    fn slowest_shards(
        &self,
        worked: &HashMap<(usize, Option<usize>), (f64, u64)>,
    ) -> Vec<ShardStats> {
        let mut all = Vec::new();
        for (number, branch) in self.dataset.pipeline.branches().enumerate() {
            let source = &*branch.source;
            let is_sharded = source.rows() > 0 && source.storage().shard_of(0).is_some();
            let shards = source.storage().shards().pop().filter(|_| is_sharded);
            let numbers =
                shards.map_or(vec![None], |shards| (0..shards.count()).map(Some).collect());
            for shard in numbers {
                let own = shards.zip(shard);
                let parts = [
                    worked.get(&(number, shard)).copied(),
                    own.map(|(shards, shard)| shards.loaded(shard)),
                ];
                let parts = || parts.iter().flatten().filter(|(_, samples)| *samples > 0);
                let seconds: f64 =
                    parts().map(|(seconds, samples)| seconds / *samples as f64).sum();
                all.extend(parts().next().map(|&(_, samples)| (seconds, samples, source, own)));
            }
        }
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        all.truncate(SHARDS_NAMED);
        let named = all.into_iter().map(|(seconds_per_sample, samples, source, own)| {
            let name =
                own.map(|(shards, shard)| shards.name(shard)).filter(|name| !name.is_empty());
            let name = name.unwrap_or_else(|| source.summary().location.clone());
            ShardStats::new(name, samples, seconds_per_sample)
        });
        named.collect()
    }
}

/// All of `pipeline`, in the order in which they run.
fn stages_of(pipeline: &Pipeline) -> Vec<Stage> {
    let stage = |(timer, (position, name)): (usize, &(usize, String))| {
        let step = pipeline.branches().find_map(|branch| {
            let steps: Vec<&Step> = transforms_of(&branch.edits).take(*position).collect();
            let own = *steps.get(position.checked_sub(1)?).filter(|step| step.name() == name)?;
            Some((own, steps.iter().all(|step| is_auto_cacheable(step))))
        });
        let (kind, is_cacheable) = match (timer, step) {
            (READ, _) => (StageKind::Read, true),
            (COLLATE, _) => (StageKind::Collate, false),
            (_, Some((Step::Op(_), is_fixed))) => (StageKind::Op, is_fixed),
            (_, Some((_, is_fixed))) => (StageKind::Callable, is_fixed),
            (_, None) => (StageKind::Cache, false),
        };
        Stage { timer, name: name.clone(), kind, is_cacheable }
    };
    let mut stages: Vec<Stage> = pipeline.timers.iter().enumerate().map(stage).collect();
    stages.sort_by_key(|stage| pipeline.timers[stage.timer].0);
    stages
}

/// Thumbnails of the first field that looks like images.
pub fn thumbnails(batch: &Batch) -> Vec<Picture> {
    let of_field = |(_, values): &(_, Values)| {
        let row = |row: usize| match values {
            Values::Stacked(array) if array.shape().first() == Some(&batch.rows()) => {
                Some(array.view().row(row))
            }
            Values::List(list) => Some(list.get(row)?.as_array()?.view()),
            _ => None,
        };
        let rows = (0..batch.rows().min(MAX_PICTURES)).map(|at| (Some(batch.indices[at]), row(at)));
        Some(Picture::all_from(rows)).filter(|all| !all.is_empty())
    };
    batch.fields.iter().find_map(of_field).unwrap_or_default()
}
