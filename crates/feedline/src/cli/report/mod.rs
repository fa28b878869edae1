//! `feedline report`: the reports of a job's ranks side by side.

mod render;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use feedline_report::{FORMAT_VERSION as REPORT_VERSION, embedded_json, html};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{Error, Result};

const SHOWN: usize = 5;
/// Ranks that wait less than this share of their time are told apart by their work instead.
const NEGLIGIBLE_WAIT: f64 = 0.01;

#[derive(clap::Args)]
pub struct Arguments {
    /// What `loader.report` or FEEDLINE_REPORT wrote, as pages or JSON, or folders of those
    #[arg(required = true)]
    reports: Vec<PathBuf>,
    /// Also write the comparison as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Saved {
    rank: u64,
    world_size: u64,
    loader: u64,
    host: String,
    stats: SavedStats,
}

#[derive(Deserialize)]
struct SavedStats {
    samples: u64,
    samples_per_second: f64,
    utilisation: f64,
    stages: Vec<SavedStage>,
    slowest_samples: Vec<Sample>,
    slowest_shards: Vec<Shard>,
    verdict: Option<SavedDiagnosis>,
}

#[derive(Deserialize)]
struct SavedStage {
    microseconds_per_sample: f64,
}

#[derive(Deserialize)]
struct SavedDiagnosis {
    summary: String,
    remedies: Vec<SavedRecommendation>,
}

#[derive(Deserialize)]
struct SavedRecommendation {
    action: String,
    gain: f64,
}

#[derive(Serialize, Deserialize)]
struct Sample {
    key: String,
    seconds: f64,
    stage: String,
    #[serde(default)]
    rank: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Shard {
    name: String,
    samples: u64,
    seconds_per_sample: f64,
    /// The ranks that have it among their slowest.
    #[serde(default)]
    ranks: Vec<u64>,
}

#[derive(Serialize)]
struct Rank {
    rank: u64,
    host: String,
    samples: u64,
    samples_per_second: f64,
    /// The share of its time in which it waited for data.
    waited: f64,
    seconds_per_sample: f64,
    limit: Option<String>,
    remedy: Option<String>,
}

/// One loader, such as that for training, over all ranks.
#[derive(Serialize)]
struct Merged {
    loader: u64,
    samples_per_second: f64,
    slowest_rank: u64,
    missing_ranks: Vec<u64>,
    ranks: Vec<Rank>,
    slowest_shards: Vec<Shard>,
    slowest_samples: Vec<Sample>,
}

#[derive(Serialize)]
pub struct Report {
    loaders: Vec<Merged>,
}

/// `None` if it is no report.
fn read(path: &Path) -> Result<Option<Saved>> {
    let refused = |why: String| Error::Source(format!("cannot read {}: {why}", path.display()));
    let text = feedline_sys::read_regular(path).map_err(|error| refused(error.to_string()))?;
    let text = String::from_utf8_lossy(&text);
    let text = embedded_json(text.trim_start_matches('\u{feff}'));
    if !text.contains("\"feedline_report\"") {
        return Ok(None);
    }
    let damaged = |error| refused(format!("the report is damaged: {error}"));
    let json: Json = serde_json::from_str(text).map_err(damaged)?;
    match json["feedline_report"].as_u64() {
        None => Ok(None),
        Some(..=REPORT_VERSION) => serde_json::from_value(json).map(Some).map_err(damaged),
        Some(_) => Err(refused("it is from a newer Feedline; upgrade to read it".into())),
    }
}

fn read_all(path: &Path) -> Result<Vec<(PathBuf, Saved)>> {
    let mut files = match fs::read_dir(path) {
        Ok(entries) => {
            let may_be_one = |path: &PathBuf| {
                path.extension().is_some_and(|ending| {
                    ["html", "htm", "json"].iter().any(|own| ending.eq_ignore_ascii_case(own))
                })
            };
            let paths = entries.flatten().map(|entry| entry.path());
            paths.filter(|path| may_be_one(path) && path.is_file()).collect()
        }
        Err(_) => vec![path.to_owned()],
    };
    files.sort();
    let found = files
        .into_iter()
        .filter_map(|file| read(&file).map(|saved| Some((file, saved?))).transpose());
    let all = found.collect::<Result<Vec<_>>>()?;
    let advice = "write some with loader.report(path) or FEEDLINE_REPORT";
    feedline_core::ensure(!all.is_empty(), || {
        format!("{} has no report; {advice}", path.display())
    })?;
    Ok(all)
}

pub fn run(arguments: Arguments) -> Result<Report> {
    let mut by_loader = BTreeMap::<u64, BTreeMap<u64, (PathBuf, Saved)>>::new();
    for path in &arguments.reports {
        for (file, saved) in read_all(path)? {
            let ranks = by_loader.entry(saved.loader).or_default();
            let rank = saved.rank;
            let is_rival = |(other, earlier): &&(PathBuf, Saved)| {
                earlier.world_size != saved.world_size
                    || earlier.rank == rank && other.with_extension("") != file.with_extension("")
            };
            if let Some((other, _)) = ranks.values().find(is_rival) {
                let other = other.display();
                let file = file.display();
                return Err(Error::Argument(format!(
                    "{other} and {file} are not of different ranks of one run; name the files of one"
                )));
            }
            ranks.insert(rank, (file, saved));
        }
    }
    let loaders = by_loader.into_iter().map(|(loader, ranks)| {
        merge(loader, ranks.into_values().map(|(_, saved)| saved).collect())
    });
    let report = Report { loaders: loaders.collect() };
    arguments.html.map_or(Ok(()), |path| html::save(&path, &report.page()))?;
    Ok(report)
}

fn merge(loader: u64, all: Vec<Saved>) -> Merged {
    const MAX_MISSING: usize = 1 << 16;
    let is_missing = |rank: &u64| all.binary_search_by_key(rank, |saved| saved.rank).is_err();
    let missing_ranks = (0..all[0].world_size).filter(is_missing).take(MAX_MISSING).collect();
    let mut ranks = Vec::new();
    let mut shards = BTreeMap::<String, Shard>::new();
    let mut samples = Vec::new();
    for Saved { rank, host, stats, .. } in all {
        for shard in stats.slowest_shards {
            let empty = || Shard { name: shard.name.clone(), ..Shard::default() };
            let sum = shards.entry(shard.name.clone()).or_insert_with(empty);
            sum.samples = sum.samples.saturating_add(shard.samples);
            sum.seconds_per_sample += (shard.seconds_per_sample - sum.seconds_per_sample)
                * shard.samples as f64
                / sum.samples.max(1) as f64;
            sum.ranks.push(rank);
        }
        samples.extend(stats.slowest_samples.into_iter().map(|sample| Sample { rank, ..sample }));
        let best = stats.verdict.as_ref().and_then(|diagnosis| diagnosis.remedies.first());
        let stage_times = stats.stages.iter().map(|stage| stage.microseconds_per_sample / 1e6);
        ranks.push(Rank {
            rank,
            host,
            samples: stats.samples,
            samples_per_second: stats.samples_per_second,
            waited: 1.0 - stats.utilisation,
            seconds_per_sample: stage_times.fold(0.0, |sum, time| sum + time),
            remedy: best.map(|best| format!("{}: about {:.1}x", best.action, best.gain)),
            limit: stats.verdict.map(|diagnosis| diagnosis.summary),
        });
    }
    let mut shards: Vec<Shard> = shards.into_values().collect();
    shards.sort_by(|a, b| b.seconds_per_sample.total_cmp(&a.seconds_per_sample));
    samples.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    shards.truncate(SHOWN);
    samples.truncate(SHOWN);
    // Ranks that step together have the same rate, and the one that waits for data delays the rest.
    // Those that do not are told apart by the seconds that they wait for a sample.
    let any_waits = ranks.iter().any(|rank| rank.waited >= NEGLIGIBLE_WAIT);
    let wait = |rank: &Rank| rank.waited / rank.samples_per_second.max(1e-9);
    let slowness = |rank: &Rank| if any_waits { wait(rank) } else { rank.seconds_per_sample };
    let slowest = ranks.iter().max_by(|a, b| slowness(a).total_cmp(&slowness(b)));
    Merged {
        loader,
        samples_per_second: ranks.iter().map(|rank| rank.samples_per_second).sum(),
        slowest_rank: slowest.map_or(0, |rank| rank.rank),
        missing_ranks,
        ranks,
        slowest_shards: shards,
        slowest_samples: samples,
    }
}
