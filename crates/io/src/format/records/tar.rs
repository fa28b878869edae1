//! WebDataset: a tar whose neighbouring files share a name up to the first dot, and make a sample.

use std::collections::HashSet;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::hash_bytes;
use feedline_core::{DType, Fault, Field, Kind, Result, Schema, Value};

use super::RecordFormat;
use super::index::{Input, Records, as_text};
use super::json::{json_value, parse_json};
use crate::OpenOptions;
use crate::file::{LARGEST_RECORD, carry, check_size, stream_fault};
use crate::format::image_folder::is_image;
use crate::format::npy::npy_value;
use crate::format::opening::Opening;
use crate::format::packing::{Compression, Expansion, take, unpacked_name};
use crate::format::survey::{Column, Guess, Survey, settle};
use crate::format::volumes::read_npy_header;
use crate::listing::{is_litter, readable_bytes};
use crate::sharded::bytes_value;
use crate::store::Reader;

const BLOCK: u64 = 512;
/// The tar library reads a long name or a PAX header whole, whatever length it claims.
const LONGEST_HEADERS: u64 = 16 << 20;
const KEY_FIELD: &str = "__key__";

#[derive(Clone)]
pub struct Tar {
    last_dot: bool,
    expansion: Expansion,
    /// For each field, the extensions that may fill it.
    extensions: Arc<[Vec<String>]>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Decoding {
    Integer,
    Text,
    Json,
    Npy,
    Image,
    None,
}

impl Decoding {
    /// Also whether the member is gzipped.
    pub fn of(extension: &str) -> (Self, bool) {
        let plain = unpacked_name(extension);
        let decoding = match plain.rsplit('.').next().unwrap_or_default() {
            "cls" | "cls2" | "index" | "inx" | "id" => Self::Integer,
            "txt" | "text" | "transcript" => Self::Text,
            "json" | "jsn" => Self::Json,
            "npy" => Self::Npy,
            last if is_image(Path::new(&format!("a.{last}"))) => Self::Image,
            _ => Self::None,
        };
        (decoding, plain.len() < extension.len())
    }
}

/// A member's key and its extension in lower case, unless it belongs to no sample.
fn split_name(path: &[u8], last_dot: bool) -> Option<(&[u8], String)> {
    use std::os::unix::ffi::OsStrExt;
    let path = path.strip_prefix(b"./").unwrap_or(path);
    let name = path.rsplit(|&byte| byte == b'/').next()?;
    let is_hidden = |part: &[u8]| part != b".." && is_litter(std::ffi::OsStr::from_bytes(part));
    if path.split(|&byte| byte == b'/').any(is_hidden)
        || name.starts_with(b"__") && name.ends_with(b"__")
    {
        return None;
    }
    let dot = if last_dot { memchr::memrchr(b'.', name) } else { memchr::memchr(b'.', name) }?;
    Some((
        &path[..path.len() - name.len() + dot],
        readable_bytes(&name[dot + 1..]).to_ascii_lowercase(),
    ))
}

/// Counts what is read, and skips what is sought past.
struct Tape<'a> {
    stream: Skipping,
    at: u64,
    /// The position beyond which the next member's headers may not reach.
    limit: &'a std::cell::Cell<u64>,
}

enum Skipping {
    BySeeking(Reader),
    ByReading(Box<dyn io::BufRead + Send>),
}

impl Read for Tape<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.at > self.limit.get() {
            return Err(carry(Fault::bad_data(
                "a member's headers are longer than the limit of 16 MiB",
            )));
        }
        let count = match &mut self.stream {
            Skipping::BySeeking(reader) => reader.read(into),
            Skipping::ByReading(stream) => stream.read(into),
        }?;
        self.at += count as u64;
        if count == 0 && !into.is_empty() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(count)
        }
    }
}

impl Seek for Tape<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step @ 0..) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        match &mut self.stream {
            Skipping::BySeeking(reader) => reader.seek(to),
            Skipping::ByReading(stream) => io::copy(&mut stream.take(step as u64), &mut io::sink()),
        }?;
        self.at += step as u64;
        Ok(self.at)
    }
}

/// The samples of a tar, as its members come.
#[derive(Default)]
struct Grouping {
    survey: Survey,
    key: Vec<u8>,
    extensions: Vec<String>,
    keys: HashSet<u64>,
    repeated_keys: u64,
    /// The members that are no part of a sample, and the first of them.
    strays: Option<(u64, String)>,
    end: u64,
}

impl Grouping {
    fn add(
        &mut self,
        entry: &mut tar::Entry<'_, impl Read>,
        start: u64,
        input: &Input<'_>,
        records: &mut Records,
    ) -> Result<(), Fault> {
        let (path, kind) = (entry.path_bytes().into_owned(), entry.header().entry_type());
        let named = split_name(&path, input.options.split_at_last_dot);
        let Some((key, extension)) =
            named.clone().filter(|_| kind.is_file() || kind.is_contiguous())
        else {
            let is_plain = split_name(&[&path[..], b".x"].concat(), true).is_some();
            if named.is_some() && !kind.is_dir() || kind.is_file() && is_plain {
                self.strays.get_or_insert_with(|| (0, readable_bytes(&path))).0 += 1;
            }
            return Ok(());
        };
        if records.starts.is_empty() || key != self.key {
            records.push(start)?;
            // The key, its end, and its hash.
            records.charge(key.len() + 20)?;
            records.keys.push(key);
            self.repeated_keys += u64::from(!self.keys.insert(hash_bytes(key)));
            self.survey.records += 1;
            self.survey.see(KEY_FIELD, &Guess::Text);
            (self.key, self.extensions) = (key.to_vec(), Vec::new());
        }
        self.end = entry.raw_file_position().saturating_add(entry.size()).saturating_add(BLOCK - 1)
            / BLOCK
            * BLOCK;
        let size = self.end - records.starts[records.starts.len() - 1];
        check_size(&format!("the sample of {}", readable_bytes(&path)), size, LARGEST_RECORD)?;
        if self.extensions.contains(&extension) {
            records.blame(&twice(&extension));
            return Ok(());
        }
        let guess = match Decoding::of(&extension) {
            (Decoding::Integer, _) => Guess::scalar(DType::I64),
            (Decoding::Text, _) => Guess::Text,
            (Decoding::Npy, false) => match read_npy_header(entry) {
                Ok(header) => {
                    Guess::Numbers(header.stored, header.shape.iter().copied().map(Some).collect())
                }
                Err(fault) if fault.is_bad_data() => (records.blame(&fault), Guess::Nothing).1,
                Err(fault) => return Err(fault),
            },
            (Decoding::Json | Decoding::Npy, _) => Guess::Nested,
            (Decoding::Image, _) => Guess::Image,
            (Decoding::None, _) => Guess::Bytes,
        };
        self.survey.see(&extension, &guess);
        self.extensions.push(extension);
        records.charge(self.survey.take_growth())
    }
}

fn twice(extension: &str) -> Fault {
    Fault::bad_data(format!("it has two members that end in .{extension}"))
}

impl RecordFormat for Tar {
    const NAME: &'static str = "webdataset";
    const IS_TEXT: bool = false;
    type Findings = Survey;

    fn settings(options: &OpenOptions) -> String {
        options.split_at_last_dot.to_string()
    }

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Survey, Fault> {
        let stream = match input.packing.is_plain() {
            true => Skipping::BySeeking(Reader::whole(input.object, input.progress())),
            false => Skipping::ByReading(input.stream()?),
        };
        let (limit, mut grouping, mut start) = (LONGEST_HEADERS.into(), Grouping::default(), 0);
        let mut archive = tar::Archive::new(Tape { stream, at: 0, limit: &limit });
        for entry in archive.entries_with_seek().map_err(stream_fault)? {
            let mut entry = entry.map_err(|error| match (error.kind(), records.starts.len()) {
                (io::ErrorKind::UnexpectedEof, samples) => {
                    Fault::bad_data(format!("it is cut short: it ends in or after sample {samples}, without a tar's end mark"))
                }
                // The library's message would repeat the garbled header.
                _ => match stream_fault(error) {
                    fault if fault.reason().contains("cksum") || fault.reason().contains("numeric field") => {
                        Fault::bad_data(format!("it is damaged, or is no tar: the header at byte {start} has a wrong checksum"))
                    }
                    fault => fault,
                },
            })?;
            let next =
                entry.raw_file_position().saturating_add(entry.size()).saturating_add(BLOCK - 1)
                    / BLOCK
                    * BLOCK;
            limit.set(next.saturating_add(LONGEST_HEADERS));
            grouping.add(&mut entry, start, input, records)?;
            start = next;
        }
        // What follows the end mark must be padding, or samples would be lost without a word.
        let mut rest: Box<dyn Read> = match archive.into_inner().stream {
            Skipping::BySeeking(reader) => Box::new(reader),
            Skipping::ByReading(stream) => stream,
        };
        while let piece = take(&mut rest, 1 << 20)?
            && !piece.is_empty()
        {
            if piece.iter().any(|&byte| byte != 0) {
                return Err(Fault::bad_data(format!(
                    "it has data after the end mark at byte {start}: it is damaged, or is several tars in one file"
                )));
            }
        }
        records.push(grouping.end)?;
        records.notes.extend(grouping.strays.map(|(count, first)| {
            format!("links and files without an extension were skipped: {count}, the first being {first}")
        }));
        records.notes.extend((grouping.repeated_keys > 0).then(|| {
            format!("{} samples repeat an earlier key; a sample's files must be neighbours, as tar --sort=name makes them", grouping.repeated_keys)
        }));
        Ok(grouping.survey)
    }

    fn settle(
        mut shards: Vec<(String, Survey)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        for (_, survey) in &mut shards {
            survey.columns.retain(|column| column.name != KEY_FIELD || opening.columns().is_some());
            let choices = opening.columns().into_iter().flatten().filter(|name| name.contains(';'));
            choices.for_each(|name| add_choice(survey, name));
        }
        let surveys: Vec<_> =
            shards.iter().map(|(place, survey)| (place.clone(), survey)).collect();
        let mut schema = settle(&surveys, opening.columns(), &mut opening.notes)?;
        let extensions: Arc<[Vec<String>]> = schema
            .fields
            .iter()
            .map(|field| field.name.split(';').map(Into::into).collect())
            .collect();
        schema
            .fields
            .iter_mut()
            .zip(&*extensions)
            .for_each(|(field, choices)| field.name = choices[0].as_str().into());
        let rare_images =
            schema.fields.iter().filter(|field| field.kind == Kind::EncodedImage && field.nullable);
        if let names @ [_, _, ..] = &rare_images.map(|field| &*field.name).collect::<Vec<_>>()[..] {
            opening.notes.push(format!(
                "to take whichever image a sample has, pass columns=[{:?}, ...]",
                names.join(";")
            ));
        }
        let format = Self {
            last_dot: opening.options.split_at_last_dot,
            expansion: opening.expansion(),
            extensions,
        };
        Ok((schema, vec![format; shards.len()]))
    }

    fn parse(&self, record: &Bytes, _: &[Field], values: &mut Vec<Value>) -> Result<(), Fault> {
        let (mut archive, mut members) =
            (tar::Archive::new(io::Cursor::new(&record[..])), Vec::<(String, Bytes)>::new());
        for entry in archive.entries_with_seek().map_err(stream_fault)? {
            let entry = entry.map_err(stream_fault)?;
            let (path, kind, start) = (
                entry.path_bytes(),
                entry.header().entry_type(),
                entry.raw_file_position() as usize,
            );
            let Some((key, extension)) =
                split_name(&path, self.last_dot).filter(|_| kind.is_file() || kind.is_contiguous())
            else {
                continue;
            };
            if members.iter().any(|(known, _)| *known == extension) {
                return Err(twice(&extension));
            }
            if members.is_empty() {
                members.push((KEY_FIELD.into(), readable_bytes(key).into()));
            }
            let data = record.get(start..start.saturating_add(entry.size() as usize));
            members.push((
                extension,
                record.slice_ref(data.ok_or_else(|| Fault::bad_data("it is cut short"))?),
            ));
        }
        for choices in self.extensions.iter() {
            let found = choices
                .iter()
                .find_map(|choice| members.iter().find(|(extension, _)| extension == choice));
            let decoded = found.map(|(extension, data)| {
                self.decode(extension, data)
                    .map_err(|fault| fault.about(&format!("its .{extension}")))
            });
            values.push(decoded.transpose()?.unwrap_or(Value::Null));
        }
        Ok(())
    }
}

/// Adds the column `jpg;png`, which is the first of those that a sample has.
fn add_choice(survey: &mut Survey, name: &str) {
    let parts: Vec<&Column> = survey
        .columns
        .iter()
        .filter(|column| name.split(';').any(|part| part == column.name))
        .collect();
    let Some(first) = parts.first() else { return };
    let guess = if parts.iter().all(|part| part.guess == first.guess) {
        first.guess.clone()
    } else {
        Guess::Mixed
    };
    let present = parts.iter().map(|part| part.present).sum();
    survey.columns.push(Column { name: name.into(), guess, present, has_nulls: false });
}

impl Tar {
    fn decode(&self, extension: &str, data: &Bytes) -> Result<Value, Fault> {
        let (decoding, is_packed) =
            if extension == KEY_FIELD { (Decoding::Text, false) } else { Decoding::of(extension) };
        let mut data = data.clone();
        if is_packed {
            let mut stream =
                Compression::of(&data)?.undo(&data[..], data.len() as u64, self.expansion)?;
            let unpacked = take(&mut stream, LARGEST_RECORD + 1)?;
            drop(stream);
            data = check_size("it", unpacked.len() as u64, LARGEST_RECORD)
                .map(|()| unpacked.into())?;
        }
        match decoding {
            Decoding::Integer => {
                let text = as_text(&data)?.trim_start_matches('\u{feff}').trim();
                let integer = text.parse::<i64>().map_err(|_| {
                    Fault::bad_data(format!(
                        "{:?} is not an integer",
                        text.chars().take(40).collect::<String>()
                    ))
                })?;
                Ok(Value::scalar(integer)?)
            }
            Decoding::Text => Ok(Value::Text(as_text(&data)?.into())),
            Decoding::Json => json_value(parse_json(&data)?),
            Decoding::Npy => npy_value(&data),
            Decoding::Image | Decoding::None => bytes_value(&data, || data.clone()),
        }
    }
}
