//! The transforms of whole batches: padding, and then ops such as MixUp.

use std::sync::Arc;

use feedline_core::seed::{Purpose, Rng, combine};
use feedline_core::{
    Array, BatchKernel, Binding, Columns, Error, Fault, Op, OpPosition, Result, Schema, catch_panic,
};

use super::{Batch, Pad, Values};

/// What a loader does to each of a dataset's batches after it has been collated.
#[derive(Clone, Default)]
pub struct Finishing {
    /// How arrays of different shapes are padded, if they are.
    pub pad: Option<Pad>,
    /// Whether user code collates the samples, whose fields may then differ.
    pub(crate) is_collated_by_user: bool,
    /// Whether a device runs the last ops, which bring images of different depths to one scale.
    pub(crate) has_device_ops: bool,
    ops: Vec<(Arc<dyn Op>, Arc<dyn BatchKernel>)>,
}

impl Finishing {
    /// These transforms followed by `more`, bound to `schema`.
    pub(crate) fn then(
        &self,
        more: impl Iterator<Item = Arc<dyn Op>>,
        schema: &Schema,
    ) -> Result<Self> {
        let mut schema = schema.clone();
        let bind = |op: Arc<dyn Op>| match op.bind(&mut schema, OpPosition::default()) {
            Ok(Binding::Batch(kernel)) => Ok((op, kernel.into())),
            Ok(_) => unreachable!("{op:?} is for batches"),
            Err(error) => Err(error.about(op.name())),
        };
        let ops = self.ops.iter().map(|(op, _)| op.clone()).chain(more).map(bind);
        Ok(Self { ops: ops.collect::<Result<_>>()?, ..self.clone() })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pad.is_none() && self.ops.is_empty()
    }

    pub(crate) fn has_ops_of(&self, other: &Self) -> bool {
        let spec = |(op, _): &(Arc<dyn Op>, _)| (op.name(), op.params());
        self.ops.iter().map(spec).eq(other.ops.iter().map(spec))
    }

    /// Fails if it has an op, since `action` works on samples.
    pub(crate) fn refuse(&self, action: &str) -> Result<()> {
        match self.ops.first() {
            Some((op, _)) => Err(Error::Argument(format!(
                "{} works on whole batches, so it must come last, after {action}",
                op.name()
            ))),
            None => Ok(()),
        }
    }

    /// Pads `batch` and runs the ops. Their seed comes from the first row's `rng_root` and
    /// position.
    pub(crate) fn apply(
        &self,
        batch: &mut Batch,
        schema: &Schema,
        rng_root: u64,
    ) -> Result<(), Fault> {
        if let Some(pad) = &self.pad {
            catch_panic(|| pad.apply(batch, schema)).map_err(|fault| fault.in_op("collate"))?;
        }
        let seed = combine(combine(rng_root, Purpose::Batches as u64), batch.positions[0]);
        for (number, (op, kernel)) in (0..).zip(&self.ops) {
            catch_panic(|| kernel.run(batch, &mut Rng::new(combine(seed, number))))
                .map_err(|fault| fault.in_op(op.name()))?;
        }
        Ok(())
    }

    /// A line for `explain()`, if there are any transforms.
    pub fn explain(&self) -> Option<String> {
        let padding = self.pad.iter().map(|_| "padding");
        let names: Vec<&str> = padding.chain(self.ops.iter().map(|(op, _)| op.name())).collect();
        (!names.is_empty()).then(|| format!("native, on whole batches: {}", names.join(" > ")))
    }
}

impl Columns for Batch {
    fn valid(&self) -> &[bool] {
        &self.valid
    }

    fn indices(&self) -> &[u64] {
        &self.indices
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn take(&mut self, name: &str) -> Result<Array, Fault> {
        let field = self.fields.iter_mut().find(|(field, _)| **field == *name);
        match field.map(|(_, values)| std::mem::replace(values, Values::List(Vec::new()))) {
            Some(Values::Stacked(array)) => Ok(array),
            Some(Values::List(_)) => Err(Fault::fatal(format!(
                "{name:?} must be an array of one shape in every sample; resize, crop or pad it first"
            ))),
            None => Err(Fault::fatal(format!("the batch has no field {name:?}"))),
        }
    }

    fn put(&mut self, name: &str, array: Array) {
        if let Some((_, values)) = self.fields.iter_mut().find(|(field, _)| **field == *name) {
            *values = Values::Stacked(array);
        }
    }
}
