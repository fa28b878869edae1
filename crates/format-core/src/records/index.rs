//! The indexing pass over a file of records, and the index that it produces.

use std::sync::{Arc, Mutex};

use feedline_core::{Fault, lock};
use feedline_store::listing::readable_bytes;
use feedline_store::sharded::Texts;
use feedline_store::{Object, Reader};
use serde::{Deserialize, Serialize};

use super::RecordFormat;
use super::limits::{MemoryLimits, try_push};
use crate::compression::{Compression, Stream, StreamCodec, has_long_window, take, wrong_encoding};
use crate::options::ReadOptions;

pub const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
const HEAD: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub struct Index<T> {
    pub records: Records,
    pub findings: T,
}

/// The file that is being indexed.
pub struct Input<'a> {
    pub object: &'a Arc<Object>,
    pub options: &'a ReadOptions,
    pub packing: StreamCodec,
    pub limits: MemoryLimits,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Records {
    pub packing: StreamCodec,
    /// Where each record starts in the decompressed file, followed by where the last one ends.
    pub starts: Vec<u64>,
    /// Each record's key, in formats that have any.
    pub keys: Texts,
    /// For text: the row and line number of each record that does not follow on the next line.
    lines: Vec<(u64, u64)>,
    pub notes: Vec<String>,
    bad: u64,
    first_bad: Option<String>,
    #[serde(skip)]
    utf8: Utf8Check,
    #[serde(skip)]
    limits: MemoryLimits,
    /// The memory that the index and the findings take so far.
    #[serde(skip)]
    memory: u64,
}

/// Counts of the non-ASCII lines seen so far.
#[derive(Default)]
struct Utf8Check {
    valid: u64,
    invalid: u64,
    first_invalid_line: u64,
}

impl Input<'_> {
    pub fn stream(&self) -> Result<Stream, Fault> {
        self.packing.open(self.object, self.options.expansion(), &self.options.progress)
    }

    /// The first `len` bytes of the stream, or all if it has fewer.
    pub fn head(&self, len: u64) -> Result<Vec<u8>, Fault> {
        take(&mut self.stream()?, len)
    }
}

impl<T> Index<T> {
    /// Indexes one of `files` files. Those with a long zstd window take `long_window`, one at a time.
    pub fn build<F: RecordFormat<Findings = T>>(
        object: &Arc<Object>,
        files: usize,
        options: &ReadOptions,
        long_window: &Mutex<()>,
    ) -> Result<Self, Fault> {
        let head =
            take(&mut Reader::new(object, 0..object.size.min(HEAD), &options.progress), HEAD)?;
        if head.starts_with(crate::magic::GIT_LFS) {
            return Err(Fault::bad_data("it is only a pointer of Git LFS; run git lfs pull"));
        }
        let compression = Compression::of_records(&head)?;
        let _guard = has_long_window(&head).then(|| lock(long_window));
        let limits = MemoryLimits::new(object.size, files, options.expansion());
        let packing = StreamCodec { compression, encoding: None };
        let mut input = Input { object, options, packing, limits };
        if F::IS_TEXT {
            let head = if compression == Compression::None { head } else { input.head(HEAD)? };
            input.packing.encoding = encoding(&head, options.encoding.as_deref())?;
        }
        let mut records = Records { limits, ..Records::default() };
        let findings = F::scan(&mut input, &mut records);
        records.packing = input.packing;
        // A corrupt byte affects only its record, but the wrong encoding affects the whole file.
        if records.utf8.invalid > records.utf8.valid {
            return Err(not_utf8(records.utf8.first_invalid_line));
        }
        Ok(Self { records, findings: findings? })
    }
}

/// The encoding that the BOM names, or else the `given` one. `None` means UTF-8.
fn encoding(head: &[u8], given: Option<&str>) -> Result<Option<String>, Fault> {
    if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") {
        return Err(Fault::bad_data(
            "it is UTF-32, which is not supported; convert it with iconv -f utf-32 -t utf-8",
        ));
    }
    let encoding = match (encoding_rs::Encoding::for_bom(head), given) {
        (Some((from_bom, _)), _) => from_bom,
        (None, Some(label)) => crate::options::encoding(label)?,
        (None, None) => return refuse_nul(head).map(|()| None),
    };
    Ok((encoding != encoding_rs::UTF_8).then(|| encoding.name().into()))
}

/// UTF-16 is often valid as UTF-8. The NUL of its line feed is then in the first line, or starts
/// the next.
fn refuse_nul(head: &[u8]) -> Result<(), Fault> {
    let mut lines = head.split(|&byte| byte == b'\n').enumerate();
    match lines.find(|(at, line)| line.starts_with(b"\0") || *at == 0 && line.contains(&0)) {
        Some((at, _)) => Err(Fault::bad_data(format!(
            "line {} has a NUL byte, so it is not text, or is UTF-16 without a byte-order mark; \
             pass encoding=\"utf-16-le\" or \"utf-16-be\", or \"utf-8\" if the NUL belongs to the text",
            at + 1
        ))),
        None => Ok(()),
    }
}

pub fn not_utf8(line: u64) -> Fault {
    wrong_encoding(encoding_rs::UTF_8).about(&format!("line {line}"))
}

pub fn as_text(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|_| wrong_encoding(encoding_rs::UTF_8))
}

impl Records {
    /// Accounts for `bytes` of memory that stay allocated until the dataset is open.
    pub fn charge(&mut self, bytes: usize) -> Result<(), Fault> {
        self.memory += bytes as u64;
        self.limits.check_index(self.memory)
    }

    /// Adds the start of a record, or the end of the last one.
    pub fn push(&mut self, offset: u64) -> Result<(), Fault> {
        self.charge(size_of::<u64>())?;
        try_push(&mut self.starts, offset)
    }

    /// Adds a record of text that starts at `offset`, on `line`.
    pub fn push_line(&mut self, offset: u64, line: u64) -> Result<(), Fault> {
        let row = self.starts.len() as u64;
        if self.line(row) != Some(line) {
            self.charge(size_of::<(u64, u64)>())?;
            try_push(&mut self.lines, (row, line))?;
        }
        self.push(offset)
    }

    /// Records whether `bytes`, which are on `line`, are valid UTF-8.
    pub fn see_text(&mut self, bytes: &[u8], line: u64) {
        if bytes.is_ascii() {
            return;
        }
        if str::from_utf8(bytes).is_ok() {
            self.utf8.valid += 1;
            return;
        }
        if self.utf8.invalid == 0 {
            self.utf8.first_invalid_line = line;
        }
        self.utf8.invalid += 1;
    }

    /// Records that the latest record will fail when it is read.
    pub fn blame(&mut self, fault: &Fault) {
        self.bad += 1;
        if self.first_bad.is_none() {
            let record = self.describe(self.starts.len() as u64 - 1);
            self.first_bad = Some(format!("{record} ({})", fault.reason()));
        }
    }

    fn line(&self, row: u64) -> Option<u64> {
        let (first, line) =
            self.lines[self.lines.partition_point(|&(first, _)| first <= row).checked_sub(1)?];
        Some(line + (row - first))
    }

    pub fn describe(&self, row: u64) -> String {
        match (self.line(row), self.keys.get(row as usize)) {
            (Some(line), _) => format!("line {line}"),
            (_, Some(key)) => format!("sample {:?}", readable_bytes(key)),
            _ => format!("record {row}"),
        }
    }

    /// Moves out the notes and problems of the file `name`, and frees spare capacity.
    pub fn finish(&mut self, name: &str, notes: &mut Vec<String>, problems: &mut Vec<String>) {
        notes.extend(self.notes.drain(..).map(|note| format!("{name}: {note}")));
        if let Some(first) = self.first_bad.take() {
            problems.push(format!("{name}: bad records: {}, the first being {first}", self.bad));
        }
        self.starts.shrink_to_fit();
        self.keys.shrink_to_fit();
    }
}
