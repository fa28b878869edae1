//! Random access to the tokens of a dataset's samples, for packing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use feedline_core::seed::{Purpose, derive};
use feedline_core::{Array, Context, DType, Fault, IGNORED_LABEL, Progress, Result, Sample, Value};
use feedline_plan::Piece;
use serde::{Deserialize, Serialize};

use super::Dataset;
use super::pages::{self, PageWriter};
use super::prepared::{Prepared, unwritable};
use crate::pipeline::Row;

pub enum Documents {
    /// The sources have them, as token files do.
    InSources(Dataset),
    /// They were computed once, and are in the pages of a file as uint32, each at its offset.
    Spooled { file: File, path: Option<PathBuf>, offsets: Vec<u64> },
}

/// The results of a pass over the documents.
#[derive(Default, Serialize, Deserialize)]
pub struct DocumentStats {
    pub lengths: Vec<u64>,
    offsets: Vec<u64>,
    pub skipped: u64,
    /// What the transforms counted, such as texts that were truncated.
    pub events: BTreeMap<String, u64>,
}

/// Some documents, before they are written.
#[derive(Default)]
struct Part {
    /// Each one's index and length.
    documents: Vec<(u64, u64)>,
    bytes: Vec<u8>,
    skipped: u64,
    cx: Context,
}

/// A flag on a token that the document's own labels leave out of the loss.
pub const NOT_IN_LOSS: i64 = 1 << 31;

/// Fields that are 0 for each token that stays out of the loss, as transformers and TRL name them.
const LOSS_MASKS: [&str; 3] = ["assistant_masks", "completion_mask", "loss_mask"];
/// It is 0 for the padding that a document came with, which is not packed.
const ATTENTION_MASK: &str = "attention_mask";
const ALL_IGNORED: &str = "documents with no token in the loss";

impl DocumentStats {
    /// Whether no document has a token that counts in the loss.
    pub fn is_all_ignored(&self) -> bool {
        let documents = self.lengths.iter().filter(|&&len| len > 0).count() as u64;
        self.events.get(ALL_IGNORED) == Some(&documents)
    }
}

fn integers(array: &Array) -> impl Iterator<Item = Option<i64>> {
    let dtype = array.dtype();
    array.bytes().chunks_exact(dtype.size()).map(move |element| match dtype {
        DType::I64 | DType::U64 => Some(i64::from_ne_bytes(element.try_into().ok()?)),
        DType::I32 => Some(i32::from_ne_bytes(element.try_into().ok()?).into()),
        DType::U32 => Some(u32::from_ne_bytes(element.try_into().ok()?).into()),
        DType::U8 | DType::U16 | DType::I8 | DType::I16 => Some(dtype.read_f32(element) as i64),
        DType::Bool => Some(element[0].into()),
        _ => None,
    })
}

/// Whether each of `len` tokens is set in the mask called `name`, if the sample has that.
fn mask(sample: &Sample, name: &str, len: usize) -> Result<Option<Vec<bool>>, Fault> {
    let Some(value) = sample.get(name).filter(|value| !matches!(value, Value::Null)) else {
        return Ok(None);
    };
    let array = value.as_array().filter(|array| array.shape() == [len]);
    let flags = array.and_then(|array| integers(array).map(|flag| Some(flag? != 0)).collect());
    flags.map(Some).ok_or_else(|| {
        Fault::fatal(format!(
            "{name:?} must be a NumPy array with an integer or a boolean for each of the {len} \
             tokens; rename it to leave it out"
        ))
    })
}

/// Appends the ids in `field` to the part's bytes, and returns their number.
fn add_ids(sample: &Sample, field: &str, part: &mut Part) -> Result<u64, Fault> {
    let listed = |name: &str| sample.get(name)?.as_array().filter(|array| array.shape().len() == 1);
    let array = listed(field).ok_or_else(|| {
        Fault::bad_data(format!("{field:?} is not a one-dimensional NumPy array"))
    })?;
    let ids = integers(array).map(|id| id.filter(|id| (0..NOT_IN_LOSS).contains(id)));
    let mut ids: Vec<i64> = ids.collect::<Option<_>>().ok_or_else(|| {
        Fault::bad_data(format!("{field:?} must hold integers from 0 to 2^31 - 1"))
    })?;
    let is_class = |value: &Value| value.as_array().is_some_and(|own| own.shape().is_empty());
    if sample.get("labels").is_some_and(|labels| !is_class(labels)) {
        let misfit = || {
            Fault::fatal(
                "\"labels\" must be a NumPy array with each token itself or -100; rename it to leave it out",
            )
        };
        let labels =
            listed("labels").filter(|own| own.shape() == [ids.len()]).ok_or_else(misfit)?;
        for (id, label) in ids.iter_mut().zip(integers(labels)) {
            match label {
                Some(IGNORED_LABEL) => *id |= NOT_IN_LOSS,
                _ if label == Some(*id) => {}
                _ => return Err(misfit()),
            }
        }
    }
    for name in LOSS_MASKS {
        let flags = mask(sample, name, ids.len())?.unwrap_or_default();
        for (id, _) in ids.iter_mut().zip(flags).filter(|(_, is_in_loss)| !is_in_loss) {
            *id |= NOT_IN_LOSS;
        }
    }
    if let Some(flags) = mask(sample, ATTENTION_MASK, ids.len())? {
        ids =
            ids.into_iter().zip(flags).filter_map(|(id, is_real)| is_real.then_some(id)).collect();
    }
    if !ids.is_empty() && ids.iter().all(|&id| id >= NOT_IN_LOSS) {
        part.cx.count(ALL_IGNORED);
    }
    part.bytes.extend(ids.iter().flat_map(|&id| (id as u32).to_le_bytes()));
    Ok(ids.len() as u64)
}

impl Documents {
    /// The documents in `field`, with the dataset's version if it has one.
    pub fn of(
        dataset: &Dataset,
        field: &str,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<(Self, DocumentStats, Option<u64>)> {
        let has = |name: &str| dataset.schema().position(name).is_some();
        let has_masks =
            dataset.schema().open || has(ATTENTION_MASK) || LOSS_MASKS.into_iter().any(has);
        if let Some(lengths) = dataset.token_counts(field).filter(|_| !has("labels") && !has_masks)
        {
            let stats = DocumentStats { lengths, ..DocumentStats::default() };
            return Ok((Self::InSources(dataset.clone()), stats, dataset.version(progress)?));
        }
        // Tokens that were stored without regard to the masks must not be found.
        let kind = if has_masks { "masked tokens" } else { "tokens" };
        let purpose = format!("{kind} {:?}", (field, skips_bad));
        let Prepared { file, path, mut table, version } =
            dataset.prepared(&purpose, progress, |file| {
                spool(dataset, field, skips_bad, progress, file)
            })?;
        let offsets = std::mem::take(&mut table.offsets);
        Ok((Self::Spooled { file, path, offsets }, table, version))
    }

    /// Fills `output` with the tokens of a document from the start of `piece` on.
    pub fn copy(
        &self,
        Piece { document, start, .. }: Piece,
        output: &mut [i64],
    ) -> Result<(), Fault> {
        match self {
            Self::InSources(dataset) => {
                let (source, row) = dataset.source_row(document);
                source.columnar().copy_tokens(row, start, output)
            }
            Self::Spooled { file, path, offsets } => {
                let from = 4 * (offsets[document as usize] + start);
                let bytes = pages::read(file, from, 4 * output.len()).map_err(|error| {
                    let is_removed = error.kind() == ErrorKind::InvalidData
                        && path.as_ref().is_none_or(|path| fs::remove_file(path).is_ok());
                    let advice = if is_removed { "; the next run computes them again" } else { "" };
                    let place = path.as_deref().unwrap_or("the cache folder".as_ref()).display();
                    Fault::fatal(format!("its tokens cannot be read from {place}: {error}{advice}"))
                })?;
                for (to, &id) in output.iter_mut().zip(bytes.as_chunks().0) {
                    *to = u32::from_le_bytes(id).into();
                }
                Ok(())
            }
        }
    }
}

fn spool(
    dataset: &Dataset,
    field: &str,
    skips_bad: bool,
    progress: &Progress,
    file: &mut (dyn Write + Send),
) -> Result<DocumentStats> {
    let packed = [field, "labels", ATTENTION_MASK].into_iter().chain(LOSS_MASKS);
    dataset.refuse_random("pack_sequences", &packed.collect::<Vec<_>>(), progress)?;
    let mut pages = PageWriter::new(file);
    let zeros = vec![0; dataset.len() as usize];
    let mut stats =
        DocumentStats { lengths: zeros.clone(), offsets: zeros, ..DocumentStats::default() };
    let rng_root = derive(Purpose::Augmentation, 0, 0);
    let mut written = 0;
    let mut outcome = Ok(());
    let visit = |part: &mut Part, index| {
        let mut row = Row::default();
        let at = dataset.locate(index);
        let loaded = dataset.pipeline.load(at, rng_root, &mut part.cx, &mut row, None);
        match loaded.and_then(|()| add_ids(&row.take_sample(), field, part)) {
            Ok(len) => part.documents.push((index, len)),
            Err(fault) if skips_bad && fault.is_bad_data() => part.skipped += 1,
            Err(fault) => {
                return Err(dataset.samples().error(index, fault.in_op("pack_sequences")).into());
            }
        }
        Ok(())
    };
    let merge = |Part { documents, bytes, skipped, cx }| {
        for (index, len) in documents {
            stats.offsets[index as usize] = written;
            stats.lengths[index as usize] = len;
            written += len;
        }
        stats.skipped += skipped;
        for (event, times) in cx.meter.events {
            *stats.events.entry(event.into()).or_default() += times;
        }
        if outcome.is_ok() {
            outcome = pages.add(&bytes).inspect_err(|_| progress.cancel());
        }
    };
    let folded = dataset.fold(progress, visit, merge);
    outcome.and_then(|()| pages.finish()).map_err(unwritable).and(folded).map(|()| stats)
}
