//! The file beside each shard: its keys, where its samples lie, and the checksums of its parts.
//!
//! It has sections, each with a hash at its end, so that a reader fetches only what it needs.

use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::hash_bytes;
use feedline_core::{Fault, Result};
use feedline_format_core::scalar::Scalar;
use feedline_store::sharded::Texts;
use feedline_store::{Checks, Object, Replicas, Upload, write_error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Manifest, ShardEntry, ShardFormat};

/// Its last byte is the version of the layout.
const MAGIC: &[u8] = b"feedline shard index \x01";
const HASHES: usize = 0;
const MEASURES: usize = 1;
const KEYS: usize = 2;
/// A map follows for each column group.
const FIRST_MAP: usize = 3;

/// What a partitioning goes by.
#[derive(Default, Serialize, Deserialize)]
pub struct Measures {
    pub weights: Vec<u32>,
    /// They are there if it has a field.
    pub values: Vec<Scalar>,
}

/// One file of the shard. In a plain one, each span of the checks is a sample.
#[derive(Default, Serialize, Deserialize)]
pub struct Map {
    pub checks: Checks,
    /// Where each block starts in the file, and then where the last one ends.
    pub blocks: Vec<u64>,
    /// In a compressed file of records, the same for each sample once it is unpacked.
    pub samples: Vec<u64>,
}

impl Map {
    /// Whether it has a place for all that `manifest` says of a file of `shard`, `bytes` long.
    pub fn fits(&self, manifest: &Manifest, shard: &ShardEntry, bytes: u64) -> bool {
        let has_blocks = self.blocks.len() == shard.blocks.len() + 1;
        let has_places = match (manifest.format, manifest.compression) {
            (ShardFormat::Parquet, _) => true,
            (ShardFormat::Arrow, _) => has_blocks,
            (_, Some(_)) => has_blocks && self.samples.len() as u64 == shard.samples + 1,
            (_, None) => self.checks.ends.len() as u64 >= shard.samples,
        };
        has_places && self.checks.start(self.checks.ends.len()) == bytes
    }
}

/// Whether the sections of the index of `shard` are those that its files and samples call for.
pub fn fits(shard: &ShardEntry) -> bool {
    // The count before the hashes takes less than a word, and the section's hash takes one.
    let words = |end: u64| end.saturating_sub(MAGIC.len() as u64) / 8;
    shard.sections.len() == FIRST_MAP + shard.files.len()
        && shard.sections.is_sorted()
        && shard.sections.last() == Some(&shard.index.bytes)
        && words(shard.sections[HASHES]).checked_sub(1) == Some(shard.samples)
}

#[derive(Default)]
pub struct Contents {
    /// Eight bytes for each key.
    pub hashes: Vec<[u8; 8]>,
    pub measures: Measures,
    pub keys: Texts,
    pub maps: Vec<Map>,
}

fn flat(section: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(section).expect("a section is plain data")
}

impl Contents {
    /// Gives where each section ends.
    pub fn write(&self, file: &mut Upload) -> Result<Vec<u64>> {
        let keys = zstd::bulk::compress(&flat(&self.keys), 1).map_err(write_error)?;
        let sections = [flat(&self.hashes), flat(&self.measures), keys];
        file.add(MAGIC)?;
        let ends = sections.into_iter().chain(self.maps.iter().map(flat)).map(|section| {
            file.add(&section)?;
            file.add(&hash_bytes(&section).to_le_bytes()).map(|()| file.bytes())
        });
        ends.collect()
    }
}

pub struct Index {
    object: Object,
    ends: Vec<u64>,
}

impl Index {
    pub fn new(replicas: &Arc<Replicas>, shard: &ShardEntry) -> Self {
        let file = &shard.index;
        Self {
            object: replicas.known(&file.path, (file.bytes, file.xxh3.0), None),
            ends: shard.sections.clone(),
        }
    }

    fn section<T: DeserializeOwned>(&self, number: usize) -> Result<T, Fault> {
        let start = number.checked_sub(1).map_or(MAGIC.len() as u64, |before| self.ends[before]);
        let parse = |bytes: Bytes| {
            let (body, hash) = bytes.split_last_chunk::<8>()?;
            (hash_bytes(body).to_le_bytes() == *hash).then_some(())?;
            match number {
                KEYS => postcard::from_bytes(&zstd::decode_all(body).ok()?).ok(),
                _ => postcard::from_bytes(body).ok(),
            }
        };
        self.object.read_checked(start..self.ends[number], parse)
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

    pub fn map(&self, group: usize) -> Result<Map, Fault> {
        self.section(FIRST_MAP + group)
    }
}
