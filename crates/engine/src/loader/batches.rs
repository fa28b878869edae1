//! Getting batches: a pass in order, or any one by its step.

use std::sync::Arc;
use std::time::Duration;

use feedline_core::{Result, ensure};
use feedline_dataset::Batch;

use super::{Loader, Notice, Pass, Poll};
use crate::workers::{ProcessPool, Settings, Workers};

/// Only a bound: waiting ends as soon as a batch is finished.
const LONG_WAIT: Duration = Duration::from_secs(60);

impl Loader {
    /// Starts a pass. If the last one ended early, this one is the next epoch, unless that was only
    /// a first peek at one batch.
    ///
    /// Replaced samples and warnings go to the `log` crate.
    pub fn iter(&mut self) -> Batches<'_> {
        let pass = Some(self.begin());
        Batches { loader: self, pass }
    }

    /// This rank's batch at `step` of a whole pass over `epoch`, as planned or as replayed.
    ///
    /// The loader's position stays.
    pub fn batch_at(&self, step: u64, epoch: u64) -> Result<Batch> {
        let lookup = self.look_up(step, epoch)?;
        loop {
            let mut reports = Vec::new();
            let batch = lookup.wait(LONG_WAIT, &mut reports);
            for report in &reports {
                log::warn!(target: "feedline", "{report}");
            }
            if let Some(batch) = batch {
                return batch;
            }
        }
    }

    /// Starts on one batch, with threads of its own so that a running pass is not disturbed.
    #[doc(hidden)]
    pub fn look_up(&self, step: u64, epoch: u64) -> Result<Lookup> {
        self.check_open()?;
        let plan = self.plan_of(epoch);
        let dataset = &self.planner.dataset;
        let steps = plan.steps_from(0);
        let is_known =
            !dataset.versions().grows() || self.follows || self.listed.unwrap_or(0) == epoch;
        ensure(is_known, || {
            format!(
                "the dataset grows, so only the batches of its latest pass are known, not those of epoch {epoch}"
            )
        })?;
        ensure(step < steps, || format!("step {step} is out of range for {steps} batches"))?;
        let mut settings = Settings { cluster: None, ..self.settings };
        settings.limits.workers = settings.limits.workers.min(settings.limits.rows);
        settings.policy.slip = None;
        settings.policy.predicts = false;
        settings.measures = false;
        let position = match &self.replay {
            Some(replay) => replay.position_of(epoch, step)?,
            None => step * plan.stride(),
        };
        let recorded = self.replay.as_ref().map(|replay| replay.batches(epoch, position, 1));
        let mut job = self.job(plan.epoch(epoch, position), recorded.transpose()?);
        job.steps = 1;
        let mut workers = Workers::new(dataset.clone(), settings, Arc::default())?;
        workers.push(job)?;
        Ok(Lookup(workers))
    }
}

/// One batch that is being loaded. Dropping this stops the work.
pub struct Lookup(Workers);

impl Lookup {
    /// The batch, if it is finished within `timeout`. The watchdog adds to `reports`.
    pub fn wait(&self, timeout: Duration, reports: &mut Vec<String>) -> Option<Result<Batch>> {
        self.0.waiter().wait(timeout);
        self.0.take(reports).map(|(_, batch)| batch)
    }

    /// Its worker processes, if it needs any.
    pub fn process_pool(&self) -> Option<&Arc<dyn ProcessPool>> {
        self.0.process_pool()
    }
}

/// One pass over an epoch. It ends after an error; the loader's state then points at that step.
pub struct Batches<'a> {
    loader: &'a mut Loader,
    pass: Option<Result<Pass>>,
}

impl Batches<'_> {
    /// The loader, for saving its state or reading its statistics in the middle of a pass.
    pub fn loader(&self) -> &Loader {
        self.loader
    }

    fn wait_for_next(&mut self, pass: Pass) -> Result<Option<Batch>> {
        loop {
            let poll = self.loader.poll(pass);
            for Notice::Data(message) | Notice::Usage(message) in self.loader.take_notices() {
                log::warn!(target: "feedline", "{message}");
            }
            match poll? {
                Poll::Ready(batch) => {
                    self.pass = Some(Ok(pass));
                    return Ok(Some(batch));
                }
                Poll::Pending(waiter) => waiter.wait(LONG_WAIT),
                Poll::Starved(task) => self.loader.relist(Some(*task))?,
                Poll::Ended => return Ok(None),
            }
        }
    }
}

impl Iterator for Batches<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        self.pass.take()?.and_then(|pass| self.wait_for_next(pass)).transpose()
    }
}

impl<'a> IntoIterator for &'a mut Loader {
    type Item = Result<Batch>;
    type IntoIter = Batches<'a>;

    fn into_iter(self) -> Batches<'a> {
        self.iter()
    }
}
