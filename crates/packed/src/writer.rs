//! Writing one shard: a file for each column group, all with the same blocks, and its index.

use std::collections::BTreeSet;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{DType, Error, Result, Sample, Value, ensure};
use feedline_format_core::scalar::Scalar;
use feedline_store::file::{LARGEST_RECORD, check_size};
use feedline_store::{Address, Upload};

use crate::codec::{KEY_FIELD, arrow, tar, tfrecord};
use crate::folder::index_path;
use crate::group_writer::{GroupWriter, Row};
use crate::index::Contents;
use crate::{Checksum, Column, FileEntry, Folder, Manifest, Partitioning, ShardEntry, ShardFormat};

/// The bytes of a block: of a compressed tar or TFRecord, and of a table.
const RECORDS_BLOCK: u64 = 1 << 20;
const TABLE_BLOCK: u64 = 4 << 20;
const MAX_BLOCK_VALUES: usize = 1 << 18;
/// The JSON reader allows 128 levels, and a tagged value takes three.
const MAX_DEPTH: usize = 40;

/// The approximate size of a value. The error names what cannot be stored.
pub fn stored_len(value: &Value) -> Result<u64, &'static str> {
    fn within(value: &Value, depth: usize) -> Result<u64, &'static str> {
        let inner = |item| within(item, depth + 1).map(|len| len + 2);
        match value {
            _ if depth > MAX_DEPTH => Err("lists or dicts more than 40 levels deep"),
            Value::Array(array) if array.dtype() == DType::BF16 => {
                Err("bfloat16, which none of the formats has; cast it")
            }
            Value::List(items) => items.iter().map(inner).sum(),
            Value::Map(items) => {
                items.iter().map(|(name, item)| Ok(name.len() as u64 + inner(item)?)).sum()
            }
            Value::Object(_) | Value::Stored(_) => Err("an opaque object"),
            plain => Ok(plain.byte_len() as u64),
        }
    }
    within(value, 0)
}

/// The approximate size of a sample before compression, if its values have the sizes `lens`.
pub fn weight(
    format: ShardFormat,
    key: &str,
    lens: impl Iterator<Item = u64>,
) -> Result<u32, String> {
    let key = key.len() as u64;
    let block = tar::BLOCK as u64;
    let bytes: u64 = match format {
        ShardFormat::Tar => lens.map(|len| block + len.next_multiple_of(block)).sum(),
        ShardFormat::TfRecord => 32 + key + lens.map(|len| 16 + len).sum::<u64>(),
        ShardFormat::Parquet | ShardFormat::Arrow => 4 + key + lens.sum::<u64>(),
    };
    check_size("it", bytes, LARGEST_RECORD).map_err(|fault| fault.reason().to_owned())?;
    Ok(bytes.max(1) as u32)
}

impl Manifest {
    /// Refuses columns that the format could not tell apart.
    pub fn check_columns(&self) -> Result<()> {
        ensure(self.columns.iter().all(|column| column.name != KEY_FIELD), || {
            let advice = "leave that field out, or rename it";
            format!("the shards need the name {KEY_FIELD:?} for the keys; {advice}")
        })?;
        match self.format {
            ShardFormat::Tar => tar::check(&self.columns),
            ShardFormat::TfRecord => tfrecord::check(&self.columns),
            ShardFormat::Parquet | ShardFormat::Arrow => Ok(()),
        }
    }

    /// Whether shards that were written with the column `old` are identical to those for `new`.
    pub fn stores_alike(&self, old: &Column, new: &Column) -> bool {
        if self.format.is_tabular() {
            let schema = |column| arrow::schema(std::iter::once(column));
            return schema(old) == schema(new) && old.kind.mixed_parts() == new.kind.mixed_parts();
        }
        old.kind == crate::Type::Null || old.kind.is_nested() == new.kind.is_nested()
    }
}

impl FileEntry {
    /// Finishes `upload`, which is the file at `path`.
    pub fn finishing(path: String, upload: Upload) -> Result<Self> {
        let entry = Self { path, bytes: upload.bytes(), xxh3: Checksum(upload.checksum()) };
        upload.finish().map(|()| entry)
    }
}

pub struct ShardWriter<'a> {
    manifest: &'a Manifest,
    /// A copy, against which each value is checked.
    columns: Vec<Column>,
    groups: Vec<(String, GroupWriter<'a>)>,
    index_file: Upload,
    index: Contents,
    entry: ShardEntry,
    block: Vec<Row>,
    block_bytes: u64,
}

impl<'a> ShardWriter<'a> {
    /// Unfinished files are kept in `temp_folder`.
    pub fn new(
        manifest: &'a Manifest,
        folder: &Folder,
        temp_folder: &Address,
        name: String,
    ) -> Result<Self> {
        let file = name.clone() + &manifest.format.ending(manifest.compression);
        let groups = manifest.column_groups.iter().enumerate().map(|(number, group)| {
            let path =
                if group.name.is_empty() { file.clone() } else { format!("{}/{file}", group.name) };
            let writer =
                GroupWriter::new(manifest, number, folder.0.join(&path).upload(temp_folder)?)?;
            Ok((path, writer))
        });
        Ok(Self {
            manifest,
            columns: manifest.columns.clone(),
            groups: groups.collect::<Result<_>>()?,
            index_file: folder.0.join(index_path(&name)).upload(temp_folder)?,
            index: Contents::default(),
            entry: ShardEntry { name, ..ShardEntry::default() },
            block: Vec::new(),
            block_bytes: 0,
        })
    }

    fn row(&mut self, key: String, sample: Sample) -> Result<Row> {
        let changed = |name: &str| {
            Error::Source(format!(
                "the {name:?} of {key:?} is not what it was when the samples were measured, so the \
                 source has changed meanwhile; run it again"
            ))
        };
        let mut values: Vec<Value> = self.columns.iter().map(|_| Value::Null).collect();
        for (at, (name, value)) in sample.into_iter().enumerate() {
            let is_it = |column: &Column| *column.name == *name;
            let usual = self.columns.get(at).is_some_and(is_it).then_some(at);
            let at = usual.or_else(|| self.columns.iter().position(is_it));
            values[at.ok_or_else(|| changed(&name))?] = value;
        }
        for (column, value) in self.columns.iter_mut().zip(&values) {
            if column.see(value) {
                return Err(changed(&column.name));
            }
        }
        Ok(Row { key, values })
    }

    /// `weight` and `value` are those that it was partitioned by.
    pub fn push(&mut self, key: String, sample: Sample, weight: u32, value: &Scalar) -> Result<()> {
        let row = self.row(key, sample)?;
        let hash = hash_bytes(row.key.as_bytes());
        self.entry.keys.0 = combine(self.entry.keys.0, hash);
        self.index.hashes.push(hash.to_le_bytes());
        self.index.keys.push(row.key.as_bytes());
        self.index.measures.weights.push(weight);
        self.index.measures.values.extend(self.manifest.by.field().map(|_| value.clone()));
        self.entry.samples += 1;
        self.entry.data_bytes += u64::from(weight);
        self.block_bytes += u64::from(weight);
        self.block.push(row);
        let max_bytes = match self.manifest.format.is_tabular() {
            _ if self.manifest.is_plain() => 0,
            true => TABLE_BLOCK,
            false => RECORDS_BLOCK,
        };
        let is_full = self.block_bytes >= max_bytes
            || self.block.len() * self.columns.len() >= MAX_BLOCK_VALUES;
        if is_full { self.end_block() } else { Ok(()) }
    }

    fn end_block(&mut self) -> Result<()> {
        if self.block.is_empty() {
            return Ok(());
        }
        self.groups.iter_mut().try_for_each(|(_, group)| group.write_block(&self.block))?;
        self.entry.blocks.extend((!self.manifest.is_plain()).then_some(self.block.len() as u64));
        self.block.clear();
        self.block_bytes = 0;
        Ok(())
    }

    pub fn finish(mut self) -> Result<ShardEntry> {
        self.end_block()?;
        let Self { manifest, groups, mut index_file, mut index, mut entry, .. } = self;
        for (path, group) in groups {
            let (upload, map) = group.finish()?;
            entry.files.push(FileEntry::finishing(path, upload)?);
            index.maps.push(map);
        }
        entry.sections = index.write(&mut index_file)?;
        entry.index = FileEntry::finishing(index_path(&entry.name), index_file)?;
        let values = || index.measures.values.iter();
        match manifest.by {
            Partitioning::Range(_) => {
                let bounds = values().min().zip(values().max());
                entry.range = bounds.map(|(min, max)| [min.to_json(), max.to_json()]);
            }
            Partitioning::Directory(_) => {
                entry.values =
                    values().collect::<BTreeSet<_>>().into_iter().map(Scalar::to_json).collect()
            }
            Partitioning::Size | Partitioning::Hash(_) => {}
        }
        Ok(entry)
    }
}
