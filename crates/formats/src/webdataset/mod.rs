//! WebDataset: a tar in which adjacent files with the same name up to the first dot form a sample.

mod alternatives;
mod layout;

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{DType, Error, Fault, Field, Result, Schema, Value};
use feedline_format_core::compression::{Compression, Expansion, take, unpacked_name};
use feedline_format_core::extensions::{IMAGES, is_among};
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
const MAX_HEADER_BYTES: u64 = 16 << 20;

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
    /// The decoding for `extension`, and whether the member is compressed.
    pub fn of(extension: &str) -> (Self, bool) {
        let plain = unpacked_name(extension);
        let decoding = match plain.rsplit('.').next().unwrap_or_default() {
            "cls" | "cls2" | "index" | "inx" | "id" => Self::Integer,
            "txt" | "text" | "transcript" => Self::Text,
            "json" | "jsn" => Self::Json,
            "npy" => Self::Npy,
            last if is_among(last, &IMAGES) => Self::Image,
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
    let extension = readable_bytes(&name[dot + 1..]).to_ascii_lowercase();
    Some((&path[..path.len() - name.len() + dot], extension))
}

/// A stream that tracks its position, and supports forward seeks even if it is compressed.
struct TarStream<'a> {
    stream: Skipping,
    at: u64,
    /// The offset by which the next member's headers must end.
    limit: &'a Cell<u64>,
    /// Whether the last read or seek succeeded. If so, an error from `tar` is about a header.
    io_ok: &'a Cell<bool>,
}

enum Skipping {
    BySeeking(Reader),
    ByReading(Box<dyn io::BufRead + Send>),
}

impl Read for TarStream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.io_ok.set(false);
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
        self.io_ok.set(true);
        Ok(count)
    }
}

impl Seek for TarStream<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step @ 0..) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.io_ok.set(false);
        match &mut self.stream {
            Skipping::BySeeking(reader) => reader.seek(to),
            Skipping::ByReading(stream) => io::copy(&mut stream.take(step as u64), &mut io::sink()),
        }?;
        self.io_ok.set(true);
        self.at += step as u64;
        Ok(self.at)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    scan: SchemaScan,
    layouts: Vec<Layout>,
    /// The first key whose members are not adjacent.
    scattered: Option<String>,
}

/// Groups a tar's members into samples as they are read.
#[derive(Default)]
struct SampleGrouper {
    found: Findings,
    key: Vec<u8>,
    extensions: Vec<String>,
    /// The position of each layout, by the hash of its extensions and by that of each key.
    layouts: HashMap<u64, usize>,
    keys: HashMap<u64, usize>,
    repeated_keys: u64,
    /// The number of members that belong to no sample, and the first of them.
    strays: Option<(u64, String)>,
    end: u64,
}

/// Whether a member of this type is part of a sample. A link is, but fails when it is read.
fn is_member(kind: tar::EntryType) -> bool {
    kind.is_file() || kind.is_contiguous() || is_link(kind)
}

fn is_link(kind: tar::EntryType) -> bool {
    kind.is_hard_link() || kind.is_symlink()
}
/// The offset after a member's data and padding.
fn end_of(entry: &tar::Entry<'_, impl Read>) -> u64 {
    let end = entry.raw_file_position().saturating_add(entry.size());
    end.saturating_add(BLOCK - 1) / BLOCK * BLOCK
}

fn link_fault(extension: &str) -> Fault {
    Fault::bad_data(format!(
        "its .{extension} is a link, which is not supported; create the tar with tar --dereference \
         --hard-dereference"
    ))
}

/// A sparse member's data is a map of its holes and the bytes between them.
fn reject_sparse(entry: &mut tar::Entry<'_, impl Read>) -> Result<(), Fault> {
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

impl SampleGrouper {
    /// Records the layout of the sample that just ended.
    fn end_sample(&mut self, records: &mut Records) -> Result<(), Fault> {
        if self.extensions.is_empty() {
            return Ok(());
        }
        let mut extensions = std::mem::take(&mut self.extensions);
        extensions.sort_unstable();
        let hash = extensions.iter().map(|name| hash_bytes(name.as_bytes())).fold(0, combine);
        let layouts = &mut self.found.layouts;
        let at = *self.layouts.entry(hash).or_insert(layouts.len());
        if at == layouts.len() {
            let names: usize = extensions.iter().map(|name| size_of::<String>() + name.len()).sum();
            records.charge(size_of::<Layout>() + self.key.len() + names)?;
            layouts.push(Layout { extensions, samples: 0, key: readable_bytes(&self.key) });
        }
        layouts[at].samples += 1;
        if let Some(earlier) = self.keys.insert(hash_bytes(&self.key), at) {
            self.repeated_keys += 1;
            let is_new = |name: &String| layouts[earlier].extensions.binary_search(name).is_err();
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
        reject_sparse(entry)?;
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
            self.found.scan.records += 1;
            self.found.scan.see(KEY_FIELD, &Guess::Text);
            self.key = key.to_vec();
        }
        self.end = end_of(entry);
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
                Ok(header) => Guess::array(header.stored, &header.shape),
                Err(fault) if fault.is_bad_data() => {
                    records.blame(&fault);
                    Guess::Nothing
                }
                Err(fault) => return Err(fault),
            },
            (Decoding::Json | Decoding::Npy, _) => Guess::Nested,
            (Decoding::Image, _) => Guess::Image,
            (Decoding::None, _) => Guess::Bytes,
        };
        self.found.scan.see(&extension, &guess);
        self.extensions.push(extension);
        records.charge(self.found.scan.take_growth())
    }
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
            true => Skipping::BySeeking(Reader::whole(input.object, &input.options.progress)),
            false => Skipping::ByReading(input.stream()?),
        };
        let limit = MAX_HEADER_BYTES.into();
        let mut grouping = SampleGrouper::default();
        let mut start = 0;
        let io_ok = Cell::new(true);
        let reader = TarStream { stream, at: 0, limit: &limit, io_ok: &io_ok };
        let mut archive = tar::Archive::new(reader);
        let other_format = || magic::other_format(&input.head(magic::HEAD).ok()?, &[magic::TAR]);
        for entry in archive.entries_with_seek().map_err(stream_fault)? {
            let mut entry = entry.map_err(|error| match error.kind() {
                _ if start == 0
                    && let Some(fault) = other_format() =>
                {
                    fault
                }
                io::ErrorKind::UnexpectedEof => Fault::bad_data(format!(
                    "it is truncated: it ends in or after sample {}, without tar's end marker",
                    records.starts.len()
                )),
                // The library's message would repeat the garbled header.
                _ if io_ok.get() => Fault::bad_data(format!(
                    "it is damaged, or is not a tar: the header at byte {start} has a wrong \
                 checksum or is malformed"
                )),
                _ => stream_fault(error),
            })?;
            let next = end_of(&entry);
            limit.set(next.saturating_add(MAX_HEADER_BYTES));
            grouping.add(&mut entry, start, input, records)?;
            start = next;
        }
        // Only padding may follow the end marker, or samples would be lost silently.
        let mut rest: Box<dyn Read> = match archive.into_inner().stream {
            Skipping::BySeeking(reader) => Box::new(reader),
            Skipping::ByReading(stream) => stream,
        };
        while let piece = take(&mut rest, 1 << 20)?
            && !piece.is_empty()
        {
            if piece.iter().any(|&byte| byte != 0) {
                return Err(Fault::bad_data(format!(
                    "it has data after the end marker at byte {start}: it is damaged, or is several tars in one file"
                )));
            }
        }
        grouping.end_sample(records)?;
        records.push(grouping.end)?;
        if let Some((count, first)) = grouping.strays {
            records.notes.push(format!(
            "files without an extension and special files were skipped: {count}, the first being {first}"
        ));
        }
        if grouping.repeated_keys > 0 {
            records.notes.push(format!("{} samples repeat an earlier key", grouping.repeated_keys));
        }
        Ok(grouping.found)
    }

    fn settle(
        mut shards: Vec<(String, Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let columns = opening.columns();
        let layouts: Vec<(&str, &Layout)> = (shards.iter())
            .flat_map(|(location, found)| {
                found.layouts.iter().map(move |layout| (&**location, layout))
            })
            .collect();
        check_dots(&layouts, columns)?;
        check_neighbours(&shards)?;
        let choices = choices(alternatives::find(&layouts), columns);
        for (_, Findings { scan, .. }) in &mut shards {
            scan.columns.retain(|column| column.name != KEY_FIELD || columns.is_some());
            for choice in &choices {
                choice.add_to(scan, columns.is_some());
            }
        }
        let scans: Vec<_> =
            shards.iter().map(|(location, found)| (location.clone(), &found.scan)).collect();
        let mut schema = settle(&scans, columns, &mut opening.notes)?;
        let mut choices: HashMap<String, Vec<String>> =
            choices.into_iter().map(|choice| (choice.name, choice.extensions)).collect();
        let mut extensions = Vec::new();
        for field in &mut schema.fields {
            extensions.push(choices.remove(&*field.name).unwrap_or(vec![field.name.to_string()]));
            field.name = field.name.split(';').next().unwrap_or_default().into();
        }
        let last_dot = opening.options.split_at_last_dot;
        let expansion = opening.options.expansion();
        let format = Self { last_dot, expansion, extensions: extensions.into() };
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
            let data = data.ok_or_else(|| Fault::bad_data("it is truncated"))?;
            members.push((extension, (!is_link(kind)).then(|| record.slice_ref(data))));
        }
        for choices in self.extensions.iter() {
            let member = |choice| members.iter().find(|(extension, _)| extension == choice);
            let Some((extension, data)) = choices.iter().find_map(member) else {
                values.push(Value::Null);
                continue;
            };
            let value = self.decode(extension, data.as_ref().ok_or_else(|| link_fault(extension))?);
            values.push(value.map_err(|fault| fault.about(&format!("its .{extension}")))?);
        }
        Ok(())
    }
}

/// A sample whose files are not adjacent would become several samples, each with some fields.
fn check_neighbours(shards: &[(String, Findings)]) -> Result<()> {
    match shards.iter().find_map(|(location, found)| Some((location, found.scattered.as_ref()?))) {
        Some((location, key)) => Err(Error::Source(format!(
            "{location}: the files of the sample {key:?} are not neighbours, as WebDataset requires; \
             create the tar with tar --sort=name"
        ))),
        None => Ok(()),
    }
}

/// The fields with several extensions: those that were `found`, and columns such as `jpg;png`.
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
            let len = data.len() as u64;
            let stream = Compression::of(&data)?.undo(&data[..], len, self.expansion);
            let unpacked = take(&mut stream?, LARGEST_RECORD + 1)?;
            check_size("it", unpacked.len() as u64, LARGEST_RECORD)?;
            data = unpacked.into();
        }
        match decoding {
            Decoding::Integer => {
                let text = utf8(&data)?.trim_start_matches('\u{feff}').trim();
                let Ok(integer) = text.parse::<i64>() else {
                    let start: String = text.chars().take(40).collect();
                    return Err(Fault::bad_data(format!("{start:?} is not an integer")));
                };
                Ok(Value::scalar(integer)?)
            }
            Decoding::Text => Ok(Value::Text(utf8(&data)?.into())),
            Decoding::Json => json_value(parse_json(&data)?),
            Decoding::Npy => npy_value(&data),
            Decoding::Image | Decoding::None => bytes_value(&data, || data.clone()),
        }
    }
}
