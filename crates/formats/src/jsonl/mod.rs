//! Datasets of JSON objects: JSON Lines, one array, or objects one after another.

mod document;

use std::collections::BTreeSet;

use bytes::Bytes;
use feedline_core::{DType, Error, Fault, Field, Kind, Result, Schema, Value};
use feedline_format_core::compression::unpacked_name;
use feedline_format_core::json::{
    column_value, guess, has_large_integer, memory_if_above, parse_json,
};
use feedline_format_core::opening::Opening;
use feedline_format_core::records::index::{Input, Records};
use feedline_format_core::records::{self, RecordFormat};
use feedline_format_core::schema_scan::{SchemaScan, settle};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_store::file::check_size;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use self::document::{Scanner, Shape, skip_separators, trim_separators};
use crate::text::{HEAD, MAX_LINE_BYTES, each_line, first_line, line_end};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["jsonl", "json"],
    category: Category::Text,
    extensions: &["jsonl", "ndjson", "json"],
    magic: &[Magic::Heuristic(|head| head.starts_with(b"{\"") || is_array_of_objects(head))],
    can_grow: true,
    opener: Opener::Shards(records::open::<Jsonl>),
};

/// A larger ambiguous object is rejected whatever the other files contain.
const MAX_AMBIGUOUS_BYTES: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
enum Layout {
    /// JSON Lines, with the byte that ends a line.
    Lines(u8),
    Array,
    /// Objects one after another, on any number of lines each.
    Sequence,
    /// One object, in a file that is not named as JSON Lines.
    Single {
        shape: Shape,
        is_one_line: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    layout: Layout,
    scan: SchemaScan,
    /// The keys that have an integer which float64 would round.
    large_integers: BTreeSet<String>,
}

pub struct Jsonl {
    /// `None` where an object may have several lines.
    line_end: Option<u8>,
}

fn object(text: &[u8]) -> Result<Map<String, Json>, Fault> {
    match parse_json(text)? {
        Json::Object(fields) => Ok(fields),
        _ => Err(Fault::bad_data("it is not a JSON object, such as {\"text\": ...}")),
    }
}

fn find_layout(input: &Input<'_>) -> Result<Layout, Fault> {
    let name = unpacked_name(&input.object.name);
    let is_named_lines = name.ends_with(".jsonl") || name.ends_with(".ndjson");
    let head = input.head(HEAD)?;
    let end = line_end(&head);
    let text = skip_separators(&head);
    let first = first_line(text, end);
    let has_more = !skip_separators(&text[first.len()..]).is_empty();
    // The head identifies nearly all JSON Lines, which saves reading the file's start again.
    if (is_named_lines || has_more) && object(first).is_ok() {
        return Ok(Layout::Lines(end));
    }
    let mut scanner = Scanner::new(input)?;
    let inspect = |scanner: &mut Scanner| match scanner.peek()? {
        None => Ok(Layout::Lines(end)),
        Some(b'[') => Ok(Layout::Array),
        Some(b'{') => {
            let line = scanner.line;
            let shape = scanner.shape()?;
            let is_one_line = scanner.line == line && end == b'\n';
            let offset = scanner.offset;
            let has_comma = head.get(offset as usize) == Some(&b',');
            Ok(match scanner.peek()? {
                None if is_named_lines && is_one_line => Layout::Lines(end),
                None => match shape {
                    Shape::Ambiguous(problem) if offset > MAX_AMBIGUOUS_BYTES => {
                        return Err(Fault::bad_data(problem));
                    }
                    shape => Layout::Single { shape, is_one_line },
                },
                // Only the line break, and no comma, may lie between the objects of JSON Lines.
                Some(_) if is_one_line && scanner.line > line && !has_comma => Layout::Lines(end),
                Some(_) => Layout::Sequence,
            })
        }
        Some(_) => {
            let start: String = first.escape_ascii().take(20).map(char::from).collect();
            Err(scanner.invalid(&format!("it starts with `{start}`, not with [ or {{")))
        }
    };
    match inspect(&mut scanner) {
        // A bad first line fails only that sample.
        Err(fault) if is_named_lines && first != b"{" && fault.is_bad_data() => {
            Ok(Layout::Lines(end))
        }
        layout => layout,
    }
}

impl Findings {
    /// Adds one record. The outer error fails the file, and the inner one only the record.
    fn see(
        &mut self,
        text: &[u8],
        input: &Input<'_>,
        records: &mut Records,
    ) -> Result<Result<(), Fault>, Fault> {
        let limit = input.limits.max_record;
        input.limits.check_record(memory_if_above(text, limit).unwrap_or(0))?;
        let fields = match object(text) {
            Ok(fields) => fields,
            Err(fault) => return Ok(Err(fault)),
        };
        self.scan.records += 1;
        for (name, value) in &fields {
            self.scan.see(name, &guess(value));
            if has_large_integer(value) && !self.large_integers.contains(name) {
                records.charge(size_of::<String>() + name.len())?;
                self.large_integers.insert(name.clone());
            }
        }
        records.charge(self.scan.take_growth()).map(Ok)
    }

    fn scan_lines(
        &mut self,
        end: u8,
        input: &Input<'_>,
        records: &mut Records,
    ) -> Result<(), Fault> {
        let mut cut_at = None;
        let mut first_fault = None;
        let len = each_line(input, end, |line, offset, number| {
            // DOS ended a text with the byte 0x1a.
            let text = line.trim_ascii();
            if text.is_empty() || text == b"\x1a" {
                return Ok(());
            }
            records.push_line(offset, number)?;
            records.see_text(line, number);
            if let Err(fault) = self.see(line, input, records)? {
                let is_open = text.starts_with(b"{") && !text.ends_with(b"}");
                cut_at = (is_open && !line.ends_with(&[end])).then_some(number);
                records.blame(&fault);
                first_fault.get_or_insert_with(|| fault.about(&format!("line {number}")));
            }
            Ok(())
        })?;
        records.push(len)?;
        match (cut_at, first_fault) {
            (Some(line), _) => {
                Err(Fault::bad_data(format!("it is truncated, in the middle of line {line}")))
            }
            (None, Some(fault)) if self.scan.records == 0 => {
                Err(fault.about("none of its lines is a JSON object"))
            }
            _ => Ok(()),
        }
    }

    /// Indexes the values up to the end of the array, or else of the file.
    fn scan_values(
        &mut self,
        scanner: &mut Scanner,
        is_array: bool,
        input: &Input<'_>,
        records: &mut Records,
    ) -> Result<(), Fault> {
        if is_array {
            scanner.peek()?;
            scanner.advance(1);
        }
        let mut text = Vec::new();
        let mut end = scanner.offset;
        while let Some(first) = if is_array { scanner.next_item(b']')? } else { scanner.peek()? } {
            if records.starts.is_empty() && first != b'{' {
                let items = if first == b'[' { "arrays" } else { "scalars" };
                return Err(Fault::bad_data(format!(
                    "it has a JSON array of {items}, but each sample must be an object; convert \
                     it, as with jq -c '.[] | {{value: .}}'"
                )));
            }
            let line = scanner.line;
            records.push(scanner.offset)?;
            text.clear();
            scanner.value(|piece| {
                text.extend_from_slice(piece);
                check_size("a JSON object", text.len() as u64, MAX_LINE_BYTES)?;
                input.limits.check_record(text.len() as u64)
            })?;
            end = scanner.offset;
            if let Err(fault) = self.see(&text, input, records)? {
                check_syntax(&text, line)?;
                records.blame(&fault);
            }
        }
        records.push(end)
    }
}

/// Whether `head` is the start of a JSON array of objects.
pub fn is_array_of_objects(head: &[u8]) -> bool {
    let items = head.trim_ascii_start().strip_prefix(b"[");
    items.is_some_and(|items| items.trim_ascii_start().starts_with(b"{"))
}

/// After a syntax error the record boundaries are uncertain, so it fails the whole file.
fn check_syntax(text: &[u8], first_line: u64) -> Result<(), Fault> {
    let Err(error) = serde_json::from_slice::<IgnoredAny>(text) else { return Ok(()) };
    let line = first_line + error.line().saturating_sub(1) as u64;
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    let reason = message.strip_suffix(&position).unwrap_or(&message);
    Err(Fault::bad_data(format!("line {line}: it is not valid JSON: {reason}")))
}

/// Whether a file that is one object is a sample depends on the dataset's other files.
fn check_single_objects(shards: &[(String, Findings)]) -> Result<()> {
    let has_many = |found: &Findings| match &found.layout {
        Layout::Single { shape, .. } => matches!(shape, Shape::Wrapper { .. }),
        _ => found.scan.records > 0,
    };
    let table = shards.iter().find(|(_, found)| has_many(found));
    let lines = (shards.iter())
        .find(|(_, found)| has_many(found) && matches!(found.layout, Layout::Lines(_)));
    for (location, found) in shards {
        let Layout::Single { shape, is_one_line } = &found.layout else { continue };
        let problem = match (shape, lines.filter(|_| *is_one_line), table) {
            (Shape::Wrapper { key, .. }, Some((other, lines)), _)
                if lines.scan.columns.iter().any(|column| column.name == *key) =>
            {
                format!(
                    "its {key:?} could be its samples, or a field of one sample as in {other}; \
                     if it is JSON Lines, name it .jsonl"
                )
            }
            (Shape::Sample, ..) if shards.len() == 1 && !is_one_line => {
                "it is one JSON object, perhaps metadata, but a dataset is an array of objects or \
                 JSON Lines; convert it with jq -c . to a .jsonl file if it is one sample"
                    .into()
            }
            (Shape::Wrapper { .. }, ..) | (_, Some(_), _) | (Shape::Sample, _, None) => continue,
            (_, _, Some((other, _))) => format!(
                "it is one JSON object, perhaps metadata, but {other} has the samples; name the \
                 data files with a glob or a list"
            ),
            (Shape::Ambiguous(problem), ..) => problem.clone(),
        };
        return Err(Error::Source(format!("{location}: {problem}")));
    }
    Ok(())
}

impl RecordFormat for Jsonl {
    const NAME: &'static str = "jsonl";
    const IS_TEXT: bool = true;
    type Findings = Findings;

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Findings, Fault> {
        let layout = find_layout(input)?;
        let scan = SchemaScan::widening();
        let mut found = Findings { layout: layout.clone(), scan, large_integers: BTreeSet::new() };
        if let Layout::Lines(end) = layout {
            return found.scan_lines(end, input, records).map(|()| found);
        }
        let mut scanner = Scanner::new(input)?;
        match layout {
            Layout::Array => {
                found.scan_values(&mut scanner, true, input, records)?;
                if scanner.peek()?.is_some() {
                    return Err(Fault::bad_data(format!(
                        "more follows its JSON array, on line {}, but a dataset is one array of \
                         objects or JSON Lines; convert several arrays with jq -c '.[]', or with \
                         jq -c '{{value: .}}' if each is a sample",
                        scanner.line
                    )));
                }
            }
            Layout::Single { shape: Shape::Wrapper { key, offset }, .. } => {
                scanner.skip_to(offset)?;
                found.scan_values(&mut scanner, true, input, records)?;
                records.notes.push(format!("its samples are the objects under the key {key:?}"));
            }
            _ => found.scan_values(&mut scanner, false, input, records)?,
        }
        Ok(found)
    }

    fn settle(
        shards: Vec<(String, Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        check_single_objects(&shards)?;
        let scans: Vec<_> =
            shards.iter().map(|(location, found)| (location.clone(), &found.scan)).collect();
        let mut schema = settle(&scans, opening.columns(), &mut opening.notes)?;
        let large = shards.iter().flat_map(|(_, found)| &found.large_integers);
        let large: BTreeSet<&str> = large.map(|name| &**name).collect();
        for field in &mut schema.fields {
            if field.dtype == Some(DType::F64) && large.contains(&*field.name) {
                opening.notes.push(format!(
                    "{:?} has floats, and integers that float64 would round, which are given as \
                     they are",
                    field.name
                ));
                field.kind = Kind::Object;
                field.dtype = None;
                field.shape = None;
            }
        }
        let formats = shards.iter().map(|(_, found)| match found.layout {
            Layout::Lines(end) => Self { line_end: Some(end) },
            _ => Self { line_end: None },
        });
        Ok((schema, formats.collect()))
    }

    fn parse(
        &self,
        record: &Bytes,
        fields: &[Field],
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let mut found = object(match self.line_end {
            Some(end) => first_line(record, end),
            None => trim_separators(record),
        })?;
        for field in fields {
            let json = found.get_mut(&*field.name).map(Json::take).unwrap_or_default();
            values.push(column_value(json, field)?);
        }
        Ok(())
    }
}
