//! The training workloads: a loader for each simulated accelerator, over files of random bytes.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use feedline_core::parallel;
use feedline_core::units::{format_bytes, format_number, format_seconds};
use feedline_io::Object;
use feedline_io::synthetic::{self, MadeFile};
use serde::Serialize;

use super::workloads::{Accelerator, Spec, VALID_EPOCHS};
use super::{Options, Workspace, validity};
use crate::cli::{self, Outcome, accelerator, progress};
use crate::{Dataset, Error, Loader, LoaderOptions, Progress, Result, Shuffle, Values};

#[derive(Serialize)]
struct Epoch {
    /// The mean over the accelerators, without each one's first step.
    utilisation: f64,
    samples_per_second: f64,
    bytes_per_second: f64,
    bytes: u64,
}

#[derive(Serialize)]
pub struct Report {
    workload: &'static str,
    accelerator: Accelerator,
    accelerators: u64,
    folder: String,
    is_kept: bool,
    files: usize,
    files_written: usize,
    samples: u64,
    bytes: u64,
    step_seconds: f64,
    epochs: Vec<Epoch>,
    utilisation: f64,
    passes_at: f64,
    passes: bool,
    /// That of an epoch with no steps to wait for.
    most_bytes_per_second: f64,
    /// What the store gave in all epochs.
    bytes_read: u64,
    /// How many would reach `passes_at` at that rate.
    accelerators_supported: u64,
    counts: bool,
    objections: Vec<String>,
}

/// Writes those of `files` that are not there, and returns how many that were.
fn provide(
    workspace: &Workspace,
    files: Vec<MadeFile>,
    progress: &Progress,
) -> Result<(Vec<(MadeFile, Object)>, usize)> {
    let list = || -> Result<HashMap<String, Object>> {
        let is_there = workspace.folder.local().is_none_or(|folder| folder.exists());
        let all =
            if is_there { workspace.folder.list(0, &Progress::default())? } else { Vec::new() };
        Ok(all.into_iter().map(|object| (object.name.clone(), object)).collect())
    };
    let present = list()?;
    let is_present = |file: &MadeFile| present.get(&file.name).is_some_and(|it| file.fits(it));
    let missing: Vec<&MadeFile> = files.iter().filter(|file| !is_present(file)).collect();
    let needed = missing.iter().map(|file| file.records * file.record_bytes).sum();
    workspace.check_room(needed)?;
    progress.begin("writing the data", "bytes", needed);
    let write = |file: &&MadeFile| {
        progress.check()?;
        file.write(&workspace.folder, progress).inspect_err(|_| progress.cancel())
    };
    // The first failure stops the rest, whose own errors say only that.
    let failures = parallel::map(&missing, write).into_iter().filter_map(Result::err);
    if let Some(error) = failures.min_by_key(|error| matches!(error, Error::Stopped(_))) {
        return Err(error);
    }
    let written = missing.len();
    let mut present = list()?;
    let pair = |file: MadeFile| match present.remove(&file.name) {
        Some(object) => Ok((file, object)),
        None => {
            Err(Error::Source(format!("{} is gone from {}", file.name, workspace.folder.place())))
        }
    };
    Ok((files.into_iter().map(pair).collect::<Result<_>>()?, written))
}

/// One accelerator's utilisation, samples and bytes.
fn feed(mut loader: Loader, step: Duration, progress: &Progress) -> Result<(f64, u64, u64)> {
    let mut samples = 0;
    let mut bytes = 0;
    let mut computed = Duration::ZERO;
    let mut first_done = None;
    for batch in loader.iter() {
        let batch = batch?;
        if let Some(Values::List(records)) = batch.get("record") {
            for (record, _) in records.iter().zip(&batch.valid).filter(|(_, valid)| **valid) {
                samples += 1;
                bytes += record.byte_len() as u64;
            }
        }
        progress.count_samples(batch.rows() as u64);
        let started = Instant::now();
        accelerator::step(step);
        computed += first_done.map_or(Duration::ZERO, |_| started.elapsed());
        first_done.get_or_insert_with(Instant::now);
    }
    let wall = first_done.map_or(0.0, |done| done.elapsed().as_secs_f64());
    Ok((computed.as_secs_f64() / wall.max(1e-9), samples, bytes))
}

pub fn run(options: &Options, spec: Spec) -> Result<Report> {
    let ranks = options.accelerators;
    let ram = feedline_core::machine::allowed_memory() as u64;
    let scaled = spec.scaled(options.scale, options.accelerator, ranks, ram);
    let workspace = Workspace::new(options, &format!("{}-{}", spec.name, scaled.record_bytes))?;
    let progress = Progress::default();
    let (files, files_written) =
        progress::shown(&progress, || provide(&workspace, scaled.files, &progress))?;
    let samples = files.len() as u64 * spec.records_a_file;
    let bytes = files.iter().map(|(_, object)| object.size).sum::<u64>();

    let epoch = |number: u64, step: Duration| -> Result<Epoch> {
        // New loaders, so that none has a block left from the epoch before.
        let loader = |rank| {
            let mut settings = LoaderOptions::new(spec.batch_size);
            let has_blocks = spec.records_a_file > 1;
            settings.shuffle =
                if has_blocks { Shuffle::Block(Default::default()) } else { Shuffle::Full };
            settings.rank = Some(rank);
            settings.world_size = Some(ranks);
            settings.seed = number;
            settings.memory = Some(feedline_core::machine::default_memory() as u64 / ranks);
            settings.prefetch_next_epoch = false;
            let source = synthetic::source(&files, &workspace.reader, &workspace.stores)?;
            Loader::new(&Dataset::from_source(source)?, &settings)
        };
        let loaders = (0..ranks).map(loader).collect::<Result<Vec<_>>>()?;
        let progress = &progress;
        let stage = if step.is_zero() { "reading at full speed" } else { "an epoch" };
        progress.begin(stage, "samples", samples);
        let mut each = Vec::new();
        let started = Instant::now();
        let work = |loader| feed(loader, step, progress);
        let threads = loaders.len();
        parallel::try_for_each_ordered(threads, &|run| run(), loaders.into_iter(), work, |it| {
            each.push(it)
        })?;
        let seconds = started.elapsed().as_secs_f64();
        let bytes = each.iter().map(|own| own.2).sum::<u64>();
        Ok(Epoch {
            utilisation: each.iter().map(|own| own.0).sum::<f64>() / ranks as f64,
            samples_per_second: each.iter().map(|own| own.1).sum::<u64>() as f64 / seconds,
            bytes_per_second: bytes as f64 / seconds,
            bytes,
        })
    };
    let step = Duration::from_secs_f64(scaled.step_seconds);
    let (epochs, flat_out) = progress::shown(&progress, || -> Result<_> {
        let paced =
            (0..options.epochs).map(|number| epoch(number, step)).collect::<Result<Vec<_>>>()?;
        Ok((paced, epoch(options.epochs, Duration::ZERO)?))
    })?;
    if options.clean {
        workspace.remove(&files.iter().map(|(file, _)| file).collect::<Vec<_>>())?;
    }

    let [has, needs] = [samples, scaled.valid_samples].map(|count| format_number(count as f64));
    let factor = format_number(1.0 / scaled.shrunk);
    let objections = [
        (samples < scaled.valid_samples)
            .then(|| format!("it is too small, with {has} samples of {needs}")),
        (scaled.shrunk < 1.0).then(|| format!("its records and steps are {factor} times smaller")),
        (options.epochs < VALID_EPOCHS)
            .then(|| format!("it has {} of {VALID_EPOCHS} epochs", options.epochs)),
        workspace.objection(),
    ];
    let objections: Vec<String> = objections.into_iter().flatten().collect();
    let utilisation =
        epochs.iter().map(|epoch| epoch.utilisation).sum::<f64>() / epochs.len() as f64;
    let needed_by_one = spec.passes_at * spec.batch_size as f64 / scaled.step_seconds;
    let estimate = (flat_out.samples_per_second / needed_by_one) as u64;
    Ok(Report {
        workload: spec.name,
        accelerator: options.accelerator,
        accelerators: ranks,
        folder: workspace.folder.place(),
        is_kept: !options.clean,
        files: files.len(),
        files_written,
        samples,
        bytes,
        step_seconds: scaled.step_seconds,
        epochs,
        utilisation,
        passes_at: spec.passes_at,
        passes: utilisation >= spec.passes_at,
        most_bytes_per_second: flat_out.bytes_per_second,
        bytes_read: workspace.reader.bytes_read(),
        // A tiny epoch is mostly its start, which utilisation leaves out.
        accelerators_supported: estimate.max(if utilisation >= spec.passes_at { ranks } else { 0 }),
        counts: objections.is_empty(),
        objections,
    })
}

impl Outcome for Report {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let Self { workload, accelerator, accelerators, files, folder, .. } = self;
        let samples = format_number(self.samples as f64);
        let bytes = format_bytes(self.bytes);
        let step = format_seconds(self.step_seconds);
        let consumers = format!("{accelerators} simulated {accelerator:?} with a step of {step}");
        writeln!(f, "{workload}: {samples} samples in {files} files ({bytes}), for {consumers}")?;
        let row = |(number, epoch): (usize, &Epoch)| {
            let busy = format!("{:.1}%", 100.0 * epoch.utilisation);
            let rate = format_bytes(epoch.bytes_per_second as u64) + "/s";
            [(number + 1).to_string(), busy, format_number(epoch.samples_per_second), rate]
        };
        let rows = self.epochs.iter().enumerate().map(row);
        cli::write_table(f, ["Epoch", "Utilisation", "Samples/s", "Read"], rows)?;
        let outcome = if self.passes { "passes" } else { "fails" };
        let most = format_bytes(self.most_bytes_per_second as u64);
        let [busy, target] = [self.utilisation, self.passes_at].map(|share| 100.0 * share);
        writeln!(f, "the utilisation is {busy:.1}%, which {outcome} the target of {target:.0}%")?;
        let fed = self.accelerators_supported;
        writeln!(f, "at full speed the storage gives {most}/s: it can feed {fed} {accelerator:?}")?;
        writeln!(f, "{}", validity(&self.objections))?;
        if self.is_kept {
            writeln!(f, "the data stays in {folder} for the next run; --clean removes it")
        } else {
            Ok(())
        }
    }
}
