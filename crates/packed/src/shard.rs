//! Reading one packed shard. Nothing of it is touched until a row is wanted.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Fault, Fingerprint, Provenance, Schema, Table, Value,
};
use feedline_formats::{arrow as ipc, parquet};
use feedline_store::sharded::{Cursor, Loaded, Shard, cut_into_blocks};
use feedline_store::{Address, Lazy, Object, Replicas};

use crate::codec::{arrow, frames, tar, tfrecord};
use crate::index::{Index, Map};
use crate::{Column, Manifest, ShardEntry, ShardFormat};

/// What all shards of an opened dataset share.
pub struct Reading {
    pub manifest: Manifest,
    pub replicas: Arc<Replicas>,
    /// Only those that have a wanted field.
    groups: Vec<Group>,
    /// For each wanted field, its group and its number there.
    places: Vec<(usize, usize)>,
}

struct Group {
    number: usize,
    /// The wanted ones, in the three forms that the formats take.
    columns: Vec<Column>,
    members: Vec<tar::Member>,
    wanted: Arc<Schema>,
    /// All its columns, as an Arrow file has them.
    stored: SchemaRef,
}

impl Reading {
    /// `fields` are numbers of the manifest's columns.
    pub fn new(manifest: Manifest, replicas: Arc<Replicas>, fields: &[usize]) -> Arc<Self> {
        let mut groups = Vec::new();
        let mut places = vec![(0, 0); fields.len()];
        for number in 0..manifest.column_groups.len() {
            let mut columns = Vec::new();
            for (at, column) in manifest.columns_of(number) {
                if let Some(field) = fields.iter().position(|&wanted| wanted == at) {
                    places[field] = (groups.len(), columns.len());
                    columns.push(column.clone());
                }
            }
            groups.extend((!columns.is_empty()).then(|| Group {
                number,
                members: columns.iter().map(tar::Member::new).collect(),
                wanted: Arc::new(Schema::new(columns.iter().map(Column::field).collect())),
                stored: arrow::schema(manifest.columns_of(number).map(|own| own.1)),
                columns,
            }));
        }
        Arc::new(Self { manifest, replicas, groups, places })
    }

    fn column(&self, field: usize) -> &Column {
        let (group, at) = self.places[field];
        &self.groups[group].columns[at]
    }

    pub fn is_remote(&self) -> bool {
        self.replicas.first().local().is_none()
    }
}

struct OpenFile {
    object: Arc<Object>,
    /// Its checks are the object's now.
    map: Map,
    parquet: Option<Box<dyn Shard>>,
}

pub struct PackedShard {
    reading: Arc<Reading>,
    number: usize,
    /// The row that each block ends before, unless the files are plain.
    block_ends: Vec<u64>,
    files: Vec<Lazy<OpenFile>>,
}

impl PackedShard {
    pub fn new(reading: &Arc<Reading>, number: usize) -> Self {
        let ends = reading.manifest.shards[number].blocks.iter().scan(0, |end, rows| {
            *end += rows;
            Some(*end)
        });
        let files = reading.groups.iter().map(|_| Lazy::default()).collect();
        Self { reading: reading.clone(), number, block_ends: ends.collect(), files }
    }

    fn entry(&self) -> &ShardEntry {
        &self.reading.manifest.shards[self.number]
    }

    /// About the bytes of `rows` rows in the wanted groups, before compression.
    fn share(&self, rows: u64) -> u64 {
        let entry = self.entry();
        let all = entry.files.iter().map(|file| file.bytes).sum::<u64>().max(1);
        let part = self.size() as f64 / all as f64 * rows as f64 / entry.samples as f64;
        (entry.data_bytes as f64 * part) as u64
    }

    fn file(&self, at: usize) -> Result<&OpenFile, Fault> {
        let Reading { manifest, replicas, groups, .. } = &*self.reading;
        let entry = self.entry();
        self.files[at].get(|| {
            let Group { number, wanted, .. } = &groups[at];
            let file = &entry.files[*number];
            let mut map = Index::new(replicas, entry).map(*number)?;
            if !map.fits(manifest, entry, file.bytes) {
                let reason = format!("the manifest and the index of {} disagree", file.path);
                return Err(Fault::bad_data(reason));
            }
            let checks = Some(std::mem::take(&mut map.checks));
            let object = Arc::new(replicas.known(&file.path, (file.bytes, file.xxh3.0), checks));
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
        let Group { wanted, stored, .. } = &self.reading.groups[at];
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
        let compression = self.reading.manifest.compression;
        let start = |row: u64| match (compression, object.checks()) {
            (None, Some(checks)) => checks.start(row as usize),
            _ => map.samples[row as usize],
        };
        let from = start(rows.start);
        let to = start(rows.end);
        let bytes = match compression {
            None => object.read(from..to)?,
            Some(compression) => {
                let block = self.block_of(rows.start);
                let packed = object.read(map.blocks[block]..map.blocks[block + 1])?;
                frames::unpack(compression, &packed, to - from)?.into()
            }
        };
        let within = |row| (start(row) - from) as usize;
        Ok(rows.map(|row| bytes.slice(within(row)..within(row + 1))).collect())
    }

    fn first_file(&self) -> Address {
        let file = &self.entry().files[self.reading.groups.first().map_or(0, |first| first.number)];
        self.reading.replicas.first().join(&file.path)
    }
}

impl Shard for PackedShard {
    fn object(&self) -> Option<&Object> {
        None
    }

    fn name(&self) -> &str {
        &self.entry().name
    }

    fn size(&self) -> u64 {
        self.reading.groups.iter().map(|group| self.entry().files[group.number].bytes).sum()
    }

    fn is_remote(&self) -> bool {
        self.reading.is_remote()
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
        match (self.reading.manifest.is_plain(), self.is_remote()) {
            (false, _) => Access::Blocks,
            (true, true) => Access::Ranges,
            (true, false) => Access::Direct,
        }
    }

    fn blocks(&self) -> Vec<Block> {
        let ShardEntry { samples, data_bytes, blocks, .. } = self.entry();
        let block = |rows| Block { rows, bytes: self.share(rows), continues: false };
        if !self.reading.manifest.is_plain() {
            return blocks.iter().copied().map(block).collect();
        }
        let before =
            |row| (u128::from(row) * u128::from(*data_bytes) / u128::from(*samples)) as u64;
        cut_into_blocks(*samples, false, before).into_iter().map(|even| block(even.rows)).collect()
    }

    /// It is the mean until the index has come, since those who ask must not wait.
    fn span(&self, rows: Range<u64>) -> Option<u64> {
        let exact = |file: &Lazy<OpenFile>| {
            let checks = file.peek()?.object.checks()?;
            Some(checks.start(rows.end as usize) - checks.start(rows.start as usize))
        };
        let span = || self.files.iter().map(exact).sum::<Option<u64>>();
        let mean = || self.share(rows.end - rows.start);
        self.reading.manifest.is_plain().then(|| span().unwrap_or_else(mean))
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let reading = self.reading.clone();
        let groups = 0..self.files.len();
        Ok(Loaded::Table(if self.is_tabular() {
            let tables = groups.map(|at| self.table(at, rows.clone())).collect::<Result<_, _>>()?;
            Arc::new(Tables { reading, tables })
        } else {
            let records =
                groups.map(|at| self.records(at, rows.clone())).collect::<Result<_, _>>()?;
            Arc::new(Records { reading, records })
        }))
    }

    fn is_tabular(&self) -> bool {
        self.reading.manifest.format.is_tabular()
    }
}

/// A block of each group.
struct Tables {
    reading: Arc<Reading>,
    tables: Vec<Arc<dyn Table>>,
}

impl Table for Tables {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        let (group, at) = self.reading.places[field];
        self.tables[group].column(at)
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        let (group, at) = self.reading.places[field];
        arrow::restore(&self.reading.column(field).kind, self.tables[group].value(at, row)?)
    }
}

/// The records of some rows in each group.
struct Records {
    reading: Arc<Reading>,
    records: Vec<Vec<Bytes>>,
}

impl Records {
    fn parse(&self, group: usize, row: usize) -> Result<Vec<Value>, Fault> {
        let record = &self.records[group][row];
        let group = &self.reading.groups[group];
        match self.reading.manifest.format {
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
        let (group, at) = self.reading.places[field];
        Ok(self.parse(group, row)?.swap_remove(at))
    }

    fn row(&self, _: usize, row: usize, values: &mut Vec<Value>) -> Result<(), Fault> {
        let groups = (0..self.records.len()).map(|group| self.parse(group, row));
        let mut groups = groups.collect::<Result<Vec<_>, _>>()?;
        let take =
            |&(group, at): &(usize, usize)| std::mem::replace(&mut groups[group][at], Value::Null);
        values.extend(self.reading.places.iter().map(take));
        Ok(())
    }
}
