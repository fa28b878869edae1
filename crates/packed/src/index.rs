//! The index file of each shard: its keys, its samples' offsets, and the checksums of its spans.
//!
//! It has sections, each with a hash at its end, so that a reader fetches only what it needs.

use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::hash_bytes;
use feedline_core::{Fault, Result};
use feedline_format_core::scalar::Scalar;
use feedline_store::sharded::Texts;
use feedline_store::{Object, Replicas, SpanChecksums, Upload, write_error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::index_layout::{FIRST_MAP, HASHES, KEYS, MAGIC, MEASURES};
use crate::{Manifest, ShardEntry, ShardFormat};

/// The sizes and values that samples are partitioned by.
#[derive(Default, Serialize, Deserialize)]
pub struct Measures {
    pub weights: Vec<u32>,
    /// Empty unless the partitioning has a field.
    pub values: Vec<Scalar>,
}

/// The layout of one of the shard's files. In a plain one, each checksummed span is a sample.
#[derive(Default, Serialize, Deserialize)]
pub struct FileMap {
    pub checksums: SpanChecksums,
    /// Where each block starts in the file, and then where the last one ends.
    pub blocks: Vec<u64>,
    /// In a compressed file of records, the same for each sample after decompression.
    pub samples: Vec<u64>,
}

impl FileMap {
    /// Whether it has offsets for everything that `manifest` says of a file of `shard`, `bytes`
    /// long.
    pub fn fits(&self, manifest: &Manifest, shard: &ShardEntry, bytes: u64) -> bool {
        let has_blocks = self.blocks.len() == shard.blocks.len() + 1;
        let has_offsets = match (manifest.format, manifest.compression) {
            (ShardFormat::Parquet, _) => true,
            (ShardFormat::Arrow, _) => has_blocks,
            (_, Some(_)) => has_blocks && self.samples.len() as u64 == shard.samples + 1,
            (_, None) => self.checksums.ends.len() as u64 >= shard.samples,
        };
        has_offsets && self.checksums.start(self.checksums.ends.len()) == bytes
    }
}

#[derive(Default)]
pub struct Contents {
    /// Eight bytes for each key.
    pub hashes: Vec<[u8; 8]>,
    pub measures: Measures,
    pub keys: Texts,
    pub maps: Vec<FileMap>,
}

fn serialize(section: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(section).expect("a section is plain data")
}

impl Contents {
    /// Returns where each section ends.
    pub fn write(&self, file: &mut Upload) -> Result<Vec<u64>> {
        let keys = zstd::bulk::compress(&serialize(&self.keys), 1).map_err(write_error)?;
        let sections = [serialize(&self.hashes), serialize(&self.measures), keys];
        file.add(MAGIC)?;
        let mut ends = Vec::new();
        for section in sections.into_iter().chain(self.maps.iter().map(serialize)) {
            file.add(&section)?;
            file.add(&hash_bytes(&section).to_le_bytes())?;
            ends.push(file.bytes());
        }
        Ok(ends)
    }
}

pub struct Index {
    object: Object,
    ends: Vec<u64>,
}

impl Index {
    pub fn new(replicas: &Arc<Replicas>, shard: &ShardEntry) -> Self {
        Self { object: shard.index.object(replicas, None), ends: shard.sections.clone() }
    }

    fn section<T: DeserializeOwned>(&self, number: usize) -> Result<T, Fault> {
        let start = number.checked_sub(1).map_or(MAGIC.len() as u64, |before| self.ends[before]);
        let parse = |bytes: Bytes| {
            let (body, hash) = bytes.split_last_chunk::<8>()?;
            match number {
                _ if hash_bytes(body).to_le_bytes() != *hash => None,
                KEYS => postcard::from_bytes(&zstd::decode_all(body).ok()?).ok(),
                _ => postcard::from_bytes(body).ok(),
            }
        };
        self.object.read_verified(start..self.ends[number], parse)
    }

    pub fn hashes(&self) -> Result<Vec<u64>, Fault> {
        Ok(self.section::<Vec<[u8; 8]>>(HASHES)?.into_iter().map(u64::from_le_bytes).collect())
    }

    pub fn measures(&self) -> Result<Measures, Fault> {
        self.section(MEASURES)
    }

    pub fn keys(&self) -> Result<Texts, Fault> {
        self.section(KEYS)
    }

    pub fn map(&self, group: usize) -> Result<FileMap, Fault> {
        self.section(FIRST_MAP + group)
    }
}
