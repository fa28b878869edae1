//! Renders loaders' statistics in the Prometheus text format.
//!
//! The values are snapshots, so this fills the encoder's data model directly, without a registry.

use std::collections::BTreeMap;
use std::sync::Arc;

use feedline_core::units::printable;
use feedline_telemetry::DurationHistogram;
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use serde::Serialize;

use crate::measurements::Measurements;
use crate::stats::Stats;

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 14] =
    [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0];

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Collects the series of all loaders, grouped by metric name.
#[derive(Default)]
struct Families {
    by_name: BTreeMap<&'static str, MetricFamily>,
    /// The `rank` and `loader` labels of the loader being added.
    rank: String,
    loader: String,
}

impl Families {
    /// Adds an empty series, and returns it.
    fn series(
        &mut self,
        kind: MetricType,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
    ) -> &mut Metric {
        let family = self.by_name.entry(name).or_default();
        family.set_name(format!("feedline_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        let common = [("rank", &*self.rank), ("loader", &*self.loader)];
        let labels = common.iter().chain(labels).map(|&(name, value)| {
            let mut label = LabelPair::default();
            label.set_name(name.into());
            label.set_value(printable(value));
            label
        });
        family.mut_metric().push_mut(Metric::from_label(labels.collect()))
    }

    /// Adds a counter if `name` ends in `_total`, and a gauge otherwise.
    fn add(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            self.series(MetricType::COUNTER, name, help, labels).set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            self.series(MetricType::GAUGE, name, help, labels).set_gauge(gauge);
        }
    }

    fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        times: &DurationHistogram,
    ) {
        let recorded: Vec<_> = times.recorded().collect();
        let buckets = BOUNDS.map(|bound| {
            let within = recorded.iter().take_while(|&&(time, _)| time <= bound);
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(within.map(|(_, count)| count).sum());
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.into());
        histogram.set_sample_count(times.count());
        histogram.set_sample_sum(times.sum);
        self.series(MetricType::HISTOGRAM, name, help, labels).set_histogram(histogram);
    }
}

/// The name that an enum variant has in JSON.
fn variant_name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

pub fn render(loaders: &[Arc<Measurements>]) -> String {
    let mut families = Families::default();
    for loader in loaders {
        families.rank = loader.rank.to_string();
        families.loader = loader.number.to_string();
        add_stats(&mut families, loader);
        add_histograms(&mut families, loader);
    }
    let families: Vec<_> = families.by_name.into_values().collect();
    TextEncoder.encode_to_string(&families).expect("every family has a name and a series")
}

fn add_stats(out: &mut Families, loader: &Measurements) {
    let stats = loader.stats();
    let Stats { io, memory, slow, queues, tuning, machine, .. } = &stats;
    let deaths = stats.processes.as_ref().map_or(0, |all| all.deaths);
    let budget = memory.budget as u64 + io.read_ahead_budget;
    let used = (memory.prefetched + memory.idle) as u64 + io.read_ahead;
    let counts = [
        ("batches_total", "Batches handed over.", stats.batches),
        ("samples_total", "Valid samples handed over.", stats.samples),
        ("stand_ins_total", "Padding and replacements handed over.", stats.stand_ins),
        ("bad_samples_total", "Bad samples that were replaced.", stats.errors),
        ("timeouts_total", "Samples that were given up after their time-out.", slow.timeouts),
        (
            "overtaken_samples_total",
            "Samples that went into a later batch than their own.",
            slow.overtaken,
        ),
        ("worker_deaths_total", "Worker processes that died.", deaths),
        ("requests_total", "Requests to servers.", io.requests),
        ("fetched_bytes_total", "The bytes that requests brought.", io.bytes),
        ("retries_total", "Requests that repeated or resumed a failed one.", io.retries),
        ("hedges_total", "Requests that doubled a slow one.", io.hedges),
        ("failovers_total", "Reads that a mirror served.", io.failovers),
        ("epoch", "The epoch of the latest pass.", stats.epoch),
        ("workers", "Worker threads or processes.", stats.workers as u64),
        ("busy_workers", "Workers that have work.", queues.busy_workers as u64),
        ("ready_batches", "Finished batches that wait for the loop.", stats.ready_batches as u64),
        ("open_batches", "Batches that are being filled or are finished.", queues.open_batches),
        ("queued_loads", "Loads that wait for their turn.", queues.loads as u64),
        ("prefetch_batches", "Batches that may be open.", tuning.prefetch_batches as u64),
        ("chunk_rows", "Samples that a worker takes at a time.", tuning.chunk_rows as u64),
        ("memory_budget_bytes", "The limit for batches and reading ahead.", budget),
        ("memory_used_bytes", "What those take.", used),
    ];
    let actor_counts = stats.remote.iter().flat_map(|remote| {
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
    for (name, help, count) in counts.into_iter().chain(actor_counts) {
        out.add(name, help, &[], count as f64);
    }
    out.add("pass_seconds_total", "The time within passes.", &[], stats.seconds);
    let help = "The part of that in which the loop waited for data.";
    out.add("stalled_seconds_total", help, &[], loader.stalled_seconds());
    let help = "The cores that the process has kept busy of late.";
    out.add("busy_cores", help, &[], machine.busy_cores);
    if let Some(bytes) = machine.resident_bytes {
        out.add("resident_bytes", "The process's memory in RAM.", &[], bytes as f64);
    }
    if let Some(count) = tuning.requests {
        out.add("allowed_requests", "Loads that may be under way at once.", &[], count as f64);
    }
    if let Some(diagnosis) = &stats.verdict {
        let help = "The share of recent time in which the loop did not wait for data.";
        out.add("utilisation_ratio", help, &[], diagnosis.utilisation);
        let labels = [
            ("kind", &*variant_name(diagnosis.bottleneck)),
            ("stage", diagnosis.stage.as_deref().unwrap_or("")),
        ];
        out.add("bottleneck", "1, with labels that say what limits the loop.", &labels, 1.0);
    }
    for (name, tier) in stats
        .cache
        .iter()
        .flat_map(|all| [("memory", all.memory), ("disk", all.disk), ("shared", all.shared)])
    {
        let labels = [("tier", name)];
        out.add("cache_hits_total", "Lookups that a tier answered.", &labels, tier.hits as f64);
        let misses = tier.misses as f64;
        out.add("cache_misses_total", "Lookups that a tier passed on.", &labels, misses);
        out.add("cache_bytes", "What a tier holds.", &labels, tier.bytes as f64);
    }
    for gpu in &machine.gpus {
        let labels = [("gpu", &*gpu.index.to_string())];
        let help = "The share of time in which a GPU ran a kernel.";
        out.add("gpu_utilisation_ratio", help, &labels, gpu.utilisation);
        out.add("gpu_memory_used_bytes", "A GPU's memory in use.", &labels, gpu.memory_used as f64);
    }
    // Export only the single slowest sample and shard, to keep the label cardinality low.
    if let Some(sample) = stats.slowest_samples.first() {
        let help = "The longest that a sample has taken.";
        out.add("slowest_sample_seconds", help, &[("key", &sample.key)], sample.seconds);
    }
    if let Some(shard) = stats.slowest_shards.first() {
        let help = "The time for a sample of the slowest shard.";
        out.add("slowest_shard_seconds", help, &[("shard", &shard.name)], shard.seconds_per_sample);
    }
}

fn add_histograms(out: &mut Families, loader: &Measurements) {
    let metrics = loader.recorder.open();
    let [waits, transfers, samples] =
        [&metrics.waits, &metrics.transfers, &metrics.sample_times].map(DurationHistogram::clone);
    let stages: Vec<_> = metrics.stages.iter().cloned().zip(metrics.stage_times.clone()).collect();
    drop(metrics);
    out.histogram("wait_seconds", "The loop's wait for a batch.", &[], &waits);
    let help = "The loop's wait for a batch's copy to its device.";
    out.histogram("transfer_seconds", help, &[], &transfers);
    out.histogram("sample_seconds", "The workers' time for a sample.", &[], &samples);
    for (position, (stage, times)) in stages.iter().enumerate() {
        // The position tells apart two stages with the same name.
        let kind = variant_name(stage.kind);
        let labels =
            [("stage", &*stage.name), ("kind", &kind), ("position", &position.to_string())];
        out.histogram("stage_seconds", "A stage's time for a sample.", &labels, times);
    }
}
