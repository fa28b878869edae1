//! A revision as a source. Its keys are those that the samples were packed with.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, Block, BlockPin, BlockStorage, ByteCache, Cacheable, Capabilities, Columnar, Error,
    Fault, FileBacked, Fingerprint, Gathered, Identity, KeyIndex, Provenance, Result, Schema,
    ScratchBuffers, Shards, Source, Summary, Traffic, Value,
};
use feedline_format_core::projection::choose;
use feedline_store::sharded::{Shard, Sharded, Texts};
use feedline_store::{Lazy, Object, Origin, Replicas, Stores, parallel};

use crate::index::Index;
use crate::shard::{PackedShard, Reading};
use crate::{Manifest, directory};

/// A shard that is read.
struct Part {
    index: Index,
    /// The number of its first row here, and among all shards of the revision.
    start: u64,
    start_in_revision: u64,
    rows: u64,
    hashes: Lazy<Vec<u64>>,
    keys: Lazy<Texts>,
}

impl Part {
    fn hashes(&self) -> Result<&Vec<u64>, Fault> {
        self.hashes.get(|| self.index.hashes())
    }

    fn keys(&self) -> Result<&Texts, Fault> {
        self.keys.get(|| self.index.keys())
    }
}

pub struct Packed {
    shards: Sharded,
    parts: Vec<Part>,
    reading: Arc<Reading>,
    directory: Object,
}

impl Packed {
    /// The shards with the rising `numbers`.
    pub fn new(
        manifest: Manifest,
        numbers: &[usize],
        columns: Option<&[String]>,
        (replicas, stores): (&Arc<Replicas>, &Arc<Stores>),
        notes: Vec<String>,
    ) -> Result<Self> {
        let mut schema = manifest.schema();
        let fields = choose(&mut schema, columns)?;
        let origin = Origin::folder(stores, replicas.first().clone());
        schema.home = origin.with_remote_mirror(replicas.any_is_remote()).home();
        let mut summary =
            Summary::new(manifest.format.as_read().name(), replicas.first().place(), 0);
        (summary.notes, summary.revision) = (notes, Some(manifest.revision));
        (summary.shard_sizes, summary.partitioning) =
            (manifest.sizes(), Some(manifest.by.to_string()));
        let mut parts = Vec::new();
        let mut start = 0;
        let mut start_in_revision = 0;
        for (number, shard) in manifest.shards.iter().enumerate() {
            if numbers.binary_search(&number).is_ok() {
                let index = Index::new(replicas, shard);
                let (hashes, keys) = Default::default();
                parts.push(Part {
                    index,
                    start,
                    start_in_revision,
                    rows: shard.samples,
                    hashes,
                    keys,
                });
                start += shard.samples;
            }
            start_in_revision += shard.samples;
        }
        let file = &manifest.key_directory;
        let directory = replicas.known(&file.path, (file.bytes, file.xxh3.0), None);
        let reading = Reading::new(manifest, replicas.clone(), &fields);
        let shard =
            |&number: &usize| Box::new(PackedShard::new(&reading, number)) as Box<dyn Shard>;
        let identity = (summary.location.clone(), "packed".into());
        let shards = Sharded::new(
            numbers.iter().map(shard).collect(),
            None,
            schema,
            summary,
            identity,
            stores,
        )?;
        Ok(Self { shards, parts, reading, directory })
    }

    /// The part that has `row`, and the row's number there.
    fn part(&self, row: u64) -> (&Part, usize) {
        let part = &self.parts[self.parts.partition_point(|part| part.start <= row) - 1];
        (part, (row - part.start) as usize)
    }

    fn own_key(&self, row: u64) -> Result<String, Fault> {
        let (part, row) = self.part(row);
        Ok(String::from_utf8_lossy(part.keys()?.get(row).unwrap_or_default()).into())
    }

    fn error(&self, fault: Fault) -> Error {
        Error::Source(format!("{}: {}", self.summary().location, fault.reason()))
    }
}

impl Source for Packed {
    fn rows(&self) -> u64 {
        self.shards.rows()
    }

    fn schema(&self) -> &Schema {
        self.shards.schema()
    }

    /// If the index is lost, the sample can still be named by its shard and row.
    fn key(&self, row: u64) -> String {
        self.own_key(row).unwrap_or_else(|_| self.shards.key(row))
    }

    fn location(&self, row: u64) -> String {
        self.shards.location(row)
    }

    fn size(&self, row: u64) -> Option<u64> {
        self.shards.size(row)
    }

    fn read(
        &self,
        row: u64,
        values: &mut Vec<Value>,
        scratch: &mut ScratchBuffers,
    ) -> Result<(), Fault> {
        self.shards.read(row, values, scratch)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.shards.fingerprint()
    }

    fn summary(&self) -> &Summary {
        self.shards.summary()
    }

    fn key_hash(&self, row: u64) -> u64 {
        self.key_text_hash(row)
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            keys: Some(self),
            files: Some(self),
            storage: Some(self),
            columnar: Some(self),
            cacheable: Some(self),
            ..Capabilities::default()
        }
    }
}

impl KeyIndex for Packed {
    fn try_key(&self, row: u64) -> Result<String> {
        self.own_key(row).map_err(|fault| self.error(fault))
    }

    fn key_without_fetch(&self, row: u64) -> String {
        let is_at_hand = !self.is_remote() || self.part(row).0.keys.peek().is_some();
        if is_at_hand { self.key(row) } else { self.shards.key(row) }
    }

    fn splits(&self) -> u64 {
        self.reading.manifest.splits
    }

    fn key_text_hash(&self, row: u64) -> u64 {
        self.try_key_hash(row).unwrap_or(0)
    }

    fn try_key_hash(&self, row: u64) -> Result<u64, Fault> {
        let (part, row) = self.part(row);
        part.hashes().map(|hashes| hashes[row])
    }

    fn key_hash_without_fetch(&self, row: u64) -> Option<u64> {
        let is_at_hand = !self.is_remote() || self.part(row).0.hashes.peek().is_some();
        is_at_hand.then(|| self.try_key_hash(row).ok())?
    }

    fn fetch_key_hashes(&self) -> Result<()> {
        let each = parallel::map(&self.parts, |part| part.hashes().map(drop));
        each.into_iter().collect::<Result<_, _>>().map_err(|fault| self.error(fault))
    }

    fn find(&self, key: &str) -> Result<Option<u64>> {
        let samples = self.reading.manifest.samples();
        let hash = hash_bytes(key.as_bytes());
        for found in
            directory::find(&self.directory, samples, hash).map_err(|fault| self.error(fault))?
        {
            let before =
                &self.parts[..self.parts.partition_point(|part| part.start_in_revision <= found)];
            let Some(part) =
                before.last().filter(|part| found - part.start_in_revision < part.rows)
            else {
                continue;
            };
            let row = part.start + (found - part.start_in_revision);
            if self.try_key(row)? == key {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }
}

impl FileBacked for Packed {
    fn local_file(&self, row: u64) -> Option<PathBuf> {
        self.shards.local_file(row)
    }
}

impl BlockStorage for Packed {
    fn access(&self) -> Access {
        self.shards.access()
    }

    fn is_remote(&self) -> bool {
        self.reading.is_remote()
    }

    fn blocks(&self) -> Vec<Block> {
        self.shards.blocks()
    }

    fn pin(&self, rows: &[Range<u64>], holds: &mut Vec<BlockPin>) {
        self.shards.pin(rows, holds);
    }

    fn traffic(&self) -> Traffic {
        self.shards.traffic()
    }

    fn shards(&self) -> Vec<&dyn Shards> {
        self.shards.shards()
    }

    fn shard_of(&self, row: u64) -> Option<usize> {
        self.shards.shard_of(row)
    }

    fn take_warnings(&self) -> Vec<String> {
        self.shards.take_warnings()
    }

    fn has_remote_files(&self) -> bool {
        self.is_remote()
    }

    fn cache_bytes_in(&self, cache: Option<Weak<dyn ByteCache>>) {
        self.shards.cache_bytes_in(cache);
    }
}

impl Columnar for Packed {
    fn is_tabular(&self) -> bool {
        self.shards.is_tabular()
    }

    fn gather(&self, rows: &[u64], into: &mut Gathered) -> Result<(), Fault> {
        self.shards.gather(rows, into)
    }
}

impl Cacheable for Packed {
    fn identity(&self) -> Identity {
        self.shards.identity()
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        self.shards.provenance(row)
    }

    fn version(&self) -> Option<u64> {
        Some(self.reading.manifest.data_files().map(|file| file.xxh3.0).fold(0, combine))
    }
}
