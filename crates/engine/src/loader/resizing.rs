//! Changing the batch size, also in the middle of a pass.

use feedline_core::{Result, ensure};
use feedline_plan::Plan;

use super::Loader;
use super::planning::Planner;

impl Loader {
    /// The samples in one rank's batch.
    pub fn batch_size(&self) -> u64 {
        self.options.batch_size
    }

    /// Gives the batches from the next one on this many samples. Every rank must do so at the same
    /// step.
    ///
    /// The epoch's order stays, so each sample still comes once, and a state still resumes.
    pub fn set_batch_size(&mut self, batch_size: u64) -> Result<()> {
        self.check_open()?;
        if batch_size == self.batch_size() {
            return Ok(());
        }
        let (planner, plan) = self.resized_to(batch_size)?;
        let epoch = self.epoch();
        let is_begun = self.cursor.position() > 0;
        let earlier =
            self.resized.filter(|&(then, _)| then == epoch).map_or(0, |(_, stride)| stride);
        self.resized = is_begun.then_some((epoch, earlier.max(self.plan.stride())));
        let keeps_order = !plan.has_order_of(&planner.plan);
        self.planner = planner;
        self.options.batch_size = batch_size;
        self.use_plan(plan)?;
        self.resumed_epoch = keeps_order.then_some(epoch);
        // Under last="drop", what is left may be less than a step now.
        if self.running.is_some() && !self.follows && self.cursor.end_epoch_if_done(&self.plan) {
            self.end_pass();
        }
        Ok(())
    }

    /// Fails if `set_batch_size` would, for any size but the present one.
    #[doc(hidden)]
    pub fn check_batch_size(&self, batch_size: u64) -> Result<()> {
        self.resized_to(batch_size).map(drop)
    }

    /// The planner and the current epoch's plan for that size.
    fn resized_to(&self, batch_size: u64) -> Result<(Planner, Plan)> {
        ensure(self.options.buckets.is_none(), || {
            "with Buckets, their budget decides the batch size".into()
        })?;
        ensure(self.options.record.is_none() && self.options.replay.is_none(), || {
            "a record holds batches of one size, so with record or replay it cannot change".into()
        })?;
        let planner = self.planner.with_batch_size(batch_size)?;
        // A balanced order is made for one batch size, and an epoch that has begun keeps its own.
        let plan = if self.cursor.position() > 0 { &self.plan } else { &planner.plan };
        let plan = Plan { batch_size, ..plan.clone() };
        planner.settings(&plan, &mut Vec::new())?;
        Ok((planner, plan))
    }

    /// How many steps back a sample may still be owed. It is more than `slip` after larger batches.
    pub(super) fn rewind_steps(&self, slip: u64) -> u64 {
        let stride = self.plan.stride();
        let resized = self.resized.filter(|&(epoch, _)| epoch == self.epoch());
        // What was owed at the change comes first, which may take as long again.
        resized.map_or(slip, |(_, largest)| slip.saturating_mul(2 * largest.div_ceil(stride)))
    }
}
