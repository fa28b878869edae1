//! What limits the loop, how that is known, and what to do about it.
//!
//! The loop's own step, the cores, the GIL and the workers each put a ceiling on the rate. If the
//! rate is at one, that is the limit. If it is well below all, something makes the workers idle.

mod cluster;
mod facts;
mod remedy;
#[cfg(test)]
mod tests;

use feedline_core::units::{format_bytes, format_number, format_seconds};
use serde::Serialize;

pub use self::facts::{Facts, Setup, Tail, costs};
use self::facts::{Kept, StageCost};
pub use self::remedy::Remedy;
use crate::measure::{Front, StageKind};

/// Below this share of the time, waiting is not worth anyone's attention.
const NEGLIGIBLE_WAIT: f64 = 0.05;
/// A kind of work is to blame from this share of the workers' time on.
const LARGE_SHARE: f64 = 0.4;
const BUSY_CORES: f64 = 0.85;

/// What limits a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bottleneck {
    /// The loop itself, which hardly waits for data.
    Loop,
    /// The workers wait for reads.
    Storage,
    /// A stage computes for as long as the workers or the cores allow.
    Compute,
    /// Python steps take turns at the GIL.
    Gil,
    /// A step waits for something, such as a server.
    Blocking,
    /// A few samples take far longer than the rest.
    SlowSamples,
    /// The budget has no room for enough work at a time.
    Memory,
    /// The copy to the device.
    Transfer,
    /// A dataset, an iterable or a sampler that runs outside the engine.
    Source,
    /// The workers have time to spare, and the batches still come late.
    HandOver,
}

/// What limits a loop of late, and what to do about it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The kind of limit.
    pub bottleneck: Bottleneck,
    /// The stage that is to blame, if one is.
    pub stage: Option<String>,
    /// The limit in a few words.
    pub summary: String,
    /// The figures that show it, in sentences.
    pub evidence: Vec<String>,
    /// What would help, with the largest gain by a change of arguments first.
    pub remedies: Vec<Remedy>,
    /// The seconds that it is drawn from. The figures below are of those too.
    pub seconds: f64,
    /// The loop's rate.
    pub samples_per_second: f64,
    /// The share of the time in which the loop did not wait for data.
    pub utilisation: f64,
    /// The rate that the store allows, if it is known to be the lowest ceiling.
    pub storage_samples_per_second: Option<f64>,
    /// The loop's own time for a batch.
    pub step_seconds: f64,
    /// The CPU time of the whole process and its workers.
    pub cpu_seconds_per_sample: f64,
    /// What would be left of that with a warm cache.
    pub cached_cpu_seconds_per_sample: f64,
    /// What a sample would take in that cache.
    pub cached_bytes_per_sample: f64,
}

struct Finding<'a> {
    bottleneck: Bottleneck,
    stage: Option<&'a StageCost>,
    summary: String,
    evidence: Vec<String>,
    remedies: Vec<Option<Remedy>>,
}

impl<'a> Finding<'a> {
    fn new(bottleneck: Bottleneck, summary: impl Into<String>, evidence: Vec<String>) -> Self {
        Self { bottleneck, stage: None, summary: summary.into(), evidence, remedies: Vec::new() }
    }

    fn in_stage(self, stage: &'a StageCost) -> Self {
        Self { stage: Some(stage), ..self }
    }

    fn mended_by(self, remedies: impl IntoIterator<Item = Option<Remedy>>) -> Self {
        Self { remedies: remedies.into_iter().collect(), ..self }
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Facts {
    pub fn verdict(&self) -> Option<Verdict> {
        let recent =
            Some(&self.recent).filter(|recent| recent.samples > 0.0 && recent.seconds > 0.0)?;
        let tests = [
            Self::the_loop,
            Self::outside,
            Self::cluster,
            Self::gil,
            Self::memory,
            Self::storage,
            Self::slow_samples,
            Self::idling,
            Self::blocking,
            Self::compute,
        ];
        let Finding { bottleneck, stage, summary, mut evidence, remedies } =
            tests.iter().find_map(|test| test(self))?;
        let draining = self.rate_of_store().filter(|_| bottleneck != Bottleneck::Storage);
        evidence.extend(draining.map(|rate| {
            format!("but the store gives only {} samples/s, which is the limit once what was read ahead is used up", format_number(rate))
        }));
        let mut remedies: Vec<Remedy> = remedies.into_iter().flatten().collect();
        let is_argument =
            |remedy: &Remedy| remedy.change.as_object().is_some_and(|all| !all.is_empty());
        // Of two that gain about the same, the one that was named first asks less.
        remedies.sort_by_key(|remedy| (!is_argument(remedy), -(remedy.gain.ln() / 0.1) as i64));
        Some(Verdict {
            bottleneck,
            stage: stage.map(|cost| cost.stage.name.clone()),
            summary,
            evidence,
            remedies,
            seconds: recent.seconds,
            samples_per_second: recent.rate(),
            utilisation: 1.0 - recent.stalled_share(),
            storage_samples_per_second: draining
                .or((bottleneck == Bottleneck::Storage).then(|| recent.rate())),
            step_seconds: self.step(),
            cpu_seconds_per_sample: self.cpu(),
            cached_cpu_seconds_per_sample: (self.after_cache(Kept::Prefix, |cost| cost.cpu)
                + self.loop_cpu())
            .min(self.cpu()),
            cached_bytes_per_sample: self.cached_bytes(),
        })
    }

    fn is_saturated(&self) -> bool {
        self.busy_cores() > BUSY_CORES * self.usable_cores()
    }

    fn is_crowded(&self) -> bool {
        self.usable_cores() < BUSY_CORES * self.cores as f64
    }

    /// The share of their time in which the workers had work.
    fn worker_use(&self) -> f64 {
        (self.work() * self.recent.made / self.recent.worker_seconds).min(1.0)
    }

    fn use_of_machine(&self) -> String {
        let (busy, cores) = (format_number(self.busy_cores()), self.cores);
        let crowding = (self.is_crowded() && self.recent.stalled_share() >= NEGLIGIBLE_WAIT)
            .then_some(", and other programs kept the workers from more");
        let workers = match self.recent.worker_seconds / self.recent.seconds {
            0.0 => "there are no workers".into(),
            ..1.5 => format!("the one worker had work {} of the time", percent(self.worker_use())),
            count => {
                format!("{count:.0} workers had work {} of the time", percent(self.worker_use()))
            }
        };
        format!("{workers}; {busy} of {cores} cores were busy{}", crowding.unwrap_or_default())
    }

    fn share_of_work(&self, cost: &StageCost) -> String {
        let (name, time) = (&cost.stage.name, format_seconds(cost.wall));
        format!(
            "{name} takes {time} a sample, {} of the workers' time",
            percent(cost.wall / self.work())
        )
    }

    fn the_loop(&self) -> Option<Finding<'_>> {
        (self.recent.stalled_share() < NEGLIGIBLE_WAIT).then(|| {
            let mut evidence = vec![format!("its own step takes {}", format_seconds(self.step()))];
            evidence.extend((self.recent.made > 0.0).then(|| self.use_of_machine()));
            Finding::new(Bottleneck::Loop, "your loop, and not the data", evidence)
        })
    }

    fn outside(&self) -> Option<Finding<'_>> {
        let recent = &self.recent;
        let each = |seconds: f64| format_seconds(seconds / recent.batches);
        if recent.transfer > recent.waited.max(recent.aside) {
            let evidence = vec![
                format!("it keeps your loop for {} a batch", each(recent.transfer)),
                "fewer bytes are quicker: end with Normalize, which then runs on the device, or keep uint8".into(),
            ];
            return Some(Finding::new(Bottleneck::Transfer, "the copy to the device", evidence));
        }
        let evidence = vec![format!("your loop waits {} a batch for it", each(recent.aside))];
        let finding = |summary| Some(Finding::new(Bottleneck::Source, summary, evidence));
        match self.front {
            Front::DropIn if self.costs.is_empty() && self.setup.workers == 0 => Some(
                finding("the dataset, which runs on the training thread")?
                    .mended_by([self.first_workers()]),
            ),
            Front::DropIn if self.costs.is_empty() => {
                finding("the iterable dataset, of which each worker reads its own copy")
            }
            _ if recent.aside <= recent.waited => None,
            Front::Iterable => {
                finding("the iterable, which one thread reads; move its work into a map")
            }
            Front::Loader => finding("the followed source, whose samples arrive no faster"),
            Front::DropIn => {
                finding("the sampler and the unpacking of batches, on the training thread")
            }
        }
    }

    fn gil(&self) -> Option<Finding<'_>> {
        let (recent, calls) =
            (&self.recent, |part: fn(&StageCost) -> f64| self.sum_of(StageKind::Callable, part));
        let [computing, queued] = [calls(|cost| cost.cpu), calls(|cost| cost.queued)]
            .map(|time| time * recent.made / recent.seconds);
        let is_held = recent.gil_tries > 0.0 && recent.gil_held >= 0.5 * recent.gil_tries;
        let uses_one_core = computing + queued > 0.5 && computing < 1.3;
        let takes_turns = calls(StageCost::blocked) > 0.2 * self.work() && uses_one_core;
        let cost = self
            .largest(|cost| if cost.stage.kind == StageKind::Callable { cost.cpu } else { -1.0 })?;
        (is_held && takes_turns && !self.setup.in_processes && self.cores > 1).then(|| {
            let evidence = vec![
                format!(
                    "{}, but computes for only {} of that",
                    self.share_of_work(cost),
                    format_seconds(cost.cpu)
                ),
                format!(
                    "a worker had the GIL in {} of the moments that your loop wanted it",
                    percent(recent.gil_held / recent.gil_tries)
                ),
                self.use_of_machine(),
            ];
            let summary = format!("the Python step {}, which holds the GIL", cost.stage.name);
            Finding::new(Bottleneck::Gil, summary, evidence)
                .in_stage(cost)
                .mended_by([self.processes()])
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
        let (recent, setup) = (&self.recent, &self.setup);
        let share = recent.stalls_for_memory / recent.stalls.max(1.0);
        let evidence = if self.waits_for_reads() && self.is_short_of_read_ahead() {
            let (budget, loads) =
                (format_bytes(setup.read_ahead.0), format_number(self.loads_in_flight()));
            format!(
                "it leaves {budget} for reading ahead, so only {loads} loads are under way at a time"
            )
        } else if share >= 0.5 && self.tail.is_none_or(|_| !setup.in_order) {
            let [batch, budget] = [setup.batch_bytes, setup.batch_budget].map(format_bytes);
            format!(
                "a batch takes {batch} of {budget}, and in {} of your loop's waits no more work could start",
                percent(share)
            )
        } else {
            return None;
        };
        let remedy = self.more_memory()?;
        Some(
            Finding::new(
                Bottleneck::Memory,
                "too little memory",
                vec![evidence, self.use_of_machine()],
            )
            .mended_by([Some(remedy)]),
        )
    }

    fn storage(&self) -> Option<Finding<'_>> {
        let recent = &self.recent;
        // Few reads are slow where each is a block for many samples. Otherwise, those are slow samples.
        let is_tail = self.setup.reads_directly && self.overtaking(false).is_some();
        let cost = self
            .largest(StageCost::blocked)
            .filter(|_| self.waits_for_reads() && !self.is_saturated() && !is_tail)?;
        let mut evidence = vec![format!(
            "{}, and waits for {} of that",
            self.share_of_work(cost),
            percent(cost.blocked() / cost.wall)
        )];
        evidence.extend((recent.loads > 0.0).then(|| {
            let (time, loads) = (
                format_seconds(recent.load_seconds / recent.loads),
                format_number(self.loads_in_flight()),
            );
            let rate = (recent.fetched_bytes > 0.0).then(|| {
                format!(
                    ", and bring {}/s",
                    format_bytes((recent.fetched_bytes / recent.seconds) as u64)
                )
            });
            format!(
                "a load takes {time}; {loads} are under way at a time{}",
                rate.unwrap_or_default()
            )
        }));
        evidence.push(self.use_of_machine());
        let more_workers = self.more_workers().filter(|_| recent.loads == 0.0);
        Some(Finding::new(Bottleneck::Storage, "slow storage", evidence).in_stage(cost).mended_by(
            [
                self.more_requests(),
                more_workers,
                self.threads().filter(|_| recent.loads == 0.0),
                self.cache(),
            ],
        ))
    }

    fn slow_samples(&self) -> Option<Finding<'_>> {
        let tail = self.tail.filter(|_| !self.is_saturated())?;
        let blocks = self.sum(StageCost::blocked) >= LARGE_SHARE * self.work();
        // Busy workers gain nothing from another order, unless the pool can grow to hide their waits.
        let has_spare = self.setup.workers > 1 && self.worker_use() < 0.9;
        // On a crowded machine, samples are slow because they wait for a core.
        let could_overtake = if blocks {
            has_spare || self.setup.most_workers.is_some()
        } else {
            has_spare && !self.is_crowded()
        };
        let holds_workers = blocks && tail.work >= LARGE_SHARE;
        let remedies = [
            self.overtaking(false).filter(|_| could_overtake),
            self.overtaking(true).filter(|_| holds_workers),
        ];
        let [median, longest] = [tail.median, tail.longest].map(format_seconds);
        let (share, work) = (format_number(100.0 * tail.share), percent(tail.work));
        let mut evidence = vec![format!(
            "{share}% of the samples take {work} of the workers' time: up to {longest}, against a usual {median}"
        )];
        evidence.extend(
            self.slowest.iter().map(|(key, stage)| format!("the slowest is {key:?}, in {stage}")),
        );
        evidence.push(self.use_of_machine());
        let cost = self
            .costs
            .iter()
            .find(|cost| self.slowest.as_ref().is_some_and(|(_, stage)| *stage == cost.stage.name));
        let finding = Finding {
            stage: cost,
            ..Finding::new(Bottleneck::SlowSamples, "a few slow samples", evidence)
        };
        remedies.iter().any(Option::is_some).then(|| finding.mended_by(remedies))
    }

    fn idling(&self) -> Option<Finding<'_>> {
        (self.setup.workers > 0
            && self.worker_use() < 0.6
            && !self.is_saturated()
            && !self.is_crowded())
        .then(|| {
            let evidence = vec![
                self.use_of_machine(),
                format!(
                    "a batch is {} of work; larger ones, or longer passes, have less overhead",
                    format_seconds(self.work() * self.setup.rows as f64)
                ),
            ];
            let prefetch = self.deeper_prefetch().filter(|_| self.front == Front::DropIn);
            Finding::new(
                Bottleneck::HandOver,
                "getting batches from the workers, which have time to spare",
                evidence,
            )
            .mended_by([prefetch])
        })
    }

    fn blocking(&self) -> Option<Finding<'_>> {
        let blocks =
            self.sum(StageCost::blocked) >= LARGE_SHARE * self.work() && !self.is_saturated();
        let cost = self.largest(StageCost::blocked).filter(|_| blocks)?;
        let evidence = vec![
            format!(
                "{}, and waits for {} of that",
                self.share_of_work(cost),
                percent(cost.blocked() / cost.wall)
            ),
            self.use_of_machine(),
        ];
        let summary = format!("{}, which waits for something", named(cost));
        Some(Finding::new(Bottleneck::Blocking, summary, evidence).in_stage(cost).mended_by([
            self.more_workers(),
            self.threads(),
            self.cache(),
        ]))
    }

    fn compute(&self) -> Option<Finding<'_>> {
        let cost = self.largest(|cost| cost.cpu)?;
        let mut evidence = vec![self.share_of_work(cost), self.use_of_machine()];
        let rest = 1.0 - self.sum(|cost| cost.cpu) / self.cpu();
        evidence.extend((rest > 0.3).then(|| {
            format!(
                "{} of the CPU time went to your loop, to loading blocks and to other threads",
                percent(rest)
            )
        }));
        let (workers, cores) =
            (self.more_workers(), self.more_cores().filter(|_| self.is_saturated()));
        // More threads would only queue for the GIL.
        let is_python = cost.stage.kind == StageKind::Callable && !self.setup.in_processes;
        let workers =
            if is_python && self.setup.workers < self.cores { self.processes() } else { workers };
        let summary = format!("{}, which computes", named(cost));
        Some(Finding::new(Bottleneck::Compute, summary, evidence).in_stage(cost).mended_by([
            workers,
            self.cache(),
            cores,
        ]))
    }
}

fn named(cost: &StageCost) -> String {
    match cost.stage.kind {
        StageKind::Callable => format!("the step {}", cost.stage.name),
        StageKind::Op => cost.stage.name.clone(),
        StageKind::Read => "reading".into(),
        StageKind::Cache => "the cache".into(),
        StageKind::Collate => "filling batches".into(),
    }
}
