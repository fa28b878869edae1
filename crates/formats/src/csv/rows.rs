//! Splitting text into rows of cells.

use std::cell::RefCell;
use std::io::BufRead;

use csv_core::ReadRecordResult;
use feedline_core::Fault;
use feedline_format_core::records::limits::MemoryLimits;
use feedline_format_core::schema_scan::MAX_COLUMNS;
use feedline_store::file::{check_size, stream_fault};
use serde::{Deserialize, Serialize};

use crate::text::LONGEST_LINE;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dialect {
    pub delimiter: u8,
    pub quote: Option<u8>,
}

/// A parser with its buffers. Making one takes far longer than a row does.
struct Splitter {
    dialect: Dialect,
    parser: csv_core::Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    /// How much of the two the latest row has.
    used: (usize, usize),
    /// Those of the file that is being indexed.
    limits: Option<MemoryLimits>,
}

pub struct Rows<R> {
    stream: R,
    splitter: Splitter,
    offset: u64,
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
    splitter: &'a Splitter,
}

impl Splitter {
    fn new(dialect: Dialect) -> Self {
        let mut builder = csv_core::ReaderBuilder::new();
        builder
            .delimiter(dialect.delimiter)
            .quoting(dialect.quote.is_some())
            .quote(dialect.quote.unwrap_or(b'"'));
        Self {
            dialect,
            parser: builder.build(),
            text: vec![0; 1024],
            ends: vec![0; 64],
            used: (0, 0),
            limits: None,
        }
    }

    /// Takes what belongs to the row from `input`, and says how much and whether the row is whole.
    fn feed(&mut self, input: &[u8]) -> Result<(usize, bool), Fault> {
        let mut taken = 0;
        while taken < input.len() {
            let text = &mut self.text[self.used.0..];
            let ends = &mut self.ends[self.used.1..];
            let (result, read, written, cells) =
                self.parser.read_record(&input[taken..], text, ends);
            (taken, self.used) = (taken + read, (self.used.0 + written, self.used.1 + cells));
            match result {
                ReadRecordResult::OutputFull => {
                    check_size(
                        "a row, perhaps after a quote that is never closed (see quote=),",
                        self.text.len() as u64 + 1,
                        LONGEST_LINE,
                    )?;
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
        std::iter::once(&0)
            .chain(ends)
            .zip(ends)
            .map(|(&start, &end)| &self.text[start..end])
            .collect()
    }
}

/// Where in a cell a byte is. The parser takes a stray quote in its stride, and then joins rows.
#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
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
    place: Place,
    pub encloses_cell: bool,
    /// Whether an unquoted cell has one.
    pub is_bare: bool,
}

impl Quotes {
    fn pass(&mut self, bytes: &[u8], Dialect { delimiter, quote }: Dialect) -> Result<(), Fault> {
        let Some(quote) = quote else { return Ok(()) };
        for &byte in bytes {
            self.place = match (self.place, byte == quote) {
                (Place::CellStart, true) => {
                    self.encloses_cell = true;
                    Place::Quoted
                }
                (Place::AfterQuote, true) | (Place::Quoted, false) => Place::Quoted,
                (Place::Quoted, true) => Place::AfterQuote,
                _ if byte == delimiter => Place::CellStart,
                (Place::AfterQuote | Place::Closed, _) if b" \r\n".contains(&byte) => Place::Closed,
                (Place::AfterQuote | Place::Closed, _) => {
                    return Err(Fault::bad_data(
                        "a quoted cell goes on after its closing quote; if quotes are ordinary letters here, pass quote=\"\"",
                    ));
                }
                (_, is_quote) => {
                    self.is_bare |= is_quote;
                    Place::Plain
                }
            };
        }
        Ok(())
    }
}

impl Row<'_> {
    pub fn cells(&self) -> Vec<&[u8]> {
        self.splitter.cells()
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
    pub fn new(stream: R, dialect: Dialect) -> Self {
        Self { stream, splitter: Splitter::new(dialect), offset: 0, line: 1, last: 0 }
    }

    pub fn within(mut self, limits: MemoryLimits) -> Self {
        self.splitter.limits = Some(limits);
        self
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Passes as many of the waiting bytes as `count` says, and says whether there were any.
    fn pass(
        &mut self,
        count: impl FnOnce(&mut Splitter, &[u8]) -> Result<usize, Fault>,
    ) -> Result<bool, Fault> {
        let waiting = self.stream.fill_buf().map_err(stream_fault)?;
        let passed = &waiting[..count(&mut self.splitter, waiting)?];
        let len = passed.len();
        (self.offset, self.line) =
            (self.offset + len as u64, self.line + line_breaks(passed, self.last));
        self.last = passed.last().copied().unwrap_or(self.last);
        self.stream.consume(len);
        Ok(len > 0)
    }

    /// Goes on to `offset`.
    pub fn skip(&mut self, offset: u64) -> Result<(), Fault> {
        while let left @ 1.. = offset - self.offset
            && self.pass(|_, waiting| Ok(waiting.len().min(left as usize)))?
        {}
        Ok(())
    }

    /// The next row. Empty lines are none.
    pub fn next(&mut self) -> Result<Option<Row<'_>>, Fault> {
        while self.pass(|_, waiting| {
            Ok(waiting.iter().take_while(|byte| b"\r\n".contains(byte)).count())
        })? {}
        let start = self.offset;
        let line = self.line;
        let mut is_ended = false;
        let at_line = |fault: Fault| {
            if fault.is_bad_data() { fault.about(&format!("line {line}")) } else { fault }
        };
        self.splitter.used = (0, 0);
        let mut quotes = Quotes::default();
        while !is_ended
            && self
                .pass(|splitter, waiting| {
                    let taken;
                    (taken, is_ended) = splitter.feed(waiting)?;
                    quotes.pass(&waiting[..taken], splitter.dialect).map(|()| taken)
                })
                .map_err(at_line)?
        {}
        if self.offset == start {
            return Ok(None);
        }
        if !is_ended {
            self.splitter.finish().map_err(at_line)?;
        }
        let last_line = self.line - u64::from(is_ended);
        Ok(Some(Row { start, line, last_line, quotes, is_ended, splitter: &self.splitter }))
    }
}

/// What `visit` makes of the cells of the row that `record` starts with.
pub fn with_cells<T>(
    record: &[u8],
    dialect: Dialect,
    visit: impl FnOnce(&[&[u8]]) -> Result<T, Fault>,
) -> Result<T, Fault> {
    thread_local!(static LATEST: RefCell<Option<Splitter>> = const { RefCell::new(None) });
    LATEST.with_borrow_mut(|latest| {
        latest.take_if(|splitter| splitter.dialect != dialect);
        let splitter = latest.get_or_insert_with(|| Splitter::new(dialect));
        splitter.parser.reset();
        splitter.used = (0, 0);
        if !splitter.feed(record)?.1 {
            splitter.finish()?;
        }
        visit(&splitter.cells())
    })
}
