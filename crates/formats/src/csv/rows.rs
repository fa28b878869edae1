//! Splitting text into rows of cells.

use std::cell::RefCell;
use std::io::BufRead;

use csv_core::ReadRecordResult;
use feedline_core::Fault;
use feedline_format_core::options::CsvOptions;
use feedline_format_core::records::limits::MemoryLimits;
use feedline_format_core::schema_scan::MAX_COLUMNS;
use feedline_store::file::{check_size, stream_fault};
use serde::{Deserialize, Serialize};

use crate::text::MAX_LINE_BYTES;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    pub quote: Option<u8>,
}
impl Dialect {
    pub fn new(delimiter: u8, options: &CsvOptions) -> Self {
        let quote = options.quote.as_ref().map_or(Some(b'"'), |quote| quote.bytes().next());
        Self { delimiter, quote }
    }
}

/// A reusable parser with its buffers. Building one takes far longer than parsing a row.
struct Splitter {
    dialect: Dialect,
    parser: csv_core::Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    /// How much of `text` and of `ends` the current row uses.
    used: (usize, usize),
    /// Set while a file is being indexed.
    limits: Option<MemoryLimits>,
}

pub struct Rows<R> {
    stream: R,
    splitter: Splitter,
    pub offset: u64,
    line: u64,
    /// The byte before `offset`.
    last: u8,
}

pub struct Row<'a> {
    pub start: u64,
    pub line: u64,
    pub last_line: u64,
    pub quotes: Quotes,
    /// Whether a line break follows it.
    pub is_ended: bool,
    pub cells: Vec<&'a [u8]>,
}

impl Splitter {
    fn new(dialect: Dialect, limits: Option<MemoryLimits>) -> Self {
        let parser = csv_core::ReaderBuilder::new()
            .delimiter(dialect.delimiter)
            .quoting(dialect.quote.is_some())
            .quote(dialect.quote.unwrap_or(b'"'))
            .build();
        Self { dialect, parser, text: vec![0; 1024], ends: vec![0; 64], used: (0, 0), limits }
    }

    /// Parses more of the row. Returns the bytes consumed, and whether the row is complete.
    fn feed(&mut self, input: &[u8]) -> Result<(usize, bool), Fault> {
        let mut taken = 0;
        while taken < input.len() {
            let text = &mut self.text[self.used.0..];
            let ends = &mut self.ends[self.used.1..];
            let (result, read, written, cells) =
                self.parser.read_record(&input[taken..], text, ends);
            taken += read;
            self.used.0 += written;
            self.used.1 += cells;
            match result {
                ReadRecordResult::OutputFull => {
                    let what = "a row, perhaps after a quote that is never closed (see quote=),";
                    check_size(what, self.text.len() as u64 + 1, MAX_LINE_BYTES)?;
                    if let Some(limits) = &self.limits {
                        limits.check_record(self.text.len() as u64 + 1)?;
                    }
                    self.text.resize(2 * self.text.len(), 0);
                }
                ReadRecordResult::OutputEndsFull if self.ends.len() > MAX_COLUMNS => {
                    return Err(Fault::bad_data(format!(
                        "a row has more than the limit of {MAX_COLUMNS} cells"
                    )));
                }
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.ends.len(), 0),
                ReadRecordResult::Record => return Ok((taken, true)),
                ReadRecordResult::InputEmpty | ReadRecordResult::End => {}
            }
        }
        Ok((taken, false))
    }

    /// Ends a row that has no line break.
    fn finish(&mut self) -> Result<(), Fault> {
        if self.feed(b"\n")?.1 {
            return Ok(());
        }
        Err(Fault::bad_data(
            "a quote opens and is never closed; if quotes are ordinary letters here, pass quote=\"\"",
        ))
    }

    fn cells(&self) -> Vec<&[u8]> {
        let ends = &self.ends[..self.used.1];
        let starts = std::iter::once(&0).chain(ends);
        starts.zip(ends).map(|(&start, &end)| &self.text[start..end]).collect()
    }
}

/// The quoting state within a cell. `csv_core` accepts a stray quote silently, and joins rows.
#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    CellStart,
    Plain,
    Quoted,
    AfterQuote,
    /// In the spaces after a closing quote.
    Closed,
}

/// How a row uses quotes.
#[derive(Clone, Copy, Default)]
pub struct Quotes {
    state: State,
    pub encloses_cell: bool,
    /// Whether an unquoted cell has one.
    pub is_bare: bool,
}

impl Quotes {
    fn scan(&mut self, bytes: &[u8], Dialect { delimiter, quote }: Dialect) -> Result<(), Fault> {
        let Some(quote) = quote else { return Ok(()) };
        for &byte in bytes {
            self.state = match (self.state, byte == quote) {
                (State::CellStart, true) => {
                    self.encloses_cell = true;
                    State::Quoted
                }
                (State::AfterQuote, true) | (State::Quoted, false) => State::Quoted,
                (State::Quoted, true) => State::AfterQuote,
                _ if byte == delimiter => State::CellStart,
                (State::AfterQuote | State::Closed, _) if b" \r\n".contains(&byte) => State::Closed,
                (State::AfterQuote | State::Closed, _) => {
                    return Err(Fault::bad_data(
                        "a quoted cell goes on after its closing quote; if quotes are ordinary letters here, pass quote=\"\"",
                    ));
                }
                (_, is_quote) => {
                    self.is_bare |= is_quote;
                    State::Plain
                }
            };
        }
        Ok(())
    }
}

/// The line breaks in `bytes`, if the byte before them is `before`.
fn line_breaks(bytes: &[u8], before: u8) -> u64 {
    let follows_return = |at: usize| at.checked_sub(1).map_or(before, |at| bytes[at]) == b'\r';
    memchr::memchr2_iter(b'\n', b'\r', bytes)
        .filter(|&at| bytes[at] == b'\r' || !follows_return(at))
        .count() as u64
}

impl<R: BufRead> Rows<R> {
    pub fn new(stream: R, dialect: Dialect, limits: Option<MemoryLimits>) -> Self {
        Self { stream, splitter: Splitter::new(dialect, limits), offset: 0, line: 1, last: 0 }
    }

    /// Consumes as many buffered bytes as `count` returns. Returns whether that was any.
    fn consume(
        &mut self,
        count: impl FnOnce(&mut Splitter, &[u8]) -> Result<usize, Fault>,
    ) -> Result<bool, Fault> {
        let buffered = self.stream.fill_buf().map_err(stream_fault)?;
        let consumed = &buffered[..count(&mut self.splitter, buffered)?];
        let len = consumed.len();
        self.offset += len as u64;
        self.line += line_breaks(consumed, self.last);
        self.last = consumed.last().copied().unwrap_or(self.last);
        self.stream.consume(len);
        Ok(len > 0)
    }

    /// Advances to `offset`.
    pub fn skip(&mut self, offset: u64) -> Result<(), Fault> {
        while let left @ 1.. = offset - self.offset
            && self.consume(|_, buffered| Ok(buffered.len().min(left as usize)))?
        {}
        Ok(())
    }

    /// The next row. Empty lines are skipped.
    pub fn next(&mut self) -> Result<Option<Row<'_>>, Fault> {
        while self.consume(|_, buffered| {
            Ok(buffered.iter().take_while(|byte| b"\r\n".contains(byte)).count())
        })? {}
        let start = self.offset;
        let line = self.line;
        let mut is_ended = false;
        let at_line = |fault: Fault| {
            if fault.is_bad_data() { fault.about(&format!("line {line}")) } else { fault }
        };
        self.splitter.used = (0, 0);
        let mut quotes = Quotes::default();
        let mut has_input = true;
        while has_input && !is_ended {
            let feed = |splitter: &mut Splitter, buffered: &[u8]| {
                let (taken, is_complete) = splitter.feed(buffered)?;
                is_ended = is_complete;
                quotes.scan(&buffered[..taken], splitter.dialect).map(|()| taken)
            };
            has_input = self.consume(feed).map_err(at_line)?;
        }
        if self.offset == start {
            return Ok(None);
        }
        if !is_ended {
            self.splitter.finish().map_err(at_line)?;
        }
        let last_line = self.line - u64::from(is_ended);
        Ok(Some(Row { start, line, last_line, quotes, is_ended, cells: self.splitter.cells() }))
    }
}

/// Calls `visit` with the cells of the first row of `record`.
pub fn with_cells<T>(
    record: &[u8],
    dialect: Dialect,
    visit: impl FnOnce(&[&[u8]]) -> Result<T, Fault>,
) -> Result<T, Fault> {
    thread_local!(static LATEST: RefCell<Option<Splitter>> = const { RefCell::new(None) });
    LATEST.with_borrow_mut(|latest| {
        latest.take_if(|splitter| splitter.dialect != dialect);
        let splitter = latest.get_or_insert_with(|| Splitter::new(dialect, None));
        splitter.parser.reset();
        splitter.used = (0, 0);
        if !splitter.feed(record)?.1 {
            splitter.finish()?;
        }
        visit(&splitter.cells())
    })
}
