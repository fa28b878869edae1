//! Distinguishing quoted cells from stray quotes, where a file parses either way.
//!
//! Many TSV files, such as Common Voice's, quote nothing. A sentence that starts with a quote and a
//! later one that ends with a quote then look like one cell with all the rows between in it.

use feedline_core::Fault;

use super::rows::Row;
use super::table::Table;
use super::types::{is_null, is_number};

/// Evidence of how a file uses quotes. Line numbers are those of the first occurrence.
#[derive(Default)]
pub struct Quoting {
    /// The multi-line rows whose lines look like rows themselves, and the other multi-line rows.
    suspicious: u64,
    plausible: u64,
    first_suspicious: Option<(u64, u64)>,
    quoted_line: Option<u64>,
    bare_quote_line: Option<u64>,
}

const ADVICE: &str =
    "pass quote=\"\" if quotes are ordinary letters here, or quote='\"' if they enclose cells";

pub fn swallows_rows((first, last): (u64, u64)) -> Fault {
    Fault::bad_data(format!(
        "line {first}: a quote opens and only closes on line {last}, but these lines look like \
         rows of their own; {ADVICE}"
    ))
}

/// The lines of a row, each split into cells as if the quotes around line breaks were literal.
fn lines<'a>(cells: &[&'a [u8]], delimiter: u8) -> Vec<Vec<&'a [u8]>> {
    let mut lines: Vec<Vec<&[u8]>> = Vec::new();
    let mut line = Vec::new();
    for &cell in cells {
        if memchr::memchr2(b'\n', b'\r', cell).is_none() {
            line.push(cell);
            continue;
        }
        let first = (lines.len(), line.len());
        for (number, piece) in cell.split(|byte| b"\r\n".contains(byte)).enumerate() {
            if number > 0 {
                lines.push(std::mem::take(&mut line));
            }
            line.extend(piece.split(|&byte| byte == delimiter));
        }
        // A quote may be a whole cell, as in a table of tokens.
        for end in [Some(&mut lines[first.0][first.1]), line.last_mut()].into_iter().flatten() {
            if end.is_empty() {
                *end = b"\"";
            }
        }
    }
    lines.push(line);
    lines.retain(|line| !matches!(line[..], [[]]));
    lines
}

fn looks_like_row(cells: &[&[u8]], table: &Table) -> bool {
    if table.check_width(cells).is_err() {
        return false;
    }
    let delimiter = table.dialect.delimiter;
    // In prose, a space or the line's end follows a comma or a semicolon.
    let has_space = !table.pads && cells.iter().skip(1).any(|cell| cell.starts_with(b" "));
    let ends_early = !table.has_empty_ends && matches!(cells, [.., []]);
    let is_prose = b",;".contains(&delimiter) && (has_space || ends_early);
    // With one column any line would match, and only TSV is often written without quoting.
    if is_prose || table.names.len() == 1 && delimiter != b'\t' {
        return false;
    }
    let numeric = || {
        let cells = table.numeric_columns.iter().filter_map(|&at| cells.get(at));
        cells.filter_map(|cell| str::from_utf8(cell).ok())
    };
    numeric().all(|cell| is_number(cell) || is_null(cell))
        && (!cells[0].is_empty() || numeric().any(is_number))
}

impl Quoting {
    pub fn see(&mut self, row: &Row<'_>, table: &Table) -> Result<(), Fault> {
        if row.quotes.encloses_cell {
            self.quoted_line.get_or_insert(row.line);
        }
        if row.quotes.is_bare {
            self.bare_quote_line.get_or_insert(row.line);
        }
        if row.last_line == row.line {
            return Ok(());
        }
        let lines = lines(&row.cells, table.dialect.delimiter);
        let rows = lines.iter().filter(|line| looks_like_row(line, table)).count();
        let is_misshapen = table.check_width(&row.cells).is_err();
        if rows < 2 || 2 * rows <= lines.len() && !is_misshapen {
            self.plausible += 1;
            return Ok(());
        }
        let span = (row.line, row.last_line);
        // Text does not by chance have numbers in the right columns on line after line.
        if is_misshapen || rows >= 3 && !table.numeric_columns.is_empty() {
            return Err(swallows_rows(span));
        }
        self.suspicious += 1;
        self.first_suspicious.get_or_insert(span);
        Ok(())
    }

    /// Fails unless the file as a whole shows that its quotes enclose cells.
    pub fn check(&self, table: &Table) -> Result<(), Fault> {
        // A writer that quotes cells leaves no quote in an unquoted one.
        let has_bare_quotes = self.bare_quote_line.is_some();
        if let Some(span) = self.first_suspicious
            && (has_bare_quotes || self.suspicious >= self.plausible)
        {
            return Err(swallows_rows(span));
        }
        // Hand-written CSV does have such quotes, but in CSV quoting is the norm.
        let may_be_unquoted = b"\t|".contains(&table.dialect.delimiter);
        match self.quoted_line.zip(self.bare_quote_line).filter(|_| may_be_unquoted) {
            Some((quoted, bare)) => Err(Fault::bad_data(format!(
                "line {quoted} has a cell in quotes, but line {bare} has a quote within an unquoted \
                 cell; {ADVICE}"
            ))),
            None => Ok(()),
        }
    }
}
