//! Detecting a table's delimiter and header from its first rows.

use feedline_core::Fault;
use feedline_format_core::compression::unpacked_name;
use feedline_format_core::options::{CsvHeader, CsvOptions};
use feedline_format_core::records::index::{Input, Records, UTF8_BOM, not_utf8};

use super::header::resemblance;
use super::quotes::swallows_rows;
use super::rows::{Dialect, Row, Rows};
use super::table::Table;
use super::types::{is_null, is_number};

const HEAD: u64 = 1 << 20;
const MAX_SNIFFED_ROWS: usize = 200;
const DELIMITERS: [u8; 4] = [b',', b'|', b';', b'\t'];

/// A row that is not blank.
struct Line {
    /// Invalid UTF-8 is escaped. Only a header that is valid UTF-8 supplies names.
    cells: Vec<String>,
    is_utf8: bool,
    start: u64,
    end: u64,
    number: u64,
    last_number: u64,
    follows_blank: bool,
}

impl Line {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// The number of cells up to the last that is not empty.
    fn extent(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1)
    }

    fn has_line_break(&self) -> bool {
        self.last_number > self.number
    }

    fn has_numbers(&self) -> bool {
        self.cells.iter().any(|cell| is_number(cell))
    }
}

fn lines(head: &[u8], from: u64, is_whole: bool, dialect: Dialect) -> Vec<Line> {
    let mut rows = Rows::new(head, dialect, None);
    let mut lines = Vec::<Line>::new();
    let mut next_line = 0;
    let _ = rows.skip(from);
    while lines.len() < MAX_SNIFFED_ROWS
        && let Ok(Some(row)) = rows.next()
    {
        let is_utf8 = row.cells.iter().all(|cell| str::from_utf8(cell).is_ok());
        let decode = |cell: &&[u8]| {
            str::from_utf8(cell).map_or_else(|_| cell.escape_ascii().to_string(), String::from)
        };
        let cells = row.cells.iter().map(decode).collect();
        let Row { start, line: number, last_line: last_number, is_ended, .. } = row;
        let counts = is_ended || is_whole || lines.is_empty();
        let follows_blank = number > next_line;
        let end = rows.offset;
        let line = Line { cells, is_utf8, start, end, number, last_number, follows_blank };
        if line.filled() > 0 && counts && line.cells != ["\x1a"] {
            next_line = last_number + 1;
            lines.push(line);
        }
    }
    lines
}

/// The usual number of cells, and a score for how consistently rows have it after the first.
fn width(lines: &[Line]) -> (usize, i64) {
    let score = |width: usize| {
        let rest = lines.iter().map(|line| line.cells.len() == width).skip_while(|&fits| !fits);
        rest.map(|fits| if fits { 1 } else { -1 }).sum::<i64>()
    };
    // Titles come first, so the candidates are the widths of the later rows.
    let later = lines[lines.len() / 2..].iter().map(|line| line.cells.len());
    let scored = later.map(|width| (width, score(width)));
    scored.max_by_key(|&(width, score)| (score, width)).unwrap_or((1, 0))
}

/// Whether there are several rows, all with the same number of cells, and more than one.
fn is_regular(lines: &[Line]) -> bool {
    let [first, rest @ ..] = lines else { return false };
    let width = first.cells.len();
    width > 1 && !rest.is_empty() && rest.iter().all(|line| line.cells.len() == width)
}

/// The offset after `count` more lines.
fn after_lines(head: &[u8], from: usize, count: u64) -> usize {
    (0..count.min(head.len() as u64)).fold(from, |at, _| {
        let end = memchr::memchr2(b'\n', b'\r', &head[at..]).map_or(head.len(), |len| at + len + 1);
        end + usize::from(head[..end].ends_with(b"\r") && head.get(end) == Some(&b'\n'))
    })
}

/// The delimiter under which the rows are most regular.
fn find_delimiter(read: impl Fn(u8) -> Vec<Line>, usual: u8) -> Result<u8, Fault> {
    let each = DELIMITERS.map(|delimiter| (delimiter, width(&read(delimiter))));
    let fitting = each.into_iter().filter(|&(_, (width, score))| width > 1 && score > 0);
    let best = fitting.clone().max_by_key(|&(delimiter, (width, score))| {
        (score, delimiter == b'\t', width, delimiter == usual)
    });
    let Some((best, (_, score))) = best else { return Ok(usual) };
    // Decimals and prose have commas, so their number does not outweigh another delimiter.
    let rival = fitting.into_iter().find(|&(other, (_, theirs))| other != best && theirs == score);
    match rival.filter(|_| best == b',' && score > 1) {
        Some((other, _)) => Err(Fault::bad_data(format!(
            "both \",\" and \"{}\" split its rows evenly; pass delimiter=",
            char::from(other)
        ))),
        None => Ok(best),
    }
}

pub fn sniff(input: &Input<'_>, records: &mut Records) -> Result<Table, Fault> {
    let head = input.head(HEAD)?;
    let options = &input.options.csv;
    let is_whole = (head.len() as u64) < HEAD;
    let bom = if head.starts_with(UTF8_BOM) { UTF8_BOM.len() } else { 0 };
    let mut from = after_lines(&head, bom, options.skip_rows.unwrap_or(0));
    let mut delimiter = options.delimiter.as_ref().and_then(|text| text.bytes().next());
    // Excel's way to declare the delimiter.
    if let [b's', b'e', b'p', b'=', named, b'\r' | b'\n', ..] = head[from..] {
        delimiter.get_or_insert(named);
        from = after_lines(&head, from, 1);
    }
    let read = |delimiter| lines(&head, from as u64, is_whole, Dialect::new(delimiter, options));
    let name = unpacked_name(&input.object.name);
    let usual = if name.ends_with(".tsv") || name.ends_with(".tab") { b'\t' } else { b',' };
    let candidates = delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
    let mut delimiter = delimiter.map_or_else(|| find_delimiter(read, usual), Ok)?;
    let mut lines = read(delimiter);
    // Stray quotes among the first rows hide a table that is regular without quoting.
    if options.quote.is_none() && !is_regular(&lines) {
        let is_hidden = |&&delimiter: &&u8| {
            let unquoted =
                self::lines(&head, from as u64, is_whole, Dialect { delimiter, quote: None });
            let quoted = read(delimiter);
            is_regular(&unquoted)
                && (quoted.len() < unquoted.len() || quoted.iter().any(Line::has_line_break))
        };
        if let Some(&hidden) = candidates.iter().find(is_hidden) {
            delimiter = hidden;
            lines = read(delimiter);
            // Otherwise a quote is misplaced, which the scan reports.
            if let Some(joined) = lines.iter().find(|line| line.has_line_break()) {
                return Err(swallows_rows((joined.number, joined.last_number)));
            }
        }
    }
    let dialect = Dialect::new(delimiter, options);
    if let Some(first) = lines.first().filter(|first| !first.is_utf8) {
        return Err(not_utf8(first.number));
    }
    let titles = if options.skip_rows.is_some() { 0 } else { titles(&lines, delimiter, options)? };
    if let Some(last) = lines.drain(..titles).next_back() {
        let text = last.cells[0].chars().take(60).collect::<String>();
        let count = last.number;
        records.notes.push(format!("what is above the table was skipped, down to line {count} ({text:?}); skip_rows= can say otherwise"));
    }
    let start = lines.first().map_or(from as u64, |first| first.start);
    let mut table = Table { dialect, start, data_start: start, ..Table::default() };
    let [first, rest @ ..] = &lines[..] else { return Ok(table) };
    if !first.is_utf8 {
        return Err(not_utf8(first.number));
    }
    table.numeric_columns = numeric_columns(if rest.is_empty() { &lines } else { rest });
    table.has_empty_ends = lines.iter().any(|line| line.extent() < line.cells.len());
    table.pads = first.cells.len() > 1 && first.cells[1..].iter().all(|cell| cell.starts_with(' '));
    match &options.header {
        Some(CsvHeader::Names(names)) => table.names = names.clone(),
        Some(CsvHeader::Present(false)) => {
            table.names = (0..first.cells.len()).map(|at| at.to_string()).collect();
        }
        given => {
            if given.is_none() {
                reject_data_as_header(first, rest)?;
            }
            table.names = header_names(first, records);
            // The header may be the only row that ends in a delimiter.
            if rest.iter().any(|line| line.cells.len() == first.extent())
                && rest.iter().all(|line| line.extent() <= first.extent())
            {
                table.names.truncate(first.extent());
            }
            table.header = Some(first.cells.clone());
            table.data_start = first.end;
        }
    }
    Ok(table)
}

/// The columns in which `lines` have numbers, and nearly nothing else.
fn numeric_columns(lines: &[Line]) -> Vec<usize> {
    let is_numeric = |&at: &usize| {
        let cells =
            || lines.iter().filter_map(|line| line.cells.get(at)).filter(|cell| !is_null(cell));
        10 * cells().filter(|cell| is_number(cell)).count() > 8 * cells().count()
    };
    (0..lines.last().map_or(0, |line| line.cells.len())).filter(is_numeric).collect()
}

/// How many of `lines` are above the table.
fn titles(lines: &[Line], delimiter: u8, options: &CsvOptions) -> Result<usize, Fault> {
    let (cells, _) = width(lines);
    let full = || lines.iter().filter(|line| line.cells.len() == cells);
    let extent = full().map(Line::extent).max().unwrap_or(0);
    // A spreadsheet pads a title with empty cells.
    let fits = |line: &Line| {
        line.cells.len() >= extent
            && line.extent() <= cells
            && (line.extent() >= extent || 2 * line.filled() > extent)
    };
    let mut first = lines.iter().position(fits).unwrap_or(0);
    let has_header = matches!(options.header, None | Some(CsvHeader::Present(true)));
    let is_surely_header = |at: usize| {
        has_header && !lines[at].has_numbers() && !numeric_columns(&lines[at + 1..]).is_empty()
    };
    // A title may have as many cells as the table, if a blank row or a # sets it apart.
    let is_set_apart = |at: usize| {
        lines[at].follows_blank || lines[..at].iter().all(|line| line.cells[0].starts_with('#'))
    };
    let has_text_over_numbers = |at: usize| {
        numeric_columns(&lines[at + 1..])
            .iter()
            .all(|&column| lines[at].cells.get(column).is_some_and(|cell| !is_null(cell)))
    };
    let later = (first + 1..lines.len().min(first + 10)).find(|&at| {
        fits(&lines[at]) && is_set_apart(at) && is_surely_header(at) && has_text_over_numbers(at)
    });
    first = later.unwrap_or(first);
    // Above text with a stray delimiter in it, a lone cell is as likely to be the header.
    let are_plain_titles = (cells > 2 || lines[..first].iter().all(|line| line.cells.len() > 1))
        && delimiter != b'|'
        && lines[..first].iter().all(|line| line.filled() == 1)
        && !lines.get(first).is_some_and(Line::has_numbers);
    if first == 0 || is_set_apart(first) || is_surely_header(first) || are_plain_titles {
        return Ok(first);
    }
    Err(Fault::bad_data(format!(
        "it is not clear where the table starts: line {} has {} cells, and line {} has {}. Pass \
         skip_rows= with the number of lines above the header, and header= or delimiter= if need be",
        lines[first - 1].number,
        lines[first - 1].extent(),
        lines[first].number,
        lines[first].cells.len()
    )))
}

/// The first row's cell that looks like data, and why.
fn data_in_header<'a>(first: &'a Line, rest: &[Line]) -> Option<(&'a str, &'static str)> {
    let named = || {
        let cells = first.cells.iter().map(|cell| cell.trim()).enumerate();
        cells.filter(|(_, cell)| !cell.is_empty())
    };
    let below = |at: usize| -> Vec<&str> {
        let rows = rest.iter().filter(|line| line.cells != first.cells);
        let cells = rows.filter_map(|line| line.cells.get(at));
        cells.map(|cell| cell.trim()).filter(|cell| !cell.is_empty()).collect()
    };
    // pandas numbers the columns that have no name. Only above integers could those be data.
    let is_numbered = named().count() > 1
        && named().enumerate().all(|(number, (_, cell))| cell == number.to_string());
    let has_only_integers = |at: usize| below(at).iter().all(|cell| cell.parse::<i64>().is_ok());
    let has_index = first.cells[0].trim().is_empty();
    if is_numbered && (has_index || !named().all(|(at, _)| has_only_integers(at))) {
        return None;
    }
    let numeric = numeric_columns(if rest.is_empty() { std::slice::from_ref(first) } else { rest });
    let over_numbers = || named().filter(|(at, _)| numeric.binary_search(at).is_ok());
    if over_numbers().any(|(_, cell)| !is_number(cell) && !is_null(cell)) {
        return None;
    }
    if let Some((_, cell)) = over_numbers().next() {
        return Some((cell, "above numbers"));
    }
    let in_cells = named().find_map(|(at, cell)| Some((cell, resemblance(cell, &below(at))?)));
    // What looks like one column may be several, with spaces between them.
    let in_first_word = || {
        let [only] = &first.cells[..] else { return None };
        let (word, _) = only.trim().split_once(' ')?;
        let words: Vec<&str> = below(0).iter().filter_map(|cell| cell.split(' ').next()).collect();
        Some((only.as_str(), resemblance(word, &words)?))
    };
    in_cells.or_else(in_first_word)
}

fn reject_data_as_header(first: &Line, rest: &[Line]) -> Result<(), Fault> {
    let Some((cell, reason)) = data_in_header(first, rest) else { return Ok(()) };
    let has_spaces = first.cells.len() == 1 && cell.contains(' ');
    Err(Fault::bad_data(format!(
        "line {} could be a header or data, since it has {:?} {reason}; pass header=True, \
         header=False, or header=[the columns' names]{}",
        first.number,
        cell.chars().take(60).collect::<String>(),
        if has_spaces { ", and delimiter=\" \" if spaces separate them" } else { "" }
    )))
}

fn header_names(header: &Line, records: &mut Records) -> Vec<String> {
    let mut names = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for cell in header.cells.iter().map(|cell| cell.trim()) {
        let mut name = cell.to_owned();
        let mut repeats = 0;
        while !name.is_empty() && !seen.insert(name.clone()) {
            repeats += 1;
            name = format!("{cell}.{repeats}");
        }
        if repeats > 0 {
            records
                .notes
                .push(format!("the header repeats {cell:?}, which is {name:?} the next time"));
        }
        names.push(name);
    }
    names
}
