//! `explain()`: what runs where, what was fused, and the bottleneck.

use feedline_core::units::{distinct, format_bytes};
use feedline_plan::{Last, Order, Plan};
use feedline_report::{SlowStats, findings, table};

use super::Loader;
use crate::workers::describe;

impl Loader {
    /// Describes the data, the plan and the transforms, and after some batches where the time goes.
    pub fn explain(&self) -> String {
        let stats = self.stats();
        let mut sections = vec![("Data", self.explain_data()), ("Plan", self.explain_plan())];
        sections.extend(describe::sections(&self.workers, &stats));
        sections.push(("Order", self.explain_order(&stats.slow)));
        sections.extend(findings(&stats));
        table(sections)
    }

    fn explain_data(&self) -> Vec<String> {
        let dataset = &self.planner.dataset;
        let mut lines = vec![format!("{} samples of {}", dataset.len(), dataset.schema())];
        let sources = self.planner.dataset.sources().map(|source| {
            let heading =
                format!("{}: {} ({})", source.format, source.location, format_bytes(source.bytes));
            let notes = source.notes.iter().chain(&source.problems).map(|note| format!("  {note}"));
            std::iter::once(heading).chain(notes).collect()
        });
        lines.extend(distinct(sources).concat());
        lines
    }

    pub(super) fn batch_sizes(&self) -> String {
        match &self.plan.order {
            Order::Bucketed(buckets, _)
                if let (fewest, max) = buckets.batch_sizes()
                    && fewest < max =>
            {
                format!("{fewest} to {max}")
            }
            Order::Bucketed(..) => self.plan.largest_batch().to_string(),
            _ => self.plan.batch_size.to_string(),
        }
    }

    fn explain_plan(&self) -> Vec<String> {
        let Plan { samples, seed, rank, world_size, last, .. } = self.plan;
        let batch_size = self.batch_sizes();
        let (order, detail) = match &self.plan.order {
            Order::Kept => ("not shuffled", None),
            Order::Full => ("shuffled", None),
            Order::Block(layout, shuffle_params) => {
                let blocks = layout.blocks();
                let lanes = shuffle_params.lanes;
                let window = format_bytes(layout.window_bytes(*shuffle_params, world_size));
                let kept = if shuffle_params.keep { ", the same in every epoch" } else { "" };
                let detail = format!(
                    "{blocks} blocks in {lanes} lanes{kept}; a lane mixes {} at a time, and this rank {window}",
                    shuffle_params.window.min(blocks as u64)
                );
                ("shuffled by block", Some(detail))
            }
            Order::Repeated(times) => (
                "shuffled",
                Some(format!("each sample that an epoch has comes {times} times in a row")),
            ),
            Order::Bucketed(buckets, steps) => {
                let count = buckets.count();
                let padding = 100.0 * buckets.padding;
                let detail = format!(
                    "{count} buckets of similar length, with at most {padding:.1}% padding"
                );
                (if steps.is_shuffled { "shuffled" } else { "shortest first" }, Some(detail))
            }
            Order::Balanced(classes, groups) => {
                let classes = classes.count();
                let count = groups.per_class;
                let detail = format!("{classes} classes take turns, with {count} samples a turn");
                ("balanced", Some(detail))
            }
        };
        let steps = self.steps();
        let mut lines = vec![format!(
            "{order}, seed {seed}; rank {rank} of {world_size}; {steps} batches of {batch_size} an epoch"
        )];
        lines.extend(detail);
        lines.extend(
            self.plan.weights.as_ref().map(|_| "samples come as often as their weights say".into()),
        );
        let left = samples % self.plan.stride();
        if self.follows {
            lines
                .push("the source is followed: samples come as they arrive, in whole steps".into());
        } else if left > 0 {
            let fate = match last {
                Last::Pad => "padded with stand-ins",
                Last::Drop => "dropped",
                _ => "delivered as a short step",
            };
            let unit = if self.options.buckets.is_some() { "batches" } else { "samples" };
            lines.push(format!("the last {left} {unit} of each epoch are {fate}"));
        }
        lines
    }

    fn explain_order(&self, slow: &SlowStats) -> Vec<String> {
        let mut lines = vec![match (self.settings.policy.slip, &self.options.replay) {
            (Some(slip), _) => format!(
                "ready samples go first, by at most {slip} batches; {} were overtaken, by at most {}",
                slow.overtaken, slow.largest_slip
            ),
            (None, Some(path)) => format!("as recorded in {}", path.display()),
            (None, None) if !self.options.in_order && self.planner.dataset.pipeline.columnar => {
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
            format!("{:?} has been in {} for {:.1} s", sample.key, sample.stage, sample.seconds)
        }));
        lines
    }
}
