//! The parts of an explanation that every kind of loader has.

use std::sync::Arc;

use feedline_cache::{Cache, CacheStats};
use feedline_core::units::{format_bytes, format_number, format_seconds, printable};

use super::verdict::percent;
use super::{Stats, Verdict};
use crate::Dataset;
use crate::workers::{Placement, Shared};

/// Each section's lines, beside its title.
pub fn table(sections: impl IntoIterator<Item = (&'static str, Vec<String>)>) -> String {
    let lines = sections.into_iter().flat_map(|(title, lines)| {
        let titles = std::iter::once(title).chain(std::iter::repeat(""));
        titles.zip(lines).map(|(title, line)| format!("{title:8}{line}"))
    });
    printable(&lines.collect::<Vec<_>>().join("\n"))
}

pub fn steps(workers: &Shared) -> Vec<String> {
    let in_processes = workers.settings().placement != Placement::Thread;
    let programs = distinct(
        workers.dataset().pipeline.programs.iter().map(|program| program.explain(in_processes)),
    );
    let mut lines = programs.join(&"and for other parts of the dataset:".to_owned());
    lines.extend(workers.dataset().finishing.explain());
    if lines.is_empty() { vec!["none".into()] } else { lines }
}

pub fn engine(workers: &Shared, stats: &Stats) -> Vec<String> {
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

pub fn actors(dataset: &Dataset, stats: &Stats) -> Vec<String> {
    let Some(remote) = &stats.remote else { return Vec::new() };
    let nodes: std::collections::HashSet<_> =
        remote.actors.iter().map(|actor| &actor.node).collect();
    let mut lines = vec![
        format!(
            "{} of at most {} on {} node{}; so far {} added, {} released and {} lost",
            remote.actors.len(),
            remote.max,
            nodes.len(),
            if nodes.len() == 1 { "" } else { "s" },
            remote.added,
            remote.released,
            remote.lost
        ),
        format!(
            "they have made {} samples of {} each, and the local threads {}",
            remote.samples,
            format_bytes(remote.received_bytes / remote.samples.max(1)),
            remote.local_samples
        ),
    ];
    let ops = dataset.pipeline.ops_on_arrival();
    lines.extend((!ops.is_empty()).then(|| format!("{} runs here, on arrival", ops.join(" > "))));
    let troubles = [
        (remote.redone, "were lost with an actor, and made again"),
        (remote.reissued, "were issued a second time, since their actor was late"),
        (remote.failed, "failed on an actor, and were tried again here"),
    ];
    let troubles = troubles.into_iter().filter(|&(count, _)| count > 0);
    lines.extend(troubles.map(|(count, what)| format!("{count} samples {what}")));
    lines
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
    let flight =
        stats.tuning.requests.map(|most| format!("up to {most} loads are under way at once"));
    let failovers =
        (io.failovers > 0).then(|| format!("{} reads failed over to another copy", io.failovers));
    ahead.into_iter().chain(flight).chain(requests).chain(failovers).collect()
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
        (
            stats.bypassed,
            "samples were made again, since that was quicker than reading them from disk",
        ),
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

/// The sections on where the time goes, what limits the loop and what would help.
pub fn findings(stats: &Stats) -> Vec<(&'static str, Vec<String>)> {
    let mut sections =
        vec![("Time", time(stats)), ("Slowest", slowest(stats)), ("Machine", machine(stats))];
    match &stats.verdict {
        Some(verdict) => sections.extend(verdict_lines(verdict)),
        None => {
            sections.push(("Limit", vec!["not known until some batches have been taken".into()]))
        }
    }
    sections
}

/// The sections on the limit, the evidence and the remedies.
pub fn verdict_lines(verdict: &Verdict) -> [(&'static str, Vec<String>); 3] {
    let (waited, rate) =
        (percent(1.0 - verdict.utilisation), format_number(verdict.samples_per_second));
    let waiting = format!("your loop waited for data {waited} of the time, at {rate} samples/s");
    let remedies = verdict.remedies.iter().map(|remedy| {
        let rate = format_number(remedy.samples_per_second);
        format!("{}: about {:.1}x, or {rate} samples/s", remedy.action, remedy.gain)
    });
    [
        ("Limit", vec![verdict.summary.clone()]),
        ("Why", std::iter::once(waiting).chain(verdict.evidence.iter().cloned()).collect()),
        ("Remedy", remedies.collect()),
    ]
}

fn time(stats: &Stats) -> Vec<String> {
    let timed = || stats.stages.iter().filter(|stage| stage.seconds > 0.0);
    let (width, all) = (
        timed().map(|stage| stage.name.len()).max().unwrap_or(0),
        timed().map(|stage| stage.seconds).sum::<f64>(),
    );
    let stages = timed().map(|stage| {
        let (each, share) = (stage.microseconds_per_sample, percent(stage.seconds / all));
        let [p50, p99] = [stage.latency.p50, stage.latency.p99].map(format_seconds);
        format!(
            "{:width$} {each:9.2} us a sample {share:>5}   median {p50}, 99% within {p99}",
            stage.name
        )
    });
    let transfer = (stats.transfer.seconds > 0.0).then(|| {
        format!(
            "the copy to the device kept your loop for a median {}",
            format_seconds(stats.transfer.latency.p50)
        )
    });
    stages.chain(transfer).collect()
}

fn slowest(stats: &Stats) -> Vec<String> {
    let samples = stats.slowest_samples.iter().take(3);
    samples
        .map(|sample| {
            format!(
                "{:?}: {}, mostly in {}",
                sample.key,
                format_seconds(sample.seconds),
                sample.stage
            )
        })
        .collect()
}

pub fn machine(stats: &Stats) -> Vec<String> {
    let machine = &stats.machine;
    let memory = machine
        .resident_bytes
        .map(|bytes| format!("; the process has {} in RAM", format_bytes(bytes)));
    let gpus = machine.gpus.iter().map(|gpu| {
        let [used, total] = [gpu.memory_used, gpu.memory_total].map(format_bytes);
        format!(
            "GPU {} ({}) is {} busy, and has {used} of {total} in use",
            gpu.index,
            gpu.name,
            percent(gpu.utilisation)
        )
    });
    let note = machine.gpu_note.iter().map(|note| format!("GPU use is not measured: {note}"));
    std::iter::once(format!("{} cores{}", machine.cores, memory.unwrap_or_default()))
        .chain(gpus)
        .chain(note)
        .collect()
}
