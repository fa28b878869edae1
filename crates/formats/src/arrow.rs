//! Arrow's IPC format. A file is a stream between magic bytes and a footer, so one pass over the
//! message headers indexes both. Each record batch is a block.

use std::collections::HashMap;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow_array::ArrayRef;
use arrow_ipc::reader::{read_dictionary, read_record_batch};
use arrow_ipc::{Message, MessageHeader, root_as_message};
use arrow_schema::{DataType, SchemaRef, UnionMode};
use bytes::Bytes;
use feedline_core::{Access, Block, Buffer, Fault, Progress, Result, Schema};
use feedline_format_core::compression::{Compression, Expansion, take, take_exact};
use feedline_format_core::magic;
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_store::file::{LARGEST_RECORD, check_size, guarded, stream_fault};
use feedline_store::sharded::{Cursor, Loaded, Shard};
use feedline_store::{Object, Reader, index_cache};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::record_batches::types::is_file;
use crate::record_batches::{FileMetadata, Nulls, damaged, loaded, merge_schemas};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["arrow"],
    category: Category::Shards,
    extensions: &["arrow", "arrows", "feather", "ipc"],
    magic: &[Magic::Bytes(0, FILE_MAGIC), Magic::Bytes(0, MESSAGE_MAGIC)],
    can_grow: true,
    opener: Opener::Shards(open),
};

const FILE_MAGIC: &[u8] = b"ARROW1";
const MESSAGE_MAGIC: &[u8] = &[0xff; 4];
const MAX_HEADER_BYTES: u64 = 256 << 20;
const TYPICAL_HEADER_BYTES: u64 = 1 << 10;
const MAX_BATCH_ROWS: u64 = 1 << 32;

#[derive(Serialize, Deserialize)]
struct Part {
    header: ByteBuf,
    body: Range<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Index {
    schema: ByteBuf,
    /// Each with its end row, and the number of dictionary messages before it.
    batches: Vec<(u64, usize, Part)>,
    dictionaries: Vec<Part>,
    /// The compression ratio of the first batch.
    ratio: f64,
}
impl Index {
    fn rows(&self) -> u64 {
        self.batches.last().map_or(0, |last| last.0)
    }
}

struct IpcFile {
    object: Arc<Object>,
    index: Index,
    file_schema: SchemaRef,
    /// The columns that are read, in the file's order.
    projection: Vec<usize>,
    /// The dictionaries after all their messages.
    dictionaries: OnceLock<HashMap<i64, ArrayRef>>,
    schema: Arc<Schema>,
    expansion: Expansion,
}

fn message(header: &[u8]) -> Result<Message<'_>, Fault> {
    root_as_message(header).map_err(|_| damaged("a message's header cannot be read"))
}

fn batch_header(header: &[u8]) -> Result<arrow_ipc::RecordBatch<'_>, Fault> {
    message(header)?.header_as_record_batch().ok_or_else(|| damaged("a record batch has no header"))
}

fn scan(object: &Arc<Object>, progress: &Progress) -> Result<Index, Fault> {
    let mut reader = Reader::whole(object, progress);
    let mut index = Index::default();
    let head = take(&mut reader, magic::HEAD)?;
    let is_file = head.starts_with(FILE_MAGIC);
    if !is_file && !head.starts_with(MESSAGE_MAGIC) {
        Compression::of(&head)?;
        magic::other_format(&head, &[]).map_or(Ok(()), Err)?;
    }
    let mut end = object.size;
    if is_file {
        let tail = object.read(object.size.saturating_sub(10)..object.size)?;
        let footer = tail
            .strip_suffix(FILE_MAGIC)
            .and_then(|len| Some(u32::from_le_bytes(len.try_into().ok()?)));
        end = footer
            .and_then(|len| object.size.checked_sub(u64::from(len) + 10))
            .ok_or_else(|| Fault::bad_data("it is truncated: it does not end in ARROW1"))?;
    }
    let mut at = if is_file { 8 } else { 0 };
    while !(is_file && at >= end) {
        reader.seek(SeekFrom::Start(at)).map_err(stream_fault)?;
        let mut word = || {
            take_exact(&mut reader, 0, 4)
                .map(|word| u32::from_le_bytes(word.try_into().expect("it has four bytes")))
        };
        let len = match word()? {
            u32::MAX => word()?,
            // Some writers add more padding after the magic bytes.
            0 if is_file && index.schema.is_empty() => {
                at += 4;
                continue;
            }
            len => len,
        };
        if len == 0 {
            break;
        }
        check_size("a message's header", len.into(), MAX_HEADER_BYTES)
            .map_err(|fault| fault.about("it is damaged, or is not an Arrow file"))?;
        let header = ByteBuf::from(take_exact(&mut reader, 0, len.into())?);
        let start = reader.stream_position().map_err(stream_fault)?;
        let parsed = message(&header)?;
        at = start
            .checked_add(parsed.bodyLength() as u64)
            .filter(|&next| next <= end)
            .ok_or_else(|| Fault::bad_data("it is truncated, within a record batch"))?;
        let kind = parsed.header_type();
        let part = Part { header, body: start..at };
        match kind {
            MessageHeader::Schema => index.schema = part.header,
            MessageHeader::DictionaryBatch => index.dictionaries.push(part),
            MessageHeader::Tensor | MessageHeader::SparseTensor => {
                return Err(Fault::bad_data(
                    "it is an Arrow tensor, which is not supported; save it with numpy.save",
                ));
            }
            _ => match batch_header(&part.header)?.length() as u64 {
                0 => {}
                rows @ ..=MAX_BATCH_ROWS => {
                    index.batches.push((index.rows() + rows, index.dictionaries.len(), part));
                }
                rows => {
                    return Err(Fault::bad_data(format!(
                        "a record batch claims {rows} rows, above the limit of 2^32"
                    )));
                }
            },
        }
    }
    index.ratio = index.batches.first().map_or(Ok(1.0), |batch| ratio(object, &batch.2))?;
    if is_file {
        // A file's dictionaries apply to all its batches, wherever they are stored.
        index.batches.iter_mut().for_each(|batch| batch.1 = index.dictionaries.len());
    }
    Ok(index)
}

/// The compression ratio of a batch. Each compressed buffer starts with its uncompressed length.
fn ratio(object: &Object, part: &Part) -> Result<f64, Fault> {
    let header = batch_header(&part.header)?;
    let mut prefixes = Vec::new();
    for buffer in header.buffers().into_iter().flatten() {
        if header.compression().is_some() && buffer.length() >= 8 {
            let start = part.body.start.saturating_add(buffer.offset() as u64);
            prefixes.push(start..start.saturating_add(8));
        }
    }
    let length = |bytes: &Bytes| Some(i64::from_le_bytes(*bytes.first_chunk()?) as f64);
    let unpacked: f64 = object.read_ranges(&prefixes)?.iter().filter_map(length).sum();
    Ok((unpacked / (part.body.end - part.body.start).max(1) as f64).max(1.0))
}

/// How many nodes and buffers a column of `kind` has in a record batch.
fn extent(kind: &DataType, data_buffers: &mut impl Iterator<Item = i64>) -> (usize, usize) {
    use DataType as T;
    let (buffers, children): (usize, Vec<&DataType>) = match kind {
        T::Null => (0, vec![]),
        T::Utf8 | T::LargeUtf8 | T::Binary | T::LargeBinary => (3, vec![]),
        T::Utf8View | T::BinaryView => {
            (2 + data_buffers.next().unwrap_or(0) as u32 as usize, vec![])
        }
        T::List(item) | T::LargeList(item) | T::Map(item, _) => (2, vec![item.data_type()]),
        T::ListView(item) | T::LargeListView(item) => (3, vec![item.data_type()]),
        T::FixedSizeList(item, _) => (1, vec![item.data_type()]),
        T::Struct(fields) => (1, fields.iter().map(|field| field.data_type()).collect()),
        T::Union(fields, mode) => (
            1 + usize::from(*mode == UnionMode::Dense),
            fields.iter().map(|(_, field)| field.data_type()).collect(),
        ),
        T::RunEndEncoded(ends, values) => (0, vec![ends.data_type(), values.data_type()]),
        _ => (2, vec![]),
    };
    let extents = children.into_iter().map(|child| extent(child, data_buffers));
    extents.fold((1, buffers), |sum, child| (sum.0 + child.0, sum.1 + child.1))
}

/// Whether a `{bytes, path}` struct in a column of `kind` may have only its path. Consumes the
/// column's `nodes`.
fn has_bare_paths<'a>(
    kind: &DataType,
    nodes: &mut impl Iterator<Item = &'a arrow_ipc::FieldNode>,
) -> bool {
    use DataType as T;
    nodes.next();
    match kind {
        T::Struct(fields) if is_file(fields) => {
            let mut is_possible = true;
            for (field, node) in fields.iter().zip(&mut *nodes) {
                is_possible &= match &**field.name() {
                    "bytes" => node.null_count() > 0,
                    _ => node.null_count() < node.length(),
                };
            }
            is_possible
        }
        T::Struct(fields) => {
            let mut is_possible = false;
            for field in fields {
                is_possible |= has_bare_paths(field.data_type(), nodes);
            }
            is_possible
        }
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) | T::Map(item, _) => {
            has_bare_paths(item.data_type(), nodes)
        }
        _ => {
            let (count, _) = extent(kind, &mut std::iter::empty());
            for _ in 1..count {
                nodes.next();
            }
            false
        }
    }
}

/// The byte ranges of the non-empty `buffers` within their message's body.
fn byte_ranges<'a>(buffers: impl Iterator<Item = &'a arrow_ipc::Buffer>) -> Vec<Range<u64>> {
    let range = |buffer: &arrow_ipc::Buffer| {
        buffer.offset() as u64..(buffer.offset() as u64).saturating_add(buffer.length() as u64)
    };
    buffers.filter(|buffer| buffer.length() != 0).map(range).collect()
}

/// For each column, its nulls and the byte ranges of its buffers.
fn columns(
    schema: &arrow_schema::Schema,
    batch: arrow_ipc::RecordBatch<'_>,
) -> Vec<(Nulls, Vec<Range<u64>>)> {
    let mut nodes = batch.nodes().into_iter().flatten();
    let mut buffers = batch.buffers().into_iter().flatten();
    let mut data_buffers = batch.variadicBufferCounts().into_iter().flatten();
    let column = |field: &arrow_schema::FieldRef| {
        let (node_count, buffer_count) = extent(field.data_type(), &mut data_buffers);
        let nodes: Vec<_> = nodes.by_ref().take(node_count).collect();
        let nulls = Nulls {
            any: nodes.iter().any(|node| node.null_count() != 0),
            all: nodes.first().is_some_and(|node| node.null_count() == node.length()),
        };
        let mut ranges = byte_ranges(buffers.by_ref().take(buffer_count));
        ranges.retain(|range| !range.is_empty());
        (nulls, ranges)
    };
    schema.fields().iter().map(column).collect()
}

fn describe(index: Index) -> Result<(Index, SchemaRef, Vec<Nulls>), Fault> {
    let header =
        message(&index.schema)?.header_as_schema().ok_or_else(|| damaged("it has no schema"))?;
    if !header.endianness().equals_to_target_endianness() {
        return Err(Fault::bad_data(
            "it has another byte order than this machine, which is not supported; rewrite it here with pyarrow",
        ));
    }
    let schema = arrow_ipc::convert::try_fb_to_schema(header).map_err(damaged)?;
    let mut nulls: Vec<Nulls> = (schema.fields().iter())
        .map(|field| Nulls { any: field.data_type().is_null(), ..Nulls::EMPTY })
        .collect();
    for (.., part) in &index.batches {
        let columns = columns(&schema, batch_header(&part.header)?);
        for (nulls, column) in nulls.iter_mut().zip(columns) {
            nulls.add(column.0);
        }
    }
    let dictionary_nulls = |part: &Part| {
        let nodes = message(&part.header).ok()?.header_as_dictionary_batch()?.data()?.nodes()?;
        Some(nodes.iter().any(|node| node.null_count() != 0))
    };
    if index.dictionaries.iter().any(|part| dictionary_nulls(part) == Some(true)) {
        for (nulls, field) in nulls.iter_mut().zip(schema.fields()) {
            nulls.any |= matches!(field.data_type(), DataType::Dictionary(..));
        }
    }
    Ok((index, Arc::new(schema), nulls))
}

fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let progress = &opening.options.progress;
    let indexes = index_cache::indexes(objects, "arrow", progress, &mut opening.notes, |object| {
        scan(object, progress)
    });
    let files = opening
        .sound(objects, indexes.into_iter().map(|index| guarded(|| describe(index?))).collect())?;
    let summaries = files.iter().map(|(object, (index, schema, nulls))| FileMetadata {
        object,
        schema,
        rows: index.rows(),
        nulls: nulls.clone(),
    });
    let schema = merge_schemas(&summaries.collect::<Vec<_>>(), opening)?;
    let shared = Arc::new(schema.clone());
    let expansion = opening.options.expansion();
    let shards = files.into_iter().map(|(object, (index, file_schema, _))| {
        Box::new(IpcFile::new(object, index, file_schema, &shared, expansion)) as Box<dyn Shard>
    });
    Ok((schema, shards.collect()))
}

/// Loads the record batch at offset `start` of a file that `pack` wrote.
pub fn batch_at(
    object: &Arc<Object>,
    start: u64,
    file_schema: &SchemaRef,
    schema: &Arc<Schema>,
) -> Result<Loaded, Fault> {
    let mut head = object.read(start..object.size.min(start + TYPICAL_HEADER_BYTES))?;
    let len =
        head.get(4..).and_then(<[u8]>::first_chunk).ok_or_else(|| damaged("it has no batch"))?;
    let end = 8 + u32::from_le_bytes(*len) as usize;
    if head.len() < end {
        head = object.read(start..start + end as u64)?;
    }
    let header = ByteBuf::from(&head[8..end]);
    let body = start + end as u64;
    let rows = batch_header(&header)?.length() as u64;
    let len = message(&header)?.bodyLength() as u64;
    let batches = vec![(rows, 0, Part { header, body: body..body + len })];
    let index = Index { batches, ..Index::default() };
    IpcFile::new(object.clone(), index, file_schema.clone(), schema, Expansion::ANY)
        .load(0..rows, &mut None)
}

impl IpcFile {
    fn new(
        object: Arc<Object>,
        index: Index,
        file_schema: SchemaRef,
        schema: &Arc<Schema>,
        expansion: Expansion,
    ) -> Self {
        let projection = (0..file_schema.fields().len())
            .filter(|&at| schema.position(file_schema.field(at).name()).is_some())
            .collect();
        let dictionaries = OnceLock::new();
        let schema = schema.clone();
        Self { object, index, file_schema, projection, dictionaries, schema, expansion }
    }

    fn wanted_buffers(&self, part: &Part) -> Result<Vec<Range<u64>>, Fault> {
        let mut columns = columns(&self.file_schema, batch_header(&part.header)?);
        Ok(self.projection.iter().flat_map(|&at| std::mem::take(&mut columns[at].1)).collect())
    }

    /// A message's body, in which only `buffers` are guaranteed to be filled.
    fn body(
        &self,
        part: &Part,
        buffers: &[Range<u64>],
        is_compressed: bool,
    ) -> Result<arrow_buffer::Buffer, Fault> {
        let len = part.body.end - part.body.start;
        let wanted = total(buffers);
        check_size("a record batch", wanted, LARGEST_RECORD)?;
        if buffers.iter().any(|buffer| buffer.end > len) {
            return Err(damaged("a buffer lies outside its record batch"));
        }
        let body = if wanted >= len - len / 16 {
            self.object.read(part.body.clone())?
        } else {
            // The pages between the buffers are never touched, and so take no memory.
            let mut sparse = Buffer::zeroed(len as usize)?;
            let start = part.body.start;
            let ranges: Vec<_> =
                buffers.iter().map(|at| start + at.start..start + at.end).collect();
            for (buffer, bytes) in buffers.iter().zip(self.object.read_ranges(&ranges)?) {
                sparse[buffer.start as usize..buffer.end as usize].copy_from_slice(&bytes);
            }
            Bytes::from_owner(sparse)
        };
        if is_compressed {
            let claims = buffers.iter().filter_map(|buffer| {
                Some(i64::from_le_bytes(*body[buffer.start as usize..].first_chunk()?))
            });
            let unpacked = claims.fold(0u64, |sum, claim| sum.saturating_add(claim.max(0) as u64));
            self.expansion.check(wanted, unpacked)?;
            check_size("a record batch, unpacked,", unpacked, LARGEST_RECORD)?;
        }
        Ok(body.into())
    }

    /// The dictionaries after the first `count` of their messages.
    fn dictionaries(&self, count: usize) -> Result<HashMap<i64, ArrayRef>, Fault> {
        let mut found = HashMap::new();
        let is_all = count == self.index.dictionaries.len();
        if let Some(all) = self.dictionaries.get().filter(|_| is_all) {
            return Ok(all.clone());
        }
        let mut messages = Vec::new();
        // A stream may replace a dictionary before every batch.
        let mut latest = HashMap::new();
        for (at, part) in self.index.dictionaries[..count].iter().enumerate() {
            let message = message(&part.header)?;
            let header = message.header_as_dictionary_batch();
            let header = header.ok_or_else(|| damaged("a dictionary has no header"))?;
            if !header.isDelta() {
                latest.insert(header.id(), at);
            }
            messages.push((at, part, header, message.version()));
        }
        messages
            .retain(|(at, _, header, _)| latest.get(&header.id()).is_none_or(|from| at >= from));
        for (_, part, header, version) in messages {
            let data = header.data().ok_or_else(|| damaged("a dictionary has no data"))?;
            let buffers = byte_ranges(data.buffers().into_iter().flatten());
            let body = self.body(part, &buffers, data.compression().is_some())?;
            read_dictionary(&body, header, &self.file_schema, &mut found, &version)
                .map_err(damaged)?;
        }
        Ok(if is_all { self.dictionaries.get_or_init(|| found).clone() } else { found })
    }
}

fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().fold(0, |sum, range| sum.saturating_add(range.end - range.start))
}

impl Shard for IpcFile {
    fn object(&self) -> Option<&Object> {
        Some(&self.object)
    }

    /// The file's version does not cover the files that its rows refer to.
    fn is_versioned(&self) -> bool {
        let names_files = |(.., part): &(u64, usize, Part)| {
            let Ok(batch) = batch_header(&part.header) else { return false };
            let mut nodes = batch.nodes().into_iter().flatten();
            let mut columns = self.file_schema.fields().iter().enumerate();
            columns.any(|(at, field)| {
                has_bare_paths(field.data_type(), &mut nodes) && self.projection.contains(&at)
            })
        };
        self.object.version().is_some() && !self.index.batches.iter().any(names_files)
    }

    fn rows(&self) -> u64 {
        self.index.rows()
    }

    fn access(&self) -> Access {
        Access::Blocks
    }

    fn is_tabular(&self) -> bool {
        true
    }

    fn blocks(&self) -> Vec<Block> {
        let starts = std::iter::once(0).chain(self.index.batches.iter().map(|batch| batch.0));
        let block = |((end, _, part), start): (&(u64, usize, Part), u64)| {
            let bytes = self
                .wanted_buffers(part)
                .map_or(0, |buffers| total(&buffers).min(part.body.end - part.body.start));
            let bytes = ((bytes as f64 * self.index.ratio) as u64).min(LARGEST_RECORD);
            Block { rows: end - start, bytes, continues: false }
        };
        self.index.batches.iter().zip(starts).map(block).collect()
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let (_, dictionaries, part) =
            &self.index.batches[self.index.batches.partition_point(|batch| batch.0 <= rows.start)];
        let header = batch_header(&part.header)?;
        let version = message(&part.header)?.version();
        let body = self.body(part, &self.wanted_buffers(part)?, header.compression().is_some())?;
        let dictionaries = self.dictionaries(*dictionaries)?;
        let schema = self.file_schema.clone();
        let projection = Some(&self.projection[..]);
        let batch = read_record_batch(&body, header, schema, &dictionaries, projection, &version);
        loaded(&batch.map_err(damaged)?, &self.schema, &self.object, self.expansion)
    }
}
