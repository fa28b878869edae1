//! The options of batching by length, and the order that they give.

use std::sync::Arc;

use feedline_core::{Error, Progress, Result, ensure};
use feedline_dataset::Dataset;
use feedline_plan::{LengthBuckets, Order, Steps};
use feedline_scheduler::OnError;

use super::{Buckets, Budget, LoaderOptions, Shuffle};

const MAX_BUCKETS: usize = 1024;
const TICKS_PER_SECOND: f64 = 1e6;

impl Buckets {
    fn check(&self, dataset: &Dataset, options: &LoaderOptions) -> Result<()> {
        let clashes = [
            ("in_order=False", !options.in_order),
            ("a block shuffle", matches!(options.shuffle, Shuffle::Block(_))),
            ("balance", options.balance.is_some()),
            ("sample_weights", options.sample_weights.is_some()),
            ("repeats", options.repeats > 1),
            ("record or replay", options.record.is_some() || options.replay.is_some()),
            ("a dataset that is followed", dataset.versions().is_followed()),
        ];
        for (what, is_given) in clashes {
            ensure(!is_given, || {
                format!("it decides each batch's samples, so it cannot be combined with {what}")
            })?;
        }
        match self.budget {
            Budget::Tokens(tokens) => ensure(tokens > 0, || "tokens must be at least 1".into())?,
            Budget::Seconds(seconds) => ensure(seconds > 0.0 && seconds.is_finite(), || {
                format!("seconds must be above 0, not {seconds}")
            })?,
        }
        ensure((1..=MAX_BUCKETS).contains(&self.buckets), || {
            format!("buckets must be from 1 to {MAX_BUCKETS}, not {}", self.buckets)
        })?;
        let Some(lengths) = &self.lengths else { return Ok(()) };
        ensure(self.field.is_none() && !dataset.versions().grows(), || {
            "lengths cannot be combined with field, or with a watched dataset".into()
        })?;
        let count = dataset.len();
        let is_length = |length: &f64| length.is_finite() && *length >= 0.0;
        ensure(lengths.len() as u64 == count && lengths.iter().all(is_length), || {
            format!("lengths must be {count} finite numbers of at least 0, one for each sample")
        })
    }

    pub(super) fn order(
        &self,
        dataset: &Dataset,
        options: &LoaderOptions,
        world_size: u64,
        progress: &Progress,
    ) -> Result<Order> {
        self.check(dataset, options).map_err(|error| error.about("Buckets"))?;
        let in_seconds = matches!(self.budget, Budget::Seconds(_));
        let skips_bad = options.on_error == OnError::Replace;
        let lengths = match &self.lengths {
            Some(lengths) => (0..).zip(lengths.iter().copied()).collect(),
            None => dataset
                .scanner()
                .lengths(self.field.as_deref(), in_seconds, skips_bad, progress)
                .map_err(|error| error.about("Buckets"))?,
        };
        let bad = dataset.len() - lengths.len() as u64;
        let max = options.max_errors.unwrap_or(u64::MAX);
        if bad > max {
            let first = (0..).zip(&lengths).take_while(|(index, own)| *index == own.0).count();
            return Err(Error::BadData(format!(
                "Buckets: {bad} samples are bad, which is more than max_errors={max}. The first is {}",
                dataset.samples().location(first as u64)
            )));
        }
        if lengths.is_empty() {
            return Err(Error::BadData("Buckets: no sample could be read".into()));
        }
        let (budget, scale, step) = match self.budget {
            Budget::Tokens(tokens) => {
                (tokens, 1.0, dataset.finishing.pad.as_ref().and_then(|pad| pad.multiple_of))
            }
            Budget::Seconds(seconds) => {
                ((seconds * TICKS_PER_SECOND).round() as u64, TICKS_PER_SECOND, None)
            }
        };
        let whole = |length: f64| {
            ((length * scale).ceil() as u64).min(1 << 62).next_multiple_of(step.unwrap_or(1) as u64)
        };
        let lengths: Vec<(u64, u64)> =
            lengths.into_iter().map(|(index, length)| (index, whole(length))).collect();
        let buckets = LengthBuckets::new(&lengths, self.buckets, budget, options.batch_size);
        let steps = Steps { world_size, is_shuffled: options.shuffle != Shuffle::None };
        Ok(Order::Bucketed(Arc::new(buckets), steps))
    }
}
