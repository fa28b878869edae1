//! Finding the objects in JSON that is not one object to a line, without loading it whole.

use std::io::BufRead;

use feedline_core::Fault;
use feedline_format_core::compression::Decoded;
use feedline_format_core::records::index::Input;
use feedline_store::file::stream_fault;
use serde::{Deserialize, Serialize};

/// What may lie between two values: white space, a comma, DOS's end of file, and a BOM.
const SEPARATORS: &[u8] = b" \t\r\n,\x1a\xef\xbb\xbf";
/// An array of objects under one of these keys is the dataset. Under another key, it is as likely
/// to be part of one sample, as `messages` is.
const DATA_KEYS: [&str; 5] = ["data", "rows", "records", "examples", "instances"];
/// An object with more values, all of one type, is a mapping and not one sample.
const MAX_UNIFORM_FIELDS: u64 = 64;
const MAX_KEY_BYTES: usize = 100;

/// A cursor that finds where values end. Validation is left to the parser.
pub struct Scanner {
    stream: Decoded,
    pub offset: u64,
    pub line: u64,
}

/// The shape of a top-level object that is the only one in its file.
#[derive(Clone, Serialize, Deserialize)]
pub enum Shape {
    Sample,
    /// The samples are in the array under `key`, which starts at `offset`.
    Wrapper {
        key: String,
        offset: u64,
    },
    /// It may contain many samples. The message says how, and how to convert it.
    Ambiguous(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Member {
    Scalar,
    Object,
    Array,
    ArrayOfObjects,
}

/// `record` without the separators that follow its value.
pub fn trim_separators(record: &[u8]) -> &[u8] {
    let last = record.iter().rposition(|byte| !SEPARATORS.contains(byte));
    &record[..last.map_or(0, |last| last + 1)]
}

/// `text` from its first value on.
pub fn skip_separators(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| SEPARATORS.contains(byte)).count()..]
}

impl Scanner {
    pub fn new(input: &Input<'_>) -> Result<Self, Fault> {
        // With the BOM kept, offsets are those of the file.
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        Ok(Self { stream: Decoded::new(input.stream()?, decoder), offset: 0, line: 1 })
    }

    pub fn invalid(&self, problem: &str) -> Fault {
        Fault::bad_data(format!("line {}: it is not valid JSON: {problem}", self.line))
    }

    fn truncated(&self) -> Fault {
        Fault::bad_data(format!(
            "it is truncated, or lacks a closing bracket: it ends within JSON on line {}",
            self.line
        ))
    }

    /// Consumes `count` bytes that were peeked at.
    pub fn advance(&mut self, count: usize) {
        self.stream.consume(count);
        self.offset += count as u64;
    }

    /// Consumes as many bytes of each buffer as `count` returns, and peeks at the next byte.
    fn consume(&mut self, count: impl Fn(&[u8], u64) -> usize) -> Result<Option<u8>, Fault> {
        loop {
            let buffered = self.stream.fill_buf().map_err(stream_fault)?;
            let (consumed, rest) = buffered.split_at(count(buffered, self.offset));
            let next = rest.first().copied();
            let len = consumed.len();
            self.line += memchr::memchr_iter(b'\n', consumed).count() as u64;
            self.advance(len);
            if next.is_some() || len == 0 {
                return Ok(next);
            }
        }
    }

    pub fn skip_to(&mut self, target: u64) -> Result<(), Fault> {
        self.consume(|buffered, offset| (target - offset).min(buffered.len() as u64) as usize)?;
        Ok(())
    }

    /// The next byte that is not a separator.
    pub fn peek(&mut self) -> Result<Option<u8>, Fault> {
        self.consume(|buffered, _| buffered.len() - skip_separators(buffered).len())
    }

    /// The first byte of the next item, or `None` after consuming the bracket `closing`.
    pub fn next_item(&mut self, closing: u8) -> Result<Option<u8>, Fault> {
        let first = self.peek()?.ok_or_else(|| self.truncated())?;
        if first == closing {
            self.advance(1);
            return Ok(None);
        }
        Ok(Some(first))
    }

    /// Consumes one value, and calls `keep` with each piece of it.
    pub fn value(&mut self, mut keep: impl FnMut(&[u8]) -> Result<(), Fault>) -> Result<(), Fault> {
        let start = self.offset;
        let mut depth = 0u64;
        let mut in_string = false;
        let mut is_escaped = false;
        let mut end = None;
        while end.is_none() {
            let buffered = self.stream.fill_buf().map_err(stream_fault)?;
            if buffered.is_empty() {
                return Err(self.truncated());
            }
            for (at, &byte) in buffered.iter().enumerate() {
                let mut closes = false;
                match (in_string, byte) {
                    (true, _) if is_escaped => is_escaped = false,
                    (true, b'\\') => is_escaped = true,
                    (true, b'\n') => return Err(self.invalid("a string is not closed")),
                    (_, b'"') => {
                        closes = in_string;
                        in_string = !in_string;
                    }
                    (true, _) => {}
                    (false, b'{' | b'[') => depth += 1,
                    (false, b'}' | b']') if depth > 0 => {
                        closes = true;
                        depth -= 1;
                    }
                    (false, b'}' | b']' | b',' | b' ' | b'\r' | b'\n') if depth == 0 => {
                        end = Some(at);
                        break;
                    }
                    (false, b'\n') => self.line += 1,
                    (false, _) => {}
                }
                if closes && depth == 0 {
                    end = Some(at + 1);
                    break;
                }
            }
            let len = end.unwrap_or(buffered.len());
            keep(&buffered[..len])?;
            self.advance(len);
        }
        if self.offset == start {
            return Err(self.invalid("a bracket closes that was not opened"));
        }
        Ok(())
    }

    fn skip_value(&mut self) -> Result<(), Fault> {
        self.value(|_| Ok(()))
    }

    /// Consumes a key and its colon, and returns the start of the key.
    fn key(&mut self) -> Result<String, Fault> {
        let mut key = Vec::new();
        self.value(|piece| {
            key.extend(piece.iter().take(MAX_KEY_BYTES - key.len()));
            Ok(())
        })?;
        match self.peek()? {
            Some(b':') if key.starts_with(b"\"") => self.advance(1),
            Some(_) => return Err(self.invalid("expected a key in double quotes, and a colon")),
            None => return Err(self.truncated()),
        }
        let text = key.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        Ok(text.trim_matches('"').into())
    }

    fn member(&mut self) -> Result<Member, Fault> {
        let first = self.peek()?;
        if first != Some(b'[') {
            self.skip_value()?;
            return Ok(if first == Some(b'{') { Member::Object } else { Member::Scalar });
        }
        self.advance(1);
        let has_objects = self.peek()? == Some(b'{');
        while self.next_item(b']')?.is_some() {
            self.skip_value()?;
        }
        Ok(if has_objects { Member::ArrayOfObjects } else { Member::Array })
    }

    /// Consumes the object that was peeked at.
    pub fn shape(&mut self) -> Result<Shape, Fault> {
        let mut counts = [0u64; 4];
        let mut table = None;
        let mut has_data_array = false;
        self.advance(1);
        while self.next_item(b'}')?.is_some() {
            let key = self.key()?;
            self.peek()?;
            let offset = self.offset;
            let member = self.member()?;
            counts[member as usize] += 1;
            has_data_array |= member == Member::Array && DATA_KEYS.contains(&&*key);
            if member == Member::ArrayOfObjects {
                table.get_or_insert((key, offset));
            }
        }
        let [scalars, objects, arrays, tables] = counts;
        let all = scalars + objects + arrays + tables;
        let (shape, tool) = match table {
            Some((key, offset)) if tables == 1 && DATA_KEYS.contains(&&*key) => {
                return Ok(Shape::Wrapper { key, offset });
            }
            Some((key, _)) => (
                format!("with an array of objects under the key {key:?}"),
                format!("jq -c '.{key:?}[]'"),
            ),
            None if all == 0 => return Ok(Shape::Sample),
            None if arrays == all || has_data_array => {
                ("of arrays, such as a dict of columns".into(), "pandas.read_json".into())
            }
            None if objects == all => (
                "of objects, such as a dict of records by id or a dict of columns".into(),
                "jq -c '.[]' or pandas.read_json".into(),
            ),
            None if scalars == all && all > MAX_UNIFORM_FIELDS => {
                (format!("that maps {all} keys to values"), "jq -c 'to_entries[]'".into())
            }
            None => return Ok(Shape::Sample),
        };
        Ok(Shape::Ambiguous(format!(
            "it is one JSON object {shape}, but a dataset is an array of objects or JSON Lines; \
             convert it with {tool}, or with jq -c . to a .jsonl file if it is one sample"
        )))
    }
}
