//! A loader in words: what runs where, what was fused, and what limits it.

use feedline_core::units::format_bytes;
use feedline_plan::{Last, Plan};

use super::{Loader, SlowStats, Stats};

/// Below this share of the time, waiting is not worth anyone's attention.
const NEGLIGIBLE_WAIT: f64 = 0.05;

impl Loader {
    /// Describes the data, the plan and the steps, and after some batches where the time goes.
    pub fn explain(&self) -> String {
        let stats = self.stats();
        let sections = [
            ("Data", self.explain_data()),
            ("Plan", self.explain_plan()),
            ("Steps", self.explain_steps()),
            ("Engine", self.explain_engine(&stats)),
            ("Order", self.explain_order(&stats.slow)),
            ("Time", explain_time(&stats)),
            ("Limit", vec![explain_limit(&stats)]),
        ];
        let lines = sections.into_iter().flat_map(|(title, lines)| {
            let titles = std::iter::once(title).chain(std::iter::repeat(""));
            titles.zip(lines).map(|(title, line)| format!("{title:8}{line}"))
        });
        lines.collect::<Vec<_>>().join("\n")
    }

    fn explain_data(&self) -> Vec<String> {
        let mut lines =
            vec![format!("{} samples of {}", self.dataset.len(), self.dataset.schema())];
        let sources = self.dataset.sources().map(|source| {
            let heading =
                format!("{}: {} ({})", source.format, source.location, format_bytes(source.bytes));
            let notes = source.notes.iter().chain(&source.problems).map(|note| format!("  {note}"));
            std::iter::once(heading).chain(notes).collect()
        });
        lines.extend(distinct(sources).concat());
        lines
    }

    fn explain_plan(&self) -> Vec<String> {
        let Plan { samples, shuffle, seed, batch_size, rank, world_size, last } = self.plan;
        let (order, steps) = (if shuffle { "shuffled" } else { "not shuffled" }, self.steps());
        let mut lines = vec![format!(
            "{order}, seed {seed}; rank {rank} of {world_size}; {steps} batches of {batch_size} an epoch"
        )];
        let left = samples % self.plan.stride();
        if left > 0 {
            let fate = match last {
                Last::Pad => "padded with stand-ins",
                Last::Drop => "dropped",
                _ => "delivered as a short step",
            };
            lines.push(format!("the last {left} samples of each epoch are {fate}"));
        }
        lines
    }

    fn explain_steps(&self) -> Vec<String> {
        let programs =
            distinct(self.dataset.pipeline.programs.iter().map(|program| program.explain()));
        let lines = programs.join(&"and for other parts of the dataset:".to_owned());
        if lines.is_empty() { vec!["none".into()] } else { lines }
    }

    fn explain_engine(&self, stats: &Stats) -> Vec<String> {
        let who = match stats.workers {
            0 => "the calling thread makes".into(),
            1 => "1 worker thread makes".into(),
            workers => format!("{workers} worker threads make"),
        };
        let how = if self.dataset.pipeline.columnar {
            "chunks of rows, a column at a time"
        } else {
            "a sample at a time"
        };
        let budget = format_bytes(self.settings.limits.memory as u64);
        let prefetch = self.with_state(|state| match state.scheduler.window().forecast() {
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
            self.settings.most_workers.map(|most| format!("; up to {most} while steps block"));
        vec![format!("{who} {how}{}", growth.unwrap_or_default()), prefetch]
    }

    fn explain_order(&self, slow: &SlowStats) -> Vec<String> {
        let mut lines = vec![match (self.settings.policy.slip, &self.options.replay) {
            (Some(slip), _) => format!(
                "ready samples go first, by at most {slip} batches; {} were overtaken, by at most {}",
                slow.overtaken, slow.largest_slip
            ),
            (None, Some(path)) => format!("as recorded in {}", path.display()),
            (None, None) if !self.options.in_order && self.dataset.pipeline.columnar => {
                "as planned, since rows from memory have nothing slow to overtake".into()
            }
            (None, None) => "as planned".into(),
        }];
        if let Some(seconds) = slow.threshold_seconds.filter(|_| self.settings.policy.predicts) {
            lines.push(format!(
                "a sample is slow past {:.2} ms; {} were predicted to be, and started early",
                1e3 * seconds,
                slow.started_early
            ));
        }
        lines.extend(slow.running_stragglers.iter().map(|sample| {
            format!("{:?} has been in {} for {:.1} s", sample.key, sample.op, sample.seconds)
        }));
        lines
    }
}

fn distinct(items: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let mut seen = std::collections::HashSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}

fn busy_seconds(stats: &Stats) -> f64 {
    stats.stages.iter().map(|stage| stage.seconds).sum::<f64>().max(f64::MIN_POSITIVE)
}

fn explain_time(stats: &Stats) -> Vec<String> {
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

fn explain_limit(stats: &Stats) -> String {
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
