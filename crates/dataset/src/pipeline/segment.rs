//! Consecutive native stages, bound to a schema: the kernels that its fields pass through.

use feedline_core::{
    Array, Binding, Context, CostFeatures, Fault, Field, JointKernel, Kernel, Name, NewArray, Op,
    OpPosition, Result, Schema, Sink, Step, View, catch_panic, ensure,
};

use super::{Edit, Program};

/// A kernel, with the ops that were fused into it.
pub struct Fused<K: ?Sized> {
    pub kernel: Box<K>,
    pub ops: Vec<&'static str>,
    pub first_timer: usize,
    /// The last op's timer, which takes the time that the kernel does not assign itself.
    pub timer: usize,
}

pub type FusedKernel = Fused<dyn Kernel>;
pub type FusedJoint = Fused<dyn JointKernel>;
/// For each field, its kernels in order.
pub type KernelsByField = Vec<Vec<FusedKernel>>;

pub struct Segment {
    /// The fields that come out. Ops replace fields in place or add some, so positions never change.
    pub schema: Schema,
    /// Each joint kernel, with the kernels on single fields that come before it.
    pub joints: Vec<(KernelsByField, FusedJoint)>,
    /// The kernels on single fields that come after the last joint kernel.
    pub by_field: KernelsByField,
}

impl<K: ?Sized> Fused<K> {
    fn new(kernel: Box<K>, place: OpPosition) -> Self {
        Self { kernel, ops: Vec::new(), first_timer: place.timer, timer: place.timer }
    }

    fn add(&mut self, op: &dyn Op, place: OpPosition) {
        self.ops.push(op.name());
        self.timer = place.timer;
    }

    fn heading(&self) -> String {
        let how = if self.ops.len() > 1 { "native, fused" } else { "native" };
        format!("{how}: {}", self.ops.join(" > "))
    }
}

impl Segment {
    pub fn bind(schema: Schema, edits: &[(Edit, OpPosition)]) -> Result<Self> {
        let mut segment = Self { schema, joints: Vec::new(), by_field: Vec::new() };
        for (stage, place) in edits {
            match stage {
                Edit::Step(Step::Op(op)) => {
                    segment.add_op(&**op, *place).map_err(|error| error.about(op.name()))?;
                }
                Edit::Step(transform) => unreachable!("{transform:?} ends a segment"),
                Edit::Cache(_) => {}
                Edit::Rename(names) => {
                    segment.rename(names).map_err(|error| error.about("rename"))?
                }
            }
        }
        segment.by_field.resize_with(segment.schema.fields.len(), Vec::new);
        Ok(segment)
    }

    fn add_op(&mut self, op: &dyn Op, place: OpPosition) -> Result<()> {
        match op.bind(&mut self.schema, place)? {
            Binding::Field { field, output, kernel } => {
                self.schema.fields[field] = output;
                self.schema.fields[field].nullable = false;
                self.by_field.resize_with(self.schema.fields.len(), Vec::new);
                let kernels = &mut self.by_field[field];
                let unfused = match kernels.last_mut() {
                    Some(last) => last.kernel.absorb(kernel),
                    None => Some(kernel),
                };
                kernels.extend(unfused.map(|kernel| FusedKernel::new(kernel, place)));
                kernels.last_mut().into_iter().for_each(|fused| fused.add(op, place));
            }
            Binding::Batch(_) => unreachable!("a dataset keeps the ops on batches apart"),
            Binding::Joint(kernel) => {
                let adjacent = self.by_field.iter().all(Vec::is_empty);
                let unfused = match self.joints.last_mut().filter(|_| adjacent) {
                    Some((_, last)) => last.kernel.absorb(kernel),
                    None => Some(kernel),
                };
                if let Some(kernel) = unfused {
                    self.joints
                        .push((std::mem::take(&mut self.by_field), FusedJoint::new(kernel, place)));
                }
                self.joints.last_mut().into_iter().for_each(|(_, joint)| joint.add(op, place));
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
        for (at, Field { name, .. }) in schema.fields.iter().enumerate() {
            ensure(schema.position(name) == Some(at), || format!("two fields would be {name:?}"))?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.joints.is_empty() && self.by_field.iter().all(Vec::is_empty)
    }

    /// Adds the cost features that follow from the sample's random parameters.
    pub fn estimate(&self, cx: &Context, features: &mut CostFeatures) {
        for (by_field, joint) in &self.joints {
            by_field.iter().flatten().for_each(|fused| fused.kernel.estimate(cx, features));
            joint.kernel.estimate(cx, features);
        }
        self.by_field.iter().flatten().for_each(|fused| fused.kernel.estimate(cx, features));
    }

    /// `is_last` says whether the segment's results go into the batch.
    pub fn explain(&self, is_last: bool) -> Vec<String> {
        let mut lines = Vec::new();
        for (by_field, joint) in &self.joints {
            self.explain_by_field(by_field, false, &mut lines);
            lines.push(joint.heading());
            lines.extend(joint.kernel.explain().into_iter().map(|note| format!("  {note}")));
        }
        self.explain_by_field(&self.by_field, is_last, &mut lines);
        lines
    }

    fn explain_by_field(&self, by_field: &KernelsByField, is_last: bool, lines: &mut Vec<String>) {
        for (field, kernels) in self.schema.fields.iter().zip(by_field) {
            for (number, fused) in kernels.iter().enumerate() {
                lines.push(format!("{}, on {:?}", fused.heading(), field.name));
                lines.extend(fused.kernel.explain().into_iter().map(|note| format!("  {note}")));
                if is_last && number + 1 == kernels.len() && field.likely_layout().is_some() {
                    lines.push("  written straight into the batch".into());
                }
            }
        }
    }
}

impl Program {
    /// Each field that one of its ops tokenises, with the tokenizer's pad id.
    pub(crate) fn pad_ids(&self) -> Vec<(Name, u32)> {
        let previews = self.whole.callables.iter().map(|user_code| &user_code.preview);
        let mut found = Vec::new();
        for segment in std::iter::once(&self.whole.head).chain(previews) {
            let own = segment.joints.iter().filter_map(|(_, joint)| joint.kernel.pad_id());
            found.extend(own.map(|(field, id)| (segment.schema.fields[field].name.clone(), id)));
        }
        found
    }
}

impl FusedKernel {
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

/// Passes `input` through each of `kernels`, the last of which writes to `output`.
///
/// The caller charges the time of the last one.
#[inline]
pub fn run_kernels(
    kernels: &[FusedKernel],
    input: View<'_>,
    cx: &mut Context,
    output: &mut dyn Sink,
) -> Result<(), Fault> {
    let (first, rest) = match kernels {
        [] => return Ok(()),
        [only] => return only.run(input, cx, output),
        [first, rest @ ..] => (first, rest),
    };
    let mut between = NewArray::reusing(cx.scratch.take(0)?);
    first.run(input, cx, &mut between)?;
    cx.lap(first.timer);
    let between: Array =
        between.finish().ok_or_else(|| Fault::fatal("an op returned no result"))?;
    cx.enter(rest[0].first_timer);
    run_kernels(rest, View::Array(between.view()), cx, output)?;
    if let Ok(buffer) = between.try_into_buffer() {
        cx.scratch.give(buffer);
    }
    Ok(())
}
