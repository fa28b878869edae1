//! A revision as a source. Its keys are those that the samples were packed with.

use std::path::PathBuf;
use std::sync::Arc;

use delegate::delegate;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Cacheable, Capabilities, Error, Fault, FileBacked, Fingerprint, Identity, KeyIndex, Provenance,
    Result, Schema, Scratch, Source, Summary, Value, parallel,
};
use feedline_format_core::projection::choose;
use feedline_store::sharded::{Shard, Sharded, Texts};
use feedline_store::{Lazy, Object, Origin, Replicas, Stores};

use crate::index::Index;
use crate::shard::{PackedShard, Projection};
use crate::{Manifest, directory};

/// The keys of one selected shard, loaded on first use.
struct ShardKeys {
    index: Index,
    /// The number of its first row here, and among all shards of the revision.
    start: u64,
    start_in_revision: u64,
    rows: u64,
    hashes: Lazy<Vec<u64>>,
    keys: Lazy<Texts>,
}

impl ShardKeys {
    fn hashes(&self) -> Result<&Vec<u64>, Fault> {
        self.hashes.get(|| self.index.hashes())
    }
}

pub struct Packed {
    shards: Sharded,
    shard_keys: Vec<ShardKeys>,
    projection: Arc<Projection>,
    directory: Object,
}

impl Packed {
    /// Opens the shards with the ascending `numbers`.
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
        summary.notes = notes;
        summary.revision = Some(manifest.revision);
        summary.shard_sizes = manifest.sizes();
        summary.partitioning = Some(manifest.by.to_string());
        let mut shard_keys = Vec::new();
        let mut start = 0;
        let mut start_in_revision = 0;
        for (number, shard) in manifest.shards.iter().enumerate() {
            if numbers.binary_search(&number).is_ok() {
                let index = Index::new(replicas, shard);
                let rows = shard.samples;
                let hashes = Lazy::default();
                let keys = Lazy::default();
                shard_keys.push(ShardKeys { index, start, start_in_revision, rows, hashes, keys });
                start += shard.samples;
            }
            start_in_revision += shard.samples;
        }
        let directory = manifest.key_directory.object(replicas, None);
        let projection = Projection::new(manifest, replicas.clone(), &fields);
        let shard =
            |&number: &usize| Box::new(PackedShard::new(&projection, number)) as Box<dyn Shard>;
        let identity = (summary.location.clone(), "packed".into());
        let shards = numbers.iter().map(shard).collect();
        let shards = Sharded::new(shards, None, schema, summary, identity, stores)?;
        Ok(Self { shards, shard_keys, projection, directory })
    }

    /// The keys of the shard that contains `row`, and the row's number there.
    fn part(&self, row: u64) -> (&ShardKeys, usize) {
        let part = &self.shard_keys[self.shard_keys.partition_point(|part| part.start <= row) - 1];
        (part, (row - part.start) as usize)
    }

    fn stored_key(&self, row: u64) -> Result<String, Fault> {
        let (part, row) = self.part(row);
        let keys = part.keys.get(|| part.index.keys())?;
        Ok(String::from_utf8_lossy(keys.get(row).unwrap_or_default()).into())
    }

    fn error(&self, fault: Fault) -> Error {
        Error::Source(format!("{}: {}", self.summary().location, fault.reason()))
    }
}

impl Source for Packed {
    delegate! {
        to self.shards {
            fn rows(&self) -> u64;
            fn schema(&self) -> &Schema;
            fn location(&self, row: u64) -> String;
            fn size(&self, row: u64) -> Option<u64>;
            fn fingerprint(&self) -> Fingerprint;
            fn summary(&self) -> &Summary;
        }
    }

    /// If the index is lost, the sample can still be named by its shard and row.
    fn key(&self, row: u64) -> String {
        self.stored_key(row).unwrap_or_else(|_| self.shards.key(row))
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, buffers: &mut Scratch) -> Result<(), Fault> {
        self.shards.read(row, values, buffers)
    }

    fn key_hash(&self, row: u64) -> u64 {
        self.key_text_hash(row)
    }

    fn capabilities(&self) -> Capabilities<'_> {
        self.shards.capabilities().with_keys(self).with_files(self).with_cacheable(self)
    }
}

impl KeyIndex for Packed {
    fn try_key(&self, row: u64) -> Result<String> {
        self.stored_key(row).map_err(|fault| self.error(fault))
    }

    fn key_without_fetch(&self, row: u64) -> String {
        let is_loaded = !self.projection.is_remote() || self.part(row).0.keys.peek().is_some();
        if is_loaded { self.key(row) } else { self.shards.key(row) }
    }

    fn splits(&self) -> u64 {
        self.projection.manifest.splits
    }

    fn key_text_hash(&self, row: u64) -> u64 {
        self.try_key_hash(row).unwrap_or(0)
    }

    fn try_key_hash(&self, row: u64) -> Result<u64, Fault> {
        let (part, row) = self.part(row);
        part.hashes().map(|hashes| hashes[row])
    }

    fn key_hash_without_fetch(&self, row: u64) -> Option<u64> {
        let is_loaded = !self.projection.is_remote() || self.part(row).0.hashes.peek().is_some();
        is_loaded.then(|| self.try_key_hash(row).ok())?
    }

    fn fetch_key_hashes(&self) -> Result<()> {
        let each = parallel::map(&self.shard_keys, |part| part.hashes().map(drop));
        each.into_iter().collect::<Result<_, _>>().map_err(|fault| self.error(fault))
    }

    fn find(&self, key: &str) -> Result<Option<u64>> {
        let samples = self.projection.manifest.samples();
        let hash = hash_bytes(key.as_bytes());
        let candidates = directory::find(&self.directory, samples, hash);
        for found in candidates.map_err(|fault| self.error(fault))? {
            let after = self.shard_keys.partition_point(|part| part.start_in_revision <= found);
            let is_inside = |part: &&ShardKeys| found - part.start_in_revision < part.rows;
            let Some(part) = self.shard_keys[..after].last().filter(is_inside) else { continue };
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

impl Cacheable for Packed {
    fn identity(&self) -> Identity {
        self.shards.identity()
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        self.shards.provenance(row)
    }

    fn version(&self) -> Option<u64> {
        Some(self.projection.manifest.data_files().map(|file| file.xxh3.0).fold(0, combine))
    }
}
