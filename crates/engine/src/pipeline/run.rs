//! Making one sample.

use std::panic::{AssertUnwindSafe, catch_unwind};

use feedline_core::seed::combine;
use feedline_core::{Call, Context, Effort, Fault, Sample, Schema, Step, Value};

use super::segment::Segment;
use super::{Edit, Pipeline, Program, READ};
use crate::batch::{Cells, Seat};
use crate::dataset::Located;

/// The result of making a sample, and scratch space that is reused for the next.
#[derive(Default)]
pub struct Row {
    pub cells: Cells,
    /// What was read, before any step.
    pub values: Vec<Value>,
}

impl Row {
    fn name_values(&mut self, schema: &Schema) {
        let names = schema.fields.iter().map(|field| field.name.clone());
        self.cells.clear();
        self.cells.extend(names.zip(self.values.drain(..).map(Some)));
    }

    /// The fields that did not go into a batch.
    pub fn take_sample(&mut self) -> Sample {
        self.cells.drain(..).filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Runs `work`, and turns a panic into the fault of the sample that caused it.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let message = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Fault::bad_data(format!("it panicked: {message}")))
    })
}

impl Program {
    /// Sets the seed that the sample's random draws come from.
    #[inline]
    pub fn seed(&self, at: Located, draws: u64, cx: &mut Context) {
        if self.random {
            let key = self.branch.source.key_hash(at.row);
            cx.sample_seed = combine(combine(draws, key), at.occurrence);
        }
    }
}

impl Pipeline {
    /// Makes the sample `at` into `row`. Fields that fit a slot of `seat` are written there.
    pub fn make(
        &self,
        at: Located,
        draws: u64,
        cx: &mut Context,
        row: &mut Row,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        self.programs[at.branch].seed(at, draws, cx);
        self.read(at, cx, row)?;
        self.transform(at.branch, cx, row, seat)
    }

    /// Reads the values of `row`.
    #[inline]
    pub fn read(&self, at: Located, cx: &mut Context, row: &mut Row) -> Result<(), Fault> {
        row.values.clear();
        cx.enter(READ);
        catch_panic(|| self.source(at).read(at.row, &mut row.values, &mut cx.spares))
            .map_err(|fault| fault.in_op("read"))?;
        cx.lap(READ);
        Ok(())
    }

    /// Runs the steps of `branch` on the values of `row`, under the context's seed.
    pub fn transform(
        &self,
        branch: usize,
        cx: &mut Context,
        row: &mut Row,
        mut seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        let program = &self.programs[branch];
        let hops = program.hops.len();
        row.name_values(&program.head.schema);
        program.head.run(&mut row.cells, cx, seat.take_if(|_| hops == 0))?;

        for (number, hop) in program.hops.iter().enumerate() {
            let (name, is_last) = (hop.callable.name(), number + 1 == hops);
            let native_next =
                hop.then.iter().any(|(edit, _)| matches!(edit, Edit::Step(Step::Op(_))));
            let call = Call::new(cx.seed_at(hop.place), !is_last && !native_next);
            cx.enter(hop.place.timer);
            let sample = catch_panic(|| hop.callable.call(row.take_sample(), call))
                .map_err(|fault| fault.in_op(name))?;
            cx.lap(hop.place.timer);
            let mut schema = Schema::of(&sample);
            schema.home = hop.preview.schema.home.clone();
            // The program is at fault here, and would be for any replacement too.
            let segment = Segment::bind(schema, &hop.then).map_err(|error| {
                Fault::fatal(format!("its result does not fit what follows. {error}")).in_op(name)
            })?;
            row.values.extend(sample.into_iter().map(|(_, value)| value));
            row.name_values(&segment.schema);
            segment.run(&mut row.cells, cx, seat.take_if(|_| is_last))?;
        }
        Ok(())
    }

    /// What the size and the draws of the sample `at` say of its work. Nothing is read.
    pub fn effort(&self, at: Located, draws: u64, cx: &mut Context) -> Effort {
        let program = &self.programs[at.branch];
        program.seed(at, draws, cx);
        let mut effort = Effort::of_size(program.branch.source.size(at.row).unwrap_or(0));
        program.head.estimate(cx, &mut effort);
        program.hops.iter().for_each(|hop| hop.preview.estimate(cx, &mut effort));
        effort
    }
}
