//! The figures in Prometheus's text format.
//!
//! The prometheus-client crate writes only OpenMetrics, whose counters `promtool check` refuses.

use std::fmt::Write;
use std::sync::Arc;

use feedline_core::units::printable;
use serde::Serialize;

use crate::measure::{Monitor, Times};

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 14] =
    [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0];

type Labels<'a> = &'a [(&'a str, &'a str)];

/// The lines of each metric stand together, whichever loader they are of.
#[derive(Default)]
struct Families {
    texts: Vec<(&'static str, String)>,
    /// The labels of the loader that is being added.
    own: String,
}

impl Families {
    fn line(
        &mut self,
        (name, kind, help): (&'static str, &str, &str),
        suffix: &str,
        labels: Labels<'_>,
        value: f64,
    ) {
        let at = self.texts.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            self.texts.push((
                name,
                format!("# HELP feedline_{name} {help}\n# TYPE feedline_{name} {kind}\n"),
            ));
            self.texts.len() - 1
        });
        let text = &mut self.texts[at].1;
        let _ = write!(text, "feedline_{name}{suffix}{{{}", self.own);
        for (label, value) in labels {
            let value =
                printable(value).replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let _ = write!(text, ",{label}=\"{value}\"");
        }
        let _ = writeln!(text, "}} {value}");
    }

    /// A name that ends in `_total` is a counter's.
    fn add(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.line((name, kind, help), "", labels, value);
    }

    fn histogram(&mut self, name: &'static str, help: &str, labels: Labels<'_>, times: &Times) {
        let (family, mut counts) = ((name, "histogram", help), [0; BOUNDS.len() + 1]);
        times.each().for_each(|(time, count)| {
            counts[BOUNDS.partition_point(|&bound| bound < time)] += count
        });
        let (bounds, mut below) = (BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]), 0);
        for (bound, count) in bounds.zip(counts) {
            below += count;
            self.line(family, "_bucket", &[labels, &[("le", &bound)]].concat(), below as f64);
        }
        self.line(family, "_sum", labels, times.sum);
        self.line(family, "_count", labels, below as f64);
    }
}

fn word(of: impl Serialize) -> String {
    serde_json::json!(of).as_str().unwrap_or_default().into()
}

pub fn render(monitors: &[Arc<Monitor>]) -> String {
    let mut families = Families::default();
    for monitor in monitors {
        families.own = format!("rank=\"{}\",loader=\"{}\"", monitor.options.rank, monitor.number);
        add_loader(&mut families, monitor);
    }
    families.texts.into_iter().map(|(_, text)| text).collect()
}

fn add_loader(out: &mut Families, monitor: &Monitor) {
    let stats = monitor.stats();
    let (io, memory, verdict) = (&stats.io, &stats.memory, stats.verdict.as_ref());
    let counts = [
        ("batches_total", "Batches handed over.", stats.batches),
        ("samples_total", "Valid samples handed over.", stats.samples),
        ("stand_ins_total", "Padding and replacements handed over.", stats.stand_ins),
        ("bad_samples_total", "Bad samples that were replaced.", stats.errors),
        ("timeouts_total", "Samples that were given up after their time-out.", stats.slow.timeouts),
        (
            "overtaken_samples_total",
            "Samples that went into a later batch than their own.",
            stats.slow.overtaken,
        ),
        (
            "worker_deaths_total",
            "Worker processes that died.",
            stats.processes.as_ref().map_or(0, |all| all.deaths),
        ),
        ("requests_total", "Requests to servers.", io.requests),
        ("fetched_bytes_total", "The bytes that requests brought.", io.bytes),
        ("retries_total", "Requests that repeated or resumed a failed one.", io.retries),
        ("hedges_total", "Requests that doubled a slow one.", io.hedges),
        ("failovers_total", "Reads that a mirror served.", io.failovers),
        ("epoch", "The epoch of the latest pass.", stats.epoch),
        ("workers", "Worker threads or processes.", stats.workers as u64),
        ("busy_workers", "Workers that have work.", stats.queues.busy_workers as u64),
        ("ready_batches", "Finished batches that wait for the loop.", stats.ready_batches as u64),
        (
            "open_batches",
            "Batches that are being filled or are finished.",
            stats.queues.open_batches,
        ),
        ("queued_loads", "Loads that wait for their turn.", stats.queues.loads as u64),
        ("prefetch_batches", "Batches that may be open.", stats.tuning.prefetch_batches as u64),
        ("chunk_rows", "Samples that a worker takes at a time.", stats.tuning.chunk_rows as u64),
        (
            "memory_budget_bytes",
            "The limit for batches and reading ahead.",
            memory.budget as u64 + io.read_ahead_budget,
        ),
        (
            "memory_used_bytes",
            "What those take.",
            (memory.prefetched + memory.idle) as u64 + io.read_ahead,
        ),
    ];
    counts.into_iter().for_each(|(name, help, count)| out.add(name, help, &[], count as f64));
    let of_actors = stats.remote.iter().flat_map(|remote| {
        [
            ("actors", "Actors that are at work.", remote.actors.len() as u64),
            ("starting_actors", "Actors that have been asked for.", remote.starting as u64),
            ("lost_actors_total", "Actors that died, hung or kept failing.", remote.lost),
            ("remote_samples_total", "Samples that actors have made.", remote.samples),
            ("received_bytes_total", "The bytes that actors have sent.", remote.received_bytes),
            (
                "reissued_samples_total",
                "Samples whose actor was late or lost.",
                remote.reissued + remote.redone,
            ),
        ]
    });
    of_actors.for_each(|(name, help, count)| out.add(name, help, &[], count as f64));
    let optional = [
        ("pass_seconds_total", "The time within passes.", Some(stats.seconds)),
        (
            "stalled_seconds_total",
            "The part of that in which the loop waited for data.",
            Some(monitor.stalled_seconds()),
        ),
        (
            "utilisation_ratio",
            "The share of recent time in which it did not.",
            verdict.map(|verdict| verdict.utilisation),
        ),
        (
            "busy_cores",
            "The cores that the process has kept busy of late.",
            Some(stats.machine.busy_cores),
        ),
        (
            "resident_bytes",
            "The process's memory in RAM.",
            stats.machine.resident_bytes.map(|bytes| bytes as f64),
        ),
        (
            "allowed_requests",
            "Loads that may be under way at once.",
            stats.tuning.requests.map(|count| count as f64),
        ),
    ];
    for (name, help, value) in optional {
        value.into_iter().for_each(|value| out.add(name, help, &[], value));
    }
    if let Some(verdict) = verdict {
        let labels = [
            ("kind", &*word(verdict.bottleneck)),
            ("stage", verdict.stage.as_deref().unwrap_or("")),
        ];
        out.add("bottleneck", "1, with labels that say what limits the loop.", &labels, 1.0);
    }
    for (name, tier) in stats
        .cache
        .iter()
        .flat_map(|all| [("memory", all.memory), ("disk", all.disk), ("shared", all.shared)])
    {
        out.add(
            "cache_hits_total",
            "Lookups that a tier answered.",
            &[("tier", name)],
            tier.hits as f64,
        );
        out.add(
            "cache_misses_total",
            "Lookups that a tier passed on.",
            &[("tier", name)],
            tier.misses as f64,
        );
        out.add("cache_bytes", "What a tier holds.", &[("tier", name)], tier.bytes as f64);
    }
    for gpu in &stats.machine.gpus {
        let labels = [("gpu", &*gpu.index.to_string())];
        out.add(
            "gpu_utilisation_ratio",
            "The share of time in which a GPU ran a kernel.",
            &labels,
            gpu.utilisation,
        );
        out.add("gpu_memory_used_bytes", "A GPU's memory in use.", &labels, gpu.memory_used as f64);
    }
    // One of each, so that keys make few series.
    if let Some(sample) = stats.slowest_samples.first() {
        out.add(
            "slowest_sample_seconds",
            "The longest that a sample has taken.",
            &[("key", &sample.key)],
            sample.seconds,
        );
    }
    if let Some(shard) = stats.slowest_shards.first() {
        out.add(
            "slowest_shard_seconds",
            "The time for a sample of the slowest shard.",
            &[("shard", &shard.name)],
            shard.seconds_per_sample,
        );
    }

    let book = monitor.journal.open();
    let [waits, transfers, samples] =
        [&book.waits, &book.transfers, &book.sample_times].map(Times::clone);
    let stages: Vec<_> = book.stages.iter().cloned().zip(book.stage_times.clone()).collect();
    drop(book);
    out.histogram("wait_seconds", "The loop's wait for a batch.", &[], &waits);
    out.histogram(
        "transfer_seconds",
        "The loop's wait for a batch's copy to its device.",
        &[],
        &transfers,
    );
    out.histogram("sample_seconds", "The workers' time for a sample.", &[], &samples);
    for (position, (stage, times)) in stages.iter().enumerate() {
        // A step may come twice.
        let labels = [
            ("stage", &*stage.name),
            ("kind", &word(stage.kind)),
            ("position", &position.to_string()),
        ];
        out.histogram("stage_seconds", "A stage's time for a sample.", &labels, times);
    }
}
