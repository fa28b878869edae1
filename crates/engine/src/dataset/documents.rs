//! The tokens of a dataset's samples, any part of which is quick to read.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use feedline_core::seed::{Purpose, derive};
use feedline_core::{Context, DType, Error, Fault, Progress, Result, Sample};
use feedline_plan::Piece;
use serde::{Deserialize, Serialize};

use super::Dataset;
use super::prepared::{Prepared, unwritable};
use crate::pipeline::Row;

pub enum Documents {
    /// The sources have them, as token files do.
    InSources(Dataset),
    /// They were made once, and lie in a file as uint32, each from its offset on.
    Spooled(File, Vec<u64>),
}

/// What going through the documents has found.
#[derive(Default, Serialize, Deserialize)]
pub struct Census {
    pub lengths: Vec<u64>,
    offsets: Vec<u64>,
    pub skipped: u64,
    /// What the steps counted, such as texts that were truncated.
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

/// Adds the ids in `field` to `bytes`, and says how many.
fn add_ids(sample: &Sample, field: &str, bytes: &mut Vec<u8>) -> Result<u64, Fault> {
    let array = sample
        .get(field)
        .and_then(|value| value.as_array())
        .filter(|array| array.shape().len() == 1);
    let array =
        array.ok_or_else(|| Fault::bad_data(format!("{field:?} is no NumPy array of one axis")))?;
    let (dtype, start) = (array.dtype(), bytes.len());
    let id = |element: &[u8]| match dtype {
        DType::I64 => u32::try_from(i64::from_ne_bytes(element.try_into().ok()?)).ok(),
        DType::U64 => u32::try_from(u64::from_ne_bytes(element.try_into().ok()?)).ok(),
        DType::I32 => u32::try_from(i32::from_ne_bytes(element.try_into().ok()?)).ok(),
        DType::U32 => Some(u32::from_ne_bytes(element.try_into().ok()?)),
        DType::U8 | DType::U16 | DType::I8 | DType::I16 => {
            u32::try_from(dtype.read_f32(element) as i32).ok()
        }
        _ => None,
    };
    for element in array.bytes().chunks_exact(dtype.size()) {
        let Some(id) = id(element) else {
            bytes.truncate(start);
            return Err(Fault::bad_data(format!(
                "{field:?} must hold integers from 0 to 2^32 - 1"
            )));
        };
        bytes.extend_from_slice(&id.to_le_bytes());
    }
    Ok(array.shape()[0] as u64)
}

impl Documents {
    /// Those in `field`, with the dataset's version if it has one.
    pub fn of(
        dataset: &Dataset,
        field: &str,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<(Self, Census, Option<u64>)> {
        if let Some(lengths) = dataset.token_counts(field) {
            let census = Census { lengths, ..Census::default() };
            return Ok((Self::InSources(dataset.clone()), census, dataset.version(progress)?));
        }
        let purpose = format!("tokens {:?}", (field, skips_bad));
        let Prepared { file, mut table, version } =
            dataset.prepared(&purpose, progress, |file| {
                spool(dataset, field, skips_bad, progress, file)
            })?;
        Ok((Self::Spooled(file, std::mem::take(&mut table.offsets)), table, version))
    }

    /// Fills `output` with the tokens of a document from the start of `piece` on.
    pub fn copy(
        &self,
        Piece { document, start, .. }: Piece,
        output: &mut [i64],
    ) -> Result<(), Fault> {
        match self {
            Self::InSources(dataset) => {
                let at = dataset.locate(document);
                dataset.pipeline.source(at).copy_tokens(at.row, start, output)
            }
            Self::Spooled(file, offsets) => {
                let mut bytes = vec![0; 4 * output.len()];
                file.read_exact_at(&mut bytes, 4 * (offsets[document as usize] + start)).map_err(
                    |error| {
                        Fault::fatal(format!(
                            "its tokens cannot be read from the cache folder: {error}"
                        ))
                    },
                )?;
                output
                    .iter_mut()
                    .zip(bytes.as_chunks().0)
                    .for_each(|(to, &id)| *to = u32::from_le_bytes(id).into());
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
) -> Result<Census> {
    let zeros = vec![0; dataset.len() as usize];
    let mut census = Census { lengths: zeros.clone(), offsets: zeros, ..Census::default() };
    let (draws, mut written, mut outcome) = (derive(Purpose::Draws, 0, 0), 0, Ok(()));
    let visit = |part: &mut Part, index| {
        let mut row = Row::default();
        let made =
            dataset.pipeline.make(dataset.locate(index), draws, &mut part.cx, &mut row, None);
        let added = made.and_then(|()| add_ids(&row.take_sample(), field, &mut part.bytes));
        match added {
            Ok(len) => part.documents.push((index, len)),
            Err(fault) if skips_bad && fault.is_bad_data() => part.skipped += 1,
            Err(fault) => {
                return Err(Error::from(dataset.blame(index, fault.in_op("pack_sequences"))));
            }
        }
        Ok(())
    };
    let merge = |Part { documents, bytes, skipped, cx }| {
        for (index, len) in documents {
            (census.offsets[index as usize], census.lengths[index as usize]) = (written, len);
            written += len;
        }
        census.skipped += skipped;
        cx.meter
            .events
            .iter()
            .for_each(|(event, times)| *census.events.entry((*event).into()).or_default() += times);
        if outcome.is_ok() {
            outcome = file.write_all(&bytes).inspect_err(|_| progress.cancel());
        }
    };
    let folded = dataset.fold(progress, visit, merge);
    outcome.map_err(unwritable).and(folded).map(|()| census)
}
