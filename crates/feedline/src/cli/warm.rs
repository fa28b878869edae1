//! `feedline cache warm`: loading every sample once, so that training finds it.

use std::fmt;
use std::path::PathBuf;

use feedline_core::ensure;
use feedline_core::units::{format_bytes, parse_bytes};
use serde::Serialize;

use super::data;
use super::progress::counting;
use crate::cli::{Outcome, write_each};
use crate::{CacheOptions, CacheStats, Error, Result};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: data::Arguments,
    #[command(flatten)]
    steps: data::Transforms,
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
    /// The samples that could not be loaded.
    bad: Vec<String>,
}

pub fn run(arguments: Arguments, dir: PathBuf) -> Result<Report> {
    let mut options = CacheOptions::default();
    options.dir = Some(dir);
    options.disk = arguments.disk;
    options.version = arguments.data_version;
    options.memory = Some(0);
    if let Some(step) = arguments.steps.op.iter().find(|step| step.is_random()) {
        let name = step.name();
        return Err(Error::Argument(format!("{name} is random; give only the ops before it")));
    }
    let fixed = arguments.steps.of_recipe().take_while(|step| !step.is_random());
    let steps = fixed.chain(arguments.steps.op.clone());
    let dataset = arguments.data.open(false)?.map(steps)?.cache(&options)?;
    let caching = dataset.caching();
    ensure(!caching.explain_caches().is_empty(), || {
        "this data is read into memory whole; give --recipe or --op".into()
    })?;
    caching.set_warmed().map_err(|why| {
        Error::Argument(format!(
            "this data cannot be cached across runs: {why}; pass --data-version here and the same \
             version= to the cache in training, and change both whenever the data changes"
        ))
    })?;
    let load = |index| match (dataset.sample(index, 0, 0), caching.take_cache_warnings().next()) {
        (_, Some(warning)) => Err(Error::Resources(warning)),
        (Err(Error::Sample(error)), _) if error.bad_data => Ok(Some(error.to_string())),
        (loaded, _) => loaded.map(|_| None),
    };
    let bad = counting("caching", dataset.len(), |progress| dataset.scanner().scan(progress, load));
    let bad = bad?.into_iter().map(|(_, why)| why).collect();
    let holds = caching.explain_caches();
    let cache = caching.cache_stats().unwrap_or_default();
    Ok(Report { samples: dataset.len(), holds, cache, is_full: cache.disk.refused > 0, bad })
}

impl Outcome for Report {
    fn has_problems(&self) -> bool {
        !self.bad.is_empty()
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        write_each(f, "bad      ", &self.bad)?;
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
            writeln!(f, "not all samples fit; raise --disk")?;
        }
        Ok(())
    }
}
