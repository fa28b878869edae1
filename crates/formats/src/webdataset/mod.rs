//! WebDataset: a tar whose neighbouring files share a name up to the first dot, and make a sample.

mod alternatives;
mod layout;

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{DType, Error, Fault, Field, Result, Schema, Value};
use feedline_format_core::compression::{Compression, Expansion, take, unpacked_name};
use feedline_format_core::json::{json_value, parse_json};
use feedline_format_core::magic;
use feedline_format_core::npy::{npy_value, read_npy_header};
use feedline_format_core::opening::Opening;
use feedline_format_core::options::ReadOptions;
use feedline_format_core::records::index::{Input, Records};
use feedline_format_core::records::{self, RecordFormat};
use feedline_format_core::schema_scan::{Guess, KEY_FIELD, SchemaScan, settle};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_store::Reader;
use feedline_store::file::{LARGEST_RECORD, carry, check_size, stream_fault};
use feedline_store::listing::{is_litter, readable_bytes};
use feedline_store::sharded::bytes_value;
use serde::{Deserialize, Serialize};

use self::alternatives::Alternatives;
use self::layout::{Layout, check_dots, split_infix};
use crate::image_folder::is_image;

/// The entry of this format in the registry.
pub const SPEC: FormatSpec = FormatSpec {
    names: &["webdataset", "tar"],
    category: Category::Shards,
    extensions: &["tar", "tgz", "tzst"],
    magic: &[Magic::Bytes(257, b"ustar")],
    can_grow: true,
    opener: Opener::Shards(records::open::<Tar>),
};

const BLOCK: u64 = 512;
/// The tar library reads a long name or a PAX header whole, whatever length it claims.
const LONGEST_HEADERS: u64 = 16 << 20;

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
    limit: &'a Cell<u64>,
    /// Whether the latest read or seek succeeded. If so, an error of `tar` is about a header.
    is_sound: &'a Cell<bool>,
}

enum Skipping {
    BySeeking(Reader),
    ByReading(Box<dyn io::BufRead + Send>),
}

impl Read for Tape<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.is_sound.set(false);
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
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.is_sound.set(true);
        Ok(count)
    }
}

impl Seek for Tape<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step @ 0..) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.is_sound.set(false);
        match &mut self.stream {
            Skipping::BySeeking(reader) => reader.seek(to),
            Skipping::ByReading(stream) => io::copy(&mut stream.take(step as u64), &mut io::sink()),
        }?;
        self.is_sound.set(true);
        self.at += step as u64;
        Ok(self.at)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    survey: SchemaScan,
    layouts: Vec<Layout>,
    /// The first key whose members are not neighbours.
    scattered: Option<String>,
}

/// The samples of a tar, as its members come.
#[derive(Default)]
struct Grouping {
    found: Findings,
    key: Vec<u8>,
    extensions: Vec<String>,
    /// The position of each layout, by the hash of its extensions and by that of each key.
    layouts: HashMap<u64, usize>,
    keys: HashMap<u64, usize>,
    repeated_keys: u64,
    /// The members that are no part of a sample, and the first of them.
    strays: Option<(u64, String)>,
    end: u64,
}

/// Whether a member of this type is a sample's file. A link is one that cannot be read.
fn is_member(kind: tar::EntryType) -> bool {
    kind.is_file() || kind.is_contiguous() || is_link(kind)
}

fn is_link(kind: tar::EntryType) -> bool {
    kind.is_hard_link() || kind.is_symlink()
}

fn link_fault(extension: &str) -> Fault {
    Fault::bad_data(format!(
        "its .{extension} is a link, which is not supported; create the tar with tar --dereference \
         --hard-dereference"
    ))
}

/// A sparse member's data is a map of its holes and the bytes between them.
fn refuse_sparse(entry: &mut tar::Entry<'_, impl Read>) -> Result<(), Fault> {
    let kind = entry.header().entry_type();
    let is_sparse = kind.is_gnu_sparse()
        || kind.is_file()
            && (entry.pax_extensions().map_err(stream_fault)?.into_iter().flatten().flatten())
                .any(|record| record.key_bytes().starts_with(b"GNU.sparse."));
    if !is_sparse {
        return Ok(());
    }
    Err(Fault::bad_data(format!(
        "its member {} is sparse, which is not supported; create the tar without --sparse, or \
         with bsdtar --no-read-sparse",
        readable_bytes(&entry.path_bytes())
    )))
}

impl Grouping {
    /// Records the layout of the sample whose last member has come.
    fn end_sample(&mut self, records: &mut Records) -> Result<(), Fault> {
        if self.extensions.is_empty() {
            return Ok(());
        }
        let mut extensions = std::mem::take(&mut self.extensions);
        extensions.sort_unstable();
        let hash = extensions.iter().map(|own| hash_bytes(own.as_bytes())).fold(0, combine);
        let layouts = &mut self.found.layouts;
        let at = *self.layouts.entry(hash).or_insert(layouts.len());
        if at == layouts.len() {
            let names: usize = extensions.iter().map(|own| size_of::<String>() + own.len()).sum();
            records.charge(size_of::<Layout>() + self.key.len() + names)?;
            layouts.push(Layout { extensions, samples: 0, key: readable_bytes(&self.key) });
        }
        layouts[at].samples += 1;
        if let Some(earlier) = self.keys.insert(hash_bytes(&self.key), at) {
            self.repeated_keys += 1;
            let is_new = |own: &String| layouts[earlier].extensions.binary_search(own).is_err();
            if layouts[at].extensions.iter().all(is_new) {
                self.found.scattered.get_or_insert_with(|| readable_bytes(&self.key));
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        entry: &mut tar::Entry<'_, impl Read>,
        start: u64,
        input: &Input<'_>,
        records: &mut Records,
    ) -> Result<(), Fault> {
        refuse_sparse(entry)?;
        let path = entry.path_bytes().into_owned();
        let kind = entry.header().entry_type();
        let named = split_name(&path, input.options.split_at_last_dot);
        let Some((key, extension)) = named.clone().filter(|_| is_member(kind)) else {
            let is_plain = split_name(&[&path[..], b".x"].concat(), true).is_some();
            if named.is_some() && !kind.is_dir() || kind.is_file() && is_plain {
                self.strays.get_or_insert_with(|| (0, readable_bytes(&path))).0 += 1;
            }
            return Ok(());
        };
        if records.starts.is_empty() || key != self.key {
            self.end_sample(records)?;
            records.push(start)?;
            // The key, its end, its hash and its layout.
            records.charge(key.len() + 28)?;
            records.keys.push(key);
            self.found.survey.records += 1;
            self.found.survey.see(KEY_FIELD, &Guess::Text);
            self.key = key.to_vec();
        }
        self.end = entry.raw_file_position().saturating_add(entry.size()).saturating_add(BLOCK - 1)
            / BLOCK
            * BLOCK;
        let size = self.end - records.starts[records.starts.len() - 1];
        check_size(&format!("the sample of {}", readable_bytes(&path)), size, LARGEST_RECORD)
            .map_err(|fault| match split_infix(&extension).0 {
                "" => fault,
                _ => fault.about("if its base names have dots, pass split_at_last_dot=True"),
            })?;
        if self.extensions.contains(&extension) {
            records.blame(&twice(&extension));
            return Ok(());
        }
        if is_link(kind) {
            records.blame(&link_fault(&extension));
        }
        let guess = match Decoding::of(&extension) {
            (Decoding::Npy, false) if is_link(kind) => Guess::Nothing,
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
        self.found.survey.see(&extension, &guess);
        self.extensions.push(extension);
        records.charge(self.found.survey.take_growth())
    }
}

/// The error for a file that is of another known format.
fn other_format(input: &Input<'_>) -> Option<Fault> {
    let head = input.head(magic::HEAD).ok()?;
    magic::other_format(&head, &[magic::TAR])
}

fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    std::str::from_utf8(bytes).map_err(|error| {
        Fault::bad_data(format!(
            "it is not UTF-8 at byte {}; convert it, or give it the extension .bin to get its bytes",
            error.valid_up_to()
        ))
    })
}

fn twice(extension: &str) -> Fault {
    Fault::bad_data(format!("it has two members that end in .{extension}"))
}

impl RecordFormat for Tar {
    const NAME: &'static str = "webdataset";
    const IS_TEXT: bool = false;
    type Findings = Findings;

    fn settings(options: &ReadOptions) -> String {
        format!("with layouts {}", options.split_at_last_dot)
    }

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Findings, Fault> {
        let stream = match input.packing.is_plain() {
            true => Skipping::BySeeking(Reader::whole(input.object, input.progress())),
            false => Skipping::ByReading(input.stream()?),
        };
        let limit = LONGEST_HEADERS.into();
        let mut grouping = Grouping::default();
        let mut start = 0;
        let is_sound = Cell::new(true);
        let mut archive =
            tar::Archive::new(Tape { stream, at: 0, limit: &limit, is_sound: &is_sound });
        for entry in archive.entries_with_seek().map_err(stream_fault)? {
            let mut entry = entry.map_err(|error| match (error.kind(), records.starts.len()) {
                _ if start == 0 && let Some(fault) = other_format(input) => fault,
                (io::ErrorKind::UnexpectedEof, samples) => {
                    Fault::bad_data(format!("it is cut short: it ends in or after sample {samples}, without a tar's end mark"))
                }
                // The library's message would repeat the garbled header.
                _ if is_sound.get() => Fault::bad_data(format!(
                    "it is damaged, or is no tar: the header at byte {start} has a wrong checksum \
                     or is malformed"
                )),
                _ => stream_fault(error),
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
        grouping.end_sample(records)?;
        records.push(grouping.end)?;
        records.notes.extend(grouping.strays.map(|(count, first)| {
            format!("files without an extension and special files were skipped: {count}, the first being {first}")
        }));
        records.notes.extend(
            (grouping.repeated_keys > 0)
                .then(|| format!("{} samples repeat an earlier key", grouping.repeated_keys)),
        );
        Ok(grouping.found)
    }

    fn settle(
        mut shards: Vec<(String, Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let columns = opening.columns();
        let layouts: Vec<(&str, &Layout)> = (shards.iter())
            .flat_map(|(place, found)| found.layouts.iter().map(move |layout| (&**place, layout)))
            .collect();
        check_dots(&layouts, columns)?;
        check_neighbours(&shards)?;
        let choices = choices(alternatives::find(&layouts), columns);
        for (_, Findings { survey, .. }) in &mut shards {
            survey.columns.retain(|column| column.name != KEY_FIELD || columns.is_some());
            choices.iter().for_each(|choice| choice.add_to(survey, columns.is_some()));
        }
        let surveys: Vec<_> =
            shards.iter().map(|(place, found)| (place.clone(), &found.survey)).collect();
        let mut schema = settle(&surveys, columns, &mut opening.notes)?;
        let mut choices: HashMap<String, Vec<String>> =
            choices.into_iter().map(|choice| (choice.name, choice.extensions)).collect();
        let mut extensions = Vec::new();
        for field in &mut schema.fields {
            extensions.push(choices.remove(&*field.name).unwrap_or(vec![field.name.to_string()]));
            field.name = field.name.split(';').next().unwrap_or_default().into();
        }
        let format = Self {
            last_dot: opening.options.split_at_last_dot,
            expansion: opening.expansion(),
            extensions: extensions.into(),
        };
        Ok((schema, vec![format; shards.len()]))
    }

    fn parse(&self, record: &Bytes, _: &[Field], values: &mut Vec<Value>) -> Result<(), Fault> {
        let mut archive = tar::Archive::new(io::Cursor::new(&record[..]));
        let mut members = Vec::<(String, Option<Bytes>)>::new();
        for entry in archive.entries_with_seek().map_err(stream_fault)? {
            let entry = entry.map_err(stream_fault)?;
            let path = entry.path_bytes();
            let kind = entry.header().entry_type();
            let start = entry.raw_file_position() as usize;
            let Some((key, extension)) =
                split_name(&path, self.last_dot).filter(|_| is_member(kind))
            else {
                continue;
            };
            if members.iter().any(|(known, _)| *known == extension) {
                return Err(twice(&extension));
            }
            if members.is_empty() {
                members.push((KEY_FIELD.into(), Some(readable_bytes(key).into())));
            }
            let data = record.get(start..start.saturating_add(entry.size() as usize));
            let data = data.ok_or_else(|| Fault::bad_data("it is cut short"))?;
            members.push((extension, (!is_link(kind)).then(|| record.slice_ref(data))));
        }
        for choices in self.extensions.iter() {
            let found = choices
                .iter()
                .find_map(|choice| members.iter().find(|(extension, _)| extension == choice));
            let decoded = found.map(|(extension, data)| {
                self.decode(extension, data.as_ref().ok_or_else(|| link_fault(extension))?)
                    .map_err(|fault| fault.about(&format!("its .{extension}")))
            });
            values.push(decoded.transpose()?.unwrap_or(Value::Null));
        }
        Ok(())
    }
}

/// A sample whose files lie apart would become several samples, each with a part of its fields.
fn check_neighbours(shards: &[(String, Findings)]) -> Result<()> {
    match shards.iter().find_map(|(place, found)| Some((place, found.scattered.as_ref()?))) {
        Some((place, key)) => Err(Error::Source(format!(
            "{place}: the files of the sample {key:?} are not neighbours, as WebDataset requires; \
             create the tar with tar --sort=name"
        ))),
        None => Ok(()),
    }
}

/// The fields that are no single extension: of those that were `found`, and any such as `jpg;png`.
fn choices(mut found: Vec<Alternatives>, columns: Option<&[String]>) -> Vec<Alternatives> {
    let Some(columns) = columns else {
        found.retain(|choice| choice.extensions.len() > 1);
        return found;
    };
    found.retain(|choice| columns.contains(&choice.name) && choice.name != choice.extensions[0]);
    found.extend(columns.iter().filter(|name| name.contains(';')).map(|name| Alternatives {
        name: name.clone(),
        extensions: name.split(';').map(Into::into).collect(),
    }));
    found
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
                let text = utf8(&data)?.trim_start_matches('\u{feff}').trim();
                let integer = text.parse::<i64>().map_err(|_| {
                    Fault::bad_data(format!(
                        "{:?} is not an integer",
                        text.chars().take(40).collect::<String>()
                    ))
                })?;
                Ok(Value::scalar(integer)?)
            }
            Decoding::Text => Ok(Value::Text(utf8(&data)?.into())),
            Decoding::Json => json_value(parse_json(&data)?),
            Decoding::Npy => npy_value(&data),
            Decoding::Image | Decoding::None => bytes_value(&data, || data.clone()),
        }
    }
}
