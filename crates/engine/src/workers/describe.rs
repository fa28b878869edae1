//! The sections of `explain()` that describe the pipeline and the workers.

use feedline_core::units::{distinct, format_bytes};
use feedline_dataset::Dataset;
use feedline_report::{Stats, reading, tiers};

use super::{Placement, Shared};

pub fn sections(workers: &Shared, stats: &Stats) -> [(&'static str, Vec<String>); 5] {
    [
        ("Steps", steps(workers)),
        ("Cache", caching(&workers.dataset, stats)),
        ("Engine", engine(workers, stats)),
        ("Actors", actors(&workers.dataset, stats)),
        ("Reading", reading(stats)),
    ]
}

pub fn steps(workers: &Shared) -> Vec<String> {
    let in_processes = workers.settings.placement != Placement::Thread;
    let programs = distinct(
        workers.dataset.pipeline.programs.iter().map(|program| program.explain(in_processes)),
    );
    let mut lines = programs.join(&"and for other parts of the dataset:".to_owned());
    lines.extend(workers.dataset.finishing.explain());
    if lines.is_empty() { vec!["none".into()] } else { lines }
}

pub fn engine(workers: &Shared, stats: &Stats) -> Vec<String> {
    let (one, many) = match workers.settings.placement {
        Placement::Thread => ("thread", "threads"),
        _ => ("process", "processes"),
    };
    let who = match stats.workers {
        0 => "the calling thread loads".into(),
        1 => format!("1 worker {one} loads"),
        workers => format!("{workers} worker {many} load"),
    };
    let how = if workers.dataset.pipeline.columnar || workers.dataset.pipeline.tabular {
        "chunks of rows, a column at a time"
    } else if stats.processes.is_some() {
        "a sample, or a chunk of quick ones, at a time, into shared memory"
    } else {
        "a sample at a time"
    };
    let budget = format_bytes(workers.settings.limits.memory as u64);
    let prefetch = workers.read(|state| match state.scheduler.window().forecast() {
        Some(bytes) => {
            let depth = state.scheduler.window().capacity();
            let bytes = format_bytes(bytes as u64);
            format!("prefetch depth {depth}, at {bytes} a batch, within {budget}")
        }
        None => format!("prefetch within {budget}, once a batch has shown its size"),
    });
    let growth = workers.settings.max_workers.map(|max| format!("; up to {max} while steps block"));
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
            "they have loaded {} samples of {} each, and the local threads {}",
            remote.samples,
            format_bytes(remote.received_bytes / remote.samples.max(1)),
            remote.local_samples
        ),
    ];
    let ops = dataset.pipeline.ops_on_arrival();
    lines.extend((!ops.is_empty()).then(|| format!("{} runs here, on arrival", ops.join(" > "))));
    let troubles = [
        (remote.redone, "were lost with an actor, and loaded again"),
        (remote.reissued, "were issued a second time, since their actor was late"),
        (remote.failed, "failed on an actor, and were tried again here"),
    ];
    let troubles = troubles.into_iter().filter(|&(count, _)| count > 0);
    lines.extend(troubles.map(|(count, what)| format!("{count} samples {what}")));
    lines
}

pub fn caching(dataset: &Dataset, stats: &Stats) -> Vec<String> {
    let tiers = stats.cache.iter().flat_map(|stats| tiers(dataset.caching().caches(), stats));
    dataset.caching().explain_caches().into_iter().chain(tiers).collect()
}
