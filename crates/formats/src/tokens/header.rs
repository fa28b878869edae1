//! The headers that may precede a file's token ids: llm.c's, and NumPy's.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{DType, Fault, Progress};
use feedline_format_core::magic;
use feedline_format_core::npy::read_npy_header;
use feedline_store::{Object, Reader};

use super::ID_TYPES;

/// llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
const LLMC_HEADER: u64 = 1024;
const LLMC_GPT2: u32 = 20240520;
const LLMC_LLAMA3: u32 = 20240801;
/// Its magic numbers are dates, and forks choose different ones.
const LLMC_DATES: Range<u32> = 20240101..21000101;
const LLMC_OTHERS: [(u32, &str); 4] = [
    (20240326, "a model"),
    (20240803, "a model"),
    (20240328, "a tokenizer"),
    (20240522, "multiple-choice examples"),
];
/// The most zero bytes that may follow the last token.
const MAX_PADDING: u64 = 1 << 20;

pub struct Header {
    pub dtype: DType,
    /// The bytes before the first token.
    pub offset: u64,
    pub count: u64,
}

impl Header {
    /// `None` for bare ids, whose type the user may have `given`.
    pub fn read(object: &Arc<Object>, given: Option<DType>) -> Result<Option<Self>, Fault> {
        let head = object.read(0..object.size.min(LLMC_HEADER))?;
        let header = match head.starts_with(b"\x93NUMPY") {
            true => Some(Self::of_npy(object)?),
            false => Self::of_llmc(&head, object.size)?,
        };
        if let Some(header) = header {
            return header.check_size(object).map(|()| Some(header));
        }
        // With uint8, any file is a valid sequence of tokens.
        let is_raw = given == Some(DType::U8) && !head.starts_with(magic::GIT_LFS);
        magic::other_format(&head, &[]).filter(|_| !is_raw).map_or(Ok(None), Err)
    }

    fn of_npy(object: &Arc<Object>) -> Result<Self, Fault> {
        let header = read_npy_header(&mut Reader::whole(object, &Progress::default()))?;
        let dtype = header.stored;
        let shape = &header.shape[..];
        if shape.iter().filter(|&&len| len != 1).count() > 1 {
            return Err(Fault::fatal(format!(
                "it is a .npy file of shape {shape:?}; open its rows with format=\"npy\", or save \
                 array.ravel() to cut it into windows"
            )));
        }
        if header.swapped || !ID_TYPES.contains(&dtype) {
            let order = if header.swapped { "big-endian " } else { "" };
            return Err(Fault::fatal(format!(
                "it is a .npy file of {order}{dtype}, which is not supported for token ids; save \
                 array.astype(\"<u4\")"
            )));
        }
        Ok(Self { dtype, offset: header.offset, count: shape.iter().product::<usize>() as u64 })
    }

    fn of_llmc(head: &[u8], size: u64) -> Result<Option<Self>, Fault> {
        let words: Vec<u32> = head.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let [magic, _version, count, rest @ ..] = &words[..] else { return Ok(None) };
        if let Some((_, what)) = LLMC_OTHERS.iter().find(|(other, _)| other == magic) {
            return Err(Fault::fatal(format!(
                "its llm.c header says that it has {what}, not tokens; open the token files with a glob"
            )));
        }
        let count = u64::from(*count);
        // Forks also write other types under the same magic number, so infer it from the size.
        let by_size = [DType::U16, DType::U32]
            .into_iter()
            .find(|dtype| size == LLMC_HEADER + count * dtype.size() as u64)
            .filter(|_| count > 0);
        let dtype = match *magic {
            LLMC_GPT2 => by_size.unwrap_or(DType::U16),
            LLMC_LLAMA3 => DType::U32,
            date if LLMC_DATES.contains(&date) && rest.iter().all(|&word| word == 0) => {
                return Ok(by_size.map(|dtype| Self { dtype, offset: LLMC_HEADER, count }));
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { dtype, offset: LLMC_HEADER, count }))
    }

    fn check_size(&self, object: &Object) -> Result<(), Fault> {
        let Self { dtype, offset, count } = *self;
        let end = offset + count * dtype.size() as u64;
        let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        let problem = match object.size.checked_sub(end) {
            None => "it is truncated",
            Some(0) => return Ok(()),
            Some(..=MAX_PADDING) if is_zero(&object.read(end..object.size)?) => return Ok(()),
            Some(_) => "it has data after its tokens, as when files are joined with cat",
        };
        Err(Fault::bad_data(format!(
            "{problem}: its header lists {count} {dtype} tokens, which end at byte {end}, but it \
             has {} bytes",
            object.size
        )))
    }
}
