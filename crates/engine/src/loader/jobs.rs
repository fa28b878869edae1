//! Submits jobs to the workers, and advances the cursor.

use feedline_core::{Error, Result};
use feedline_dataset::Batch;
use feedline_plan::Cursor;
use feedline_scheduler::Job;

use super::Loader;

impl Loader {
    /// Gives the workers the rest of this epoch and the next, unless they have them already.
    pub(super) fn feed_workers(&mut self) -> Result<()> {
        self.adopt_after_fork()?;
        if let Some(replay) = &self.replay {
            replay.align(&mut self.cursor)?;
        }
        // In these cases the next epoch's samples or read order are not known yet.
        let is_settled = !self.planner.dataset.versions().grows() && self.resumed_epoch.is_none();
        while self.epochs_fed <= u64::from(self.options.prefetch_next_epoch && is_settled)
            && !self.is_starved()
        {
            let job = match self.epochs_fed {
                0 => self.job_from(&self.cursor)?,
                _ => self.job_from(&Cursor::at(self.epoch().wrapping_add(1), 0))?,
            };
            self.workers.push(job).inspect_err(|_| self.drop_work())?;
            self.epochs_fed += 1;
        }
        Ok(())
    }

    fn job_from(&self, cursor: &Cursor) -> Result<Job> {
        let epoch = self.plan.rest_of_epoch(cursor);
        let replay = self.replay.as_ref();
        let recorded =
            replay.map(|replay| replay.batches(cursor.epoch(), cursor.position(), epoch.steps()));
        Ok(self.job(epoch, recorded.transpose()?))
    }

    /// Moves the cursor past `batch`, and records that.
    pub(super) fn advance(&mut self, batch: &Batch) -> Result<()> {
        if let Some(recorder) = &mut self.recorder {
            recorder.add(&self.cursor, batch)?;
        }
        if self.settings.policy.slip.is_none() && self.replay.is_none() {
            self.cursor.advance(&self.plan);
        } else if !self.cursor.advance_with(&self.plan, &batch.positions) {
            return Err(match &self.replay {
                Some(replay) => replay.changed(),
                None => {
                    Error::Stopped("a batch has samples that are not due, which is a bug".into())
                }
            });
        }
        Ok(())
    }

    pub(super) fn drop_work(&mut self) {
        self.workers.cancel();
        self.epochs_fed = 0;
        self.ahead = None;
    }

    /// A forked child has none of its parent's threads, so it gets workers of its own.
    fn adopt_after_fork(&mut self) -> Result<()> {
        if self.workers.is_inherited() {
            self.workers.replace(self.planner.dataset.clone(), self.settings)?;
            // Two processes must not write one record.
            self.epochs_fed = 0;
            self.recorder = None;
            self.ahead = None;
        }
        Ok(())
    }
}
