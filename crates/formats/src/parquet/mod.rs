//! Parquet. A large row group is decoded in slices, each of which is a block.

mod int96;
mod pages;

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{Access, Block, Error, Fault, Result, Schema, parallel};
use feedline_format_core::compression::Expansion;
use feedline_format_core::magic;
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_store::file::{LARGEST_RECORD, check_size, guarded};
use feedline_store::sharded::{Cursor, Loaded, Shard};
use feedline_store::{Object, index_cache};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{Compression, ConvertedType, Encoding, Type};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use serde_bytes::ByteBuf;

use self::pages::Pages;
use crate::record_batches::types::with_views;
use crate::record_batches::{FileMetadata, Nulls, damaged, loaded, merge_schemas};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["parquet"],
    category: Category::Shards,
    extensions: &["parquet", "parq", "pq"],
    magic: &[Magic::Bytes(0, MAGIC)],
    can_grow: true,
    opener: Opener::Shards(open),
};

const MAGIC: &[u8] = b"PAR1";
/// The bytes of a nonce and a tag.
const FOOTER_SIGNATURE: usize = 28;
const MAX_FOOTER_BYTES: u64 = 256 << 20;
/// One request of this size fetches most footers.
const TAIL: u64 = 16 << 10;
/// The target size of a slice. Its rows are a multiple of the interval at which writers end pages.
const SLICE_BYTES: u64 = 4 << 20;
const SLICE_ROWS: u64 = 1024;
const MAX_SLICE_ROWS: u64 = 1 << 18;
const MAX_GROUP_ROWS: u64 = 1 << 32;
/// The slices that a file of any size may have. Each further one requires a few bytes of file.
const MIN_SLICES_PERMITTED: u64 = 1024;
/// The minimum bytes that a value takes while it is decoded, with its levels.
const DECODING_WIDTH: f64 = 8.0;

struct Group {
    rows: Range<u64>,
    /// The rows of each slice but the last.
    slice: u64,
}
fn total_rows(groups: &[Group]) -> u64 {
    groups.last().map_or(0, |last| last.rows.end)
}

impl Group {
    fn len(&self) -> u64 {
        self.rows.end - self.rows.start
    }
}

struct ParquetFile {
    object: Arc<Object>,
    metadata: ArrowReaderMetadata,
    mask: ProjectionMask,
    groups: Vec<Group>,
    schema: Arc<Schema>,
    expansion: Expansion,
}

fn encrypted() -> Fault {
    Fault::bad_data(
        "it is encrypted, which is not supported; read it with pyarrow.parquet's \
         decryption_properties, and write it without encryption",
    )
}

/// Reads the footer. The first request is for the last `tail` bytes.
fn read_footer(object: &Object, tail: u64) -> Result<ByteBuf, Fault> {
    let mut tail = object.read(object.size.saturating_sub(tail)..object.size)?;
    let len = match tail.last_chunk::<8>().map(|end| end.as_chunks().0) {
        Some([len, magic]) if magic == MAGIC => u64::from(u32::from_le_bytes(*len)),
        Some([_, [b'P', b'A', b'R', b'E']]) => return Err(encrypted()),
        _ => {
            let head = object.read(0..object.size.min(magic::HEAD)).ok();
            let other = head.and_then(|head| magic::other_format(&head, &[magic::PARQUET]));
            let reason = "it is truncated, or is not a Parquet file: it does not end in PAR1";
            return Err(other.unwrap_or_else(|| Fault::bad_data(reason)));
        }
    };
    check_size("its footer", len, MAX_FOOTER_BYTES)?;
    let start = object.size.checked_sub(len + 8);
    let start = start.ok_or_else(|| damaged("its footer is longer than the file"))?;
    if (tail.len() as u64) < len + 8 {
        tail = object.read(start..object.size)?;
    }
    Ok(ByteBuf::from(&tail[tail.len() - 8 - len as usize..tail.len() - 8]))
}

fn describe(footer: &[u8]) -> Result<(ArrowReaderMetadata, Vec<Group>), Fault> {
    let parsed = Arc::new(ParquetMetaDataReader::decode_metadata(footer).map_err(damaged)?);
    let plain =
        ArrowReaderMetadata::try_new(parsed.clone(), ArrowReaderOptions::new()).map_err(damaged)?;
    let fields: arrow_schema::Fields = plain.schema().fields().iter().map(with_views).collect();
    let viewed = arrow_schema::Schema::new_with_metadata(fields, plain.schema().metadata().clone());
    let options = ArrowReaderOptions::new().with_schema(Arc::new(viewed));
    let metadata = ArrowReaderMetadata::try_new(parsed.clone(), options);
    let mut groups = Vec::<Group>::new();
    for group in parsed.row_groups() {
        let start = total_rows(&groups);
        let rows = group.num_rows() as u64;
        if rows > MAX_GROUP_ROWS {
            return Err(Fault::bad_data(format!(
                "a row group claims {rows} rows, above the limit of 2^32"
            )));
        }
        let sizes = group.columns().iter().map(|chunk| chunk.uncompressed_size() as u64);
        let bytes = sizes.fold(1, u64::saturating_add);
        let slice = (SLICE_BYTES * rows / bytes)
            .next_multiple_of(SLICE_ROWS)
            .clamp(SLICE_ROWS, MAX_SLICE_ROWS);
        groups.push(Group { rows: start..start + rows, slice });
    }
    Ok((metadata.unwrap_or(plain), groups))
}

/// Each slice takes memory once the file is open, and a footer can claim billions.
fn check_slices(groups: &[Group], file_size: u64) -> Result<(), Fault> {
    let slices = |group: &Group| group.len().div_ceil(group.slice);
    if groups.iter().map(slices).sum::<u64>() <= MIN_SLICES_PERMITTED + file_size / 8 {
        return Ok(());
    }
    let rows = total_rows(groups);
    Err(damaged(format!("its footer claims {rows} rows, which {file_size} bytes cannot hold")))
}

/// What the footer's statistics say about the nulls of each top-level column.
fn nulls(metadata: &ArrowReaderMetadata) -> Vec<Nulls> {
    let mut nulls = vec![Nulls::EMPTY; metadata.schema().fields().len()];
    let groups = metadata.metadata().row_groups();
    for (leaf, chunk) in groups.iter().flat_map(|group| group.columns().iter().enumerate()) {
        let column = chunk.column_descr();
        let count = null_count(chunk);
        // A nested column's count includes its empty lists and null items.
        let is_flat = column.path().parts().len() == 1 && column.max_rep_level() == 0;
        nulls[metadata.parquet_schema().get_column_root_idx(leaf)].add(Nulls {
            any: column.max_def_level() > 0 && count != Some(0),
            all: is_flat && count.unwrap_or(0) == chunk.num_values() as u64,
        });
    }
    nulls
}

fn null_count(chunk: &ColumnChunkMetaData) -> Option<u64> {
    chunk.statistics()?.null_count_opt()
}

fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let progress = &opening.options.progress;
    let footer = |object: &Arc<Object>| read_footer(object, TAIL);
    let footers = match objects.iter().any(|object| object.is_remote()) {
        true => index_cache::indexes(objects, "parquet", progress, &mut opening.notes, footer),
        false => parallel::map(objects, footer),
    };
    let sized: Vec<_> = footers.iter().zip(objects.iter().map(|object| object.size)).collect();
    let described = parallel::map(&sized, |&(footer, size)| {
        let (metadata, groups) = guarded(|| describe(footer.as_ref().map_err(Clone::clone)?))?;
        check_slices(&groups, size).map(|()| (metadata, groups))
    });
    let files = opening.sound(objects, described)?;
    let summaries = files.iter().map(|(object, (metadata, groups))| FileMetadata {
        object,
        schema: metadata.schema(),
        rows: total_rows(groups),
        nulls: nulls(metadata),
    });
    let schema = merge_schemas(&summaries.collect::<Vec<_>>(), opening)?;
    let shared = Arc::new(schema.clone());
    let mut shards = Vec::new();
    for (object, described) in files {
        check_codecs(&object, &described.0, &schema)?;
        shards.push(ParquetFile::boxed(object, described, &shared, opening.options.expansion()));
    }
    Ok((schema, shards))
}

/// Rejects a column of `schema` whose compression has no decoder.
fn check_codecs(object: &Object, metadata: &ArrowReaderMetadata, schema: &Schema) -> Result<()> {
    let chunks = metadata.metadata().row_groups().iter().flat_map(|group| group.columns());
    let mut names = chunks
        .filter(|chunk| chunk.compression() == Compression::LZO)
        .filter_map(|chunk| chunk.column_path().parts().first());
    match names.find(|name| schema.position(name).is_some()) {
        Some(name) => Err(Error::Source(format!(
            "{}: the column {name:?} is compressed with LZO, which is not supported; rewrite the \
             file with zstd or Snappy, using Spark or fastparquet",
            object.place()
        ))),
        None => Ok(()),
    }
}

/// Opens a file that `pack` wrote, with a block for each row group.
pub fn by_groups(object: &Arc<Object>, schema: &Arc<Schema>) -> Result<Box<dyn Shard>, Fault> {
    // A longer tail would fetch the whole last page, since its checksum covers all of it.
    let (metadata, mut groups) = describe(&read_footer(object, 8)?)?;
    groups.iter_mut().for_each(|group| group.slice = group.len());
    Ok(ParquetFile::boxed(object.clone(), (metadata, groups), schema, Expansion::ANY))
}

impl ParquetFile {
    fn boxed(
        object: Arc<Object>,
        (metadata, groups): (ArrowReaderMetadata, Vec<Group>),
        schema: &Arc<Schema>,
        expansion: Expansion,
    ) -> Box<dyn Shard> {
        let roots =
            schema.fields.iter().filter_map(|field| metadata.schema().index_of(&field.name).ok());
        let mask = ProjectionMask::roots(metadata.parquet_schema(), roots);
        Box::new(Self { object, metadata, mask, groups, schema: schema.clone(), expansion })
    }

    fn chunks(&self, group: usize) -> impl Iterator<Item = &ColumnChunkMetaData> {
        let all = self.metadata.metadata().row_group(group).columns().iter().enumerate();
        all.filter(|&(leaf, _)| self.mask.leaf_included(leaf)).map(|(_, chunk)| chunk)
    }

    /// Whether a `{bytes, path}` struct of the group may have only its path.
    fn names_files(&self, group: usize) -> bool {
        let named = |name: &'static str| {
            self.chunks(group).filter(
                move |chunk| matches!(chunk.column_path().parts(), [_, .., last] if last == name),
            )
        };
        named("bytes").any(|chunk| null_count(chunk) != Some(0))
            && named("path").any(|chunk| null_count(chunk) != Some(chunk.num_values() as u64))
    }

    /// Estimates the decoded size of `rows` rows of a group, at `min_width` bytes per value or more.
    fn bytes(&self, group: usize, rows: u64, min_width: f64) -> u64 {
        let decoded = |chunk: &ColumnChunkMetaData| {
            let column = chunk.column_descr();
            let values = chunk.num_values() as f64;
            let width: f64 = match (column.physical_type(), column.converted_type()) {
                (Type::BYTE_ARRAY, _) => return chunk.uncompressed_size() as f64 + 16.0 * values,
                (Type::FIXED_LEN_BYTE_ARRAY, _) => column.type_length().into(),
                (Type::BOOLEAN, _) | (_, ConvertedType::INT_8 | ConvertedType::UINT_8) => 1.0,
                (_, ConvertedType::INT_16 | ConvertedType::UINT_16) => 2.0,
                (Type::INT32 | Type::FLOAT, _) => 4.0,
                _ => 8.0,
            };
            width.max(min_width) * values
        };
        let total: f64 = self.chunks(group).map(decoded).sum();
        (total * rows as f64 / self.groups[group].len() as f64) as u64
    }

    /// A file with encrypted columns may have a plain footer, which then ends in a signature.
    fn undecodable(&self, error: impl std::fmt::Display) -> Fault {
        let is_signed = read_footer(&self.object, TAIL).is_ok_and(|footer| {
            let unsigned = &footer[..footer.len().saturating_sub(FOOTER_SIGNATURE)];
            ParquetMetaDataReader::decode_metadata(unsigned).is_ok()
        });
        if is_signed { encrypted() } else { damaged(error) }
    }

    fn start(&self, group: usize, row: u64) -> Result<Decoder, Fault> {
        let mut ranges = Vec::new();
        let Group { rows, slice } = &self.groups[group];
        let group_rows = rows.end - rows.start;
        let decoded = self.bytes(group, group_rows.min(*slice), DECODING_WIDTH);
        check_size("a block of its rows", decoded, LARGEST_RECORD)?;
        for chunk in self.chunks(group) {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()) as u64;
            let len = chunk.compressed_size() as u64;
            self.expansion.check(len, chunk.uncompressed_size() as u64)?;
            let share = (*slice as f64 / group_rows as f64).min(1.0);
            self.expansion.check(self.object.size, (copied_bytes(chunk) * share) as u64)?;
            let range = start..start.saturating_add(len);
            if int96::may_wrap(chunk, self.metadata.schema()) {
                int96::check_range(&self.object, chunk, range.clone(), group_rows)?;
            }
            ranges.push(range);
        }
        let pages = Pages::new(self.object.clone(), ranges);
        let metadata = self.metadata.clone();
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(pages.clone(), metadata)
                .with_row_groups(vec![group])
                .with_projection(self.mask.clone())
                .with_batch_size(*slice as usize);
        if row > rows.start {
            builder = builder.with_offset((row - rows.start) as usize);
        }
        let reader = builder.build().map_err(|error| self.undecodable(error))?;
        Ok(Decoder { reader, row, pages, is_positioned: row == rows.start })
    }
}

/// The bytes of a chunk's values, if the decoder makes a copy of each that repeats.
fn copied_bytes(chunk: &ColumnChunkMetaData) -> f64 {
    let shares_prefixes = chunk.encodings().any(|encoding| encoding == Encoding::DELTA_BYTE_ARRAY);
    let width = chunk.column_descr().type_length();
    match chunk.column_type() {
        // Narrower ones are numbers.
        Type::FIXED_LEN_BYTE_ARRAY if width > 32 => f64::from(width) * chunk.num_values() as f64,
        Type::BYTE_ARRAY if shares_prefixes => {
            chunk.unencoded_byte_array_data_bytes().unwrap_or(0) as f64
        }
        _ => 0.0,
    }
}

struct Decoder {
    reader: ParquetRecordBatchReader,
    row: u64,
    pages: Pages,
    /// Whether it has already skipped to `row` in each chunk.
    is_positioned: bool,
}

impl Shard for ParquetFile {
    fn object(&self) -> Option<&Object> {
        Some(&self.object)
    }

    /// The file's version does not cover the files that its rows refer to.
    fn is_versioned(&self) -> bool {
        self.object.version().is_some() && !(0..self.groups.len()).any(|at| self.names_files(at))
    }

    fn rows(&self) -> u64 {
        total_rows(&self.groups)
    }

    fn access(&self) -> Access {
        Access::Blocks
    }

    fn is_tabular(&self) -> bool {
        true
    }

    fn blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::new();
        for (number, Group { rows, slice }) in self.groups.iter().enumerate() {
            for start in rows.clone().step_by(*slice as usize) {
                let len = (rows.end - start).min(*slice);
                // A larger block is rejected when it is read, and must not overflow sums before.
                let bytes = self.bytes(number, len, 1.0).min(LARGEST_RECORD);
                blocks.push(Block { rows: len, bytes, continues: start > rows.start });
            }
        }
        blocks
    }

    fn load(&self, rows: Range<u64>, cursor: &mut Cursor) -> Result<Loaded, Fault> {
        let group = self.groups.partition_point(|group| group.rows.end <= rows.start);
        let mut decoder = match cursor.take().and_then(|cursor| cursor.downcast::<Decoder>().ok()) {
            Some(decoder) => decoder,
            None => Box::new(self.start(group, rows.start)?),
        };
        // Without prefetching, each column's pages would be requested one after another.
        let whole = &self.groups[group].rows;
        if rows == *whole
            || self.object.is_remote() && decoder.is_positioned && decoder.row == rows.start
        {
            let share = (rows.end - whole.start) as f64 / (whole.end - whole.start) as f64;
            decoder.pages.fetch_up_to(share)?;
        }
        decoder.is_positioned = true;
        loop {
            let batch = decoder.reader.next().transpose().map_err(|error| {
                decoder.pages.take_failure().unwrap_or_else(|| self.undecodable(error))
            })?;
            let start = decoder.row;
            let len = batch.as_ref().map_or(0, |batch| batch.num_rows() as u64);
            decoder.row += len;
            match batch {
                Some(_) if decoder.row <= rows.start => {}
                Some(batch) if (start..decoder.row) == rows => {
                    *cursor = Some(decoder);
                    return loaded(&batch, &self.schema, &self.object, self.expansion);
                }
                _ => return Err(damaged("a row group's length differs from the footer's")),
            }
        }
    }
}
