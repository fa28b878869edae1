//! What a loader has done, and where the time went.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use feedline_cache::CacheStats;
use feedline_core::Traffic;
use serde::Serialize;

use crate::Batch;
use crate::workers::{Straggler, Workers};

const RECENT_ERRORS: usize = 20;

/// Totals since the loader was made. Times are wall-clock seconds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The current epoch.
    pub epoch: u64,
    /// Batches handed over.
    pub batches: u64,
    /// Valid samples handed over.
    pub samples: u64,
    /// Stand-ins handed over: padding and replacements.
    pub stand_ins: u64,
    /// Bad samples that were replaced.
    pub errors: u64,
    /// The messages of the latest of those.
    pub recent_errors: Vec<String>,
    /// The time from the start of each pass to its latest batch.
    pub seconds: f64,
    /// The part of that which the caller spent waiting for batches.
    pub wait_seconds: f64,
    /// Valid samples over `seconds`.
    pub samples_per_second: f64,
    /// The wait for the first batch of the latest pass.
    pub first_batch_seconds: Option<f64>,
    /// Worker threads or processes.
    pub workers: usize,
    /// The most that there have been.
    pub peak_workers: usize,
    /// Slow samples, and what was done about them.
    pub slow: SlowStats,
    /// Finished batches that wait to be handed over.
    pub ready_batches: usize,
    /// The workers' time, by stage in pipeline order.
    pub stages: Vec<StageStats>,
    /// How often each path was taken, such as `images_decoded_in_part`.
    pub events: BTreeMap<&'static str, u64>,
    /// Batch memory.
    pub memory: MemoryStats,
    /// Requests, and what was read ahead.
    pub io: IoStats,
    /// Hits, misses and bytes by tier, if the dataset has a cache.
    pub cache: Option<CacheStats>,
    /// The worker processes, if samples are made in any.
    pub processes: Option<ProcessStats>,
}

/// What the dataset has asked of its storage since the loader was made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct IoStats {
    /// Requests to servers, retries and hedges included.
    pub requests: u64,
    /// The bytes that they brought.
    pub bytes: u64,
    /// Requests that repeated or resumed a failed one.
    pub retries: u64,
    /// Requests that doubled a slow one.
    pub hedges: u64,
    /// Reads that one copy failed and a mirror served.
    pub failovers: u64,
    /// Blocks and ranges that were loaded, from servers or from local files.
    pub loads: u64,
    /// Those of them that were not read ahead, so that a worker waited for the whole load.
    pub unplanned_loads: u64,
    /// The part of `memory` that is set aside for them.
    pub read_ahead_budget: u64,
    /// The bytes of those that are in memory or on their way.
    pub read_ahead: u64,
    /// The most that there have been.
    pub read_ahead_peak: u64,
}

impl IoStats {
    fn new(workers: &Workers) -> Self {
        let Traffic { requests, bytes, retries, hedges, failovers, loads, unplanned_loads } =
            workers.traffic();
        let [read_ahead_budget, read_ahead, read_ahead_peak] = workers.read_ahead_bytes();
        Self {
            requests,
            bytes,
            retries,
            hedges,
            failovers,
            loads,
            unplanned_loads,
            read_ahead_budget,
            read_ahead,
            read_ahead_peak,
        }
    }
}

/// A loader's worker processes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProcessStats {
    /// Those that are running.
    pub pids: Vec<u32>,
    /// How many have died and been replaced.
    pub deaths: u64,
    /// The memory that is shared with them, with the batches that the caller holds.
    pub shared_bytes: usize,
}

/// Slow samples, and what was done about them. Prefetched samples count too.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SlowStats {
    /// The seconds past which a sample counts as slow: a running percentile.
    pub threshold_seconds: Option<f64>,
    /// The samples that did.
    pub samples: u64,
    /// The samples that were predicted to be slow, and started before their turn.
    pub started_early: u64,
    /// The samples that went into a later batch than their own.
    pub overtaken: u64,
    /// The most batches by which one did.
    pub largest_slip: u64,
    /// The samples that ran so long that the watchdog took note.
    pub stragglers: u64,
    /// Those of them that are still running.
    pub running_stragglers: Vec<Straggler>,
    /// The samples that were given up after `timeout`.
    pub timeouts: u64,
    /// The threads that are still stuck in those.
    pub stuck_threads: usize,
}

/// The time of one stage: `read`, an op, a callable or `collate`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StageStats {
    /// The stage's name.
    pub name: String,
    /// Its time, summed over the workers. An image's fused pass counts towards its last op.
    pub seconds: f64,
    /// That time over the samples made.
    pub microseconds_per_sample: f64,
}

/// Batch memory, in bytes. Batches that the caller holds are not counted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The limit on `prefetched` plus `idle`.
    pub budget: usize,
    /// In batches that are being filled or wait to be handed over.
    pub prefetched: usize,
    /// In buffers that wait to be used again.
    pub idle: usize,
    /// The most that `prefetched` has been.
    pub peak: usize,
    /// How many buffers were allocated.
    pub buffers_allocated: u64,
    /// How many times a buffer was used again instead.
    pub buffers_reused: u64,
}

/// What has been handed over.
#[derive(Default)]
pub struct Delivered {
    batches: u64,
    samples: u64,
    stand_ins: u64,
    errors: u64,
    recent_errors: VecDeque<String>,
    time: Duration,
    first_batch: Option<Duration>,
    /// The start of the pass, or its latest batch.
    latest: Option<Instant>,
}

impl Delivered {
    pub fn begin_pass(&mut self) {
        (self.latest, self.first_batch) = (Some(Instant::now()), None);
    }

    pub fn count(&mut self, batch: &Batch) {
        let now = Instant::now();
        let time = self.latest.replace(now).map_or(Duration::ZERO, |before| now - before);
        self.time += time;
        self.first_batch.get_or_insert(time);
        let valid = batch.valid.iter().filter(|&&valid| valid).count();
        self.batches += 1;
        self.samples += valid as u64;
        self.stand_ins += (batch.rows() - valid) as u64;
        self.errors += batch.replaced.len() as u64;
        self.recent_errors.extend(batch.replaced.iter().map(ToString::to_string));
        self.recent_errors.drain(..self.recent_errors.len().saturating_sub(RECENT_ERRORS));
    }
}

impl Stats {
    pub(crate) fn new(workers: &Workers, delivered: &Delivered, epoch: u64) -> Self {
        let timers = &workers.dataset().pipeline.timers;
        let seconds = delivered.time.as_secs_f64();
        let mut order: Vec<usize> = (0..timers.len()).collect();
        order.sort_by_key(|&timer| timers[timer].0);
        let running_stragglers = workers.stragglers();
        let processes = workers.fleet().map(|fleet| fleet.stats());
        let io = IoStats::new(workers);
        workers.read(|state| {
            let (counts, window) = (state.scheduler.counts(), state.scheduler.window());
            let stage = |timer: usize| {
                let seconds = state.meter.spent.get(timer).map_or(0.0, Duration::as_secs_f64);
                let microseconds_per_sample = seconds * 1e6 / counts.made.max(1) as f64;
                StageStats { name: timers[timer].1.clone(), seconds, microseconds_per_sample }
            };
            let pool = window.pool().counts();
            Stats {
                epoch,
                batches: delivered.batches,
                samples: delivered.samples,
                stand_ins: delivered.stand_ins,
                errors: delivered.errors,
                recent_errors: delivered.recent_errors.iter().cloned().collect(),
                seconds,
                wait_seconds: state.waited.as_secs_f64(),
                samples_per_second: if seconds > 0.0 {
                    delivered.samples as f64 / seconds
                } else {
                    0.0
                },
                first_batch_seconds: delivered.first_batch.map(|time| time.as_secs_f64()),
                workers: state.workers(),
                peak_workers: state.peak_workers,
                slow: SlowStats {
                    threshold_seconds: state.scheduler.spread().map(|spread| spread.slow),
                    samples: counts.slow,
                    started_early: counts.started_early,
                    overtaken: counts.overtaken,
                    largest_slip: counts.largest_slip,
                    stragglers: state.stragglers_seen,
                    running_stragglers,
                    timeouts: state.timeouts,
                    stuck_threads: state.stuck_threads(),
                },
                ready_batches: window.ready(),
                stages: order.into_iter().map(stage).collect(),
                events: state.meter.events.iter().copied().collect(),
                io,
                cache: workers.caching(),
                processes,
                memory: MemoryStats {
                    budget: workers.settings().limits.memory,
                    prefetched: window.charged_bytes(),
                    idle: pool.idle_bytes,
                    peak: window.peak_bytes(),
                    buffers_allocated: pool.allocated,
                    buffers_reused: pool.reused,
                },
            }
        })
    }
}
