//! The pass over a file of records, and what it leaves.

use std::sync::Arc;

use feedline_core::{Fault, Progress};
use serde::{Deserialize, Serialize};

use super::RecordFormat;
use super::limits::{MemoryLimits, try_push};
use crate::OpenOptions;
use crate::format::packing::{Compression, Expansion, Packing, Stream, take};
use crate::listing::readable_bytes;
use crate::sharded::Texts;
use crate::store::{Object, Reader};

pub const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";
const HEAD: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub struct Index<T> {
    pub records: Records,
    pub findings: T,
}

/// The file that is being indexed.
pub struct Input<'a> {
    pub object: &'a Arc<Object>,
    pub options: &'a OpenOptions,
    pub packing: Packing,
    pub expansion: Expansion,
    pub limits: MemoryLimits,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Records {
    pub packing: Packing,
    /// Where each record starts in the unpacked file, and then where the last one ends.
    pub starts: Vec<u64>,
    /// Each record's key, in formats that have any.
    pub keys: Texts,
    /// In text, each record that is not on the line after the one before, with its line.
    lines: Vec<(u64, u64)>,
    pub notes: Vec<String>,
    bad: u64,
    first_bad: Option<String>,
    /// Whether any record is not UTF-8, and whether any has a letter that surely is.
    #[serde(skip)]
    utf8: (bool, bool),
    #[serde(skip)]
    limits: MemoryLimits,
    /// The memory that the index and the findings take so far.
    #[serde(skip)]
    memory: u64,
}

impl Input<'_> {
    pub fn stream(&self) -> Result<Stream, Fault> {
        self.packing.open(self.object, self.expansion, self.progress())
    }

    /// The first `len` bytes of the stream, or all if it has fewer.
    pub fn head(&self, len: u64) -> Result<Vec<u8>, Fault> {
        take(&mut self.stream()?, len)
    }

    pub fn progress(&self) -> &Progress {
        &self.options.progress
    }
}

impl<T> Index<T> {
    /// `object` is one of so many `files`.
    pub fn build<F: RecordFormat<Findings = T>>(
        object: &Arc<Object>,
        files: usize,
        options: &OpenOptions,
        expansion: Expansion,
    ) -> Result<Self, Fault> {
        let head =
            take(&mut Reader::new(object, 0..object.size.min(HEAD), &options.progress), HEAD)?;
        if head.starts_with(b"version https://git-lfs") {
            return Err(Fault::bad_data("it is only a pointer of Git LFS; run git lfs pull"));
        }
        // A TFRecord starts with a length, which may look like any mark.
        let compression =
            if super::is_tfrecord(&head) { Compression::None } else { Compression::of(&head)? };
        let limits = MemoryLimits::new(object.size, files, expansion);
        let packing = Packing { compression, encoding: None };
        let mut input = Input { object, options, packing, expansion, limits };
        if F::IS_TEXT {
            let head = if compression == Compression::None { head } else { input.head(HEAD)? };
            input.packing.encoding = encoding(&head, options.encoding.as_deref())?;
        }
        let pass = |input: &mut Input<'_>| {
            let mut records = Records { limits, ..Records::default() };
            let findings = F::scan(input, &mut records);
            records.packing = input.packing.clone();
            (records, findings)
        };
        let (mut records, mut findings) = pass(&mut input);
        // A damaged byte in UTF-8 must not turn all its other letters into nonsense.
        if records.utf8 == (true, false) && options.encoding.is_none() {
            input.packing.encoding = Some("windows-1252".into());
            (records, findings) = pass(&mut input);
            records.notes.push(
                "it is not UTF-8, and was read as Windows-1252; if it is neither, pass encoding="
                    .into(),
            );
        }
        Ok(Self { records, findings: findings? })
    }
}

/// The name of the encoding, unless it is UTF-8 for all that `head` shows.
fn encoding(head: &[u8], given: Option<&str>) -> Result<Option<String>, Fault> {
    let zeros = |parity| head.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
    let found = match (encoding_rs::Encoding::for_bom(head), given) {
        _ if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") => {
            return Err(Fault::bad_data("it is UTF-32, which is not read; save it as UTF-8"));
        }
        (Some((marked, _)), _) => marked,
        (None, Some(label)) => crate::options::encoding(label)?,
        _ if zeros(1) > head.len() / 4 && zeros(0) < head.len() / 16 + 1 => encoding_rs::UTF_16LE,
        _ if zeros(0) > head.len() / 4 && zeros(1) < head.len() / 16 + 1 => encoding_rs::UTF_16BE,
        _ if zeros(0) + zeros(1) > head.len() / 100 + 1 => {
            return Err(Fault::bad_data("it is not text: it has zero bytes"));
        }
        _ => encoding_rs::UTF_8,
    };
    Ok((found != encoding_rs::UTF_8).then(|| found.name().into()))
}

pub fn as_text(bytes: &[u8]) -> Result<&str, Fault> {
    std::str::from_utf8(bytes).map_err(|error| {
        let byte = bytes[error.valid_up_to()];
        Fault::bad_data(format!("it is not UTF-8 (it has the byte {byte:#04x}); if the file has another encoding, pass encoding="))
    })
}

impl Records {
    /// Counts `bytes` of memory that stay until the dataset is open.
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

    /// Takes note of the encoding of `bytes`.
    pub fn see_text(&mut self, bytes: &[u8]) {
        if !bytes.is_ascii() {
            let is_valid = std::str::from_utf8(bytes).is_ok();
            self.utf8 = (self.utf8.0 || !is_valid, self.utf8.1 || is_valid);
        }
    }

    /// Takes note that the latest record will fail when it is read.
    pub fn blame(&mut self, fault: &Fault) {
        self.bad += 1;
        if self.first_bad.is_none() {
            self.first_bad = Some(format!(
                "{} ({})",
                self.describe(self.starts.len() as u64 - 1),
                fault.reason()
            ));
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

    /// Hands over what there is to tell of the file `name`, and frees what is spare.
    pub fn tell(&mut self, name: &str, notes: &mut Vec<String>, problems: &mut Vec<String>) {
        notes.extend(self.notes.drain(..).map(|note| format!("{name}: {note}")));
        problems.extend(
            self.first_bad
                .take()
                .map(|first| format!("{name}: bad records: {}, the first being {first}", self.bad)),
        );
        self.starts.shrink_to_fit();
        self.keys.shrink_to_fit();
    }
}
