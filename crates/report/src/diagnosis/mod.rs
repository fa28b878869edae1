//! Finds a loader's bottleneck, the evidence for it, and recommendations.
//!
//! The training step, the cores, the GIL and the workers each put a ceiling on throughput. If
//! throughput is at one of the ceilings, that is the bottleneck. If it is well below all of them,
//! something is keeping the workers idle.

mod cluster;
mod profile;
mod recommendations;
#[cfg(test)]
mod tests;

use feedline_core::units::{format_bytes, format_number, format_seconds};
use feedline_telemetry::{Front, StageKind};
use serde::Serialize;

use self::profile::{CachePoint, StageCost};
pub use self::profile::{Profile, Setup, Tail, costs};
pub use self::recommendations::{DEFAULT_SLIP, Recommendation};

/// A data wait below this share of the time is not worth reporting.
const NEGLIGIBLE_WAIT: f64 = 0.05;
/// One kind of work can be the bottleneck once it takes this share of the workers' time.
const LARGE_SHARE: f64 = 0.4;
/// Above this utilisation, the cores count as saturated.
const BUSY_CORES: f64 = 0.85;
/// Below this utilisation, the workers count as partly idle.
const BUSY_WORKERS: f64 = 0.6;

/// The kind of bottleneck that limits a training loop's throughput.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bottleneck {
    /// The training loop itself, which rarely waits for data.
    Loop,
    /// I/O-bound: the workers wait for reads.
    Storage,
    /// CPU-bound: a stage saturates the workers or the cores.
    Compute,
    /// Python transforms contend for the GIL.
    Gil,
    /// A transform blocks, for example on a server.
    Blocking,
    /// A few samples take far longer than the rest.
    SlowSamples,
    /// The memory budget is too small to keep enough work in flight.
    Memory,
    /// The copy to the device.
    Transfer,
    /// A dataset, an iterable or a sampler that runs outside the engine.
    Source,
    /// The workers are partly idle, yet batches arrive late.
    HandOver,
}

/// A diagnosis of recent throughput: the bottleneck, the evidence and recommendations.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The kind of bottleneck.
    pub bottleneck: Bottleneck,
    /// The stage responsible, if there is one.
    pub stage: Option<String>,
    /// The bottleneck in a few words, such as `DecodeImage (CPU-bound)`.
    pub summary: String,
    /// The supporting measurements, as sentences.
    pub evidence: Vec<String>,
    /// Recommendations. Changes of arguments come first, ordered by predicted gain.
    pub remedies: Vec<Recommendation>,
    /// The length of the recent period that the diagnosis and the fields below cover.
    pub seconds: f64,
    /// The measured throughput.
    pub samples_per_second: f64,
    /// The share of time in which the training loop was not waiting for data.
    pub utilisation: f64,
    /// The throughput that storage allows, if that is known to be the lowest ceiling.
    pub storage_samples_per_second: Option<f64>,
    /// The duration of a training step, excluding the wait for data.
    pub step_seconds: f64,
    /// The CPU time per sample of the whole process and its workers.
    pub cpu_seconds_per_sample: f64,
    /// The predicted CPU time per sample with a warm cache.
    pub cached_cpu_seconds_per_sample: f64,
    /// The predicted size of a sample in that cache.
    pub cached_bytes_per_sample: f64,
}

/// The result of one diagnostic rule.
struct Finding<'a> {
    bottleneck: Bottleneck,
    stage: Option<&'a StageCost>,
    summary: String,
    evidence: Vec<String>,
    recommendations: Vec<Recommendation>,
}

impl<'a> Finding<'a> {
    fn new(bottleneck: Bottleneck, summary: impl Into<String>, evidence: Vec<String>) -> Self {
        Self {
            bottleneck,
            stage: None,
            summary: summary.into(),
            evidence,
            recommendations: Vec::new(),
        }
    }

    fn in_stage(self, stage: &'a StageCost) -> Self {
        Self { stage: Some(stage), ..self }
    }

    fn with_recommendations(
        self,
        recommendations: impl IntoIterator<Item = Option<Recommendation>>,
    ) -> Self {
        Self { recommendations: recommendations.into_iter().flatten().collect(), ..self }
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Profile {
    /// Applies the rules in order, and takes the first that matches. Returns `None` without data.
    pub fn diagnose(&self) -> Option<Diagnosis> {
        let recent =
            Some(&self.recent).filter(|recent| recent.samples > 0.0 && recent.seconds > 0.0)?;
        let rules = [
            Self::gil_in_training_loop,
            Self::training_loop,
            Self::outside_engine,
            Self::cluster,
            Self::gil,
            Self::memory,
            Self::storage,
            Self::slow_samples,
            Self::idle_workers,
            Self::blocking,
            Self::compute,
        ];
        let Finding { bottleneck, stage, summary, mut evidence, mut recommendations } =
            rules.iter().find_map(|rule| rule(self))?;
        let storage_limit = self.storage_rate().filter(|_| bottleneck != Bottleneck::Storage);
        evidence.extend(storage_limit.map(|rate| {
            format!("storage delivers only {} samples/s, and becomes the bottleneck once the prefetched data runs out", format_number(rate))
        }));
        let is_argument = |recommendation: &Recommendation| {
            recommendation.change.as_object().is_some_and(|all| !all.is_empty())
        };
        // Among similar gains, the stable sort keeps the simpler change, which is listed first.
        recommendations.sort_by_key(|recommendation| {
            (!is_argument(recommendation), -(recommendation.gain.ln() / 0.1) as i64)
        });
        Some(Diagnosis {
            bottleneck,
            stage: stage.map(|cost| cost.stage.name.clone()),
            summary,
            evidence,
            remedies: recommendations,
            seconds: recent.seconds,
            samples_per_second: recent.rate(),
            utilisation: 1.0 - recent.stalled_share(),
            storage_samples_per_second: storage_limit
                .or((bottleneck == Bottleneck::Storage).then(|| recent.rate())),
            step_seconds: self.step_seconds(),
            cpu_seconds_per_sample: self.cpu(),
            cached_cpu_seconds_per_sample: (self.after_cache(CachePoint::Prefix, |cost| cost.cpu)
                + self.loop_cpu())
            .min(self.cpu()),
            cached_bytes_per_sample: self.cached_bytes(),
        })
    }

    fn is_saturated(&self) -> bool {
        self.busy_cores() > BUSY_CORES * self.usable_cores()
    }

    fn is_contended(&self) -> bool {
        self.usable_cores() < BUSY_CORES * self.cores as f64
    }

    /// The share of time in which the workers were busy.
    fn worker_utilisation(&self) -> f64 {
        (self.work() * self.recent.processed / self.recent.worker_seconds).min(1.0)
    }

    fn machine_usage(&self) -> String {
        let busy = format_number(self.busy_cores());
        let cores = self.cores;
        let contention = (self.is_contended() && self.recent.stalled_share() >= NEGLIGIBLE_WAIT)
            .then_some(", and other programs competed for the rest");
        let share = percent(self.worker_utilisation());
        let workers = match self.recent.worker_seconds / self.recent.seconds {
            0.0 => "there are no workers".into(),
            ..1.5 => format!("the only worker was busy {share} of the time"),
            count => format!("{count:.0} workers were busy {share} of the time"),
        };
        format!("{workers}; {busy} of {cores} cores were busy{}", contention.unwrap_or_default())
    }

    fn share_of_work(&self, cost: &StageCost) -> String {
        let name = &cost.stage.name;
        let time = format_seconds(cost.wall);
        let share = percent(cost.wall / self.work());
        format!("{name} takes {time} per sample, {share} of the workers' time")
    }

    fn training_loop(&self) -> Option<Finding<'_>> {
        (self.recent.stalled_share() < NEGLIGIBLE_WAIT).then(|| {
            let mut evidence =
                vec![format!("a training step takes {}", format_seconds(self.step_seconds()))];
            evidence.extend((self.recent.processed > 0.0).then(|| self.machine_usage()));
            Finding::new(Bottleneck::Loop, "the training loop (not data loading)", evidence)
        })
    }

    fn outside_engine(&self) -> Option<Finding<'_>> {
        let recent = &self.recent;
        let each = |seconds: f64| format_seconds(seconds / recent.batches);
        if recent.transfer > recent.waited.max(recent.waited_inline) {
            let evidence = vec![
                format!("it blocks the training loop for {} per batch", each(recent.transfer)),
                "to copy fewer bytes, keep uint8, or end the pipeline with Normalize, which then runs on the device".into(),
            ];
            return Some(Finding::new(Bottleneck::Transfer, "the device transfer", evidence));
        }
        let wait = each(recent.waited_inline);
        let evidence = vec![format!("the training loop waits {wait} per batch for it")];
        let mut workers = None;
        let summary = match self.front {
            Front::DropIn if self.costs.is_empty() && self.setup.workers == 0 => {
                workers = self.first_workers();
                "the dataset (it runs on the training thread)"
            }
            Front::DropIn if self.costs.is_empty() => {
                "the iterable dataset (each worker reads its own copy)"
            }
            _ if recent.waited_inline <= recent.waited => return None,
            Front::Iterable => "the iterable (one thread reads it; move its work into a map)",
            Front::Loader => "the followed source (new samples arrive too slowly)",
            Front::DropIn => "the sampler and batch unpacking (they run on the training thread)",
        };
        Some(Finding::new(Bottleneck::Source, summary, evidence).with_recommendations([workers]))
    }

    /// The loop hardly waits for batches, but only because its own steps wait for the GIL.
    fn gil_in_training_loop(&self) -> Option<Finding<'_>> {
        let recent = &self.recent;
        let barely_keeps_up =
            self.worker_utilisation() > 0.9 && recent.processed < 1.25 * recent.samples;
        let evidence = "the workers barely keep up, and each training step waits for the GIL too";
        self.gil_contention(evidence.into())
            .filter(|_| recent.stalled_share() < NEGLIGIBLE_WAIT && barely_keeps_up)
    }

    fn gil(&self) -> Option<Finding<'_>> {
        let held = self.recent.gil_held / self.recent.gil_tries;
        let evidence = format!(
            "a worker held the GIL {} of the times that the training loop needed it",
            percent(held)
        );
        self.gil_contention(evidence).filter(|_| held >= 0.5)
    }

    /// Callables on several threads block, and together use about one core.
    fn gil_contention(&self, evidence: String) -> Option<Finding<'_>> {
        let recent = &self.recent;
        let calls = |part: fn(&StageCost) -> f64| self.sum_of(StageKind::Callable, part);
        let [computing, queued] = [calls(|cost| cost.cpu), calls(|cost| cost.queued)]
            .map(|time| time * recent.processed / recent.seconds);
        let uses_one_core = computing + queued > 0.5 && computing < 1.3;
        let is_serialised = calls(StageCost::blocked) > 0.2 * self.work() && uses_one_core;
        let is_callable = |cost: &StageCost| cost.stage.kind == StageKind::Callable;
        let cost = self.costliest(|cost| if is_callable(cost) { cost.cpu } else { -1.0 })?;
        (is_serialised && !self.setup.in_processes && self.cores > 1).then(|| {
            let cpu = format_seconds(cost.cpu);
            let share = format!("{}, of which only {cpu} is CPU time", self.share_of_work(cost));
            let summary = format!("the Python transform {} (GIL-bound)", cost.stage.name);
            Finding::new(Bottleneck::Gil, summary, vec![share, evidence, self.machine_usage()])
                .in_stage(cost)
                .with_recommendations([self.processes()])
        })
    }

    fn waits_for_reads(&self) -> bool {
        let reads = |cost: &StageCost| {
            matches!(cost.stage.kind, StageKind::Read | StageKind::Cache)
                || cost.stage.name == "ReadFile"
        };
        self.sum(|cost| if reads(cost) { cost.blocked() } else { 0.0 }) >= LARGE_SHARE * self.work()
    }

    fn memory(&self) -> Option<Finding<'_>> {
        let recent = &self.recent;
        let setup = &self.setup;
        let share = recent.stalls_for_memory / recent.stalls.max(1.0);
        let evidence = if self.waits_for_reads() && self.is_short_of_read_ahead() {
            let budget = format_bytes(setup.read_ahead.0);
            let loads = format_number(self.loads_in_flight());
            format!("only {budget} is left for prefetching, which allows {loads} concurrent loads")
        } else if share >= 0.5 && self.tail.is_none_or(|_| !setup.in_order) {
            let [batch, budget] = [setup.batch_bytes, setup.batch_budget].map(format_bytes);
            format!(
                "a batch takes {batch} of the {budget} budget, which was exhausted during {} of the waits for data",
                percent(share)
            )
        } else {
            return None;
        };
        let more_memory = self.more_memory()?;
        let evidence = vec![evidence, self.machine_usage()];
        let finding = Finding::new(Bottleneck::Memory, "the memory budget (too small)", evidence);
        Some(finding.with_recommendations([Some(more_memory)]))
    }

    fn storage(&self) -> Option<Finding<'_>> {
        let recent = &self.recent;
        // With block reads, it is normal that only a few reads are slow. With direct reads, those
        // are slow samples.
        let is_tail = self.setup.reads_directly && self.out_of_order(false).is_some();
        let cost = self
            .costliest(StageCost::blocked)
            .filter(|_| self.waits_for_reads() && !self.is_saturated() && !is_tail)?;
        let mut evidence = vec![self.blocked_share(cost)];
        evidence.extend((recent.loads > 0.0).then(|| {
            let time = format_seconds(recent.load_seconds / recent.loads);
            let loads = format_number(self.loads_in_flight());
            let fetched = format_bytes((recent.fetched_bytes / recent.seconds) as u64);
            let rate = (recent.fetched_bytes > 0.0).then(|| format!(", fetching {fetched}/s"));
            let rate = rate.unwrap_or_default();
            format!("load latency is {time}, with {loads} concurrent loads{rate}")
        }));
        evidence.push(self.machine_usage());
        let summary = "storage (I/O-bound)";
        let has_no_loads = recent.loads == 0.0;
        let workers = self.more_workers().filter(|_| has_no_loads);
        let threads = self.threads().filter(|_| has_no_loads);
        let finding = Finding::new(Bottleneck::Storage, summary, evidence).in_stage(cost);
        Some(finding.with_recommendations([self.more_requests(), workers, threads, self.cache()]))
    }

    fn slow_samples(&self) -> Option<Finding<'_>> {
        let tail = self.tail.filter(|_| !self.is_saturated())?;
        let blocks = self.sum(StageCost::blocked) >= LARGE_SHARE * self.work();
        // Reordering does not help busy workers, unless the pool can grow to hide their waits.
        let has_spare = self.setup.workers > 1 && self.worker_utilisation() < 0.9;
        // On a contended machine, samples are slow because they wait for a core.
        let may_grow = self.setup.max_workers.is_some();
        let could_overtake =
            if blocks { has_spare || may_grow } else { has_spare && !self.is_contended() };
        let blocks_workers = blocks && tail.work >= LARGE_SHARE;
        let recommendations = [
            self.out_of_order(false).filter(|_| could_overtake),
            self.out_of_order(true).filter(|_| blocks_workers),
        ];
        let [median, max] = [tail.median, tail.max].map(format_seconds);
        let share = format_number(100.0 * tail.share);
        let work = percent(tail.work);
        let mut evidence = vec![format!(
            "{share}% of the samples take {work} of the workers' time: up to {max}, against a median of {median}"
        )];
        evidence.extend(
            self.slowest.iter().map(|(key, stage)| format!("the slowest is {key:?}, in {stage}")),
        );
        evidence.push(self.machine_usage());
        let slowest = self.slowest.as_ref().map(|(_, stage)| stage);
        let cost = self.costs.iter().find(|cost| slowest == Some(&cost.stage.name));
        let summary = "a few slow samples (tail latency)";
        let finding =
            Finding { stage: cost, ..Finding::new(Bottleneck::SlowSamples, summary, evidence) };
        let can_help = recommendations.iter().any(Option::is_some);
        can_help.then(|| finding.with_recommendations(recommendations))
    }

    fn idle_workers(&self) -> Option<Finding<'_>> {
        let is_idle = self.setup.workers > 0 && self.worker_utilisation() < BUSY_WORKERS;
        (is_idle && !self.is_saturated() && !self.is_contended()).then(|| {
            let evidence = vec![
                self.machine_usage(),
                format!(
                    "a batch is {} of work; larger batches or longer epochs have less overhead",
                    format_seconds(self.work() * self.setup.rows as f64)
                ),
            ];
            let prefetch = self.deeper_prefetch().filter(|_| self.front == Front::DropIn);
            let summary = "batch delivery (the workers are partly idle)";
            Finding::new(Bottleneck::HandOver, summary, evidence).with_recommendations([prefetch])
        })
    }

    fn blocked_share(&self, cost: &StageCost) -> String {
        let blocked = percent(cost.blocked() / cost.wall);
        format!("{}, and is blocked for {blocked} of that", self.share_of_work(cost))
    }

    fn blocking(&self) -> Option<Finding<'_>> {
        let blocks =
            self.sum(StageCost::blocked) >= LARGE_SHARE * self.work() && !self.is_saturated();
        let cost = self.costliest(StageCost::blocked).filter(|_| blocks)?;
        let evidence = vec![self.blocked_share(cost), self.machine_usage()];
        let summary = format!("{} (blocked)", stage_label(cost));
        let finding = Finding::new(Bottleneck::Blocking, summary, evidence).in_stage(cost);
        Some(finding.with_recommendations([self.more_workers(), self.threads(), self.cache()]))
    }

    fn compute(&self) -> Option<Finding<'_>> {
        let cost = self.costliest(|cost| cost.cpu)?;
        let mut evidence = vec![self.share_of_work(cost), self.machine_usage()];
        let rest = 1.0 - self.sum(|cost| cost.cpu) / self.cpu();
        let others = "the training loop, block loading and other threads";
        evidence.extend(
            (rest > 0.3).then(|| format!("{} of the CPU time went to {others}", percent(rest))),
        );
        let workers = self.more_workers();
        let cores = self.more_cores().filter(|_| self.is_saturated());
        // More threads would only queue for the GIL.
        let is_python = cost.stage.kind == StageKind::Callable && !self.setup.in_processes;
        let workers =
            if is_python && self.setup.workers < self.cores { self.processes() } else { workers };
        let summary = format!("{} (CPU-bound)", stage_label(cost));
        let finding = Finding::new(Bottleneck::Compute, summary, evidence).in_stage(cost);
        Some(finding.with_recommendations([workers, self.cache(), cores]))
    }
}

fn stage_label(cost: &StageCost) -> String {
    match cost.stage.kind {
        StageKind::Callable => format!("the transform {}", cost.stage.name),
        StageKind::Op => cost.stage.name.clone(),
        StageKind::Read => "reading".into(),
        StageKind::Cache => "the cache".into(),
        _ => "collation".into(),
    }
}
