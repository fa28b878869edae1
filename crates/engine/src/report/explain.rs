//! The parts of an explanation that every kind of loader has.

use std::sync::Arc;

use feedline_cache::{Cache, CacheStats};
use feedline_core::units::format_bytes;

use super::Stats;
use crate::Dataset;
use crate::workers::{Placement, Workers};

/// Below this share of the time, waiting is not worth anyone's attention.
const NEGLIGIBLE_WAIT: f64 = 0.05;

/// Each section's lines, beside its title.
pub fn table(sections: impl IntoIterator<Item = (&'static str, Vec<String>)>) -> String {
    let lines = sections.into_iter().flat_map(|(title, lines)| {
        let titles = std::iter::once(title).chain(std::iter::repeat(""));
        titles.zip(lines).map(|(title, line)| format!("{title:8}{line}"))
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub fn steps(workers: &Workers) -> Vec<String> {
    let in_processes = workers.settings().placement != Placement::Thread;
    let programs = distinct(
        workers.dataset().pipeline.programs.iter().map(|program| program.explain(in_processes)),
    );
    let lines = programs.join(&"and for other parts of the dataset:".to_owned());
    if lines.is_empty() { vec!["none".into()] } else { lines }
}

pub fn engine(workers: &Workers, stats: &Stats) -> Vec<String> {
    let (one, many) = match workers.settings().placement {
        Placement::Thread => ("thread", "threads"),
        _ => ("process", "processes"),
    };
    let who = match stats.workers {
        0 => "the calling thread makes".into(),
        1 => format!("1 worker {one} makes"),
        workers => format!("{workers} worker {many} make"),
    };
    let how = if workers.dataset().pipeline.columnar || workers.dataset().pipeline.tabular {
        "chunks of rows, a column at a time"
    } else if stats.processes.is_some() {
        "a sample, or a chunk of quick ones, at a time, into shared memory"
    } else {
        "a sample at a time"
    };
    let budget = format_bytes(workers.settings().limits.memory as u64);
    let prefetch = workers.read(|state| match state.scheduler.window().forecast() {
        Some(bytes) => {
            let depth = state.scheduler.window().capacity();
            format!(
                "prefetch depth {depth}, at {} a batch, within {budget}",
                format_bytes(bytes as u64)
            )
        }
        None => format!("prefetch within {budget}, once a batch has shown its size"),
    });
    let growth =
        workers.settings().most_workers.map(|most| format!("; up to {most} while steps block"));
    vec![format!("{who} {how}{}", growth.unwrap_or_default()), prefetch]
}

pub fn reading(stats: &Stats) -> Vec<String> {
    let io = &stats.io;
    let [budget, bytes] = [io.read_ahead_budget, io.bytes].map(format_bytes);
    let ahead = (io.read_ahead_budget + io.loads > 0).then(|| {
        format!(
            "up to {budget} is read ahead; {} loads, of which {} were not",
            io.loads, io.unplanned_loads
        )
    });
    let requests = (io.requests > 0).then(|| {
        format!(
            "{} requests brought {bytes}; {} were retries and {} hedges",
            io.requests, io.retries, io.hedges
        )
    });
    let failovers =
        (io.failovers > 0).then(|| format!("{} reads failed over to another copy", io.failovers));
    ahead.into_iter().chain(requests).chain(failovers).collect()
}

/// The tiers of `caches`, and what `stats` says of each.
pub fn tiers(caches: &[Arc<Cache>], stats: &CacheStats) -> Vec<String> {
    let folder = |at: usize| {
        caches.iter().find_map(|cache| cache.dirs()[at]).map(|dir| dir.display().to_string())
    };
    let tiers = [
        ("memory", None, stats.memory),
        ("disk", folder(0), stats.disk),
        ("shared", folder(1), stats.shared),
    ];
    let lines =
        tiers.into_iter().filter(|(.., tier)| tier.budget > 0).map(|(name, folder, tier)| {
            let [bytes, budget] = [tier.bytes, tier.budget].map(format_bytes);
            let place = folder.map(|folder| format!(" in {folder}")).unwrap_or_default();
            format!(
                "{name}: {} hits, {} misses; {bytes} of {budget}{place}",
                tier.hits, tier.misses
            )
        });
    let troubles = [
        (stats.stale, "entries were stale, and were made again"),
        (stats.damaged, "entries were damaged, and were made again"),
        (stats.bypassed, "samples were made again, since the disk was slower than that"),
    ];
    let troubles = troubles
        .into_iter()
        .filter(|&(count, _)| count > 0)
        .map(|(count, what)| format!("{count} {what}"));
    lines.chain(troubles).chain(caches.iter().filter_map(|cache| cache.warning())).collect()
}

pub fn caching(dataset: &Dataset, stats: &Stats) -> Vec<String> {
    let tiers = stats.cache.iter().flat_map(|stats| tiers(dataset.caches(), stats));
    dataset.explain_caches().into_iter().chain(tiers).collect()
}

pub fn distinct(items: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let mut seen = std::collections::HashSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}

fn busy_seconds(stats: &Stats) -> f64 {
    stats.stages.iter().map(|stage| stage.seconds).sum::<f64>().max(f64::MIN_POSITIVE)
}

pub fn time(stats: &Stats) -> Vec<String> {
    let width = stats.stages.iter().map(|stage| stage.name.len()).max().unwrap_or(0);
    let timed = stats.stages.iter().filter(|stage| stage.seconds > 0.0);
    timed
        .map(|stage| {
            let (each, share) =
                (stage.microseconds_per_sample, 100.0 * stage.seconds / busy_seconds(stats));
            format!("{:width$} {each:9.2} us a sample {share:4.0}%", stage.name)
        })
        .collect()
}

pub fn limit(stats: &Stats) -> String {
    let slowest = stats.stages.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let Some(slowest) = slowest.filter(|_| stats.batches > 0) else {
        return "not known until some batches have been taken".into();
    };
    let waited = (stats.wait_seconds / stats.seconds).min(1.0);
    let (rate, percent) = (stats.samples_per_second, 100.0 * waited);
    if waited < NEGLIGIBLE_WAIT {
        return format!("your loop, which waited {percent:.0}% of the time at {rate:.0} samples/s");
    }
    format!(
        "the loader: your loop waited {percent:.0}% of the time at {rate:.0} samples/s, \
         and {} takes {:.0}% of the work",
        slowest.name,
        100.0 * slowest.seconds / busy_seconds(stats)
    )
}
