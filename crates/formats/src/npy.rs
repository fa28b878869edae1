//! The rows of .npy files, and of the arrays in .npz files.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::{
    Access, Array, ArrayView, Block, DType, Fault, Field, Progress, Result, Schema, Shape, Table,
    Value, byte_len, parallel,
};
use feedline_format_core::array_header::Header;
use feedline_format_core::compression::{Compression, Expansion, take, take_exact};
use feedline_format_core::npy::{MAGIC, is_transposed, read_npy_header, tidy};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::schema_scan::{Guess, SchemaScan, schemas_differ, settle};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_store::file::{LARGEST_RECORD, check_size};
use feedline_store::sharded::{Cursor, Loaded, Shard, cut_into_blocks};
use feedline_store::{Object, Reader};
use feedline_sys::mmap::install_handler;
use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;
use zip::ZipArchive;

use crate::mapped::MappedFile;
use crate::npz::{self, zip_fault};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["npy", "npz"],
    category: Category::Arrays,
    extensions: &["npy", "npz"],
    magic: &[Magic::Bytes(0, MAGIC)],
    can_grow: true,
    opener: Opener::Shards(open),
};

/// The field name for a file with one array.
const DEFAULT_FIELD: &str = "data";
/// From this size on, the system call to read a row costs little compared with its bytes.
const LARGE_ROW: u64 = 16 << 10;

type Unpacked = CrcReader<Box<dyn Read + Send>>;

/// Where one array is stored, including its header.
struct Location {
    bytes: Range<u64>,
    compression: Compression,
    /// For a deflated member of an archive, its checksum.
    deflated: Option<u32>,
}

struct Member {
    name: String,
    location: Location,
    header: Header,
}

struct ArrayFile {
    object: Arc<Object>,
    /// In the schema's order.
    members: Vec<Member>,
    mapped: Option<Arc<dyn Table>>,
    expansion: Expansion,
}

impl Location {
    fn is_plain(&self) -> bool {
        self.compression == Compression::None && self.deflated.is_none()
    }

    fn stream(&self, object: &Arc<Object>, limit: Expansion) -> Result<Unpacked, Fault> {
        let reader = Reader::new(object, self.bytes.clone(), &Progress::default());
        Ok(CrcReader::new(match self.deflated {
            Some(_) => Box::new(DeflateDecoder::new(reader)),
            None => self.compression.undo(reader, object.size, limit)?,
        }))
    }
}

fn locations(object: &Arc<Object>) -> Result<Vec<(String, Location)>, Fault> {
    let head = object.read(0..object.size.min(8))?;
    if !head.starts_with(b"PK") {
        let compression = Compression::of(&head)?;
        let location = Location { bytes: 0..object.size, compression, deflated: None };
        return Ok(vec![(DEFAULT_FIELD.into(), location)]);
    }
    let mut archive =
        ZipArchive::new(Reader::whole(object, &Progress::default())).map_err(zip_fault)?;
    let mut locations = Vec::new();
    for number in 0..archive.len() {
        let member = archive.by_index_raw(number).map_err(zip_fault)?;
        let deflated = npz::deflate_checksum(&member)?;
        let start = member.data_start().unwrap_or(0);
        let bytes = start..start.saturating_add(member.compressed_size()).min(object.size);
        if let Some(name) = member.name().strip_suffix(".npy") {
            locations
                .push((name.into(), Location { bytes, compression: Compression::None, deflated }));
        }
    }
    Ok(locations)
}

/// The `wanted` arrays of a file. If one is missing, all its arrays, so that an error can list them.
fn members(
    object: &Arc<Object>,
    wanted: Option<&[String]>,
    limit: Expansion,
) -> Result<Vec<Member>, Fault> {
    let mut locations = locations(object)?;
    let wanted = wanted
        .filter(|names| names.iter().all(|name| locations.iter().any(|(has, _)| has == name)));
    locations.retain(|(name, _)| wanted.is_none_or(|names| names.contains(name)));
    let choose = if locations.len() > 1 { "; choose arrays with columns=[...]" } else { "" };
    let member = |(name, location): (String, Location)| {
        let header = read_npy_header(&mut location.stream(object, limit)?);
        let header = header.map_err(|fault| match fault.is_bad_data() && !choose.is_empty() {
            true => Fault::bad_data(format!("{name:?}: {}{choose}", fault.reason())),
            false => fault,
        })?;
        let stored = location.bytes.end.saturating_sub(location.bytes.start);
        if location.is_plain() && header.end() > stored {
            return Err(header.too_short(&format!("it has {stored}")));
        }
        limit.check(stored, header.end())?;
        let piece = if is_transposed(&header) { header.data_bytes() } else { row_bytes(&header) };
        check_size("a row, or an array in Fortran order,", piece as u64, LARGEST_RECORD)?;
        Ok(Member { name, location, header })
    };
    let members: Vec<Member> = locations.into_iter().map(member).collect::<Result<_, _>>()?;
    let rows = members.first().and_then(|first| first.header.shape.first());
    if rows.is_none() || members.iter().any(|member| member.header.shape.first() != rows) {
        let shape = |member: &Member| format!("{} {:?}", member.name, &member.header.shape[..]);
        let shapes = members.iter().map(shape).collect::<Vec<_>>().join(", ");
        return Err(Fault::bad_data(format!(
            "its arrays must have equally many rows, but are [{shapes}]{choose}"
        )));
    }
    Ok(members)
}

fn row_bytes(header: &Header) -> usize {
    byte_len(header.stored, header.shape.get(1..).unwrap_or_default())
}

fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let wanted = opening.columns();
    let expansion = opening.options.expansion();
    let files = opening
        .sound(objects, parallel::map(objects, |object| members(object, wanted, expansion)))?;
    let scan = |members: &[Member]| {
        let column = |Member { name, header, .. }: &Member| {
            (name.clone(), Guess::array(header.stored, &header.shape[1..]), false)
        };
        SchemaScan::of_table(members[0].header.shape[0] as u64, members.iter().map(column))
    };
    let scans: Vec<SchemaScan> = files.iter().map(|(_, members)| scan(members)).collect();
    let locations: Vec<_> = files.iter().map(|(object, _)| object.place()).zip(&scans).collect();
    let schema = settle(&locations, wanted, &mut opening.notes)?;
    check_compatible(&files, &schema)?;
    let shards = files.into_iter().map(|(object, mut members)| {
        members.sort_by_key(|member| schema.position(&member.name));
        let mut file = ArrayFile { object, members, mapped: None, expansion };
        file.mapped = file.map().map(|mapped| Arc::new(mapped) as _);
        Box::new(file) as Box<dyn Shard>
    });
    let shards = shards.collect();
    Ok((schema, shards))
}

/// Rows are copied as they are stored, so every file must have each array, with one type and rank.
fn check_compatible(files: &[(Arc<Object>, Vec<Member>)], schema: &Schema) -> Result<()> {
    let layout = |members: &[Member], name: &str| {
        let member = members.iter().find(|member| member.name == name);
        member.map(|member| (member.header.stored, member.header.shape.len()))
    };
    let in_words = |layout: Option<(DType, usize)>| {
        layout.map_or("missing".into(), |(dtype, rank)| format!("{dtype} with {rank} axes"))
    };
    let mut files = files.iter().filter(|(_, members)| members[0].header.shape[0] > 0);
    let Some((first, ours)) = files.next() else { return Ok(()) };
    for (object, theirs) in files {
        for Field { name, .. } in &schema.fields {
            if layout(ours, name) != layout(theirs, name) {
                let [ours, theirs] = [ours, theirs].map(|it| in_words(layout(it, name)));
                let [here, there] = [first.place(), object.place()];
                let difference = format!("{name:?} is {ours} in {here}, but {theirs} in {there}");
                return Err(schemas_differ(difference));
            }
        }
    }
    Ok(())
}

impl ArrayFile {
    fn row_bytes(&self) -> u64 {
        self.members.iter().map(|member| row_bytes(&member.header) as u64).sum()
    }

    fn is_plain(&self) -> bool {
        self.members.iter().all(|member| member.location.is_plain())
    }

    fn is_transposed(&self) -> bool {
        self.members.iter().any(|member| is_transposed(&member.header))
    }

    /// Small rows are faster to read from a memory map, if they need no conversion.
    fn map(&self) -> Option<Mapped> {
        let column = |Member { location, header, .. }: &Member| {
            let start = (location.bytes.start + header.offset) as usize;
            (!header.swapped && start.is_multiple_of(header.stored.size()))
                .then(|| (header.stored, header.shape.clone(), start))
        };
        let columns = self.members.iter().map(column).collect::<Option<_>>()?;
        if !self.is_plain() || self.is_transposed() || self.row_bytes() >= LARGE_ROW {
            return None;
        }
        Some(Mapped { file: MappedFile::new(&self.object)?, columns })
    }

    fn stored(
        &self,
        member: &Member,
        rows: &Range<u64>,
        stream: &mut Option<(u64, Unpacked)>,
    ) -> Result<Bytes, Fault> {
        let Member { location, header, .. } = member;
        let [start, end] =
            [rows.start, rows.end].map(|row| header.offset + row * row_bytes(header) as u64);
        if location.is_plain() {
            return self.object.read(location.bytes.start + start..location.bytes.start + end);
        }
        let (at, mut unpacked) = match stream.take() {
            Some(resumed) => resumed,
            None => (0, location.stream(&self.object, self.expansion)?),
        };
        let bytes = take_exact(&mut unpacked, start - at, end - start)?;
        if end == header.end() {
            take(&mut unpacked, 1 << 20)?;
            let rest = take(&mut unpacked, 1)?.len();
            if rest > 0
                || location.deflated.is_some_and(|checksum| checksum != unpacked.crc().sum())
            {
                return Err(Fault::bad_data("it is damaged: its checksum or its length is wrong"));
            }
        }
        *stream = Some((end, unpacked));
        Ok(bytes.into())
    }
}

impl Shard for ArrayFile {
    fn object(&self) -> Option<&Object> {
        Some(&self.object)
    }

    fn rows(&self) -> u64 {
        self.members[0].header.shape[0] as u64
    }

    fn access(&self) -> Access {
        match self.is_plain() && !self.is_transposed() {
            true if self.object.is_remote() => Access::Ranges,
            true if self.mapped.is_some() || self.row_bytes() >= LARGE_ROW => Access::Direct,
            _ => Access::Blocks,
        }
    }

    fn is_tabular(&self) -> bool {
        self.mapped.is_some() || self.access() != Access::Direct
    }

    fn resident(&self) -> Option<Arc<dyn Table>> {
        let mapped = self.mapped.clone()?;
        install_handler();
        Some(mapped)
    }

    fn blocks(&self) -> Vec<Block> {
        match (self.rows(), self.row_bytes()) {
            (rows @ 1.., each) if self.is_transposed() => {
                vec![Block { rows, bytes: rows * each, continues: false }]
            }
            (rows, each) => cut_into_blocks(rows, !self.is_plain(), |row| row * each),
        }
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        Some((rows.end - rows.start) * self.row_bytes())
    }

    fn load(&self, rows: Range<u64>, cursor: &mut Cursor) -> Result<Loaded, Fault> {
        let resumed =
            cursor.take().and_then(|cursor| cursor.downcast::<Vec<Option<(u64, Unpacked)>>>().ok());
        let mut streams =
            resumed.unwrap_or_else(|| Box::new(self.members.iter().map(|_| None).collect()));
        let array = |(member, stream): (&Member, _)| {
            let mut shape = member.header.shape.clone();
            shape[0] = (rows.end - rows.start) as usize;
            let stored = self.stored(member, &rows, stream)?;
            let is_native = !member.header.swapped
                && !is_transposed(&member.header)
                && stored.as_ptr().addr().is_multiple_of(member.header.stored.size());
            if is_native {
                Ok(Array::from_shared(member.header.stored, &shape, Arc::new(stored))?)
            } else {
                tidy(&member.header, &shape, &stored)
            }
        };
        let arrays =
            self.members.iter().zip(streams.iter_mut()).map(array).collect::<Result<_, Fault>>()?;
        *cursor = Some(streams);
        Ok(Loaded::Table(Arc::new(InMemory(arrays))))
    }
}

struct InMemory(Vec<Array>);

impl Table for InMemory {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        Some(self.0[field].view())
    }

    /// A row must not keep its whole block alive.
    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        let all = &self.0[field];
        let row = if all.shape()[0] == 1 { all.row(0) } else { all.view().row(row).to_array() };
        Ok(Value::Array(row?))
    }
}

struct Mapped {
    file: MappedFile,
    /// Each array's type, shape and offset.
    columns: Vec<(DType, Shape, usize)>,
}

impl Mapped {
    fn view(&self, field: usize) -> ArrayView<'_> {
        let (dtype, shape, start) = &self.columns[field];
        let bytes = &self.file.bytes()[*start..][..byte_len(*dtype, shape)];
        ArrayView { dtype: *dtype, shape, bytes }
    }
}

impl Table for Mapped {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        Some(self.view(field))
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        Ok(Value::Array(self.view(field).row(row).to_array()?))
    }

    fn verify(&self) -> Result<(), Fault> {
        self.file.verify()
    }
}
