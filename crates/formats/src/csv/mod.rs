//! CSV and TSV, as people and spreadsheets save them.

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
use self::rows::{Dialect, Rows, with_cells};
use self::sniff::sniff;
use self::table::Table;
use self::types::{Cells, Reading, Type, decimal_mark};

/// The entry of this format in the registry.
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
    columns: Vec<Cells>,
}

pub struct Csv {
    table: Table,
    /// For each field, its cell if this file has one, and how to read that.
    cells: Vec<(Option<usize>, Reading)>,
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
        records.charge(table.names.len() * size_of::<(Cells, String)>())?;
        let mut rows = Rows::new(input.stream()?, table.dialect).within(input.limits);
        rows.skip(table.start)?;
        let mut quoting = input.options.csv.quote.is_none().then(Quoting::default);
        let mut columns = vec![Cells::default(); table.names.len()];
        let mut sound = 0;
        let mut headers = 0;
        let mut last_is_short = None;
        let mut blank = 0;
        let mut total = None;
        while let Some(row) = rows.next()? {
            let cells = row.cells();
            if let Some(quoting) = &mut quoting {
                quoting.see(&row, &cells, &table)?;
            }
            if row.start < table.data_start {
                continue;
            }
            // A pair of quotes alone is how a missing value is written in a table of one column.
            let is_null = table.names.len() == 1 && cells == [b""];
            if !is_null && cells.iter().all(|cell| cell.trim_ascii().is_empty())
                || cells == [b"\x1a"]
            {
                blank += u64::from(cells.len() > 1);
                continue;
            }
            total = [&b"total"[..], b"totals", b"sum"]
                .iter()
                .any(|word| cells[0].trim_ascii().eq_ignore_ascii_case(word))
                .then_some(row.line);
            cells.iter().for_each(|cell| records.see_text(cell, row.line));
            if table.is_header(&cells) {
                headers += 1;
                continue;
            }
            records.push_line(row.start, row.line)?;
            last_is_short =
                (!row.is_ended && cells.len() < table.names.len() && sound > 0).then_some(row.line);
            let texts = table.check_width(&cells).and_then(|()| {
                cells.iter().map(|cell| as_text(cell)).collect::<Result<Vec<_>, _>>()
            });
            match texts {
                Ok(texts) => {
                    sound += 1;
                    columns
                        .iter_mut()
                        .zip(texts)
                        .for_each(|(column, text)| column.see(text, row.line));
                }
                Err(fault) => records.blame(&fault),
            }
        }
        if let Some(quoting) = quoting {
            quoting.check(&table)?;
        }
        if let Some(line) = last_is_short {
            return Err(Fault::bad_data(format!(
                "its last line has too few cells: it is a footer to remove, or the file is cut short, in the middle of line {line}"
            )));
        }
        records.push(rows.offset())?;
        records
            .notes
            .extend((blank > 0).then(|| format!("{blank} rows of empty cells were skipped")));
        records.notes.extend(total.map(|line| {
            format!(
                "line {line} looks like a row of totals, but is a sample; data[:-1] leaves it out"
            )
        }));
        records.notes.extend(
            (headers > 0).then(|| format!("{headers} rows that repeat the header were skipped")),
        );
        Ok(Findings { table, rows: sound, columns })
    }

    fn settle(
        shards: Vec<(String, Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let options = &opening.options.csv;
        // A column with neither a name nor a value comes from a delimiter at the end of each line.
        let columns_of = |found: &Findings| -> Vec<(String, usize)> {
            let real = (0..found.columns.len())
                .filter(|&at| !found.table.names[at].is_empty() || found.columns[at].has_values());
            real.map(|at| {
                (
                    Some(found.table.names[at].clone())
                        .filter(|name| !name.is_empty())
                        .unwrap_or(format!("Unnamed: {at}")),
                    at,
                )
            })
            .collect()
        };
        let named: Vec<_> = shards.iter().map(|(_, found)| columns_of(found)).collect();
        let surveys: Vec<SchemaScan> = (shards.iter().zip(&named))
            .map(|((_, found), named)| {
                SchemaScan::of_table(
                    found.rows,
                    named.iter().map(|(name, _)| (name.clone(), Default::default(), false)),
                )
            })
            .collect();
        let places: Vec<_> = shards.iter().map(|(place, _)| place.clone()).zip(&surveys).collect();
        if let Some(types) = &options.types {
            let typed: Vec<String> = types.iter().map(|(name, _)| name.clone()).collect();
            settle(&places, Some(&typed), &mut Vec::new()).map_err(|error| error.about("types"))?;
        }
        let mut schema = settle(&places, opening.columns(), &mut opening.notes)?;
        let given = options.decimal.as_ref().map(|mark| mark == ",");
        let marks: Vec<_> = shards
            .iter()
            .map(|(_, found)| {
                given.or_else(|| decimal_mark(&found.columns, found.table.dialect.delimiter))
            })
            .collect();
        let mut formats: Vec<Self> = shards
            .iter()
            .map(|(_, found)| Self { table: found.table.clone(), cells: Vec::new() })
            .collect();
        let named: Vec<HashMap<_, _>> =
            named.into_iter().map(|named| named.into_iter().rev().collect()).collect();
        for field in &mut schema.fields {
            let forced = options
                .types
                .iter()
                .flatten()
                .find(|(name, _)| *name == *field.name)
                .and_then(|(_, name)| Type::named(name));
            let mut each = Vec::new();
            for (((place, found), named), &mark) in shards.iter().zip(&named).zip(&marks) {
                let at = named.get(&*field.name).copied();
                let cells = at.map(|at| found.columns[at].clone()).unwrap_or_default();
                let reading =
                    cells.reading(found.table.dialect.delimiter, mark, given.is_some(), forced);
                let reading = reading.map_err(|why| {
                    Error::Source(format!(
                        "{place}: the column {:?} is ambiguous: {why}",
                        field.name
                    ))
                })?;
                each.push((place, at, reading, cells));
            }
            let kind = forced.unwrap_or_else(|| {
                Type::common(
                    each.iter()
                        .filter(|(.., cells)| cells.has_values())
                        .map(|(_, _, reading, _)| reading.kind),
                )
            });
            let rounded = (each.iter())
                .find_map(|(place, _, _, cells)| Some((place, cells.large_integer()?)))
                .filter(|_| kind == Type::Float && forced.is_none());
            if let Some((place, (line, text))) = rounded {
                return Err(Error::Source(format!(
                    "{place}: the column {:?} has floats, but line {line} has the integer {text}, which \
                     float64 may round; in types=, give it \"text\" to keep the digits, or \"float64\"",
                    field.name
                )));
            }
            let odd = each
                .iter()
                .find_map(|(place, _, _, cells)| Some((place, cells.stray_text()?)))
                .filter(|_| forced.is_none());
            opening.notes.extend(odd.map(|(place, (line, text))| {
                format!("{:?} is mostly numbers, but is read as text since line {line} of {place} has {text:?}; types= can say otherwise", field.name)
            }));
            let is_missing_somewhere = field.nullable;
            *field = kind.field(&field.name, each.iter().any(|(.., cells)| cells.has_nulls()));
            field.nullable |= is_missing_somewhere;
            formats.iter_mut().zip(each).for_each(|(format, (_, at, reading, _))| {
                format.cells.push((at, Reading { kind, ..reading }))
            });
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
            for (field, (at, reading)) in fields.iter().zip(&self.cells) {
                let Some(at) = *at else {
                    values.push(Value::Null);
                    continue;
                };
                let text = as_text(cells[at])?;
                let text = if self.table.pads { text.trim_start_matches(' ') } else { text };
                values.push(
                    reading
                        .value(text)
                        .map_err(|fault| fault.about(&format!("its {:?}", field.name)))?,
                );
            }
            Ok(())
        })
    }
}

impl Dialect {
    fn new(delimiter: u8, options: &CsvOptions) -> Self {
        Self {
            delimiter,
            quote: options.quote.as_ref().map_or(Some(b'"'), |quote| quote.bytes().next()),
        }
    }
}
