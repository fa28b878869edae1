//! CSV and TSV, with detection of the dialect, the header and the column types.

mod header;
mod quotes;
mod rows;
mod sniff;
mod table;
mod types;

use std::collections::HashMap;

use bytes::Bytes;
use feedline_core::{Error, Fault, Field, Result, Schema, Value};
use feedline_format_core::opening::Opening;
use feedline_format_core::options::{CsvOptions, ReadOptions};
use feedline_format_core::records::index::{Input, Records, as_text};
use feedline_format_core::records::{self, RecordFormat};
use feedline_format_core::schema_scan::{SchemaScan, settle};
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use serde::{Deserialize, Serialize};

use self::quotes::Quoting;
use self::rows::{Rows, with_cells};
use self::sniff::sniff;
use self::table::Table;
use self::types::{CellParser, ColumnStats, Type, has_decimal_comma};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["csv", "tsv"],
    category: Category::Text,
    extensions: &["csv", "tsv", "tab"],
    magic: &[],
    can_grow: true,
    opener: Opener::Shards(records::open::<Csv>),
};

#[derive(Serialize, Deserialize)]
pub struct Findings {
    table: Table,
    rows: u64,
    columns: Vec<ColumnStats>,
}

pub struct Csv {
    table: Table,
    /// For each field, its column if this file has one, and how to parse it.
    cells: Vec<(Option<usize>, CellParser)>,
}

/// Fails if an option has a value that no file could use.
pub fn check_options(options: &CsvOptions) -> Result<()> {
    let is_one = |text: &Option<String>| {
        text.as_ref().is_none_or(|text| text.len() == 1 && !text.contains(['\r', '\n']))
    };
    let problem = if !is_one(&options.delimiter) {
        "delimiter must be one ASCII character, such as \";\" or \"\\t\"".into()
    } else if !is_one(&options.quote.clone().filter(|quote| !quote.is_empty())) {
        "quote must be one ASCII character, or \"\" for none".into()
    } else if options.decimal.as_ref().is_some_and(|mark| mark != "." && mark != ",") {
        "decimal must be \".\" or \",\"".into()
    } else if let Some((_, unknown)) =
        options.types.iter().flatten().find(|(_, name)| Type::named(name).is_none())
    {
        format!("types must be \"text\", \"int64\", \"float64\" or \"bool\", not {unknown:?}")
    } else {
        return Ok(());
    };
    Err(Error::Argument(problem))
}

impl RecordFormat for Csv {
    const NAME: &'static str = "csv";
    const IS_TEXT: bool = true;
    type Findings = Findings;

    fn settings(options: &ReadOptions) -> String {
        let CsvOptions { delimiter, quote, header, skip_rows, .. } = &options.csv;
        format!("{delimiter:?} {quote:?} {header:?} {skip_rows:?}")
    }

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Findings, Fault> {
        let table = sniff(input, records)?;
        records.charge(table.names.len() * size_of::<(ColumnStats, String)>())?;
        let mut rows = Rows::new(input.stream()?, table.dialect, Some(input.limits));
        rows.skip(table.start)?;
        let mut quoting = input.options.csv.quote.is_none().then(Quoting::default);
        let mut columns = vec![ColumnStats::default(); table.names.len()];
        let mut valid = 0;
        let mut headers = 0;
        let mut last_is_short = None;
        let mut blank = 0;
        let mut total = None;
        while let Some(row) = rows.next()? {
            if let Some(quoting) = &mut quoting {
                quoting.see(&row, &table)?;
            }
            let cells = row.cells;
            if row.start < table.data_start {
                continue;
            }
            // In a table of one column, a missing value is written as a pair of quotes.
            let is_null = table.names.len() == 1 && cells == [b""];
            if !is_null && cells.iter().all(|cell| cell.trim_ascii().is_empty())
                || cells == [b"\x1a"]
            {
                blank += u64::from(cells.len() > 1);
                continue;
            }
            let is_label = |word: &str| cells[0].trim_ascii().eq_ignore_ascii_case(word.as_bytes());
            total = ["total", "totals", "sum"].into_iter().any(is_label).then_some(row.line);
            for cell in &cells {
                records.see_text(cell, row.line);
            }
            if table.is_header(&cells) {
                headers += 1;
                continue;
            }
            records.push_line(row.start, row.line)?;
            last_is_short =
                (!row.is_ended && cells.len() < table.names.len() && valid > 0).then_some(row.line);
            let texts = table.check_width(&cells).and_then(|()| {
                cells.iter().map(|cell| as_text(cell)).collect::<Result<Vec<_>, _>>()
            });
            match texts {
                Ok(texts) => {
                    valid += 1;
                    for (column, text) in columns.iter_mut().zip(texts) {
                        column.see(text, row.line);
                    }
                }
                Err(fault) => records.blame(&fault),
            }
        }
        if let Some(quoting) = quoting {
            quoting.check(&table)?;
        }
        if let Some(line) = last_is_short {
            return Err(Fault::bad_data(format!(
                "its last line has too few cells: it is a footer to remove, or the file is truncated, in the middle of line {line}"
            )));
        }
        records.push(rows.offset)?;
        if blank > 0 {
            records.notes.push(format!("{blank} rows of empty cells were skipped"));
        }
        if let Some(line) = total {
            records.notes.push(format!(
                "line {line} looks like a row of totals, but is a sample; data[:-1] leaves it out"
            ));
        }
        if headers > 0 {
            records.notes.push(format!("{headers} rows that repeat the header were skipped"));
        }
        Ok(Findings { table, rows: valid, columns })
    }

    fn settle(
        shards: Vec<(String, Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let options = &opening.options.csv;
        let named: Vec<_> = shards.iter().map(|(_, found)| found.named_columns()).collect();
        let mut scans = Vec::new();
        for ((_, found), named) in shards.iter().zip(&named) {
            let columns = named.iter().map(|(name, _)| (name.clone(), Default::default(), false));
            scans.push(SchemaScan::of_table(found.rows, columns));
        }
        let locations: Vec<_> =
            shards.iter().map(|(location, _)| location.clone()).zip(&scans).collect();
        if let Some(types) = &options.types {
            let typed: Vec<String> = types.iter().map(|(name, _)| name.clone()).collect();
            settle(&locations, Some(&typed), &mut Vec::new())
                .map_err(|error| error.about("types"))?;
        }
        let mut schema = settle(&locations, opening.columns(), &mut opening.notes)?;
        let given = options.decimal.as_ref().map(|separator| separator == ",");
        let mut formats = Vec::new();
        let mut commas = Vec::new();
        for (_, Findings { table, columns, .. }) in &shards {
            formats.push(Self { table: table.clone(), cells: Vec::new() });
            commas.push(given.or_else(|| has_decimal_comma(columns, table.dialect.delimiter)));
        }
        let named: Vec<HashMap<_, _>> =
            named.into_iter().map(|named| named.into_iter().rev().collect()).collect();
        let absent = ColumnStats::default();
        for field in &mut schema.fields {
            let name = &*field.name;
            let forced = options.types.iter().flatten().find(|(column, _)| column == name);
            let forced = forced.and_then(|(_, type_name)| Type::named(type_name));
            let mut columns = Vec::new();
            for (((location, found), named), &comma) in shards.iter().zip(&named).zip(&commas) {
                let at = named.get(name).copied();
                let cells = at.map_or(&absent, |at| &found.columns[at]);
                let delimiter = found.table.dialect.delimiter;
                let ambiguous =
                    |why| format!("{location}: the column {name:?} is ambiguous: {why}");
                let parser = cells.parser(delimiter, comma, given.is_some(), forced);
                let parser = parser.map_err(|why| Error::Source(ambiguous(why)))?;
                columns.push(FileColumn { location, at, parser, cells });
            }
            let kind = forced.map_or_else(|| infer_type(name, &columns, &mut opening.notes), Ok)?;
            let is_missing_somewhere = field.nullable;
            *field = kind.field(name, columns.iter().any(|column| column.cells.nulls > 0));
            field.nullable |= is_missing_somewhere;
            for (format, column) in formats.iter_mut().zip(columns) {
                format.cells.push((column.at, CellParser { kind, ..column.parser }));
            }
        }
        Ok((schema, formats))
    }

    fn parse(
        &self,
        record: &Bytes,
        fields: &[Field],
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        with_cells(record, self.table.dialect, |cells| {
            self.table.check_width(cells)?;
            for (field, (at, parser)) in fields.iter().zip(&self.cells) {
                let Some(at) = *at else {
                    values.push(Value::Null);
                    continue;
                };
                let text = as_text(cells[at])?;
                let text = if self.table.pads { text.trim_start_matches(' ') } else { text };
                let in_field = |fault: Fault| fault.about(&format!("its {:?}", field.name));
                values.push(parser.value(text).map_err(in_field)?);
            }
            Ok(())
        })
    }
}

impl Findings {
    /// Each column's name and position. One with no name and no values is a trailing delimiter.
    fn named_columns(&self) -> Vec<(String, usize)> {
        let named = |(at, name): (usize, &String)| match name.is_empty() {
            true => self.columns[at].has_values().then(|| (format!("Unnamed: {at}"), at)),
            false => Some((name.clone(), at)),
        };
        self.table.names.iter().enumerate().filter_map(named).collect()
    }
}

/// One file's part of a field.
struct FileColumn<'a> {
    location: &'a str,
    at: Option<usize>,
    parser: CellParser,
    cells: &'a ColumnStats,
}

/// The type that fits the field `name` in all files. Fails if it would round an integer.
fn infer_type(name: &str, columns: &[FileColumn<'_>], notes: &mut Vec<String>) -> Result<Type> {
    let filled = columns.iter().filter(|column| column.cells.has_values());
    let kind = Type::common(filled.map(|column| column.parser.kind));
    for FileColumn { location, cells, .. } in columns {
        if let (Type::Float, Some((line, text))) = (kind, &cells.large_integer) {
            return Err(Error::Source(format!(
                "{location}: the column {name:?} has floats, but line {line} has the integer {text}, \
                 which float64 may round; in types=, give it \"text\" to keep the digits, or \"float64\""
            )));
        }
    }
    let stray =
        columns.iter().find_map(|column| Some((column.location, column.cells.stray_text()?)));
    if let Some((location, (line, text))) = stray {
        notes.push(format!(
            "{name:?} is mostly numbers, but is read as text since line {line} of {location} has \
             {text:?}; types= can say otherwise"
        ));
    }
    Ok(kind)
}
