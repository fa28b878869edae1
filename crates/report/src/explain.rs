//! The sections of `explain()` that all kinds of loader share, and their text layout.

use std::sync::Arc;

use feedline_cache::{Cache, CacheStats};
use feedline_core::units::{format_bytes, format_number, format_seconds, printable};

use crate::diagnosis::{Diagnosis, Recommendation, percent};
use crate::stats::{SlowSampleStats, Stats};

/// Lays out sections as text, with each title to the left of its section's first line.
pub fn table(sections: impl IntoIterator<Item = (&'static str, Vec<String>)>) -> String {
    let lines = sections.into_iter().flat_map(|(title, lines)| {
        let titles = std::iter::once(title).chain(std::iter::repeat(""));
        titles.zip(lines).map(|(title, line)| format!("{title:8}{line}"))
    });
    printable(&lines.collect::<Vec<_>>().join("\n"))
}

/// Describes prefetching and requests.
pub fn reading(stats: &Stats) -> Vec<String> {
    let io = &stats.io;
    let [budget, bytes] = [io.read_ahead_budget, io.bytes].map(format_bytes);
    let ahead = (io.read_ahead_budget + io.loads > 0).then(|| {
        let loads =
            format!("{} loads, of which {} were not prefetched", io.loads, io.unplanned_loads);
        format!("up to {budget} is prefetched; {loads}")
    });
    let requests = (io.requests > 0).then(|| {
        let repeats = format!("{} were retries and {} hedges", io.retries, io.hedges);
        format!("{} requests fetched {bytes}; {repeats}", io.requests)
    });
    let concurrency = stats.tuning.requests.map(|max| format!("up to {max} concurrent loads"));
    let failovers =
        (io.failovers > 0).then(|| format!("{} reads failed over to another copy", io.failovers));
    ahead.into_iter().chain(concurrency).chain(requests).chain(failovers).collect()
}

/// Describes each tier of `caches`.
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
            let lookups = format!("{} hits, {} misses", tier.hits, tier.misses);
            format!("{name}: {lookups}; {bytes} of {budget}{place}")
        });
    let recomputed = [
        (stats.stale, "entries were stale, and were recomputed"),
        (stats.damaged, "entries were damaged, and were recomputed"),
        (stats.bypassed, "samples were recomputed, which was faster than reading them from disk"),
    ];
    let recomputed = recomputed.into_iter().filter(|&(count, _)| count > 0);
    let recomputed = recomputed.map(|(count, what)| format!("{count} {what}"));
    lines.chain(recomputed).chain(caches.iter().filter_map(|cache| cache.warning())).collect()
}

/// The sections on stage times, the slowest samples, the machine and the diagnosis.
pub fn findings(stats: &Stats) -> Vec<(&'static str, Vec<String>)> {
    let mut sections = vec![
        ("Workers", accelerated(stats)),
        ("Time", time(stats)),
        ("Slowest", slowest(stats)),
        ("Machine", machine(stats)),
    ];
    match &stats.verdict {
        Some(diagnosis) => sections.extend(diagnosis_sections(diagnosis)),
        None => sections.push((BOTTLENECK, vec!["not known until a batch is yielded".into()])),
    }
    sections
}

const BOTTLENECK: &str = "Bottleneck: ";

/// A section for the bottleneck and its evidence, and one for each recommendation.
pub fn diagnosis_sections(diagnosis: &Diagnosis) -> Vec<(&'static str, Vec<String>)> {
    let lines = std::iter::once(diagnosis.summary.clone()).chain(evidence(diagnosis));
    let mut sections = vec![(BOTTLENECK, lines.collect())];
    for Recommendation { action, gain, samples_per_second, .. } in &diagnosis.remedies {
        let rate = format_number(*samples_per_second);
        let line = format!("{action}: about {gain:.1}x, or {rate} samples/s");
        sections.push(("Recommendation: ", vec![line]));
    }
    sections
}

/// The data wait and the throughput, followed by the evidence for the diagnosis.
pub fn evidence(diagnosis: &Diagnosis) -> impl Iterator<Item = String> {
    let line = format!(
        "the training loop waited for data {} of the time; throughput was {} samples/s",
        percent(1.0 - diagnosis.utilisation),
        format_number(diagnosis.samples_per_second)
    );
    std::iter::once(line).chain(diagnosis.evidence.iter().cloned())
}

/// What worker processes accelerated of the user's image code, and what is left to gain.
fn accelerated(stats: &Stats) -> Vec<String> {
    let count = |event: &str| stats.events.get(event).copied().unwrap_or(0);
    if count("pillow_deferral_off") > 0 {
        return vec![
            "Pillow is not accelerated, since this one is unknown or has been patched".into(),
        ];
    }
    let events = [
        ("pillow_files_deferred", "files were decoded, cropped and resized natively"),
        ("pillow_files_left", "files were decoded by Pillow, for their format, mode or damage"),
        ("pillow_resizes_native", "other images were resized natively"),
        ("pillow_warps_native", "rotations, shears and shifts ran natively"),
        ("opencv_files_native", "files were decoded natively for OpenCV"),
        ("tensors_fused", "images became tensors in one pass, with any normalisation"),
    ];
    let counted = events.into_iter().filter(|(event, _)| count(event) > 0);
    let mut lines: Vec<_> =
        counted.map(|(event, what)| format!("{} {what}", count(event))).collect();
    let share =
        stats.accelerated_seconds / stats.stages.iter().map(|stage| stage.seconds).sum::<f64>();
    let decoded = count("pillow_files_deferred") + count("opencv_files_native");
    if decoded > count("pillow_files_left") && share > 0.0 && share < 1.0 {
        lines.push(format!(
            "native code took {} of the workers' time; a pipeline of native ops would be up to {:.1}x as fast",
            percent(share),
            1.0 / share
        ));
    }
    lines
}

fn time(stats: &Stats) -> Vec<String> {
    let timed = || stats.stages.iter().filter(|stage| stage.seconds > 0.0);
    let width = timed().map(|stage| stage.name.len()).max().unwrap_or(0);
    let all = timed().map(|stage| stage.seconds).sum::<f64>();
    let stages = timed().map(|stage| {
        let each = stage.microseconds_per_sample;
        let share = percent(stage.seconds / all);
        let [p50, p99] = [stage.latency.p50, stage.latency.p99].map(format_seconds);
        let name = &stage.name;
        format!("{name:width$} {each:9.2} us per sample {share:>5}   latency p50 {p50}, p99 {p99}")
    });
    let p50 = format_seconds(stats.transfer.latency.p50);
    let line = format!("the device transfer blocks the training loop, with p50 latency {p50}");
    let transfer = (stats.transfer.seconds > 0.0).then_some(line);
    stages.chain(transfer).collect()
}

fn slowest(stats: &Stats) -> Vec<String> {
    let describe = |SlowSampleStats { key, seconds, stage, .. }: &SlowSampleStats| {
        format!("{key:?}: {}, mostly in {stage}", format_seconds(*seconds))
    };
    stats.slowest_samples.iter().take(3).map(describe).collect()
}

/// Describes the cores, memory and GPUs.
pub fn machine(stats: &Stats) -> Vec<String> {
    let machine = &stats.machine;
    let memory =
        machine.resident_bytes.map(|bytes| format!("; resident memory is {}", format_bytes(bytes)));
    let gpus = machine.gpus.iter().map(|gpu| {
        let [used, total] = [gpu.memory_used, gpu.memory_total].map(format_bytes);
        let busy = percent(gpu.utilisation);
        let name = format!("GPU {} ({})", gpu.index, gpu.name);
        format!("{name} is {busy} busy, with {used} of {total} memory in use")
    });
    let note = machine.gpu_note.iter().map(|note| format!("GPU use is not measured: {note}"));
    std::iter::once(format!("{} cores{}", machine.cores, memory.unwrap_or_default()))
        .chain(gpus)
        .chain(note)
        .collect()
}
