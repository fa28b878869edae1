//! `feedline doctor`: a pipeline against a simulated accelerator, and then as fast as it goes.

mod baseline;
mod plan;

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use feedline_core::units::{
    format_bytes, format_number, format_seconds, parse_bytes, parse_duration,
};
use feedline_report::{diagnosis_sections, html, table as explain_table};
use serde::Serialize;

use self::baseline::{Baseline, Comparison, Rate, Throughput};
use self::plan::{Demand, Plan};
use super::{accelerator, data, progress};
use crate::cli::Outcome;
use crate::{Bottleneck, Dataset, Diagnosis, Error, Loader, LoaderOptions, Progress, Result, Step};

/// The layout of the JSON, which `--baseline` reads again.
const FORMAT_VERSION: u64 = 1;
/// A phase continues beyond its time until it has this many batches, for up to this many times as
/// long.
const MIN_BATCHES: usize = 16;
const MAX_OVERTIME: u32 = 6;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: data::Arguments,
    #[command(flatten)]
    steps: data::Transforms,
    /// How long the accelerator takes for one batch, such as 100ms
    #[arg(long, value_parser = above_zero)]
    step_time: Duration,
    /// The samples in one accelerator's batch
    #[arg(long, default_value_t = 64)]
    batch_size: u64,
    /// Worker threads. By default they are tuned
    #[arg(long)]
    workers: Option<usize>,
    /// The loader's budget, such as 2GB
    #[arg(long, value_parser = parse_bytes)]
    memory: Option<u64>,
    /// Let ready samples overtake slow ones
    #[arg(long)]
    out_of_order: bool,
    /// How long to run: half of it against the accelerator, and half without
    #[arg(long, default_value = "12s", value_parser = above_zero)]
    duration: Duration,
    /// Write the run against the accelerator as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Plan the cores, storage and cache for this many accelerators on one machine
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    gpus: Option<u32>,
    /// What one of them costs an hour
    #[arg(long, requires = "gpus", value_parser = price)]
    gpu_price: Option<f64>,
    /// The cores of that machine. By default this one's
    #[arg(long, requires = "gpus", value_parser = clap::value_parser!(u32).range(1..))]
    cores: Option<u32>,
    /// What an earlier run printed with --json. Exit with 1 if the throughput has fallen since
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
}

fn above_zero(text: &str) -> Result<Duration> {
    let time =
        Some(parse_duration(text)?).filter(|time| (1..=86_400_000_000).contains(&time.as_micros()));
    time.ok_or_else(|| Error::Argument("it must be above 0, and at most a day".into()))
}

fn price(text: &str) -> Result<f64, &'static str> {
    let price = text.parse().ok().filter(|price: &f64| price.is_finite() && *price >= 0.0);
    price.ok_or("write a number such as 2.50")
}

#[derive(Serialize)]
pub struct Report {
    feedline_doctor: u64,
    samples: u64,
    bytes: u64,
    ops: Vec<String>,
    batch_size: u64,
    step_seconds: f64,
    cores: usize,
    /// Against the accelerator.
    #[serde(rename = "verdict")]
    diagnosis: Diagnosis,
    /// Without it.
    throughput: Throughput,
    plan: Option<Plan>,
    baseline: Option<Comparison>,
    notes: Vec<String>,
    html: Option<PathBuf>,
}

struct Phase {
    loader: Loader,
    /// When each batch came, and its samples.
    batches: Vec<(f64, usize)>,
}

impl Phase {
    fn run(
        dataset: &Dataset,
        options: &LoaderOptions,
        step: Duration,
        time: Duration,
        progress: &Progress,
    ) -> Result<Self> {
        let mut loader = Loader::new(dataset, options)?;
        let mut batches = Vec::new();
        let started = Instant::now();
        loop {
            let steps = loader.steps();
            let mut pass = loader.iter();
            for _ in 0..steps {
                // The step on an epoch's last batch must fall within the next pass, to be measured.
                if !(step.is_zero() || batches.is_empty()) {
                    accelerator::step(step);
                }
                let Some(batch) = pass.next() else { break };
                let rows = batch?.rows();
                let now = started.elapsed();
                let earlier = batches.last().map_or(0, |&(then, _)| then as u64);
                progress.count_samples(now.as_secs() - earlier);
                batches.push((now.as_secs_f64(), rows));
                let is_enough =
                    batches.len() >= MIN_BATCHES || batches.len() > 2 && now >= MAX_OVERTIME * time;
                if now >= time && is_enough {
                    return Ok(Self { loader, batches });
                }
            }
        }
    }

    fn diagnosis(&self) -> Result<Diagnosis> {
        self.loader.stats().verdict.ok_or_else(|| Error::Source("no sample could be loaded".into()))
    }
}

pub fn run(arguments: Arguments) -> Result<Report> {
    if arguments.step_time > arguments.duration / 2 {
        return Err(Error::Argument(format!(
            "a step of {} is longer than half the run; give it a unit, as in 100ms, or raise --duration",
            format_seconds(arguments.step_time.as_secs_f64())
        )));
    }
    let baseline = arguments.baseline.as_deref().map(Baseline::read).transpose()?;
    arguments.html.as_deref().map_or(Ok(()), html::check_path)?;
    let steps: Vec<Step> = arguments.steps.of_recipe().chain(arguments.steps.op.clone()).collect();
    let spec = |step: &Step| match step {
        Step::Op(op) => format!("{}:{}", op.name(), op.params()),
        other => other.name().into(),
    };
    let ops = steps.iter().map(spec).collect();
    let dataset = arguments.data.open_and_warn()?.map(steps)?;
    let mut options = LoaderOptions::new(arguments.batch_size);
    options.shuffle = true.into();
    options.in_order = !arguments.out_of_order;
    options.world_size = Some(1);
    // Every step is to be a whole one.
    options.last =
        if dataset.len() >= arguments.batch_size { crate::Last::Drop } else { crate::Last::Keep };
    options.workers = arguments.workers;
    options.memory = arguments.memory;

    let progress = Progress::default();
    let time = arguments.duration / 2;
    let phase = |name, step, options: &LoaderOptions| {
        progress.begin(name, "seconds", time.as_secs().max(1));
        progress::shown(&progress, || Phase::run(&dataset, options, step, time, &progress))
    };
    let throttled = phase("feeding the accelerator", arguments.step_time, &options)?;
    let diagnosis = throttled.diagnosis()?;
    let cores = throttled.loader.stats().machine.cores;
    arguments.html.as_deref().map_or(Ok(()), |path| throttled.loader.report(path))?;
    let mut read = throttled.loader.stats().samples;
    drop(throttled);
    // Another order, so that the page cache does not have just these samples.
    options.seed = 1;
    let free = phase("running without it", Duration::ZERO, &options)?;
    let flat_out = free.diagnosis()?;
    let throughput = Throughput::of(&free.batches);
    read += free.loader.stats().samples;

    let samples = dataset.len();
    let (distinct, record_bytes) = dataset.storage().footprint();
    let bytes = (distinct as f64 * record_bytes).round() as u64;
    let batch_size = arguments.batch_size.min(samples);
    let step_seconds = arguments.step_time.as_secs_f64();
    let plan = arguments.gpus.map(|gpus| {
        let samples_per_second = f64::from(gpus) * batch_size as f64 / step_seconds;
        let demand = Demand { gpus, samples_per_second, price: arguments.gpu_price };
        Plan::new(demand, arguments.cores.map_or(cores as u64, u64::from), &flat_out, &dataset)
    });
    let notes = (read > samples && !dataset.storage().is_remote()).then(|| {
        "the data was read more than once, so the page cache served it; `feedline bench storage` measures the disk".to_owned()
    });
    let mut report = Report {
        feedline_doctor: FORMAT_VERSION,
        samples,
        bytes,
        ops,
        batch_size,
        step_seconds,
        cores,
        diagnosis,
        throughput,
        plan,
        baseline: None,
        notes: notes.into_iter().collect(),
        html: arguments.html,
    };
    if let Some(baseline) = baseline {
        report.notes.extend(baseline.differences(&report));
        let waits = matches!(flat_out.bottleneck, Bottleneck::Storage | Bottleneck::Memory);
        let rate =
            if waits && dataset.storage().is_remote() { Rate::Mean } else { Rate::Undisturbed };
        report.baseline = Some(baseline.compare(&report.throughput, rate));
    }
    Ok(report)
}

impl Outcome for Report {
    fn has_problems(&self) -> bool {
        self.baseline.as_ref().is_some_and(|comparison| comparison.has_regressed)
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let demand = self.batch_size as f64 / self.step_seconds;
        let supply = self.throughput.samples_per_second;
        let [samples, wanted, given, fed] =
            [self.samples as f64, demand, supply, supply / demand].map(format_number);
        let run = vec![
            format!(
                "{samples} samples ({}), in batches of {}; an accelerator takes {wanted} samples/s",
                format_bytes(self.bytes),
                self.batch_size
            ),
            format!(
                "on {} cores the loader yields up to {given} samples/s, enough for {fed} accelerators",
                self.cores
            ),
        ];
        let rest = [
            ("Plan", self.plan.iter().flat_map(Plan::lines).collect()),
            ("Change", self.baseline.iter().map(Comparison::line).collect()),
            ("Note", self.notes.clone()),
            ("Page", self.html.iter().map(|path| path.display().to_string()).collect()),
        ];
        let sections = [("Run", run)].into_iter().chain(diagnosis_sections(&self.diagnosis));
        writeln!(f, "{}", explain_table(sections.chain(rest)))
    }
}
