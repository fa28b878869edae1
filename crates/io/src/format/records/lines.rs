//! Formats with a record on each line: plain text, and JSON Lines.

use std::io::{BufRead, Read};

use bytes::Bytes;
use feedline_core::{Fault, Field, Result, Schema, Value};
use serde_json::{Map, Value as Json};

use super::RecordFormat;
use super::index::{Input, Records, UTF8_MARK, as_text};
use super::json::{column_value, guess, memory_if_above, parse_json};
use crate::file::{check_size, stream_fault};
use crate::format::opening::Opening;
use crate::format::survey::{Guess, Survey, settle};

pub const LONGEST_LINE: u64 = 256 << 20;

/// Lines end in a line feed, unless the start of the file has only carriage returns.
fn line_end(input: &Input<'_>) -> Result<u8, Fault> {
    let head = input.head(64 << 10)?;
    Ok(if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' })
}

/// Gives `visit` each line with its offset and its number, and says where the last ends.
fn each_line(
    input: &Input<'_>,
    end: u8,
    mut visit: impl FnMut(&[u8], u64, u64) -> Result<(), Fault>,
) -> Result<u64, Fault> {
    let (mut stream, mut line, mut offset) = (input.stream()?, Vec::new(), 0);
    let longest = LONGEST_LINE.min(input.limits.max_record());
    for number in 1.. {
        line.clear();
        let len =
            (&mut stream).take(longest + 1).read_until(end, &mut line).map_err(stream_fault)?
                as u64;
        check_size("a line", len, LONGEST_LINE)
            .and_then(|()| input.limits.check_record(len))
            .map_err(|fault| fault.about(&format!("line {number}")))?;
        let mark = if offset == 0 && line.starts_with(UTF8_MARK) { UTF8_MARK.len() } else { 0 };
        if line.len() == mark {
            break;
        }
        visit(&line[mark..], offset + mark as u64, number)?;
        offset += len;
    }
    Ok(offset)
}

fn first_line(record: &[u8], end: u8) -> &[u8] {
    let line = &record[..memchr::memchr(end, record).unwrap_or(record.len())];
    line.strip_suffix(b"\r").unwrap_or(line)
}

fn settle_lines<F>(
    shards: Vec<(String, (u8, Survey))>,
    opening: &mut Opening<'_>,
    make: fn(u8) -> F,
) -> Result<(Schema, Vec<F>)> {
    let surveys: Vec<_> =
        shards.iter().map(|(place, (_, survey))| (place.clone(), survey)).collect();
    let schema = settle(&surveys, opening.columns(), &mut opening.notes)?;
    Ok((schema, shards.iter().map(|(_, (end, _))| make(*end)).collect()))
}

/// Each line is a sample, even an empty one, so that files which run in parallel stay in step.
pub struct Text(u8);

impl RecordFormat for Text {
    const NAME: &'static str = "text";
    const IS_TEXT: bool = true;
    type Findings = (u8, Survey);

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Self::Findings, Fault> {
        let end = line_end(input)?;
        let len = each_line(input, end, |line, offset, number| {
            records.push_line(offset, number)?;
            records.see_text(line);
            as_text(line).err().inspect(|fault| records.blame(fault));
            Ok(())
        })?;
        let survey = Survey::of_table(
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
        settle_lines(shards, opening, Self)
    }

    fn parse(&self, record: &Bytes, _: &[Field], values: &mut Vec<Value>) -> Result<(), Fault> {
        values.push(Value::Text(as_text(first_line(record, self.0))?.into()));
        Ok(())
    }
}

pub struct Jsonl(u8);

fn object(line: &[u8]) -> Result<Map<String, Json>, Fault> {
    match parse_json(line)? {
        Json::Object(fields) => Ok(fields),
        _ => Err(Fault::bad_data("it is not a JSON object, such as {\"text\": ...}")),
    }
}

impl RecordFormat for Jsonl {
    const NAME: &'static str = "jsonl";
    const IS_TEXT: bool = true;
    type Findings = (u8, Survey);

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Self::Findings, Fault> {
        let (end, mut survey, mut cut_at) = (line_end(input)?, Survey::widening(), None);
        let len = each_line(input, end, |line, offset, number| {
            // DOS ended a text with the byte 0x1a.
            let text = line.trim_ascii();
            if text.is_empty() || text == b"\x1a" {
                return Ok(());
            }
            if records.starts.is_empty() && (text.starts_with(b"[") || text == b"{") {
                return Err(Fault::bad_data(
                    "it is one JSON document or has arrays, but JSON Lines has an object on each line; \
                     convert it, as with jq -c '.[]'",
                ));
            }
            records.push_line(offset, number)?;
            records.see_text(line);
            let limit = input.limits.max_record();
            input.limits.check_record(memory_if_above(line, limit).unwrap_or(0))?;
            match object(line) {
                Ok(fields) => {
                    survey.records += 1;
                    fields.iter().for_each(|(name, value)| survey.see(name, &guess(value)));
                    records.charge(survey.take_growth())?;
                }
                Err(fault) => {
                    cut_at = (!line.ends_with(&[end]) && !text.ends_with(b"}")).then_some(number);
                    records.blame(&fault);
                }
            }
            Ok(())
        })?;
        records.push(len)?;
        match cut_at {
            Some(line) => {
                Err(Fault::bad_data(format!("it is cut short, in the middle of line {line}")))
            }
            None if survey.records == 0 && records.starts.len() > 1 => {
                Err(Fault::bad_data("none of its lines is a JSON object"))
            }
            None => Ok((end, survey)),
        }
    }

    fn settle(
        shards: Vec<(String, Self::Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        settle_lines(shards, opening, Self)
    }

    fn parse(
        &self,
        record: &Bytes,
        fields: &[Field],
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let mut found = object(first_line(record, self.0))?;
        for field in fields {
            values.push(column_value(
                found.get_mut(&*field.name).map(Json::take).unwrap_or_default(),
                field,
            )?);
        }
        Ok(())
    }
}
