//! What a verdict is drawn from, and the rates that the loader could reach at best.

use feedline_core::{Access, Flight, byte_len, cache_root};

use crate::measure::{Front, Stage, StageKind, Tally, Times, is_cached_unasked};
use crate::pipeline::{Branch, Edit, Pipeline};
use crate::workers::{Placement, Shared};
use crate::{RemoteStats, machine};

/// A sample is in the tail past so many times the median, and at least so many seconds.
const TAIL_FACTOR: f64 = 8.0;
const LEAST_TAIL_SECONDS: f64 = 5e-3;
const LEAST_TAIL_WORK: f64 = 0.15;
/// What a hit costs, measured on images: a lookup, and checking and reading its bytes.
const HIT_SECONDS: f64 = 20e-6;
const HIT_SECONDS_PER_BYTE: f64 = 1e-10;

/// The seconds that a stage takes of one sample.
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

/// What a cache holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kept {
    /// The samples as they are stored.
    Records,
    /// The samples after the last step that can be cached.
    Prefix,
}

impl Kept {
    fn spares(self, stage: &Stage) -> bool {
        stage.kind == StageKind::Cache
            || stage.is_cacheable && (self == Self::Prefix || stage.kind == StageKind::Read)
    }
}

/// The few samples that take far longer than the rest.
#[derive(Clone, Copy, Debug)]
pub struct Tail {
    pub median: f64,
    pub longest: f64,
    /// Their share of the samples, and of the work.
    pub share: f64,
    pub work: f64,
}

impl Tail {
    pub fn of(times: &Times) -> Option<Self> {
        let median = times.quantile(0.5);
        let slow =
            times.each().filter(|&(time, _)| time > LEAST_TAIL_SECONDS.max(TAIL_FACTOR * median));
        let (count, sum) = slow
            .fold((0, 0.0), |(all, sum), (time, count)| (all + count, sum + time * count as f64));
        let (share, work) = (count as f64 / times.count() as f64, (sum / times.sum).min(1.0));
        (work >= LEAST_TAIL_WORK).then(|| Self {
            median,
            longest: times.quantile(1.0),
            share,
            work,
        })
    }
}

/// How the engine is set.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    pub workers: usize,
    /// It is there if the pool sizes itself.
    pub most_workers: Option<usize>,
    pub in_processes: bool,
    pub remote: Option<RemoteStats>,
    pub slip: Option<u64>,
    pub in_order: bool,
    pub rows: usize,
    pub batch_bytes: u64,
    pub batch_budget: u64,
    pub fixed_depth: Option<usize>,
    /// The budget for reading ahead, and the most of it that was used.
    pub read_ahead: (u64, u64),
    pub flight: Option<Flight>,
    pub reads_directly: bool,
    pub is_remote: bool,
    pub is_sql: bool,
    /// The samples without their repeats, and the stored size of one.
    pub samples: u64,
    pub stored_bytes: f64,
    /// Whether it has a cache, and whether that has run out of room.
    pub cache: Option<bool>,
    /// The disk that a new one may take, and how much of it would stay in the page cache.
    pub cache_room: u64,
    pub page_cache: u64,
    /// The bytes of a sample after the last step that can be cached, if its schema says.
    pub declared_cached_bytes: Option<usize>,
}

impl Setup {
    pub fn of(engine: &Shared) -> Self {
        let (settings, dataset, [budget, _, peak]) =
            (engine.settings(), engine.dataset(), engine.read_ahead_bytes());
        let (workers, limits, batch_bytes) = engine.read(|state| {
            let window = state.scheduler.window();
            (state.workers(), window.limits, window.forecast().unwrap_or(0) as u64)
        });
        let (samples, stored_bytes) = dataset.footprint();
        let free = cache_root().ok().and_then(|root| machine::free_bytes(&root));
        let is_full = |stats: feedline_cache::CacheStats| {
            stats.disk.refused > 0 || stats.disk.budget == 0 && stats.memory.refused > 0
        };
        Self {
            workers,
            most_workers: settings.most_workers,
            in_processes: settings.placement != Placement::Thread,
            remote: engine.remote_stats(),
            slip: settings.policy.slip,
            in_order: settings.policy.slip.is_none() && limits.overtaking == 0,
            rows: limits.rows,
            batch_bytes,
            batch_budget: limits.memory as u64,
            fixed_depth: limits.batches,
            read_ahead: (budget, peak),
            flight: dataset.flight(),
            reads_directly: dataset.access() == Access::Direct,
            is_remote: dataset.is_remote(),
            is_sql: dataset.sources().any(|source| source.has_query),
            samples,
            stored_bytes,
            cache: engine.caching().map(is_full),
            declared_cached_bytes: dataset
                .pipeline
                .branches()
                .next()
                .and_then(declared_cached_bytes),
            cache_room: free.unwrap_or(0) / 2,
            page_cache: feedline_cache::page_cache_share(machine::allowed_memory() as u64),
        }
    }
}

fn declared_cached_bytes(branch: &Branch) -> Option<usize> {
    let is_fixed = |edit: &&Edit| !matches!(edit, Edit::Step(step) if !is_cached_unasked(step));
    let edits =
        branch.edits.iter().take_while(is_fixed).filter(|edit| !matches!(edit, Edit::Cache(_)));
    let prefix = Branch {
        source: branch.source.clone(),
        edits: edits.cloned().collect(),
        auto: None,
        travels: false,
    };
    let schema =
        Some(Pipeline::compile(vec![prefix]).ok()?.schema).filter(|schema| !schema.open)?;
    schema
        .fields
        .iter()
        .map(|field| field.likely_layout().map(|(dtype, shape)| byte_len(dtype, &shape)))
        .sum()
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub front: Front,
    pub cores: usize,
    pub recent: Tally,
    pub costs: Vec<StageCost>,
    /// The least time that a sample has spent in user code.
    pub quickest_call: f64,
    pub tail: Option<Tail>,
    /// The slowest sample's key, and the stage that it spent most in.
    pub slowest: Option<(String, String)>,
    pub setup: Setup,
}

/// Each stage's part of a sample, over `recent`.
pub fn costs(stages: &[Stage], recent: &Tally) -> Vec<StageCost> {
    let cost = |(stage, (seconds, probed)): (&Stage, &(f64, feedline_core::meter::Probed))| {
        let wall = seconds.max(0.0) / recent.made.max(1.0);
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
    // The probes may have missed a few long waits, but the system's clocks miss nothing.
    let sum = |part: fn(&StageCost) -> f64| costs.iter().map(part).sum::<f64>();
    let (cpu, queued) = (sum(|cost| cost.cpu), sum(|cost| cost.queued));
    // Without workers, the thread's clocks count the loop's step as well.
    let has_workers = recent.worker_seconds > 0.0;
    let share = measured_cpu(recent).map_or(1.0, |all| all / cpu);
    if share < 0.8 {
        let missed = (1.0 - share) * (cpu + queued);
        let all_queued = if has_workers { recent.queued / recent.made } else { 0.0 };
        let for_a_core = (all_queued - share * queued).max(0.0).min(missed);
        for cost in &mut costs {
            let part = (cost.cpu + cost.queued) / (cpu + queued);
            (cost.cpu, cost.queued) = (share * cost.cpu, share * cost.queued + part * for_a_core);
        }
    }
    // Or they met too many, as under the GIL.
    let share = recent.computed / recent.made / cpu;
    if share > 1.25 && share.is_finite() && has_workers {
        for cost in &mut costs {
            cost.cpu = (share * cost.cpu).min(cost.wall - cost.queued);
        }
    }
    costs
}

fn measured_cpu(recent: &Tally) -> Option<f64> {
    (recent.cpu_made > 0.0)
        .then(|| recent.cpu / recent.cpu_made + recent.cpu_elsewhere / recent.made)
}

impl Facts {
    pub fn sum(&self, part: impl Fn(&StageCost) -> f64) -> f64 {
        self.costs.iter().map(part).sum()
    }

    pub fn sum_of(&self, kind: StageKind, part: impl Fn(&StageCost) -> f64) -> f64 {
        self.sum(|cost| if cost.stage.kind == kind { part(cost) } else { 0.0 })
    }

    pub fn largest(&self, part: impl Fn(&StageCost) -> f64) -> Option<&StageCost> {
        self.costs.iter().max_by(|a, b| part(a).total_cmp(&part(b)))
    }

    /// A worker's seconds for one sample.
    pub fn work(&self) -> f64 {
        self.sum(|cost| cost.wall).max(f64::MIN_POSITIVE)
    }

    /// The same, if it always had a core.
    pub fn unhindered_work(&self) -> f64 {
        self.sum(|cost| cost.wall - cost.queued).max(f64::MIN_POSITIVE)
    }

    /// The CPU seconds for one sample: the workers', the loop's and any other thread's.
    pub fn cpu(&self) -> f64 {
        let without_workers =
            (self.recent.made == 0.0).then(|| self.busy_cores() / self.recent.rate());
        let cpu = without_workers
            .or(measured_cpu(&self.recent))
            .unwrap_or_else(|| self.sum(|cost| cost.cpu));
        if cpu.is_finite() { cpu.max(1e-12) } else { 1e-12 }
    }

    pub fn loop_cpu(&self) -> f64 {
        let Tally { loop_cpu, cpu_span, .. } = self.recent;
        // Without workers the loop's thread does their work too.
        let has_own_thread = cpu_span > 0.0 && self.setup.workers > 0;
        if has_own_thread {
            loop_cpu / cpu_span / self.recent.rate().max(f64::MIN_POSITIVE)
        } else {
            0.0
        }
    }

    pub fn busy_cores(&self) -> f64 {
        let Tally { cpu, cpu_span, cpu_elsewhere, seconds, .. } = self.recent;
        // Actors have cores of their own.
        [(cpu, cpu_span), (if self.setup.remote.is_some() { 0.0 } else { cpu_elsewhere }, seconds)]
            .iter()
            .filter(|(_, span)| *span > 0.0)
            .map(|(cpu, span)| cpu / span)
            .sum()
    }

    /// The cores, less what other programs take of them.
    pub fn usable_cores(&self) -> f64 {
        let (cpu, queued, cores) =
            (self.sum(|cost| cost.cpu), self.sum(|cost| cost.queued), self.cores as f64);
        // Threads that wake for a moment queue briefly on any machine.
        let is_crowded = queued > 0.25 * cpu && cpu + queued > 0.3 * self.work();
        let share = if is_crowded { cpu / (cpu + queued) } else { 1.0 };
        (share * cores).max(self.busy_cores()).min(cores)
    }

    /// The loop's own seconds for one batch.
    pub fn step(&self) -> f64 {
        (self.recent.seconds - self.recent.stalled()) / self.recent.batches
    }

    /// The rate of a loop that never waits for the workers.
    pub fn demand(&self) -> f64 {
        let Tally { samples, seconds, waited, .. } = self.recent;
        samples / (seconds - waited).max(1e-9)
    }

    /// The rate at which the cores are used up.
    pub fn cpu_ceiling(&self) -> f64 {
        self.usable_cores() / self.cpu()
    }

    /// The workers that there may be.
    pub fn allowed_workers(&self) -> usize {
        self.setup.most_workers.unwrap_or(self.setup.workers).max(1)
    }

    /// The rate of so many workers that never idle, as far as the cores and the loop go along.
    pub fn rate_with(&self, workers: usize) -> f64 {
        (workers as f64 / self.unhindered_work()).min(self.cpu_ceiling()).min(self.demand())
    }

    /// The bytes of one sample in a cache.
    pub fn cached_bytes(&self) -> f64 {
        let decodes = self
            .costs
            .iter()
            .any(|cost| cost.stage.is_cacheable && cost.stage.name == "DecodeImage");
        let decoded = if decodes { self.recent.decoded_bytes / self.missed() } else { 0.0 };
        // What a callable gives is known only from the batches.
        let has_callable = self
            .costs
            .iter()
            .any(|cost| cost.stage.is_cacheable && cost.stage.kind == StageKind::Callable);
        let made = if has_callable {
            self.setup.batch_bytes as f64 / self.setup.rows.max(1) as f64
        } else {
            decoded.max(self.setup.stored_bytes)
        };
        self.setup.declared_cached_bytes.map_or(made, |bytes| bytes as f64)
    }

    fn missed(&self) -> f64 {
        let Tally { made, cache_misses, .. } = self.recent;
        if self.setup.cache.is_some() { cache_misses.min(made) } else { made }.max(1.0)
    }

    /// The part of a sample's time that is left when a cache has it, with the hit itself.
    pub fn after_cache(&self, kept: Kept, part: impl Fn(&StageCost) -> f64) -> f64 {
        let left = self.sum(|cost| if kept.spares(&cost.stage) { 0.0 } else { part(cost) });
        HIT_SECONDS + HIT_SECONDS_PER_BYTE * self.bytes_of(kept) + left
    }

    pub fn bytes_of(&self, kept: Kept) -> f64 {
        match kept {
            Kept::Records => self.setup.stored_bytes,
            Kept::Prefix => self.cached_bytes(),
        }
    }

    /// The rate of a store that was asked for all it could give, and fell behind the workers.
    pub fn rate_of_store(&self) -> Option<f64> {
        let (recent, setup) = (&self.recent, &self.setup);
        let is_busy =
            setup.flight.is_some_and(|flight| self.loads_in_flight() > 0.8 * flight.limit as f64);
        (is_busy
            && setup.is_remote
            && setup.cache.is_none()
            && recent.loaded_rows < 0.8 * recent.made)
            .then(|| recent.loaded_rows / recent.seconds)
    }

    /// The loads that were under way, on average.
    pub fn loads_in_flight(&self) -> f64 {
        self.recent.load_seconds / self.recent.seconds
    }
}
