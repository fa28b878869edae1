//! Consecutive edits of a branch, ready to run: native segments, and the callables between them.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{Call, Callable, Context, Fault, Kind, Place, Result, Schema, Step, Value};

use super::Edit;
use super::run::{Row, catch_panic};
use super::segment::Segment;
use crate::batch::Seat;

/// Native edits after a callable. They are bound to each sample that it returns.
struct Late {
    callable: Arc<dyn Callable>,
    edits: Vec<(Edit, Place)>,
}

/// A callable, and the native edits that follow it.
pub struct Hop {
    pub place: Place,
    pub feeds_callable: bool,
    then: Late,
    /// The same edits bound to an unknown schema, for checking and explaining.
    pub preview: Segment,
}

pub struct Stretch {
    /// The native edits before the first callable. If the stretch itself begins after one, this is
    /// only their preview.
    pub head: Segment,
    late_head: Option<Late>,
    pub hops: Vec<Hop>,
    /// Whether its results go into a cache that allows no random draws.
    pub must_not_draw: bool,
}

fn callable_of((edit, _): &(Edit, Place)) -> Option<&Arc<dyn Callable>> {
    if let Edit::Step(Step::Callable(callable)) = edit { Some(callable) } else { None }
}

impl Hop {
    pub fn callable(&self) -> &Arc<dyn Callable> {
        &self.then.callable
    }
}

impl Late {
    /// Runs on the values of `row`, which `schema` describes. `preview` says where files are.
    fn run(
        &self,
        mut schema: Schema,
        preview: &Segment,
        row: &mut Row,
        cx: &mut Context,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        schema.home = preview.schema.home.clone();
        let has_gaps = row.values.iter().any(|value| matches!(value, Value::Null));
        let with_gaps = has_gaps.then(|| schema.clone());
        let segment = Segment::bind(schema, &self.edits).map_err(|error| {
            with_gaps.and_then(|schema| self.missing_value(&schema, &row.values)).unwrap_or_else(
                || {
                    // The program is at fault here, and would be for any replacement too.
                    Fault::fatal(format!("its result does not fit what follows. {error}"))
                        .in_op(self.callable.name())
                },
            )
        })?;
        row.name_values(&segment.schema);
        segment.run(&mut row.cells, cx, seat)?;
        row.schema = Some(segment.schema);
        Ok(())
    }

    /// The fault of the first op that cannot be bound, if that is for lack of one of `values`.
    fn missing_value(&self, schema: &Schema, values: &[Value]) -> Option<Fault> {
        let binds =
            |schema: &Schema, last| Segment::bind(schema.clone(), &self.edits[..=last]).is_ok();
        let failed = (0..self.edits.len()).find(|&last| !binds(schema, last))?;
        let Edit::Step(Step::Op(op)) = &self.edits[failed].0 else { return None };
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

/// A callable's result does not say where its channels are, so the volume ops among the `later`
/// edits would take the channels of a NIfTI file for an axis in space.
fn refuse_lost_channel_axis(input: &Schema, later: &[(Edit, Place)]) -> Result<()> {
    let Some(field) = input.fields.iter().find(|field| field.channels_last) else { return Ok(()) };
    let needs_grid = |(edit, _): &(Edit, Place)| matches!(edit, Edit::Step(Step::Op(op)) if op.name().contains("Volume") || op.name() == "ChannelsFirst");
    feedline_core::ensure(!later.iter().any(needs_grid), || {
        format!("{:?} has its channels last; put ChannelsFirst() before any callable", field.name)
    })
}

impl Stretch {
    /// The edits in `range` of `all`, for samples of `input`.
    pub fn compile(all: &[(Edit, Place)], range: Range<usize>, input: &Schema) -> Result<Self> {
        let native_from = |start: usize| {
            let len =
                all[start..range.end].iter().take_while(|edit| callable_of(edit).is_none()).count();
            &all[start..start + len]
        };
        let late = |callable: &Arc<dyn Callable>, start| Late {
            callable: callable.clone(),
            edits: native_from(start).to_vec(),
        };
        let head = Segment::bind(input.clone(), native_from(range.start))?;
        if let Some(at) = range.clone().find(|&at| callable_of(&all[at]).is_some()) {
            refuse_lost_channel_axis(&head.schema, &all[at..])?;
        }
        let hops = range.clone().filter_map(|at| Some((at, callable_of(&all[at])?))).map(
            |(at, callable)| {
                let mut unknown = Schema::unknown();
                unknown.home = input.home.clone();
                let next_step =
                    all[at + 1..].iter().find(|(edit, _)| matches!(edit, Edit::Step(_)));
                Ok(Hop {
                    place: all[at].1,
                    feeds_callable: next_step.and_then(callable_of).is_some(),
                    then: late(callable, at + 1),
                    preview: Segment::bind(unknown, native_from(at + 1))?,
                })
            },
        );
        let late_head = all[..range.start]
            .iter()
            .rev()
            .find_map(callable_of)
            .map(|earlier| late(earlier, range.start));
        Ok(Self { head, late_head, hops: hops.collect::<Result<_>>()?, must_not_draw: false })
    }

    pub fn is_empty(&self) -> bool {
        self.head.is_empty() && self.hops.is_empty()
    }

    /// What is known of its results.
    pub fn schema(&self) -> &Schema {
        self.hops.last().map_or(&self.head.schema, |hop| &hop.preview.schema)
    }

    /// Turns the values of `row` into its cells, up to the first callable.
    #[inline]
    pub fn run_head(
        &self,
        row: &mut Row,
        cx: &mut Context,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        match &self.late_head {
            Some(late) => {
                late.run(row.schema.take().unwrap_or_default(), &self.head, row, cx, seat)
            }
            None => {
                row.name_values(&self.head.schema);
                self.head.run(&mut row.cells, cx, seat)
            }
        }
    }

    /// Turns the values of `row` into its cells. Those that fit a slot of `seat` are written there.
    #[inline]
    pub fn run(
        &self,
        row: &mut Row,
        cx: &mut Context,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        self.run_with(self.must_not_draw, row, cx, seat)
    }

    /// The same, with or without seeds for the callables.
    pub fn run_with(
        &self,
        must_not_draw: bool,
        row: &mut Row,
        cx: &mut Context,
        mut seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        self.run_head(row, cx, seat.take_if(|_| self.hops.is_empty()))?;
        for (number, hop) in self.hops.iter().enumerate() {
            let call = Call::new(cx.seed_at(hop.place), hop.feeds_callable, must_not_draw);
            cx.enter(hop.place.timer);
            let sample = catch_panic(|| hop.callable().call(row.take_sample(), call))
                .map_err(|fault| fault.in_op(hop.callable().name()))?;
            cx.lap(hop.place.timer);
            let schema = Schema::of(&sample);
            row.values.extend(sample.into_iter().map(|(_, value)| value));
            hop.then.run(
                schema,
                &hop.preview,
                row,
                cx,
                seat.take_if(|_| number + 1 == self.hops.len()),
            )?;
        }
        Ok(())
    }
}
