//! Parquet. A row group is a run, which is decoded a slice at a time if it is large.

mod int96;
mod pages;

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{Access, Block, Error, Fault, Result, Schema};
use feedline_format_core::compression::Expansion;
use feedline_format_core::magic;
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_store::file::{LARGEST_RECORD, check_size, guarded};
use feedline_store::sharded::{Cursor, Loaded, Shard};
use feedline_store::{Object, index_cache, parallel};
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
use crate::record_batches::{
    Described, Nulls, damaged, loaded, settle_schema, unless_other_format,
};

/// The entry of this format in the registry.
pub const SPEC: FormatSpec = FormatSpec {
    names: &["parquet"],
    category: Category::Shards,
    extensions: &["parquet", "parq", "pq"],
    magic: &[Magic::Bytes(0, b"PAR1")],
    can_grow: true,
    opener: Opener::Shards(open),
};

const MAGIC: &[u8] = b"PAR1";
/// The bytes of a nonce and a tag.
const FOOTER_SIGNATURE: usize = 28;
const LARGEST_FOOTER: u64 = 256 << 20;
/// Most footers come with one request of this size.
const TAIL: u64 = 16 << 10;
/// A slice has about so many bytes, in a multiple of so many rows: writers end pages no more often.
const SLICE_BYTES: u64 = 4 << 20;
const SLICE_ROWS: u64 = 1024;
const MOST_SLICE_ROWS: u64 = 1 << 18;
const MOST_GROUP_ROWS: u64 = 1 << 32;
/// A file may have so many slices whatever its size. Each further one needs a few bytes of it.
const MIN_SLICES_PERMITTED: u64 = 1024;
/// While a value is decoded, it takes at least so many bytes with its levels.
const DECODING_WIDTH: f64 = 8.0;

struct Group {
    rows: Range<u64>,
    /// The rows of each slice but the last.
    slice: u64,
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

fn footer(object: &Arc<Object>) -> Result<ByteBuf, Fault> {
    footer_after(object, TAIL)
}

/// The first request is for the last `tail` bytes.
fn footer_after(object: &Object, tail: u64) -> Result<ByteBuf, Fault> {
    let mut tail = object.read(object.size.saturating_sub(tail)..object.size)?;
    let len = match tail.last_chunk::<8>().map(|end| end.split_at(4)) {
        Some((len, MAGIC)) => {
            u64::from(u32::from_le_bytes(len.try_into().expect("it has four bytes")))
        }
        Some((_, b"PARE")) => {
            return Err(encrypted());
        }
        _ => {
            let fault =
                Fault::bad_data("it is cut short, or is no Parquet file: it does not end in PAR1");
            return Err(unless_other_format(object, &[magic::PARQUET], fault));
        }
    };
    check_size("its footer", len, LARGEST_FOOTER)?;
    let start = object
        .size
        .checked_sub(len + 8)
        .ok_or_else(|| damaged("its footer is longer than the file"))?;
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
    let metadata = ArrowReaderMetadata::try_new(
        parsed.clone(),
        ArrowReaderOptions::new().with_schema(Arc::new(viewed)),
    );
    let mut groups = Vec::<Group>::new();
    for group in parsed.row_groups() {
        let start = groups.last().map_or(0, |last| last.rows.end);
        let rows = group.num_rows() as u64;
        if rows > MOST_GROUP_ROWS {
            return Err(Fault::bad_data(format!(
                "a row group claims {rows} rows, above the limit of 2^32"
            )));
        }
        let bytes = group
            .columns()
            .iter()
            .fold(1u64, |sum, chunk| sum.saturating_add(chunk.uncompressed_size() as u64));
        let slice = (SLICE_BYTES * rows / bytes)
            .next_multiple_of(SLICE_ROWS)
            .clamp(SLICE_ROWS, MOST_SLICE_ROWS);
        groups.push(Group { rows: start..start + rows, slice });
    }
    Ok((metadata.unwrap_or(plain), groups))
}

/// Each slice takes memory once the file is open, and a footer can claim billions.
fn check_slices(groups: &[Group], file_size: u64) -> Result<(), Fault> {
    let slices = |group: &Group| (group.rows.end - group.rows.start).div_ceil(group.slice);
    if groups.iter().map(slices).sum::<u64>() <= MIN_SLICES_PERMITTED + file_size / 8 {
        return Ok(());
    }
    let rows = groups.last().map_or(0, |last| last.rows.end);
    Err(damaged(format!("its footer claims {rows} rows, which {file_size} bytes cannot hold")))
}

pub fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let footers = match objects.iter().any(|object| object.is_remote()) {
        true => index_cache::indexes(
            objects,
            "parquet",
            &opening.options.progress,
            &mut opening.notes,
            footer,
        ),
        false => parallel::map(objects, footer),
    };
    let sized: Vec<_> = footers.iter().zip(objects.iter().map(|object| object.size)).collect();
    let described = parallel::map(&sized, |&(footer, size)| {
        let (metadata, groups) = guarded(|| describe(footer.as_ref().map_err(Clone::clone)?))?;
        check_slices(&groups, size).map(|()| (metadata, groups))
    });
    let files = opening.sound(objects, described)?;
    let summaries = files.iter().map(|(object, (metadata, groups))| {
        let mut nulls = vec![Nulls::EMPTY; metadata.schema().fields().len()];
        let leaves = metadata.parquet_schema();
        for (leaf, chunk) in metadata
            .metadata()
            .row_groups()
            .iter()
            .flat_map(|group| group.columns().iter().enumerate())
        {
            let column = chunk.column_descr();
            let count = chunk.statistics().and_then(|stats| stats.null_count_opt());
            // A nested column's count has its empty lists and null items too.
            let is_flat = column.path().parts().len() == 1 && column.max_rep_level() == 0;
            nulls[leaves.get_column_root_idx(leaf)].add(Nulls {
                any: column.max_def_level() > 0 && count != Some(0),
                all: is_flat && count.unwrap_or(0) == chunk.num_values() as u64,
            });
        }
        Described {
            object,
            schema: metadata.schema(),
            rows: groups.last().map_or(0, |last| last.rows.end),
            nulls,
        }
    });
    let mut schema = settle_schema(&summaries.collect::<Vec<_>>(), opening)?;
    schema.home = opening.origin.home();
    let shared = Arc::new(schema.clone());
    let expansion = opening.expansion();
    files.iter().try_for_each(|(object, (metadata, _))| check_codecs(object, metadata, &schema))?;
    let shards = files.into_iter().map(|(object, (metadata, groups))| {
        ParquetFile::boxed(object, (metadata, groups), &shared, expansion)
    });
    let shards = shards.collect();
    Ok((schema, shards))
}

/// Refuses a column of `schema` whose compression has no decoder.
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

/// A file that `pack` wrote, whose blocks are its row groups.
pub fn by_groups(object: &Arc<Object>, schema: &Arc<Schema>) -> Result<Box<dyn Shard>, Fault> {
    // A longer tail would bring the whole last page, whose checksum is of all of it.
    let (metadata, mut groups) = describe(&footer_after(object, 8)?)?;
    groups.iter_mut().for_each(|group| group.slice = group.rows.end - group.rows.start);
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
        let nulls = |chunk: &ColumnChunkMetaData| chunk.statistics()?.null_count_opt();
        let is_named = |chunk: &ColumnChunkMetaData, name: &str| matches!(chunk.column_path().parts(), [_, .., last] if last == name);
        let lacks_bytes =
            |chunk: &ColumnChunkMetaData| is_named(chunk, "bytes") && nulls(chunk) != Some(0);
        let has_paths = |chunk: &ColumnChunkMetaData| {
            is_named(chunk, "path") && nulls(chunk) != Some(chunk.num_values() as u64)
        };
        self.chunks(group).any(lacks_bytes) && self.chunks(group).any(has_paths)
    }

    /// About the memory that `rows` of a group's rows take when decoded, at `least` bytes a value or more.
    fn bytes(&self, group: usize, rows: u64, least: f64) -> u64 {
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
            width.max(least) * values
        };
        let whole = &self.groups[group].rows;
        (self.chunks(group).map(decoded).sum::<f64>() * rows as f64
            / (whole.end - whole.start) as f64) as u64
    }

    /// A file with encrypted columns may have a plain footer, which then ends in a signature.
    fn undecodable(&self, error: impl std::fmt::Display) -> Fault {
        let is_signed = footer(&self.object).is_ok_and(|footer| {
            let unsigned = &footer[..footer.len().saturating_sub(FOOTER_SIGNATURE)];
            ParquetMetaDataReader::decode_metadata(unsigned).is_ok()
        });
        if is_signed { encrypted() } else { damaged(error) }
    }

    fn start(&self, group: usize, row: u64) -> Result<Decoder, Fault> {
        let mut ranges = Vec::new();
        let Group { rows, slice } = &self.groups[group];
        check_size(
            "a block of its rows",
            self.bytes(group, (rows.end - rows.start).min(*slice), DECODING_WIDTH),
            LARGEST_RECORD,
        )?;
        for chunk in self.chunks(group) {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()) as u64;
            let len = chunk.compressed_size() as u64;
            self.expansion.check(len, chunk.uncompressed_size() as u64)?;
            let share = (*slice as f64 / (rows.end - rows.start) as f64).min(1.0);
            self.expansion.check(self.object.size, (copied_bytes(chunk) * share) as u64)?;
            let range = start..start.saturating_add(len);
            if int96::may_wrap(chunk, self.metadata.schema()) {
                int96::check_range(&self.object, chunk, range.clone(), rows.end - rows.start)?;
            }
            ranges.push(range);
        }
        let pages = Pages::new(self.object.clone(), ranges);
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
            pages.clone(),
            self.metadata.clone(),
        );
        let builder = builder
            .with_row_groups(vec![group])
            .with_projection(self.mask.clone())
            .with_batch_size(*slice as usize);
        let builder = if row > rows.start {
            builder.with_offset((row - rows.start) as usize)
        } else {
            builder
        };
        Ok(Decoder {
            reader: builder.build().map_err(|error| self.undecodable(error))?,
            row,
            pages,
            knows_place: row == rows.start,
        })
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
    /// Whether it has found its row's place in each chunk.
    knows_place: bool,
}

impl Shard for ParquetFile {
    fn object(&self) -> Option<&Object> {
        Some(&self.object)
    }

    /// The file's version says nothing of the files that its rows name.
    fn is_versioned(&self) -> bool {
        self.object.version().is_some() && !(0..self.groups.len()).any(|at| self.names_files(at))
    }

    fn rows(&self) -> u64 {
        self.groups.last().map_or(0, |last| last.rows.end)
    }

    fn access(&self) -> Access {
        Access::Blocks
    }

    fn is_tabular(&self) -> bool {
        true
    }

    fn blocks(&self) -> Vec<Block> {
        let slices = self.groups.iter().enumerate().flat_map(|(number, Group { rows, slice })| {
            rows.clone().step_by(*slice as usize).map(move |start| {
                let len = (rows.end - start).min(*slice);
                Block {
                    rows: len,
                    // A larger one is refused when it is read, and must not overflow sums before.
                    bytes: self.bytes(number, len, 1.0).min(LARGEST_RECORD),
                    continues: start > rows.start,
                }
            })
        });
        slices.collect()
    }

    fn load(&self, rows: Range<u64>, cursor: &mut Cursor) -> Result<Loaded, Fault> {
        let group = self.groups.partition_point(|group| group.rows.end <= rows.start);
        let mut decoder = match cursor.take().and_then(|cursor| cursor.downcast::<Decoder>().ok()) {
            Some(decoder) => decoder,
            None => Box::new(self.start(group, rows.start)?),
        };
        // Otherwise each column's pages would be a request, one after another.
        let whole = &self.groups[group].rows;
        if rows == *whole
            || self.object.is_remote() && decoder.knows_place && decoder.row == rows.start
        {
            decoder
                .pages
                .fetch_up_to((rows.end - whole.start) as f64 / (whole.end - whole.start) as f64)?;
        }
        decoder.knows_place = true;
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
                _ => {
                    return Err(damaged("a row group does not have the rows that the footer says"));
                }
            }
        }
    }
}
