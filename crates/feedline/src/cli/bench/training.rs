//! The training workloads: a loader for each simulated accelerator, over files of random bytes.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use feedline_core::units::{format_bytes, format_number, format_seconds};
use feedline_io::synthetic::{self, MadeFile};
use feedline_io::{Object, parallel};
use serde::Serialize;

use super::workloads::{Accelerator, Spec, VALID_EPOCHS};
use super::{Options, Site, validity};
use crate::cli::{self, accelerator, progress};
use crate::{Dataset, Error, Loader, LoaderOptions, Progress, Result, Shuffle, Value, Values};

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

/// Writes those of `files` that are not there, and says how many that were.
fn provide(
    site: &Site,
    files: Vec<MadeFile>,
    progress: &Progress,
) -> Result<(Vec<(MadeFile, Object)>, usize)> {
    let list = || -> Result<HashMap<String, Object>> {
        let is_there = site.folder.local().is_none_or(|folder| folder.exists());
        let all = if is_there { site.folder.list(0, &Progress::default())? } else { Vec::new() };
        Ok(all.into_iter().map(|object| (object.name.clone(), object)).collect())
    };
    let present = list()?;
    let missing: Vec<&MadeFile> = files
        .iter()
        .filter(|file| !present.get(&file.name).is_some_and(|object| file.fits(object)))
        .collect();
    let needed = missing.iter().map(|file| file.records * file.record_bytes).sum();
    site.check_room(needed)?;
    progress.begin("writing the data", "bytes", needed);
    let write = |file: &&MadeFile| {
        progress
            .check()
            .and_then(|()| file.write(&site.folder, progress).inspect_err(|_| progress.cancel()))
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
        None => Err(Error::Source(format!("{} is gone from {}", file.name, site.folder.place()))),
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
            let valid = records.iter().zip(&batch.valid).filter(|(_, valid)| **valid);
            let sizes =
                valid.map(
                    |(record, _)| {
                        if let Value::Bytes(record) = record { record.len() as u64 } else { 0 }
                    },
                );
            sizes.for_each(|size| (samples, bytes) = (samples + 1, bytes + size));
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
    let site = Site::new(options, &format!("{}-{}", spec.name, scaled.record_bytes))?;
    let progress = Progress::default();
    let (files, files_written) =
        progress::shown(&progress, || provide(&site, scaled.files, &progress))?;
    let samples = files.len() as u64 * spec.records_a_file;
    let bytes = files.iter().map(|(_, object)| object.size).sum::<u64>();

    let epoch = |number: u64, step: Duration| -> Result<Epoch> {
        // New loaders, so that none has a block left from the epoch before.
        let loader = |rank| {
            let mut settings = LoaderOptions::new(spec.batch_size);
            settings.shuffle = if spec.records_a_file > 1 {
                Shuffle::Block(Default::default())
            } else {
                Shuffle::Full
            };
            (settings.rank, settings.world_size, settings.seed) = (Some(rank), Some(ranks), number);
            (settings.memory, settings.prefetch_next_epoch) =
                (Some(feedline_core::machine::default_memory() as u64 / ranks), false);
            Loader::new(
                &Dataset::from_source(synthetic::source(&files, &site.reader, &site.stores)?)?,
                &settings,
            )
        };
        let loaders = (0..ranks).map(loader).collect::<Result<Vec<_>>>()?;
        let progress = &progress;
        progress.begin(
            if step.is_zero() { "reading as fast as it goes" } else { "an epoch" },
            "samples",
            samples,
        );
        let started = Instant::now();
        let each = thread::scope(|scope| {
            let threads: Vec<_> = loaders
                .into_iter()
                .map(|loader| scope.spawn(move || feed(loader, step, progress)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("feeding does not panic"))
                .collect::<Result<Vec<_>>>()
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
        site.remove(&files.iter().map(|(file, _)| file).collect::<Vec<_>>())?;
    }

    let [has, needs] = [samples, scaled.valid_samples].map(|count| format_number(count as f64));
    let objections = [
        (samples < scaled.valid_samples)
            .then(|| format!("it is too small, with {has} samples of {needs}")),
        (scaled.shrunk < 1.0).then(|| {
            format!(
                "its records and steps are {} times smaller",
                format_number(1.0 / scaled.shrunk)
            )
        }),
        (options.epochs < VALID_EPOCHS)
            .then(|| format!("it has {} of {VALID_EPOCHS} epochs", options.epochs)),
        site.objection(),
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
        folder: site.folder.place(),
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
        bytes_read: site.reader.bytes_read(),
        // A tiny epoch is mostly its start, which utilisation leaves out.
        accelerators_supported: estimate.max(if utilisation >= spec.passes_at { ranks } else { 0 }),
        counts: objections.is_empty(),
        objections,
    })
}

impl cli::Report for Report {
    fn has_problems(&self) -> bool {
        false
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, accelerator, accelerators, files, folder, .. } = self;
        let samples = format_number(self.samples as f64);
        let bytes = format_bytes(self.bytes);
        let step = format_seconds(self.step_seconds);
        writeln!(
            f,
            "{workload}: {samples} samples in {files} files ({bytes}), for {accelerators} simulated {accelerator:?} with a step of {step}"
        )?;
        let row = |(number, epoch): (usize, &Epoch)| {
            let busy = format!("{:.1}%", 100.0 * epoch.utilisation);
            let rate = format_bytes(epoch.bytes_per_second as u64) + "/s";
            [(number + 1).to_string(), busy, format_number(epoch.samples_per_second), rate]
        };
        cli::write_table(
            f,
            ["Epoch", "Utilisation", "Samples/s", "Read"],
            self.epochs.iter().enumerate().map(row),
        )?;
        let outcome = if self.passes { "passes" } else { "fails" };
        let most = format_bytes(self.most_bytes_per_second as u64);
        writeln!(
            f,
            "the utilisation is {:.1}%, which {outcome} the mark of {:.0}%",
            100.0 * self.utilisation,
            100.0 * self.passes_at
        )?;
        writeln!(
            f,
            "with no steps to wait for, the storage gives {most}/s: it can feed {} {accelerator:?}",
            self.accelerators_supported
        )?;
        writeln!(f, "{}", validity(&self.objections))?;
        if self.is_kept {
            writeln!(f, "the data stays in {folder} for the next run; --clean removes it")
        } else {
            Ok(())
        }
    }
}
