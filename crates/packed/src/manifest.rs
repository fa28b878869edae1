//! One revision of a packed dataset, as JSON that ends in its own checksum.

use std::collections::BTreeMap;
use std::fmt;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Result, Schema};
use feedline_format_core::scalar::Scalar;
use feedline_store::climbs_on_the_web;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{Column, Compression, Partitioning, ShardFormat};

pub const VERSION: u32 = 1;
const CHECKSUM_LINE: &str = "  \"checksum\": ";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    /// A random number that all its revisions and copies share.
    pub dataset: Checksum,
    pub revision: u64,
    /// When it was committed, and a random number by which its writer knows it.
    pub written: String,
    pub writer: Checksum,
    pub format: ShardFormat,
    pub compression: Option<Compression>,
    pub by: Partitioning,
    /// The number of hash partitions. Each has one shard, or more after an append.
    pub partitions: Option<u64>,
    /// The `data_bytes` that a new shard should have.
    pub shard_size: u64,
    /// Whether that only follows from a number of shards that was asked for.
    pub shard_size_is_derived: bool,
    /// The field that the keys are taken from.
    pub key_field: Option<String>,
    /// How many splits the first samples had come through, so that a further one hashes afresh.
    pub splits: u64,
    /// The lost shards that each parity group can make up for.
    pub parity: usize,
    pub columns: Vec<Column>,
    /// Each shard has a file for each of them.
    pub column_groups: Vec<ColumnGroup>,
    pub shards: Vec<ShardEntry>,
    pub parity_groups: Vec<ParityGroup>,
    pub key_directory: FileEntry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnGroup {
    /// The folder of its files. It is empty if there is only one group.
    pub name: String,
    pub fields: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileEntry {
    /// From the dataset's folder.
    pub path: String,
    pub bytes: u64,
    pub xxh3: Checksum,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardEntry {
    pub name: String,
    pub samples: u64,
    /// About the bytes of its samples before compression.
    pub data_bytes: u64,
    /// A hash of its keys, in order.
    pub keys: Checksum,
    pub files: Vec<FileEntry>,
    pub index: FileEntry,
    /// Where each section of the index ends.
    pub sections: Vec<u64>,
    /// The samples of each block, if blocks must be read whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<u64>,
    /// The least and the greatest value of the partitioning's field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<[Json; 2]>,
    /// Its values under a directory. The stored form has them in one table for all shards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Json>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParityGroup {
    pub shards: Vec<String>,
    pub files: Vec<FileEntry>,
}

/// It is written in hexadecimal, since many readers of JSON round large numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Checksum(pub u64);

impl From<Checksum> for String {
    fn from(checksum: Checksum) -> Self {
        format!("{:016x}", checksum.0)
    }
}

impl TryFrom<String> for Checksum {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

impl ShardEntry {
    /// Its files, and then its index.
    pub fn all_files(&self) -> impl Iterator<Item = &FileEntry> {
        self.files.iter().chain([&self.index])
    }

    pub fn bounds(&self) -> Option<[Scalar; 2]> {
        self.range.as_ref().map(|range| range.each_ref().map(Scalar::from_json))
    }
}

/// Whether `path` stays within the folder that it starts from.
pub fn stays_inside(path: &str) -> bool {
    !path.is_empty()
        && !path.starts_with(['/', '\\'])
        && !path.split(['/', '\\']).any(|part| part == "..")
}

fn total(mut counts: impl Iterator<Item = u64>) -> Option<u64> {
    counts.try_fold(0, u64::checked_add)
}

impl Manifest {
    pub fn samples(&self) -> u64 {
        self.shards.iter().map(|shard| shard.samples).sum()
    }

    pub fn data_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.data_bytes).sum()
    }

    /// The data bytes of each shard, or of each hash partition that has any.
    pub fn sizes(&self) -> Vec<u64> {
        let mut sizes = BTreeMap::new();
        for (number, shard) in (0..).zip(&self.shards) {
            *sizes.entry(shard.partition.unwrap_or(number)).or_default() += shard.data_bytes;
        }
        sizes.into_values().collect()
    }

    pub fn data_files(&self) -> impl Iterator<Item = &FileEntry> {
        self.shards.iter().flat_map(|shard| &shard.files)
    }

    pub fn all_files(&self) -> impl Iterator<Item = &FileEntry> {
        let parity = self.parity_groups.iter().flat_map(|group| &group.files);
        self.shards
            .iter()
            .flat_map(ShardEntry::all_files)
            .chain(parity)
            .chain([&self.key_directory])
    }

    pub fn schema(&self) -> Schema {
        Schema::new(self.columns.iter().map(Column::field).collect())
    }

    /// Each column of `group`, with its number among all.
    pub fn columns_of(&self, group: usize) -> impl Iterator<Item = (usize, &Column)> {
        let fields = &self.column_groups[group].fields;
        self.columns.iter().enumerate().filter(|(_, column)| fields.contains(&column.name))
    }

    /// Whether any sample can be read without its neighbours.
    pub fn is_plain(&self) -> bool {
        !self.format.is_tabular() && self.compression.is_none()
    }

    /// A checksum does not vouch for a manifest that another program wrote.
    fn is_coherent(&self) -> bool {
        let is_whole = |shard: &ShardEntry| {
            let has_its_blocks = match self.is_plain() {
                true => shard.blocks.is_empty(),
                false => total(shard.blocks.iter().copied()) == Some(shard.samples),
            };
            has_its_blocks
                && !shard.blocks.contains(&0)
                && shard.files.len() == self.column_groups.len()
                && crate::index::fits(shard)
        };
        let has_one_group = |column: &Column| {
            let groups = self.column_groups.iter();
            groups.filter(|group| group.fields.contains(&column.name)).count() == 1
        };
        let counts = self.shards.iter().flat_map(|shard| [shard.samples, shard.data_bytes]);
        let is_known = |name: &String| self.shards.iter().any(|shard| shard.name == *name);
        let is_inside = |path: &str| stays_inside(path) && !climbs_on_the_web(path);
        // Appending and repairing write files under these names.
        let groups = self.column_groups.iter().map(|group| &group.name);
        let mut names = groups.chain(self.shards.iter().map(|shard| &shard.name));
        self.all_files().all(|file| is_inside(&file.path))
            && names.all(|name| name.is_empty() || is_inside(name))
            && total(counts.chain(self.all_files().map(|file| file.bytes))).is_some()
            && self.columns.iter().all(has_one_group)
            && self.shards.iter().all(is_whole)
            && self.parity_groups.iter().all(|group| group.shards.first().is_some_and(is_known))
    }

    /// What stands in for a revision that was removed, so that its number is never used again.
    pub fn tombstone() -> String {
        sealed(json!({"version": VERSION, "removed": true}))
    }

    /// `None` for a tombstone.
    pub fn read(bytes: &[u8], place: &str) -> Result<Option<Self>> {
        let damaged = |why: &dyn fmt::Display| Error::BadData(format!("{place} is damaged: {why}"));
        let mut whole: Json = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        if whole["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err(Error::Source(format!(
                "{place} has format version {}, and this Feedline reads up to {VERSION}; upgrade it",
                whole["version"]
            )));
        }
        let body = &bytes[..memchr::memmem::rfind(bytes, CHECKSUM_LINE.as_bytes()).unwrap_or(0)];
        if whole["checksum"] != String::from(Checksum(hash_bytes(body))) {
            return Err(damaged(&"its checksum is wrong"));
        }
        if whole["removed"] == true {
            return Ok(None);
        }
        let table: Option<Vec<(Json, Vec<usize>)>> =
            serde_json::from_value(whole["directory"].take()).map_err(|error| damaged(&error))?;
        let mut manifest: Self = serde_json::from_value(whole).map_err(|error| damaged(&error))?;
        for (value, shards) in table.into_iter().flatten() {
            for shard in shards {
                manifest
                    .shards
                    .get_mut(shard)
                    .into_iter()
                    .for_each(|own| own.values.push(value.clone()));
            }
        }
        Some(manifest)
            .filter(Self::is_coherent)
            .map(Some)
            .ok_or_else(|| damaged(&"its parts disagree"))
    }

    pub fn to_text(&self) -> String {
        let mut own = self.clone();
        let mut table = BTreeMap::<Scalar, Vec<usize>>::new();
        for (number, shard) in own.shards.iter_mut().enumerate() {
            for value in shard.values.drain(..) {
                table.entry(Scalar::from_json(&value)).or_default().push(number);
            }
        }
        let bytes: u64 = self.data_files().map(|file| file.bytes).sum();
        let mut whole = json!({"version": VERSION, "samples": self.samples(), "bytes": bytes});
        for (name, value) in json!(own).as_object_mut().into_iter().flatten() {
            whole[name] = value.take();
        }
        if matches!(self.by, Partitioning::Directory(_)) {
            whole["directory"] =
                table.iter().map(|(value, all)| json!([value.to_json(), all])).collect();
        }
        sealed(whole)
    }
}

/// A line for each entry and for each item of a list, and then the checksum of those lines.
fn sealed(whole: Json) -> String {
    let mut text = String::from("{\n");
    for (name, value) in whole.as_object().into_iter().flatten() {
        let value = match value.as_array().filter(|items| !items.is_empty()) {
            Some(items) => {
                let lines: Vec<String> = items.iter().map(|item| format!("    {item}")).collect();
                format!("[\n{}\n  ]", lines.join(",\n"))
            }
            None => value.to_string(),
        };
        text += &format!("  \"{name}\": {value},\n");
    }
    format!("{text}{CHECKSUM_LINE}{}\n}}\n", json!(Checksum(hash_bytes(text.as_bytes()))))
}
