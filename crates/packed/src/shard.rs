//! Reading one packed shard. None of its files is opened until a row is requested.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Fault, Fingerprint, Provenance, Schema, Table, Value,
};
use feedline_formats::{arrow as ipc, parquet};
use feedline_store::sharded::{Cursor, Loaded, Shard, cut_into_blocks, running_sums};
use feedline_store::{Address, Lazy, Object, Replicas};

use crate::codec::{arrow, frames, tar, tfrecord};
use crate::index::{FileMap, Index};
use crate::{Column, Manifest, ShardEntry, ShardFormat};

/// The selected columns of an opened dataset, which all its shards share.
pub struct Projection {
    pub manifest: Manifest,
    pub replicas: Arc<Replicas>,
    /// Only the groups that have a selected field.
    groups: Vec<Group>,
    /// For each selected field, its group and its number there.
    positions: Vec<(usize, usize)>,
}

struct Group {
    number: usize,
    /// The selected columns, in the three forms that the formats take.
    columns: Vec<Column>,
    members: Vec<tar::Member>,
    wanted: Arc<Schema>,
    /// All its columns, as an Arrow file has them.
    stored: SchemaRef,
}

impl Projection {
    /// `fields` are numbers of the manifest's columns.
    pub fn new(manifest: Manifest, replicas: Arc<Replicas>, fields: &[usize]) -> Arc<Self> {
        let mut groups = Vec::new();
        let mut positions = vec![(0, 0); fields.len()];
        for number in 0..manifest.column_groups.len() {
            let mut columns = Vec::new();
            for (at, column) in manifest.columns_of(number) {
                if let Some(field) = fields.iter().position(|&wanted| wanted == at) {
                    positions[field] = (groups.len(), columns.len());
                    columns.push(column.clone());
                }
            }
            if !columns.is_empty() {
                let members = columns.iter().map(tar::Member::new).collect();
                let wanted = Arc::new(Schema::new(columns.iter().map(Column::field).collect()));
                let stored = arrow::schema(manifest.columns_of(number).map(|(_, column)| column));
                groups.push(Group { number, columns, members, wanted, stored });
            }
        }
        Arc::new(Self { manifest, replicas, groups, positions })
    }

    pub fn is_remote(&self) -> bool {
        self.replicas.first().local().is_none()
    }
}

struct OpenFile {
    object: Arc<Object>,
    /// Its checksums have moved to `object`.
    map: FileMap,
    parquet: Option<Box<dyn Shard>>,
}

pub struct PackedShard {
    projection: Arc<Projection>,
    number: usize,
    /// The row that each block ends before, unless the files are plain.
    block_ends: Vec<u64>,
    files: Vec<Lazy<OpenFile>>,
}

impl PackedShard {
    pub fn new(projection: &Arc<Projection>, number: usize) -> Self {
        let ends = running_sums(projection.manifest.shards[number].blocks.iter().copied());
        let files = projection.groups.iter().map(|_| Lazy::default()).collect();
        Self { projection: projection.clone(), number, block_ends: ends.collect(), files }
    }

    fn entry(&self) -> &ShardEntry {
        &self.projection.manifest.shards[self.number]
    }

    /// The approximate size of `rows` rows in the selected groups, before compression.
    fn estimate_bytes(&self, rows: u64) -> u64 {
        let entry = self.entry();
        let all = entry.files.iter().map(|file| file.bytes).sum::<u64>().max(1);
        let part = self.size() as f64 / all as f64 * rows as f64 / entry.samples as f64;
        (entry.data_bytes as f64 * part) as u64
    }

    fn file(&self, at: usize) -> Result<&OpenFile, Fault> {
        let Projection { manifest, replicas, groups, .. } = &*self.projection;
        let entry = self.entry();
        self.files[at].get(|| {
            let Group { number, wanted, .. } = &groups[at];
            let file = &entry.files[*number];
            let mut map = Index::new(replicas, entry).map(*number)?;
            if !map.fits(manifest, entry, file.bytes) {
                let reason = format!("the manifest and the index of {} disagree", file.path);
                return Err(Fault::bad_data(reason));
            }
            let checksums = Some(std::mem::take(&mut map.checksums));
            let object = Arc::new(file.object(replicas, checksums));
            let is_parquet = manifest.format == ShardFormat::Parquet;
            let parquet = is_parquet.then(|| parquet::by_groups(&object, wanted)).transpose()?;
            Ok(OpenFile { object, map, parquet })
        })
    }

    fn block_of(&self, row: u64) -> usize {
        self.block_ends.partition_point(|&end| end <= row)
    }

    fn table(&self, at: usize, rows: Range<u64>) -> Result<Arc<dyn Table>, Fault> {
        let file = self.file(at)?;
        let Group { wanted, stored, .. } = &self.projection.groups[at];
        let loaded = match &file.parquet {
            Some(parquet) => parquet.load(rows, &mut None),
            None => {
                let start = file.map.blocks[self.block_of(rows.start)];
                ipc::batch_at(&file.object, start, stored, wanted)
            }
        };
        let Loaded::Table(table) = loaded? else { unreachable!("these formats load tables") };
        Ok(table)
    }

    /// The record of each of `rows`.
    fn records(&self, at: usize, rows: Range<u64>) -> Result<Vec<Bytes>, Fault> {
        let OpenFile { object, map, .. } = self.file(at)?;
        let compression = self.projection.manifest.compression;
        let start = |row: u64| match (compression, object.checksums()) {
            (None, Some(checksums)) => checksums.start(row as usize),
            _ => map.samples[row as usize],
        };
        let from = start(rows.start);
        let to = start(rows.end);
        let bytes = match compression {
            None => object.read(from..to)?,
            Some(compression) => {
                let block = self.block_of(rows.start);
                let packed = object.read(map.blocks[block]..map.blocks[block + 1])?;
                frames::decompress(compression, &packed, to - from)?.into()
            }
        };
        let within = |row| (start(row) - from) as usize;
        Ok(rows.map(|row| bytes.slice(within(row)..within(row + 1))).collect())
    }

    fn first_file(&self) -> Address {
        let file =
            &self.entry().files[self.projection.groups.first().map_or(0, |first| first.number)];
        self.projection.replicas.first().join(&file.path)
    }
}

impl Shard for PackedShard {
    fn name(&self) -> &str {
        &self.entry().name
    }

    fn size(&self) -> u64 {
        self.projection.groups.iter().map(|group| self.entry().files[group.number].bytes).sum()
    }

    fn is_remote(&self) -> bool {
        self.projection.is_remote()
    }

    fn has_remote_files(&self) -> bool {
        self.is_remote()
    }

    fn locate(&self, row: u64) -> String {
        format!("sample {row} of {}", self.first_file().place())
    }

    fn file_of(&self, _: u64) -> Option<Address> {
        Some(self.first_file())
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: self.entry().keys.0, sizes: self.entry().data_bytes, selection: 0 }
    }

    fn is_versioned(&self) -> bool {
        true
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let id = combine(hash_bytes(self.name().as_bytes()), row);
        Some(Provenance { id, stamp: self.entry().index.xxh3.0, listed: 0 })
    }

    fn rows(&self) -> u64 {
        self.entry().samples
    }

    fn access(&self) -> Access {
        match (self.projection.manifest.is_plain(), self.is_remote()) {
            (false, _) => Access::Blocks,
            (true, true) => Access::Ranges,
            (true, false) => Access::Direct,
        }
    }

    fn blocks(&self) -> Vec<Block> {
        let ShardEntry { samples, data_bytes, blocks, .. } = self.entry();
        let block = |rows| Block { rows, bytes: self.estimate_bytes(rows), continues: false };
        if !self.projection.manifest.is_plain() {
            return blocks.iter().copied().map(block).collect();
        }
        let before =
            |row| (u128::from(row) * u128::from(*data_bytes) / u128::from(*samples)) as u64;
        cut_into_blocks(*samples, false, before).into_iter().map(|even| block(even.rows)).collect()
    }

    /// An estimate from the mean until the index is loaded, since callers must not block.
    fn span(&self, rows: Range<u64>) -> Option<u64> {
        let exact = |file: &Lazy<OpenFile>| {
            let checksums = file.peek()?.object.checksums()?;
            Some(checksums.start(rows.end as usize) - checksums.start(rows.start as usize))
        };
        let span = || self.files.iter().map(exact).sum::<Option<u64>>();
        let mean = || self.estimate_bytes(rows.end - rows.start);
        self.projection.manifest.is_plain().then(|| span().unwrap_or_else(mean))
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let projection = self.projection.clone();
        let groups = 0..self.files.len();
        Ok(Loaded::Table(if self.is_tabular() {
            let tables = groups.map(|at| self.table(at, rows.clone())).collect::<Result<_, _>>()?;
            Arc::new(Tables { projection, tables })
        } else {
            let records =
                groups.map(|at| self.records(at, rows.clone())).collect::<Result<_, _>>()?;
            Arc::new(Records { projection, records })
        }))
    }

    fn is_tabular(&self) -> bool {
        self.projection.manifest.format.is_tabular()
    }
}

/// A block of each group.
struct Tables {
    projection: Arc<Projection>,
    tables: Vec<Arc<dyn Table>>,
}

impl Table for Tables {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        let (group, at) = self.projection.positions[field];
        self.tables[group].column(at)
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        let (group, at) = self.projection.positions[field];
        let column = &self.projection.groups[group].columns[at];
        arrow::restore(&column.kind, self.tables[group].value(at, row)?)
    }
}

/// The records of some rows in each group.
struct Records {
    projection: Arc<Projection>,
    records: Vec<Vec<Bytes>>,
}

impl Records {
    fn parse(&self, group: usize, row: usize) -> Result<Vec<Value>, Fault> {
        let record = &self.records[group][row];
        let group = &self.projection.groups[group];
        match self.projection.manifest.format {
            ShardFormat::Tar => tar::read(record, &group.members),
            _ => tfrecord::read(record, &group.columns),
        }
    }
}

impl Table for Records {
    fn column(&self, _: usize) -> Option<ArrayView<'_>> {
        None
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        let (group, at) = self.projection.positions[field];
        Ok(self.parse(group, row)?.swap_remove(at))
    }

    fn row(&self, _: usize, row: usize, values: &mut Vec<Value>) -> Result<(), Fault> {
        let groups = (0..self.records.len()).map(|group| self.parse(group, row));
        let mut groups = groups.collect::<Result<Vec<_>, _>>()?;
        let take =
            |&(group, at): &(usize, usize)| std::mem::replace(&mut groups[group][at], Value::Null);
        values.extend(self.projection.positions.iter().map(take));
        Ok(())
    }
}
