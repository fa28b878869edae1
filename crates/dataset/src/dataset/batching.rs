//! How a dataset's batches are collated and transformed, and which ops are left to a device.

use std::slice;
use std::sync::Arc;

use feedline_core::{DType, Depth, Error, Fault, Name, Op, Progress, Result, Step, Value};

use super::Dataset;
use super::views::BatchingView;
use crate::batch::{Assembly, Guess, Layout};
use crate::pipeline::{Branch, Pipeline};
use crate::{Batch, Pad, Values};

pub fn is_for_batches(transform: &Step) -> bool {
    matches!(transform, Step::Op(op) if op.is_for_batches())
}

impl Dataset {
    /// A training step would mistake a 16-bit image among 8-bit ones for one that is far too
    /// bright.
    fn refuse_mixed_depths(&self, batch: &Batch) -> Result<()> {
        let fields = self.schema().fields.iter();
        // With mode="UNCHANGED" the shape is unknown, and the user has asked for the differences.
        for field in fields.filter(|field| field.depth == Depth::OfFile && field.shape.is_some()) {
            let Some(Values::List(values)) = batch.get(&field.name) else { continue };
            let dtypes: Vec<DType> =
                values.iter().filter_map(Value::as_array).map(|array| array.dtype()).collect();
            let Some(deep) = dtypes.iter().position(|&dtype| dtype != DType::U8) else { continue };
            if let Some(other) = dtypes.iter().find(|&&other| other != dtypes[deep]) {
                let reason = format!(
                    "its {:?} is {}, but another sample of its batch has {other}; bring them to \
                     one scale with Normalize, or pass DecodeImage(dtype=\"uint8\"), or for \
                     labels, add Cast(\"int64\")",
                    field.name, dtypes[deep]
                );
                let fault = Fault::fatal(reason).in_op("collate");
                return Err(self.samples().error(batch.indices[deep], fault).into());
            }
        }
        Ok(())
    }

    fn split_off_op(&self) -> Option<(Self, Arc<dyn Op>)> {
        let mut branches: Vec<Branch> = self.pipeline.branches().cloned().collect();
        let ops = branches.iter_mut().map(|branch| branch.edits.pop()?.op().cloned());
        let mut ops = ops.collect::<Option<Vec<_>>>()?;
        let last = ops.pop()?;
        if ops.iter().any(|op| (op.name(), op.params()) != (last.name(), last.params())) {
            return None;
        }
        let pipeline = Arc::new(Pipeline::compile(branches).ok()?);
        let mut rest = Self { pipeline, ..self.clone() };
        Arc::make_mut(&mut rest.finishing).has_device_ops |= last.widens();
        Some((rest, last))
    }

    /// `pad`, with the tokenizer's pad id for each field of tokens that it has no value for.
    fn with_pad_ids(&self, mut pad: Pad) -> Result<Pad> {
        let mut names: Vec<Name> = self.pad_ids().into_iter().map(|(name, _)| name).collect();
        if self.schema().open || self.schema().position("input_ids").is_some() {
            names.push("input_ids".into());
        }
        for name in names {
            if &*name != "labels" && !pad.values.contains_key(&*name) {
                pad.values.extend(self.pad_id(&name)?.map(|id| (name.to_string(), f64::from(id))));
            }
        }
        Ok(pad)
    }
}

impl BatchingView<'_> {
    /// The dataset without its last transform, and that transform, if it is the same op in every
    /// branch. A device can then run it.
    pub fn without_last_op(self) -> Option<(Dataset, Arc<dyn Op>)> {
        let (rest, op) = self.0.split_off_op().filter(|_| self.0.finishing.is_empty())?;
        let again = |parts: &[Dataset], _: &Progress| {
            let rest = parts[0].split_off_op().map(|(rest, _)| rest);
            rest.ok_or_else(|| Error::Source("the transforms no longer fit the data".into()))
        };
        Some((rest.built_from(slice::from_ref(self.0), Arc::new(again)), op))
    }

    /// Fails if it ends in an op on batches, which `action` would leave out.
    pub fn refuse_batch_ops(self, action: &str) -> Result<()> {
        self.0.finishing.refuse(action)
    }

    /// The dataset whose batches also go through `transforms`.
    pub fn with_batch_ops(self, transforms: Vec<Step>) -> Result<Dataset> {
        let op = |transform: &Step| match transform {
            Step::Op(op) if op.is_for_batches() => op.check().map(|()| op.clone()),
            _ => Err(Error::Argument(format!(
                "{} works on samples, so it belongs in map, before any op on batches",
                transform.name()
            ))),
        };
        let ops = transforms.iter().map(op).collect::<Result<Vec<_>>>()?;
        if ops.is_empty() {
            return Ok(self.0.clone());
        }
        self.0.derive_with(move |data| {
            let finishing = data.finishing.then(ops.iter().cloned(), data.schema())?;
            Ok(Dataset { finishing: Arc::new(finishing), ..data.clone() })
        })
    }

    /// The dataset whose batches are padded.
    pub fn padded(self, pad: Pad) -> Result<Dataset> {
        pad.check(self.0.schema()).map_err(|error| error.about("Pad"))?;
        self.0.derive_with(move |data| {
            let mut padded = data.clone();
            Arc::make_mut(&mut padded.finishing).pad = Some(data.with_pad_ids(pad.clone())?);
            Ok(padded)
        })
    }

    /// The dataset whose samples user code collates. A batch whose samples have different fields
    /// has only the field [`Batch::SAMPLES`].
    pub fn collated_by_user(self) -> Result<Dataset> {
        self.0.derive_with(|data| {
            let mut collated = data.clone();
            Arc::make_mut(&mut collated.finishing).is_collated_by_user = true;
            Ok(collated)
        })
    }

    /// Turns a filled assembly into a batch.
    pub fn collate(self, assembly: Assembly) -> Result<Batch> {
        let fields_may_differ = self.0.finishing.is_collated_by_user && self.0.finishing.is_empty();
        let batch = assembly
            .finish(fields_may_differ, |index, fault| self.0.samples().error(index, fault))?;
        if !self.0.finishing.has_device_ops {
            self.0.refuse_mixed_depths(&batch)?;
        }
        Ok(batch)
    }

    /// Pads a batch, runs the ops on it, and converts its indices to those that users see.
    #[inline]
    pub fn finish(self, mut batch: Batch, is_bucketed: bool, rng_root: u64) -> Result<Batch> {
        let transforms = &self.0.finishing;
        // If shapes vary, a batch that stacks does so by luck.
        if transforms.pad.is_some() || is_bucketed {
            batch.guess = Guess::Unchanged;
        } else if !transforms.is_empty() {
            batch.guess = Guess::Columns(Arc::new(Layout::like(&batch)));
        }
        let first = batch.indices[0];
        let epochs = self.0.rotation();
        if epochs.rotates() {
            batch.indices.iter_mut().for_each(|index| *index = epochs.public_index(*index));
        }
        if !transforms.is_empty() {
            transforms.apply(&mut batch, self.0.schema(), rng_root).map_err(|fault| {
                self.0.samples().error(first, fault.about("in the batch that it begins"))
            })?;
        }
        Ok(batch)
    }
}
