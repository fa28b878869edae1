//! One revision of a packed dataset, as JSON that ends in its own checksum.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Result, Schema};
use feedline_format_core::scalar::Scalar;
use feedline_store::{Object, Replicas, SpanChecksums, has_web_traversal};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::index_layout::{FIRST_MAP, HASHES, MAGIC};
use crate::{Column, Compression, Partitioning, ShardFormat};

pub const VERSION: u32 = 1;
const CHECKSUM_LINE: &str = "  \"checksum\": ";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    /// A random number that all its revisions and copies share.
    pub dataset: Checksum,
    pub revision: u64,
    /// When it was committed, and a random number by which its writer recognises it.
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
    /// How many splits the first samples had gone through, so that a further one uses a new hash.
    pub splits: u64,
    /// How many lost shards each parity group can rebuild.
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
    /// Relative to the dataset's folder.
    pub path: String,
    pub bytes: u64,
    pub xxh3: Checksum,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardEntry {
    pub name: String,
    pub samples: u64,
    /// The approximate size of its samples before compression.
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
    /// The minimum and the maximum of the partitioning's field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<[Json; 2]>,
    /// Its values under directory partitioning. On disk, all shards share one table of them.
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

impl FileEntry {
    /// The file in any of `replicas`. No request is made until it is read.
    pub(crate) fn object(
        &self,
        replicas: &Arc<Replicas>,
        checksums: Option<SpanChecksums>,
    ) -> Object {
        replicas.known(&self.path, self.bytes, self.xxh3.0, checksums)
    }
}

impl ShardEntry {
    /// Whether the sections of its index match its files and samples.
    fn has_valid_sections(&self) -> bool {
        // The count before the hashes takes less than a word, and the section's hash takes one.
        let words = |end: u64| end.saturating_sub(MAGIC.len() as u64) / 8;
        self.sections.len() == FIRST_MAP + self.files.len()
            && self.sections.is_sorted()
            && self.sections.last() == Some(&self.index.bytes)
            && words(self.sections[HASHES]).checked_sub(1) == Some(self.samples)
    }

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
        let shards = self.shards.iter().flat_map(ShardEntry::all_files);
        shards.chain(parity).chain([&self.key_directory])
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

    /// A manifest that another program wrote may be wrong despite its checksum.
    fn is_consistent(&self) -> bool {
        let is_whole = |shard: &ShardEntry| {
            let has_its_blocks = match self.is_plain() {
                true => shard.blocks.is_empty(),
                false => total(shard.blocks.iter().copied()) == Some(shard.samples),
            };
            let has_its_files = shard.files.len() == self.column_groups.len();
            has_its_blocks
                && !shard.blocks.contains(&0)
                && has_its_files
                && shard.has_valid_sections()
        };
        let has_one_group = |column: &Column| {
            let groups = self.column_groups.iter();
            groups.filter(|group| group.fields.contains(&column.name)).count() == 1
        };
        let counts = self.shards.iter().flat_map(|shard| [shard.samples, shard.data_bytes]);
        let is_known = |name: &String| self.shards.iter().any(|shard| shard.name == *name);
        let is_inside = |path: &str| stays_inside(path) && !has_web_traversal(path);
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

    /// The text that replaces a removed revision, so that its number is never reused.
    pub fn tombstone() -> String {
        with_checksum(json!({"version": VERSION, "removed": true}))
    }

    /// `None` for a tombstone.
    pub fn read(bytes: &[u8], place: &str) -> Result<Option<Self>> {
        let damaged = |why: &dyn fmt::Display| Error::BadData(format!("{place} is damaged: {why}"));
        let mut document: Json = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        if document["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err(Error::Source(format!(
                "{place} has format version {}, and this Feedline reads up to {VERSION}; upgrade it",
                document["version"]
            )));
        }
        let body = &bytes[..memchr::memmem::rfind(bytes, CHECKSUM_LINE.as_bytes()).unwrap_or(0)];
        if document["checksum"] != String::from(Checksum(hash_bytes(body))) {
            return Err(damaged(&"its checksum is wrong"));
        }
        if document["removed"] == true {
            return Ok(None);
        }
        let table: Option<Vec<(Json, Vec<usize>)>> =
            serde_json::from_value(document["directory"].take())
                .map_err(|error| damaged(&error))?;
        let mut manifest: Self =
            serde_json::from_value(document).map_err(|error| damaged(&error))?;
        for (value, shards) in table.into_iter().flatten() {
            for shard in shards {
                if let Some(shard) = manifest.shards.get_mut(shard) {
                    shard.values.push(value.clone());
                }
            }
        }
        if manifest.is_consistent() {
            Ok(Some(manifest))
        } else {
            Err(damaged(&"its parts disagree"))
        }
    }

    pub fn to_text(&self) -> String {
        let mut stored = self.clone();
        let mut table = BTreeMap::<Scalar, Vec<usize>>::new();
        for (number, shard) in stored.shards.iter_mut().enumerate() {
            for value in shard.values.drain(..) {
                table.entry(Scalar::from_json(&value)).or_default().push(number);
            }
        }
        let bytes: u64 = self.data_files().map(|file| file.bytes).sum();
        let mut document = json!({"version": VERSION, "samples": self.samples(), "bytes": bytes});
        for (name, value) in json!(stored).as_object_mut().into_iter().flatten() {
            document[name] = value.take();
        }
        if matches!(self.by, Partitioning::Directory(_)) {
            document["directory"] =
                table.iter().map(|(value, all)| json!([value.to_json(), all])).collect();
        }
        with_checksum(document)
    }
}

/// A line for each entry and for each item of a list, and then the checksum of those lines.
fn with_checksum(document: Json) -> String {
    let mut text = String::from("{\n");
    for (name, value) in document.as_object().into_iter().flatten() {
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
