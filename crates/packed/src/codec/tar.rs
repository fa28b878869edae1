//! A sample as members of a tar, named so that WebDataset groups and decodes them.

use std::io;

use bytes::Bytes;
use feedline_core::{DType, Error, Fault, Result, Value};
use feedline_format_core::npy::{npy_header, npy_value};
use feedline_formats::webdataset::Decoding;
use feedline_store::file::stream_fault;
use feedline_store::listing::is_litter;
use feedline_store::sharded::bytes_value;
use feedline_store::write_error;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{json, text, type_mismatch};
use crate::{Column, Type};

pub const BLOCK: usize = 512;
/// The member of a sample whose values are all missing.
const EMPTY_SAMPLE: &str = "null";
const IN_FOLDERS: &AsciiSet = &CONTROLS.add(b'%').add(b'\\');
const IN_NAMES: &AsciiSet = &IN_FOLDERS.add(b'.');
const IN_EXTENSIONS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
const IMAGES: [(&[u8], &str); 6] = [
    (b"\xff\xd8\xff", "jpg"),
    (b"\x89PNG\r\n", "png"),
    (b"GIF8", "gif"),
    (b"II*\0", "tif"),
    (b"MM\0*", "tif"),
    (b"WEBPVP8", "webp"),
];

/// The members of one field.
pub struct Member {
    /// What follows the key and a dot.
    extension: String,
    decoding: Decoding,
}

impl Member {
    pub fn new(column: &Column) -> Self {
        let (decoding, ending) = match &column.kind {
            Type::Numbers { dtype: DType::I64, shape } if shape.is_empty() => {
                (Decoding::Integer, "cls")
            }
            Type::Numbers { .. } => (Decoding::Npy, "npy"),
            Type::Text => (Decoding::Text, "txt"),
            Type::Bytes | Type::Image => (Decoding::None, "bin"),
            _ => (Decoding::Json, "json"),
        };
        let name = utf8_percent_encode(&column.name, IN_EXTENSIONS).to_string().to_lowercase();
        let name_implies_decoding = match Decoding::of(&name) {
            (_, true) => false,
            (Decoding::Image, _) => decoding == Decoding::None,
            (implied, _) => implied == decoding && name != EMPTY_SAMPLE && !name.is_empty(),
        };
        let extension = if name_implies_decoding { name } else { format!("{name}.{ending}") };
        Self { extension, decoding }
    }

    /// Whether a value that is an image gets that format's ending too.
    fn takes_ending(&self) -> bool {
        self.decoding == Decoding::None && Decoding::of(&self.extension).0 != Decoding::Image
    }

    fn is_named(&self, extension: &[u8]) -> bool {
        match extension.strip_prefix(self.extension.as_bytes()) {
            Some([b'.', ending @ ..]) => {
                IMAGES.iter().any(|(_, known)| known.as_bytes() == ending) && self.takes_ending()
            }
            rest => rest == Some(&[]),
        }
    }

    fn read(&self, data: Bytes) -> Result<Value, Fault> {
        match self.decoding {
            Decoding::Integer | Decoding::Json => json::read(&data),
            Decoding::Text => text(&data),
            Decoding::Npy => npy_value(&data),
            Decoding::Image | Decoding::None => bytes_value(&data, || data.clone()),
        }
    }
}

/// Refuses fields whose members could not be told apart.
pub fn check(columns: &[Column]) -> Result<()> {
    let members: Vec<Member> = columns.iter().map(Member::new).collect();
    for (at, member) in members.iter().enumerate() {
        let collides =
            |other: &usize| *other != at && members[*other].is_named(member.extension.as_bytes());
        if let Some(other_field) = (0..members.len()).find(collides) {
            return Err(Error::Argument(format!(
                "the fields {:?} and {:?} would both be .{} in a tar; rename one",
                columns[at].name, columns[other_field].name, member.extension
            )));
        }
    }
    Ok(())
}

/// `key` as a path. Readers end a key at the first dot of its file name, and skip hidden files.
fn path_of(key: &str) -> String {
    let mut path = String::new();
    let mut parts = key.split('/').peekable();
    while let Some(part) = parts.next() {
        let escaped = if parts.peek().is_some() { IN_FOLDERS } else { IN_NAMES };
        let is_hidden = is_litter(part.as_ref()) || part.starts_with("__");
        // A lone percent sign stands for an empty component, which a path cannot have.
        path.extend(part.is_empty().then_some('%'));
        for (at, letter) in part.char_indices() {
            match letter {
                _ if at == 0 && is_hidden => path += &format!("%{:02X}", letter as u8),
                '\u{80}'.. => path.push(letter),
                _ => path.extend(utf8_percent_encode(&part[at..=at], escaped)),
            }
        }
        path.extend(parts.peek().map(|_| '/'));
    }
    path
}

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

fn write_member(kind: tar::EntryType, path: &str, data: [&[u8]; 2], sink: Sink<'_>) -> Result<()> {
    let mut header = tar::Header::new_ustar();
    let fits = path.len() <= header.as_old().name.len();
    if !fits {
        write_member(tar::EntryType::XHeader, "pax", [&long_name(path), &[]], sink)?;
    }
    let short = &path[..path.floor_char_boundary(100)];
    let len = data[0].len() + data[1].len();
    header.as_old_mut().name[..short.len()].copy_from_slice(short.as_bytes());
    header.set_entry_type(kind);
    header.set_size(len as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_cksum();
    let padding = &[0; BLOCK][..len.next_multiple_of(BLOCK) - len];
    [header.as_bytes(), data[0], data[1], padding].into_iter().try_for_each(sink)
}

/// A PAX record, which begins with its own length.
fn long_name(path: &str) -> Vec<u8> {
    let rest = format!(" path={path}\n");
    let len = (rest.len()..).find(|len| *len == rest.len() + len.to_string().len());
    format!("{}{rest}", len.expect("some length fits")).into_bytes()
}

pub fn write<'a>(
    key: &str,
    fields: impl Iterator<Item = (&'a Member, &'a Value)>,
    sink: Sink<'_>,
) -> Result<()> {
    let stem = path_of(key);
    let mut is_empty = true;
    for (member, value) in fields {
        let mut path = format!("{stem}.{}", member.extension);
        let (head, body): (Vec<u8>, &[u8]) = match (member.decoding, value) {
            (_, Value::Null) => continue,
            (Decoding::Integer | Decoding::Json, _) => (json::write(value).into_bytes(), &[]),
            (_, Value::Array(array)) => (npy_header(array.dtype(), array.shape()), array.bytes()),
            (_, Value::Text(text)) => (Vec::new(), text.as_bytes()),
            (_, Value::Bytes(bytes)) => {
                let start = bytes.strip_prefix(b"RIFF").and_then(|rest| rest.get(4..));
                let image =
                    IMAGES.iter().find(|(magic, _)| start.unwrap_or(bytes).starts_with(magic));
                if let Some((_, ending)) = image.filter(|_| member.takes_ending()) {
                    path.extend([".", ending]);
                }
                (Vec::new(), bytes)
            }
            _ => return Err(write_error(io::ErrorKind::InvalidData.into())),
        };
        write_member(tar::EntryType::Regular, &path, [&head, body], sink)?;
        is_empty = false;
    }
    if is_empty {
        write_member(tar::EntryType::Regular, &format!("{stem}.{EMPTY_SAMPLE}"), [&[], &[]], sink)?;
    }
    Ok(())
}

/// The value of each of `members` in the `record` of one sample.
pub fn read(record: &Bytes, members: &[Member]) -> Result<Vec<Value>, Fault> {
    let mut values: Vec<Value> = members.iter().map(|_| Value::Null).collect();
    let mut archive = tar::Archive::new(io::Cursor::new(&record[..]));
    for entry in archive.entries_with_seek().map_err(stream_fault)? {
        let entry = entry.map_err(stream_fault)?;
        let path = entry.path_bytes();
        let start = entry.raw_file_position() as usize;
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let extension = &name[memchr::memchr(b'.', name).ok_or_else(type_mismatch)? + 1..];
        if let Some(at) = members.iter().position(|member| member.is_named(extension)) {
            let data =
                record.get(start..start + entry.size() as usize).ok_or_else(type_mismatch)?;
            values[at] = members[at].read(record.slice_ref(data))?;
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_becomes_a_path_that_readers_keep_whole() {
        let paths = ["a.b/c.d", ".a/__b", "é/50%", "http://x/"].map(path_of);
        assert_eq!(paths, ["a.b/c%2Ed", "%2Ea/%5F_b", "é/50%25", "http:/%/x/%"]);
    }
}
