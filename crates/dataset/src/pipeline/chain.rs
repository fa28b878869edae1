//! Consecutive stages of a branch, compiled: native segments, and the callables between them.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{
    Call, Callable, Context, Fault, Kind, OpPosition, Result, Schema, Value, catch_panic,
};

use super::Edit;
use super::row::Row;
use super::segment::Segment;
use crate::batch::BatchSlot;

/// The native stages after a callable. They are bound to each sample that it returns.
struct LateBound {
    callable: Arc<dyn Callable>,
    edits: Vec<(Edit, OpPosition)>,
}

/// A callable, and the native stages that follow it.
pub struct CallableStage {
    pub place: OpPosition,
    pub feeds_callable: bool,
    then: LateBound,
    /// The same stages bound to an unknown schema, for checking and explaining.
    pub preview: Segment,
}

pub struct Chain {
    /// The native stages before the first callable. If the chain itself begins after one, this is
    /// only their preview.
    pub head: Segment,
    late_head: Option<LateBound>,
    pub callables: Vec<CallableStage>,
    /// Whether its results go into a cache that allows no randomness.
    pub forbids_rng: bool,
}

impl CallableStage {
    pub fn callable(&self) -> &Arc<dyn Callable> {
        &self.then.callable
    }
}

impl LateBound {
    /// Runs on the values of `row`, which `schema` describes. `preview` provides the file access.
    fn run(
        &self,
        mut schema: Schema,
        preview: &Segment,
        row: &mut Row,
        cx: &mut Context,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        schema.home = preview.schema.home.clone();
        let has_gaps = row.values.iter().any(|value| matches!(value, Value::Null));
        let with_gaps = has_gaps.then(|| schema.clone());
        let segment = Segment::bind(schema, &self.edits).map_err(|error| {
            let missing = with_gaps.and_then(|schema| self.missing_value(&schema, &row.values));
            // Otherwise the program is at fault, and would be for any replacement sample too.
            let reason = format!("its result does not fit what follows. {error}");
            missing.unwrap_or_else(|| Fault::fatal(reason).in_op(self.callable.name()))
        })?;
        row.name_values(&segment.schema);
        segment.run(&mut row.cells, cx, batch_slot)?;
        row.schema = Some(segment.schema);
        Ok(())
    }

    /// The fault of the first op that cannot be bound, if the cause is a null among `values`.
    fn missing_value(&self, schema: &Schema, values: &[Value]) -> Option<Fault> {
        let binds =
            |schema: &Schema, last| Segment::bind(schema.clone(), &self.edits[..=last]).is_ok();
        let failed = (0..self.edits.len()).find(|&last| !binds(schema, last))?;
        let op = self.edits[failed].0.op()?;
        let mut gaps = (0..values.len()).filter(|&at| matches!(values[at], Value::Null));
        let gap = gaps.find(|&at| {
            let mut filled = schema.clone();
            let usual = [Kind::Unknown, Kind::Bytes, Kind::Text];
            usual.into_iter().any(|kind| {
                filled.fields[at].kind = kind;
                binds(&filled, failed)
            })
        })?;
        let name = &schema.fields[gap].name;
        Some(Fault::bad_data(format!("the field {name:?} has no value")).in_op(op.name()))
    }
}

/// A callable's result does not record where its channels are, so the volume ops among the `later`
/// stages would mistake the channels of a NIfTI file for a spatial axis.
fn refuse_lost_channel_axis(input: &Schema, later: &[(Edit, OpPosition)]) -> Result<()> {
    let Some(field) = input.fields.iter().find(|field| field.channels_last) else { return Ok(()) };
    let mut ops = later.iter().filter_map(|(stage, _)| stage.op());
    let needs_grid = ops.any(|op| op.name().contains("Volume") || op.name() == "ChannelsFirst");
    feedline_core::ensure(!needs_grid, || {
        format!("{:?} has its channels last; put ChannelsFirst() before any callable", field.name)
    })
}

impl Chain {
    /// Compiles the stages in `range` of `all`, for samples of `input`.
    pub fn compile(
        all: &[(Edit, OpPosition)],
        range: Range<usize>,
        input: &Schema,
    ) -> Result<Self> {
        let native_from = |start: usize| {
            let len =
                all[start..range.end].iter().take_while(|own| own.0.callable().is_none()).count();
            &all[start..start + len]
        };
        let late = |callable: &Arc<dyn Callable>, start| LateBound {
            callable: callable.clone(),
            edits: native_from(start).to_vec(),
        };
        let head = Segment::bind(input.clone(), native_from(range.start))?;
        let mut callables = Vec::new();
        for at in range.clone() {
            let Some(callable) = all[at].0.callable() else { continue };
            if callables.is_empty() {
                refuse_lost_channel_axis(&head.schema, &all[at..])?;
            }
            let mut unknown = Schema::unknown();
            unknown.home = input.home.clone();
            let next_transform = all[at + 1..].iter().find(|own| matches!(own.0, Edit::Step(_)));
            callables.push(CallableStage {
                place: all[at].1,
                feeds_callable: next_transform.is_some_and(|own| own.0.callable().is_some()),
                then: late(callable, at + 1),
                preview: Segment::bind(unknown, native_from(at + 1))?,
            });
        }
        let earlier = all[..range.start].iter().rev().find_map(|own| own.0.callable());
        let late_head = earlier.map(|callable| late(callable, range.start));
        Ok(Self { head, late_head, callables, forbids_rng: false })
    }

    pub fn is_empty(&self) -> bool {
        self.head.is_empty() && self.callables.is_empty()
    }

    /// Whether it has only kernels on single fields: no callable and no joint kernel.
    pub fn is_per_field(&self) -> bool {
        self.callables.is_empty() && self.head.joints.is_empty()
    }

    /// Whether nothing in it can change `field`.
    pub fn leaves_untouched(&self, field: usize) -> bool {
        self.is_per_field() && self.head.by_field[field].is_empty()
    }

    /// The schema of its results.
    pub fn schema(&self) -> &Schema {
        self.callables.last().map_or(&self.head.schema, |user_code| &user_code.preview.schema)
    }

    /// Turns the values of `row` into its cells, up to the first callable.
    #[inline]
    pub fn run_head(
        &self,
        row: &mut Row,
        cx: &mut Context,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        match &self.late_head {
            Some(late) => {
                late.run(row.schema.take().unwrap_or_default(), &self.head, row, cx, batch_slot)
            }
            None => {
                row.name_values(&self.head.schema);
                self.head.run(&mut row.cells, cx, batch_slot)
            }
        }
    }

    /// Turns the values of `row` into its cells. Those that fit `batch_slot` are written there.
    #[inline]
    pub fn run(
        &self,
        row: &mut Row,
        cx: &mut Context,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        self.run_with(self.forbids_rng, row, cx, batch_slot)
    }

    /// Like `run`, but `forbids_rng` decides whether the callables get seeds.
    pub fn run_with(
        &self,
        forbids_rng: bool,
        row: &mut Row,
        cx: &mut Context,
        mut batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        self.run_head(row, cx, batch_slot.take_if(|_| self.callables.is_empty()))?;
        for (number, user_code) in self.callables.iter().enumerate() {
            let call =
                Call::new(cx.seed_at(user_code.place), user_code.feeds_callable, forbids_rng);
            cx.enter(user_code.place.timer);
            let sample = catch_panic(|| user_code.callable().call(row.take_sample(), call))
                .map_err(|fault| fault.in_op(user_code.callable().name()))?;
            cx.lap(user_code.place.timer);
            let schema = Schema::of(&sample);
            row.values.extend(sample.into_iter().map(|(_, value)| value));
            let batch_slot = batch_slot.take_if(|_| number + 1 == self.callables.len());
            user_code.then.run(schema, &user_code.preview, row, cx, batch_slot)?;
        }
        Ok(())
    }
}
