//! Deferred transforms, for samples that are loaded on another machine.
//!
//! Ops that only widen a sample, such as `Normalize`, run after the transfer, so that less is sent.

use feedline_core::{Context, Fault, Name, Step, Value};

use super::{Branch, Description, Edit, Pipeline, Program, Row};
use crate::batch::BatchSlot;
use crate::pipeline::Located;

/// A sample that has been loaded up to its deferred transforms.
pub struct Arrival {
    /// The seed of the deferred transforms.
    pub seed: u64,
    /// Its fields so far.
    pub fields: Vec<(Name, Value)>,
    /// The types of its fields, if a callable has made them unknown to the receiver.
    pub described: Option<Vec<Description>>,
}

impl Branch {
    /// The number of stages that run before the transfer. Only native ones are deferred.
    pub(super) fn deferred_start(&self) -> usize {
        let is_native = |stage: &&Edit| matches!(stage, Edit::Step(Step::Op(_)) | Edit::Rename(_));
        let mut last = self.edits.iter().rev().take_while(is_native);
        let widening = last.position(|stage| stage.op().is_some_and(|op| op.widens()));
        let deferred = widening.filter(|_| self.is_for_actors).map_or(0, |from_end| from_end + 1);
        self.edits.len() - deferred
    }
}

impl Program {
    /// Runs the deferred transforms on the cells of `row`.
    pub(super) fn run_deferred(
        &self,
        row: &mut Row,
        cx: &mut Context,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        match &self.deferred {
            Some(rest) => {
                row.reopen();
                rest.run(row, cx, batch_slot)
            }
            None => {
                if batch_slot.is_some_and(|batch_slot| batch_slot.copy_in(&mut row.cells)) {
                    cx.lap(feedline_core::COLLATE);
                }
                Ok(())
            }
        }
    }
}

impl Pipeline {
    /// Loads the sample `at` up to its deferred transforms.
    pub fn make_to_travel(
        &self,
        at: Located,
        rng_root: u64,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Arrival, Fault> {
        let program = &self.programs[at.branch];
        program.load(at, rng_root, cx, row, None)?;
        let is_open = program.whole.schema().open && program.deferred.is_some();
        let described = row.schema.take().filter(|_| is_open).as_ref().map(Description::all_of);
        Ok(Arrival { seed: cx.sample_seed, fields: row.take_fields().collect(), described })
    }

    /// Runs the deferred transforms of a partial sample, and writes it to `row` and `batch_slot`.
    pub fn finish(
        &self,
        (at, partial): (Located, Arrival),
        cx: &mut Context,
        row: &mut Row,
        batch_slot: &mut BatchSlot<'_>,
    ) -> Result<(), Fault> {
        let Arrival { seed, fields, described } = partial;
        cx.sample_seed = seed;
        row.schema = described.map(|described| Description::schema(&fields, described));
        row.values.clear();
        row.cells.clear();
        row.cells.extend(fields.into_iter().map(|(name, value)| (name, Some(value))));
        self.programs[at.branch].run_deferred(row, cx, Some(batch_slot))
    }

    /// The names of the first branch's deferred ops.
    pub fn ops_on_arrival(&self) -> Vec<&str> {
        let deferred = self.branches().take(1).flat_map(|own| &own.edits[own.deferred_start()..]);
        deferred.filter_map(Edit::op).map(|op| op.name()).collect()
    }
}
