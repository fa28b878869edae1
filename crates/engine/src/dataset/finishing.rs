//! What a dataset has a loader do to its batches.

use std::slice;
use std::sync::Arc;

use feedline_core::{DType, Depth, Error, Fault, Name, Progress, Result, Step, Value};

use super::Dataset;
use crate::batch::{Assembly, Batch, Guess, Layout, Pad, Values};
use crate::job::Job;

pub fn is_for_batches(step: &Step) -> bool {
    matches!(step, Step::Op(op) if op.is_for_batches())
}

impl Dataset {
    /// Fails if it ends in an op on batches, which `action` would leave out.
    #[doc(hidden)]
    pub fn refuse_batch_ops(&self, action: &str) -> Result<()> {
        self.finishing.refuse(action)
    }

    /// The dataset whose batches get `steps` too.
    #[doc(hidden)]
    pub fn with_batch_ops(&self, steps: Vec<Step>) -> Result<Self> {
        let op = |step: &Step| match step {
            Step::Op(op) if op.is_for_batches() => op.check().map(|()| op.clone()),
            _ => Err(Error::Argument(format!(
                "{} works on samples, so it belongs in map, before any op on batches",
                step.name()
            ))),
        };
        let ops = steps.iter().map(op).collect::<Result<Vec<_>>>()?;
        if ops.is_empty() {
            return Ok(self.clone());
        }
        Self::derived(slice::from_ref(self), &Progress::default(), move |parts, _| {
            let finishing = parts[0].finishing.then(ops.iter().cloned(), parts[0].schema())?;
            Ok(Self { finishing: Arc::new(finishing), ..parts[0].clone() })
        })
    }

    /// The dataset whose batches are padded.
    #[doc(hidden)]
    pub fn padded(&self, pad: Pad) -> Result<Self> {
        pad.check(self.schema()).map_err(|error| error.about("Pad"))?;
        Self::derived(slice::from_ref(self), &Progress::default(), move |parts, _| {
            let mut padded = parts[0].clone();
            Arc::make_mut(&mut padded.finishing).pad = Some(parts[0].with_pad_ids(pad.clone())?);
            Ok(padded)
        })
    }

    /// The dataset whose samples user code collates. A batch whose samples have different fields
    /// has only the field [`Batch::SAMPLES`].
    #[doc(hidden)]
    pub fn collated_by_user(&self) -> Result<Self> {
        Self::derived(slice::from_ref(self), &Progress::default(), |parts, _| {
            let mut collated = parts[0].clone();
            Arc::make_mut(&mut collated.finishing).is_collated_by_user = true;
            Ok(collated)
        })
    }

    /// Turns a filled assembly into a batch.
    pub(crate) fn collate(&self, assembly: Assembly) -> Result<Batch> {
        let fields_may_differ = self.finishing.is_collated_by_user && self.finishing.is_empty();
        let batch = assembly.finish(fields_may_differ, |index, fault| self.blame(index, fault))?;
        if !self.finishing.has_device_ops {
            self.refuse_mixed_depths(&batch)?;
        }
        Ok(batch)
    }

    /// A training step would take a 16-bit image among 8-bit ones for one that is far too bright.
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
                return Err(self.blame(batch.indices[deep], fault).into());
            }
        }
        Ok(())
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

    /// Pads a batch of `job`, runs the ops on it, and gives it the indices that users know.
    #[inline]
    pub(crate) fn finish(&self, mut batch: Batch, job: &Job) -> Result<Batch> {
        // Where shapes vary, one that stacks does so by luck.
        if self.finishing.pad.is_some() || job.epoch().is_some_and(|epoch| epoch.is_bucketed()) {
            batch.guess = Guess::Unchanged;
        } else if !self.finishing.is_empty() {
            batch.guess = Guess::Columns(Arc::new(Layout::like(&batch)));
        }
        let first = batch.indices[0];
        if self.rotates() {
            batch.indices.iter_mut().for_each(|index| *index = self.public_index(*index));
        }
        if !self.finishing.is_empty() {
            let draws = job.draws_at(batch.positions[0]);
            self.finishing
                .apply(&mut batch, self.schema(), draws)
                .map_err(|fault| self.blame(first, fault.about("in the batch that it begins")))?;
        }
        Ok(batch)
    }
}
