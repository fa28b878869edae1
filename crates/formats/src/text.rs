//! Plain text, and line splitting for the other text formats.

use std::io::{BufRead, Read};

use bytes::Bytes;
use feedline_core::{Fault, Field, Result, Schema, Value};
use feedline_format_core::opening::Opening;
use feedline_format_core::records::index::{Input, Records, UTF8_BOM, as_text};
use feedline_format_core::records::{self, RecordFormat};
use feedline_format_core::schema_scan::{Guess, SchemaScan, settle};
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::file::{check_size, stream_fault};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["text"],
    category: Category::Text,
    extensions: &["txt", "text"],
    magic: &[],
    can_grow: true,
    opener: Opener::Shards(records::open::<Text>),
};

pub const MAX_LINE_BYTES: u64 = 256 << 20;
/// How many bytes are inspected to detect the line ending.
pub const HEAD: u64 = 64 << 10;

/// Lines end in a line feed, unless the `head` of the file has only carriage returns.
pub fn line_end(head: &[u8]) -> u8 {
    if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' }
}

/// Calls `visit` with each line, its offset and its number. Returns the end offset.
pub fn each_line(
    input: &Input<'_>,
    end: u8,
    mut visit: impl FnMut(&[u8], u64, u64) -> Result<(), Fault>,
) -> Result<u64, Fault> {
    let mut stream = input.stream()?;
    let mut line = Vec::new();
    let mut offset = 0;
    let max_len = MAX_LINE_BYTES.min(input.limits.max_record);
    for number in 1.. {
        line.clear();
        let mut limited = (&mut stream).take(max_len + 1);
        let len = limited.read_until(end, &mut line).map_err(stream_fault)? as u64;
        check_size("a line", len, MAX_LINE_BYTES)
            .and_then(|()| input.limits.check_record(len))
            .map_err(|fault| fault.about(&format!("line {number}")))?;
        let bom = if offset == 0 && line.starts_with(UTF8_BOM) { UTF8_BOM.len() } else { 0 };
        if line.len() == bom {
            break;
        }
        visit(&line[bom..], offset + bom as u64, number)?;
        offset += len;
    }
    Ok(offset)
}

pub fn first_line(record: &[u8], end: u8) -> &[u8] {
    let line = &record[..memchr::memchr(end, record).unwrap_or(record.len())];
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Each line is a sample, even an empty one, so that parallel corpora stay aligned.
pub struct Text(u8);

impl RecordFormat for Text {
    const NAME: &'static str = "text";
    const IS_TEXT: bool = true;
    type Findings = (u8, SchemaScan);

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Self::Findings, Fault> {
        let end = line_end(&input.head(HEAD)?);
        let len = each_line(input, end, |line, offset, number| {
            records.push_line(offset, number)?;
            records.see_text(line, number);
            if let Err(fault) = as_text(line) {
                records.blame(&fault);
            }
            Ok(())
        })?;
        let columns = std::iter::once(("text".into(), Guess::Text, false));
        let scan = SchemaScan::of_table(records.starts.len() as u64, columns);
        records.push(len)?;
        Ok((end, scan))
    }

    fn settle(
        shards: Vec<(String, Self::Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let scans: Vec<_> =
            shards.iter().map(|(location, (_, scan))| (location.clone(), scan)).collect();
        let schema = settle(&scans, opening.columns(), &mut opening.notes)?;
        Ok((schema, shards.iter().map(|(_, (end, _))| Self(*end)).collect()))
    }

    fn parse(&self, record: &Bytes, _: &[Field], values: &mut Vec<Value>) -> Result<(), Fault> {
        values.push(Value::Text(as_text(first_line(record, self.0))?.into()));
        Ok(())
    }
}
