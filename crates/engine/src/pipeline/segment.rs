//! A run of native edits, bound to a schema: for each field, the kernels that it passes through.

use feedline_core::{
    Array, Context, Error, Fault, Kernel, Name, NewArray, Op, Place, Result, Schema, Sink, Step,
    View,
};

use super::Edit;
use super::run::catch_panic;

/// A kernel, with the ops that were fused into it.
pub struct Unit {
    kernel: Box<dyn Kernel>,
    ops: Vec<&'static str>,
    /// The last op's timer, which takes the time that the kernel does not assign itself.
    pub timer: usize,
}

pub struct Segment {
    /// The fields that come out. Ops replace a field in place, so positions never change.
    pub schema: Schema,
    /// For each field, its kernels in order.
    pub lanes: Vec<Vec<Unit>>,
}

impl Segment {
    pub fn bind(schema: Schema, edits: &[(Edit, Place)]) -> Result<Self> {
        let mut segment = Self { schema, lanes: Vec::new() };
        for (edit, place) in edits {
            match edit {
                Edit::Step(Step::Op(op)) => {
                    segment.add_op(&**op, *place).map_err(|error| error.about(op.name()))?;
                }
                Edit::Step(step) => unreachable!("{step:?} ends a segment"),
                Edit::Rename(names) => {
                    segment.rename(names).map_err(|error| error.about("rename"))?
                }
            }
        }
        segment.lanes.resize_with(segment.schema.fields.len(), Vec::new);
        Ok(segment)
    }

    fn add_op(&mut self, op: &dyn Op, place: Place) -> Result<()> {
        let binding = op.bind(&mut self.schema, place)?;
        self.schema.fields[binding.field] = binding.output;
        self.lanes.resize_with(self.schema.fields.len(), Vec::new);
        let lane = &mut self.lanes[binding.field];
        let unfused = match lane.last_mut() {
            Some(last) => last.kernel.absorb(binding.kernel),
            None => Some(binding.kernel),
        };
        lane.extend(unfused.map(|kernel| Unit { kernel, ops: Vec::new(), timer: 0 }));
        if let Some(unit) = lane.last_mut() {
            unit.ops.push(op.name());
            unit.timer = place.timer;
        }
        Ok(())
    }

    fn rename(&mut self, names: &[(Name, Name)]) -> Result<()> {
        let schema = &mut self.schema;
        let positions: Vec<usize> =
            names.iter().map(|(old, _)| schema.require(old)).collect::<Result<_>>()?;
        for (position, (_, new)) in positions.into_iter().zip(names) {
            schema.fields[position].name = new.clone();
        }
        let mut fields = schema.fields.iter().enumerate();
        match fields.find(|(at, field)| schema.position(&field.name) != Some(*at)) {
            Some((_, field)) => {
                Err(Error::Argument(format!("two fields would be {:?}", field.name)))
            }
            None => Ok(()),
        }
    }

    /// `is_last` says whether the segment's results go into the batch.
    pub fn explain(&self, is_last: bool) -> Vec<String> {
        let mut lines = Vec::new();
        for (field, lane) in self.schema.fields.iter().zip(&self.lanes) {
            for (number, unit) in lane.iter().enumerate() {
                let how = if unit.ops.len() > 1 { "native, fused" } else { "native" };
                lines.push(format!("{how}: {}, on {:?}", unit.ops.join(" > "), field.name));
                lines.extend(unit.kernel.explain().into_iter().map(|note| format!("  {note}")));
                if is_last && number + 1 == lane.len() && field.fixed_layout().is_some() {
                    lines.push("  written straight into the batch".into());
                }
            }
        }
        lines
    }
}

impl Unit {
    #[inline]
    pub fn run(
        &self,
        input: View<'_>,
        cx: &mut Context,
        output: &mut dyn Sink,
    ) -> Result<(), Fault> {
        catch_panic(|| self.kernel.run(input, cx, output)).map_err(|fault| fault.in_op(self.ops[0]))
    }
}

/// Passes `input` through every unit of a lane, the last of which writes to `output`.
///
/// The caller charges the time of the last unit.
#[inline]
pub fn run_lane(
    lane: &[Unit],
    input: View<'_>,
    cx: &mut Context,
    output: &mut dyn Sink,
) -> Result<(), Fault> {
    let (first, rest) = match lane {
        [] => return Ok(()),
        [only] => return only.run(input, cx, output),
        [first, rest @ ..] => (first, rest),
    };
    let mut between = NewArray::reusing(cx.spares.take(0)?);
    first.run(input, cx, &mut between)?;
    cx.lap(first.timer);
    let between: Array = between.finish().ok_or_else(|| Fault::fatal("an op gave no result"))?;
    run_lane(rest, View::Array(between.view()), cx, output)?;
    if let Ok(buffer) = between.try_into_buffer() {
        cx.spares.give(buffer);
    }
    Ok(())
}
