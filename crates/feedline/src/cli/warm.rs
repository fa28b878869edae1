//! `feedline cache warm`: making every sample once, so that training finds it.

use std::fmt;
use std::path::PathBuf;

use feedline_core::units::{format_bytes, parse_bytes};
use serde::Serialize;

use super::data;
use super::progress::spinner;
use crate::{CacheOptions, CacheStats, Error, Progress, Result};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: data::Arguments,
    #[command(flatten)]
    steps: data::Steps,
    /// The limit for the whole folder, such as 200GB. By default half of what is free
    #[arg(long, value_parser = parse_bytes)]
    disk: Option<u64>,
    /// The `version` that training gives its cache
    #[arg(long)]
    data_version: Option<String>,
}

#[derive(Serialize)]
pub struct Report {
    samples: u64,
    /// What is kept.
    holds: Vec<String>,
    cache: CacheStats,
    /// Whether the budget was too small for all.
    is_full: bool,
    /// The samples that could not be made.
    bad: Vec<String>,
}

pub fn run(arguments: Arguments, dir: PathBuf) -> Result<Report> {
    let mut options = CacheOptions::default();
    (options.dir, options.disk, options.version) =
        (Some(dir), arguments.disk, arguments.data_version);
    options.memory = Some(0);
    if let Some(step) = arguments.steps.op.iter().find(|step| step.is_random()) {
        let name = step.name();
        return Err(Error::Argument(format!("{name} is random; give only the ops before it")));
    }
    let fixed = arguments.steps.of_recipe().take_while(|step| !step.is_random());
    let steps = fixed.chain(arguments.steps.op.clone());
    let dataset = arguments.data.open(false)?.map(steps)?.cache(&options)?;
    if dataset.caching().explain_caches().is_empty() {
        return Err(Error::Argument(
            "this data is read into memory whole; give --recipe or --op".into(),
        ));
    }
    dataset.caching().set_warmed().map_err(|why| {
        Error::Argument(format!(
            "this data cannot be cached across runs: {why}; pass --data-version here and the same \
             version= to the cache in training, and change both whenever the data changes"
        ))
    })?;
    let progress = Progress::default();
    let spinner = spinner(
        &format!("caching: {{count}} of {} samples", dataset.len()),
        progress.clone(),
        Progress::samples,
    );
    let bad = dataset.scanner().scan(&progress, |index| {
        match (dataset.sample(index, 0, 0), dataset.caching().take_cache_warnings().next()) {
            (_, Some(warning)) => Err(Error::Resources(warning)),
            (Err(Error::Sample(error)), _) if error.bad_data => Ok(Some(error.to_string())),
            (made, _) => made.map(|_| None),
        }
    });
    spinner.finish_and_clear();
    let bad = bad?.into_iter().map(|(_, why)| why).collect();
    let cache = dataset.caching().cache_stats().unwrap_or_default();
    Ok(Report {
        samples: dataset.len(),
        holds: dataset.caching().explain_caches(),
        cache,
        is_full: cache.disk.refused > 0,
        bad,
    })
}

impl super::Report for Report {
    fn has_problems(&self) -> bool {
        !self.bad.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bad.iter().try_for_each(|why| writeln!(f, "bad      {why}"))?;
        let disk = self.cache.disk;
        let [written, bytes, budget] =
            [disk.bytes_written, disk.bytes, disk.budget].map(format_bytes);
        writeln!(f, "{} samples were read. The cache has {}", self.samples, self.holds.join("; "))?;
        writeln!(
            f,
            "{} entries were there, and {written} were added; the folder has {bytes} of {budget}",
            disk.hits
        )?;
        if self.is_full {
            writeln!(f, "not all fitted; raise --disk")?;
        }
        Ok(())
    }
}
