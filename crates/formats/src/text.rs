//! Files with a record on each line, and the format of plain text.

use std::io::{BufRead, Read};

use bytes::Bytes;
use feedline_core::{Fault, Field, Result, Schema, Value};
use feedline_format_core::opening::Opening;
use feedline_format_core::records::index::{Input, Records, UTF8_BOM, as_text};
use feedline_format_core::records::{self, RecordFormat};
use feedline_format_core::schema_scan::{Guess, SchemaScan, settle};
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::file::{check_size, stream_fault};

/// The entry of this format in the registry.
pub const SPEC: FormatSpec = FormatSpec {
    names: &["text"],
    category: Category::Text,
    extensions: &["txt", "text"],
    magic: &[],
    can_grow: true,
    opener: Opener::Shards(records::open::<Text>),
};

pub const LONGEST_LINE: u64 = 256 << 20;
/// The bytes that show how a file ends its lines.
pub const HEAD: u64 = 64 << 10;

/// Lines end in a line feed, unless the `head` of the file has only carriage returns.
pub fn line_end(head: &[u8]) -> u8 {
    if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' }
}

/// Gives `visit` each line with its offset and its number, and says where the last ends.
pub fn each_line(
    input: &Input<'_>,
    end: u8,
    mut visit: impl FnMut(&[u8], u64, u64) -> Result<(), Fault>,
) -> Result<u64, Fault> {
    let mut stream = input.stream()?;
    let mut line = Vec::new();
    let mut offset = 0;
    let longest = LONGEST_LINE.min(input.limits.max_record());
    for number in 1.. {
        line.clear();
        let len =
            (&mut stream).take(longest + 1).read_until(end, &mut line).map_err(stream_fault)?
                as u64;
        check_size("a line", len, LONGEST_LINE)
            .and_then(|()| input.limits.check_record(len))
            .map_err(|fault| fault.about(&format!("line {number}")))?;
        let mark = if offset == 0 && line.starts_with(UTF8_BOM) { UTF8_BOM.len() } else { 0 };
        if line.len() == mark {
            break;
        }
        visit(&line[mark..], offset + mark as u64, number)?;
        offset += len;
    }
    Ok(offset)
}

pub fn first_line(record: &[u8], end: u8) -> &[u8] {
    let line = &record[..memchr::memchr(end, record).unwrap_or(record.len())];
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Each line is a sample, even an empty one, so that files which run in parallel stay in step.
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
            as_text(line).err().inspect(|fault| records.blame(fault));
            Ok(())
        })?;
        let survey = SchemaScan::of_table(
            records.starts.len() as u64,
            [("text".into(), Guess::Text, false)].into_iter(),
        );
        records.push(len)?;
        Ok((end, survey))
    }

    fn settle(
        shards: Vec<(String, Self::Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let surveys: Vec<_> =
            shards.iter().map(|(place, (_, survey))| (place.clone(), survey)).collect();
        let schema = settle(&surveys, opening.columns(), &mut opening.notes)?;
        Ok((schema, shards.iter().map(|(_, (end, _))| Self(*end)).collect()))
    }

    fn parse(&self, record: &Bytes, _: &[Field], values: &mut Vec<Value>) -> Result<(), Fault> {
        values.push(Value::Text(as_text(first_line(record, self.0))?.into()));
        Ok(())
    }
}
