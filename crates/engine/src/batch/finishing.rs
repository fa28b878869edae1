//! What is done to a whole batch: padding, and then ops such as MixUp.

use std::sync::Arc;

use feedline_core::seed::{Purpose, Rng, combine};
use feedline_core::{
    Array, BatchKernel, Binding, Columns, Error, Fault, Name, Op, Place, Result, Schema,
};

use super::{Batch, Pad, Values};
use crate::pipeline::catch_panic;

#[derive(Clone, Default)]
pub struct Finishing {
    pub pad: Option<Pad>,
    /// Whether user code collates the samples, whose fields may then differ.
    pub is_collated_by_user: bool,
    /// Whether a device runs the last ops, which bring images of different depths to one scale.
    pub has_device_ops: bool,
    ops: Vec<(Arc<dyn Op>, Arc<dyn BatchKernel>)>,
}

impl Finishing {
    /// The same and then `more`, for samples of `schema`.
    pub fn then(&self, more: impl Iterator<Item = Arc<dyn Op>>, schema: &Schema) -> Result<Self> {
        let mut schema = schema.clone();
        let bind = |op: Arc<dyn Op>| match op.bind(&mut schema, Place::default()) {
            Ok(Binding::Batch(kernel)) => Ok((op, kernel.into())),
            Ok(_) => unreachable!("{op:?} is for batches"),
            Err(error) => Err(error.about(op.name())),
        };
        let ops = self.ops.iter().map(|(op, _)| op.clone()).chain(more).map(bind);
        Ok(Self { ops: ops.collect::<Result<_>>()?, ..self.clone() })
    }

    pub fn is_empty(&self) -> bool {
        self.pad.is_none() && self.ops.is_empty()
    }

    pub fn has_ops_of(&self, other: &Self) -> bool {
        let spec = |(op, _): &(Arc<dyn Op>, _)| (op.name(), op.params());
        self.ops.iter().map(spec).eq(other.ops.iter().map(spec))
    }

    /// Fails if it has an op, since `action` works on samples.
    pub fn refuse(&self, action: &str) -> Result<()> {
        match self.ops.first() {
            Some((op, _)) => Err(Error::Argument(format!(
                "{} works on whole batches, so it must come last, after {action}",
                op.name()
            ))),
            None => Ok(()),
        }
    }

    /// `draws` is the root of the first row's draws. The batch's position keys its own.
    pub fn apply(&self, batch: &mut Batch, schema: &Schema, draws: u64) -> Result<(), Fault> {
        if let Some(pad) = &self.pad {
            catch_panic(|| pad.apply(batch, schema)).map_err(|fault| fault.in_op("collate"))?;
        }
        let seed = combine(combine(draws, Purpose::Batches as u64), batch.positions[0]);
        for (number, (op, kernel)) in (0..).zip(&self.ops) {
            catch_panic(|| kernel.run(batch, &mut Rng::new(combine(seed, number))))
                .map_err(|fault| fault.in_op(op.name()))?;
        }
        Ok(())
    }

    pub fn explain(&self) -> Option<String> {
        let padding = self.pad.iter().map(|_| "padding");
        let names: Vec<&str> = padding.chain(self.ops.iter().map(|(op, _)| op.name())).collect();
        (!names.is_empty()).then(|| format!("native, on whole batches: {}", names.join(" > ")))
    }
}

impl Batch {
    fn values_mut(&mut self, name: &str) -> Option<&mut (Name, Values)> {
        self.fields.iter_mut().find(|(field, _)| **field == *name)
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
        let taken = self
            .values_mut(name)
            .map(|(_, values)| std::mem::replace(values, Values::List(Vec::new())));
        match taken {
            Some(Values::Stacked(array)) => Ok(array),
            Some(Values::List(_)) => Err(Fault::fatal(format!(
                "{name:?} must be an array of one shape in every sample; resize, crop or pad it first"
            ))),
            None => Err(Fault::fatal(format!("the batch has no field {name:?}"))),
        }
    }

    fn put(&mut self, name: &str, array: Array) {
        if let Some((_, values)) = self.values_mut(name) {
            *values = Values::Stacked(array);
        }
    }
}
