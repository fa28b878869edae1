//! A run of native edits, bound to a schema: the kernels that its fields pass through.

use feedline_core::{
    Array, Binding, Context, Effort, Error, Fault, JointKernel, Kernel, Name, NewArray, Op, Place,
    Result, Schema, Sink, Step, View,
};

use super::run::catch_panic;
use super::{Edit, Program};

/// A kernel, with the ops that were fused into it.
pub struct Fused<K: ?Sized> {
    pub kernel: Box<K>,
    pub ops: Vec<&'static str>,
    pub first_timer: usize,
    /// The last op's timer, which takes the time that the kernel does not assign itself.
    pub timer: usize,
}

pub type Unit = Fused<dyn Kernel>;
pub type Joint = Fused<dyn JointKernel>;
/// For each field, its kernels in order.
pub type Lanes = Vec<Vec<Unit>>;

pub struct Segment {
    /// The fields that come out. Ops replace fields in place or add some, so positions never change.
    pub schema: Schema,
    /// Each joint kernel, after the lanes that come before it.
    pub stages: Vec<(Lanes, Joint)>,
    /// What comes after those.
    pub lanes: Lanes,
}

impl<K: ?Sized> Fused<K> {
    fn new(kernel: Box<K>, place: Place) -> Self {
        Self { kernel, ops: Vec::new(), first_timer: place.timer, timer: place.timer }
    }

    fn add(&mut self, op: &dyn Op, place: Place) {
        self.ops.push(op.name());
        self.timer = place.timer;
    }

    fn heading(&self) -> String {
        let how = if self.ops.len() > 1 { "native, fused" } else { "native" };
        format!("{how}: {}", self.ops.join(" > "))
    }
}

impl Segment {
    pub fn bind(schema: Schema, edits: &[(Edit, Place)]) -> Result<Self> {
        let mut segment = Self { schema, stages: Vec::new(), lanes: Vec::new() };
        for (edit, place) in edits {
            match edit {
                Edit::Step(Step::Op(op)) => {
                    segment.add_op(&**op, *place).map_err(|error| error.about(op.name()))?;
                }
                Edit::Step(step) => unreachable!("{step:?} ends a segment"),
                Edit::Cache(_) => {}
                Edit::Rename(names) => {
                    segment.rename(names).map_err(|error| error.about("rename"))?
                }
            }
        }
        segment.lanes.resize_with(segment.schema.fields.len(), Vec::new);
        Ok(segment)
    }

    fn add_op(&mut self, op: &dyn Op, place: Place) -> Result<()> {
        match op.bind(&mut self.schema, place)? {
            Binding::Field { field, output, kernel } => {
                self.schema.fields[field] = output;
                self.schema.fields[field].nullable = false;
                self.lanes.resize_with(self.schema.fields.len(), Vec::new);
                let lane = &mut self.lanes[field];
                let unfused = match lane.last_mut() {
                    Some(last) => last.kernel.absorb(kernel),
                    None => Some(kernel),
                };
                lane.extend(unfused.map(|kernel| Unit::new(kernel, place)));
                lane.last_mut().into_iter().for_each(|unit| unit.add(op, place));
            }
            Binding::Batch(_) => unreachable!("a dataset keeps the ops on batches apart"),
            Binding::Joint(kernel) => {
                let adjacent = self.lanes.iter().all(Vec::is_empty);
                let unfused = match self.stages.last_mut().filter(|_| adjacent) {
                    Some((_, last)) => last.kernel.absorb(kernel),
                    None => Some(kernel),
                };
                if let Some(kernel) = unfused {
                    self.stages.push((std::mem::take(&mut self.lanes), Joint::new(kernel, place)));
                }
                self.stages.last_mut().into_iter().for_each(|(_, joint)| joint.add(op, place));
            }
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

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty() && self.lanes.iter().all(Vec::is_empty)
    }

    /// Adds what the context's draws say of the work to come.
    pub fn estimate(&self, cx: &Context, effort: &mut Effort) {
        for (lanes, joint) in &self.stages {
            lanes.iter().flatten().for_each(|unit| unit.kernel.estimate(cx, effort));
            joint.kernel.estimate(cx, effort);
        }
        self.lanes.iter().flatten().for_each(|unit| unit.kernel.estimate(cx, effort));
    }

    /// `is_last` says whether the segment's results go into the batch.
    pub fn explain(&self, is_last: bool) -> Vec<String> {
        let mut lines = Vec::new();
        for (lanes, joint) in &self.stages {
            self.explain_lanes(lanes, false, &mut lines);
            lines.push(joint.heading());
            lines.extend(joint.kernel.explain().into_iter().map(|note| format!("  {note}")));
        }
        self.explain_lanes(&self.lanes, is_last, &mut lines);
        lines
    }

    fn explain_lanes(&self, lanes: &Lanes, is_last: bool, lines: &mut Vec<String>) {
        for (field, lane) in self.schema.fields.iter().zip(lanes) {
            for (number, unit) in lane.iter().enumerate() {
                lines.push(format!("{}, on {:?}", unit.heading(), field.name));
                lines.extend(unit.kernel.explain().into_iter().map(|note| format!("  {note}")));
                if is_last && number + 1 == lane.len() && field.likely_layout().is_some() {
                    lines.push("  written straight into the batch".into());
                }
            }
        }
    }
}

impl Program {
    /// Each field that one of its ops tokenises, with the tokenizer's pad id.
    pub fn pad_ids(&self) -> Vec<(Name, u32)> {
        let previews = self.whole.hops.iter().map(|hop| &hop.preview);
        let mut found = Vec::new();
        for segment in std::iter::once(&self.whole.head).chain(previews) {
            let own = segment.stages.iter().filter_map(|(_, joint)| joint.kernel.pad_id());
            found.extend(own.map(|(field, id)| (segment.schema.fields[field].name.clone(), id)));
        }
        found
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
    cx.enter(rest[0].first_timer);
    run_lane(rest, View::Array(between.view()), cx, output)?;
    if let Ok(buffer) = between.try_into_buffer() {
        cx.spares.give(buffer);
    }
    Ok(())
}
