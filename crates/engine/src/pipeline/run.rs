//! Making one sample.

use std::panic::{AssertUnwindSafe, catch_unwind};

use feedline_core::seed::combine;
use feedline_core::{
    Call, Context, DType, Fault, Name, NewArray, Sample, Schema, Sink, Step, Value, View,
};

use super::segment::{Segment, run_lane};
use super::{COLLATE, Edit, Pipeline, Program, READ};
use crate::batch::{Cells, RowSlots, Slot};
use crate::dataset::Located;

/// The result of making a sample, and scratch space that is reused for the next.
#[derive(Default)]
pub struct Row {
    pub cells: Cells,
    values: Vec<Value>,
}

impl Row {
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
    pub(super) fn seed(&self, at: Located, draws: u64, cx: &mut Context) {
        if self.random {
            let key = self.branch.source.key_hash(at.row);
            cx.sample_seed = combine(combine(draws, key), at.occurrence);
        }
    }
}

impl Pipeline {
    /// Makes the sample `at` into `row`. Fields that fit one of `slots` are written there.
    pub fn make(
        &self,
        at: Located,
        draws: u64,
        cx: &mut Context,
        row: &mut Row,
        mut slots: Option<RowSlots<'_>>,
    ) -> Result<(), Fault> {
        let program = &self.programs[at.branch];
        program.seed(at, draws, cx);
        row.values.clear();
        catch_panic(|| program.branch.source.read(at.row, &mut row.values, &mut cx.spares))
            .map_err(|fault| fault.in_op("read"))?;
        cx.lap(READ);
        let hops = program.hops.len();
        program.head.run(row, cx, slots.take_if(|_| hops == 0))?;

        for (number, hop) in program.hops.iter().enumerate() {
            let (name, is_last) = (hop.callable.name(), number + 1 == hops);
            let native_next =
                hop.then.iter().any(|(edit, _)| matches!(edit, Edit::Step(Step::Op(_))));
            let call = Call::new(cx.seed_at(hop.place), !is_last && !native_next);
            let sample = catch_panic(|| hop.callable.call(row.take_sample(), call))
                .map_err(|fault| fault.in_op(name))?;
            cx.lap(hop.place.timer);
            // The program is at fault here, and would be for any replacement too.
            let segment = Segment::bind(Schema::of(&sample), &hop.then).map_err(|error| {
                Fault::fatal(format!("its result does not fit what follows. {error}")).in_op(name)
            })?;
            row.values.extend(sample.into_iter().map(|(_, value)| value));
            segment.run(row, cx, slots.take_if(|_| is_last))?;
        }
        Ok(())
    }
}

impl Segment {
    /// Turns `row.values` into `row.cells`.
    fn run(
        &self,
        row: &mut Row,
        cx: &mut Context,
        mut slots: Option<RowSlots<'_>>,
    ) -> Result<(), Fault> {
        row.cells.clear();
        let mut copied = false;
        let lanes = self.schema.fields.iter().zip(&self.lanes);
        for ((field, lane), value) in lanes.zip(row.values.drain(..)) {
            let name: &Name = &field.name;
            let slot = slots.as_mut().and_then(|slots| slots.named(name));
            let cell = match (lane.last(), View::of(&value)) {
                (Some(last), Some(input)) => {
                    let mut output = SlotOrArray { slot, array: NewArray::default() };
                    run_lane(lane, input, cx, &mut output)?;
                    cx.lap(last.timer);
                    if let Value::Bytes(buffer) = value {
                        cx.spares.give(buffer);
                    }
                    output.array.finish().map(Value::Array)
                }
                _ => {
                    let fitted = slot
                        .zip(value.as_array())
                        .is_some_and(|(mut slot, array)| slot.fill(array.view()));
                    copied |= fitted;
                    (!fitted).then_some(value)
                }
            };
            row.cells.push((name.clone(), cell));
        }
        if copied {
            cx.lap(COLLATE);
        }
        Ok(())
    }
}

/// The batch's slot if the result fits it, and an array of its own otherwise.
struct SlotOrArray<'a> {
    slot: Option<Slot<'a>>,
    array: NewArray,
}

impl Sink for SlotOrArray<'_> {
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        match &mut self.slot {
            Some(slot) if slot.fits(dtype, shape) => slot.claim(dtype, shape),
            _ => self.array.claim(dtype, shape),
        }
    }
}
