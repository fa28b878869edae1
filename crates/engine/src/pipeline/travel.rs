//! Samples that stop short of their widening steps, travel, and are finished where they arrive.

use feedline_core::{Context, Fault, Name, Step, Value};

use super::{Branch, Description, Edit, Pipeline, Program, Row};
use crate::batch::Seat;
use crate::dataset::Located;

/// A sample on its way.
pub struct Arrival {
    /// What the remaining steps draw from.
    pub seed: u64,
    pub fields: Vec<(Name, Value)>,
    /// After a callable, what the ops since have made of its fields.
    pub described: Option<Vec<Description>>,
}

impl Branch {
    /// How many of its edits come before the journey. Only native ones are left for afterwards.
    pub fn departure(&self) -> usize {
        let is_native = |edit: &&Edit| matches!(edit, Edit::Step(Step::Op(_)) | Edit::Rename(_));
        let mut last = self.edits.iter().rev().take_while(is_native);
        let widening =
            last.position(|edit| matches!(edit, Edit::Step(Step::Op(op)) if op.widens()));
        self.edits.len() - widening.filter(|_| self.travels).map_or(0, |from_end| from_end + 1)
    }
}

impl Program {
    /// Runs the remaining steps on the cells of `row`.
    pub(super) fn arrive(
        &self,
        row: &mut Row,
        cx: &mut Context,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        match &self.on_arrival {
            Some(rest) => {
                row.reopen();
                rest.run(row, cx, seat)
            }
            None => {
                if seat.is_some_and(|seat| seat.copy_in(&mut row.cells)) {
                    cx.lap(feedline_core::COLLATE);
                }
                Ok(())
            }
        }
    }
}

impl Pipeline {
    /// Makes the sample `at` as far as its journey.
    pub fn make_to_travel(
        &self,
        at: Located,
        draws: u64,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Arrival, Fault> {
        let program = &self.programs[at.branch];
        program.make(at, draws, cx, row, None)?;
        let schema = row
            .schema
            .take()
            .filter(|_| program.whole.schema().open && program.on_arrival.is_some());
        let fields = row.cells.drain(..).filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(Arrival {
            seed: cx.sample_seed,
            fields,
            described: schema.as_ref().map(Description::all_of),
        })
    }

    /// Finishes it into `row` and `seat`.
    pub fn finish(
        &self,
        (at, arrival): (Located, Arrival),
        cx: &mut Context,
        row: &mut Row,
        seat: &mut Seat<'_>,
    ) -> Result<(), Fault> {
        let Arrival { seed, fields, described } = arrival;
        cx.sample_seed = seed;
        row.schema = described.map(|described| Description::schema(&fields, described));
        row.values.clear();
        row.cells.clear();
        row.cells.extend(fields.into_iter().map(|(name, value)| (name, Some(value))));
        self.programs[at.branch].arrive(row, cx, Some(seat))
    }

    /// The ops that are left for the arrival.
    pub fn ops_on_arrival(&self) -> Vec<&str> {
        let edits = self
            .branches()
            .take(1)
            .flat_map(|branch| super::steps_of(&branch.edits[branch.departure()..]));
        edits.map(Step::name).collect()
    }
}
