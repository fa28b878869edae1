//! What `pack` is to do, and the manifest that follows from that.

use feedline_core::{Error, Progress, Result, ensure};
use feedline_io::StorageOptions;
use feedline_io::packed::{
    Checksum, Column, ColumnGroup, Compression, Manifest, Partitioning, ShardFormat,
};

use crate::Cluster;
use crate::job::random;
use crate::samples::ObjectConverter;

pub const SHARD_SIZE: u64 = 256_000_000;
const MAX_SHARDS: u64 = 100_000;
const MAX_PARITY: usize = 16;
/// The group of the fields that no other has.
const REST: &str = "rest";

/// The options of [`pack`](crate::pack). An append takes what is not given from the dataset.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PackOptions {
    /// By default tar.
    pub format: Option<ShardFormat>,
    /// How many shards to write.
    pub shards: Option<u64>,
    /// Or else the bytes of each, before compression. By default 256 MB.
    pub shard_size: Option<u64>,
    /// By default size.
    pub by: Option<Partitioning>,
    /// Named groups of fields, each of which gets files of its own.
    pub column_groups: Option<Vec<(String, Vec<String>)>>,
    /// By default none.
    pub compression: Option<Compression>,
    /// How many lost shards of each group of up to 16 can be rebuilt.
    pub parity: Option<usize>,
    /// The field whose value is a sample's key from now on.
    pub key: Option<String>,
    /// What is put before each key.
    pub key_prefix: String,
    /// Whether the samples are added to those that are there.
    pub append: bool,
    /// An append rebalances if the largest shard is more than this many times the mean. By default 1.5.
    pub max_skew: Option<f64>,
    /// Whether bad samples are counted and left out, instead of failing.
    pub skip_bad: bool,
    /// Credentials and settings for the destination.
    pub storage: StorageOptions,
    /// Shows how far the job is, and can cancel it.
    pub progress: Progress,
    #[doc(hidden)]
    pub cluster: Cluster,
    #[doc(hidden)]
    pub converter: ObjectConverter,
}

/// `shards` and `shard_size` are two ways to say the same.
pub fn check_count(shards: Option<u64>, size: Option<u64>, skew: Option<f64>) -> Result<()> {
    ensure(shards.is_none() || size.is_none(), || "give shards or shard_size, not both".into())?;
    ensure(shards.is_none_or(|count| (1..=MAX_SHARDS).contains(&count)), || {
        format!("shards must be from 1 to {MAX_SHARDS}")
    })?;
    ensure(size != Some(0), || "shard_size must be at least 1".into())?;
    ensure(skew.is_none_or(|skew| skew >= 1.0), || "max_skew must be at least 1".into())
}

/// How many shards of about `size` hold `bytes`.
pub fn count_for(bytes: u64, size: u64) -> Result<u64> {
    let count = (bytes.saturating_add(size / 2) / size.max(1)).max(1);
    ensure(count <= MAX_SHARDS, || {
        format!("it would take {count} shards, above the limit of {MAX_SHARDS}; raise shard_size")
    })?;
    Ok(count)
}

impl PackOptions {
    /// All that the result depends on.
    pub(super) fn settings(&self) -> impl std::fmt::Debug {
        let layout = (self.format, self.shards, self.shard_size, &self.by, &self.column_groups);
        let keys = (&self.key, &self.key_prefix);
        (layout, keys, self.compression, self.parity, self.max_skew, self.skip_bad)
    }

    /// The manifest to add to: `base`, or else one with no shard and no column.
    pub(super) fn start(&self, base: Option<Manifest>, splits: u64) -> Result<Manifest> {
        check_count(self.shards, self.shard_size, self.max_skew)?;
        ensure(self.parity.unwrap_or(0) <= MAX_PARITY, || {
            format!("parity must be at most {MAX_PARITY}")
        })?;
        let mut manifest = base.unwrap_or_else(|| Manifest {
            format: self.format.unwrap_or_default(),
            compression: self.compression,
            by: self.by.clone().unwrap_or_default(),
            shard_size: SHARD_SIZE,
            dataset: Checksum(random()),
            key_field: self.key.clone(),
            splits,
            ..Manifest::default()
        });
        manifest.format.check(manifest.compression)?;
        let counts = self.shards.zip(manifest.partitions);
        let differences = [
            ("format", self.format.is_some_and(|given| given != manifest.format)),
            ("compression", self.compression.is_some() && self.compression != manifest.compression),
            ("by", self.by.as_ref().is_some_and(|given| *given != manifest.by)),
            ("shards", counts.is_some_and(|(given, own)| given != own)),
        ];
        if let Some((option, _)) = differences.into_iter().find(|(_, differs)| *differs) {
            return Err(differs(option));
        }
        manifest.shard_size = self.shard_size.unwrap_or(manifest.shard_size);
        manifest.shard_size_is_derived &= self.shard_size.is_none();
        manifest.parity = self.parity.unwrap_or(manifest.parity);
        Ok(manifest)
    }

    /// Gives `manifest` the `columns` of the new samples, as well as those that it has.
    pub(super) fn adopt(&self, manifest: &mut Manifest, columns: Vec<Column>) -> Result<()> {
        if manifest.shards.is_empty() {
            manifest.column_groups = self.groups(&columns)?;
            manifest.columns = columns;
            return manifest.check_columns();
        }
        if self.column_groups.is_some() && self.groups(&manifest.columns)? != manifest.column_groups
        {
            return Err(differs("column_groups"));
        }
        let names = |all: &[Column]| {
            all.iter().map(|own| own.name.clone()).collect::<std::collections::BTreeSet<_>>()
        };
        let old_names = names(&manifest.columns);
        let new_names = names(&columns);
        ensure(old_names == new_names, || {
            format!(
                "the new samples have the fields {new_names:?}, and the dataset has {old_names:?}"
            )
        })?;
        for new in columns {
            let at = manifest.columns.iter().position(|old| old.name == new.name);
            let at = at.expect("the names agree");
            let old = &manifest.columns[at];
            let mut both = old.clone();
            if new.classes.iter().flatten().zip(old.classes.iter().flatten()).any(|(a, b)| a != b) {
                return Err(Error::Argument(format!(
                    "the new samples have other classes, so {:?} would mean two things; open them \
                     with classes=[...] that begin with the dataset's",
                    new.name
                )));
            }
            both.merge(new.clone());
            if let Some((known, more)) = both.classes.as_mut().zip(new.classes.as_ref()) {
                known.extend(more.iter().skip(known.len()).cloned());
            }
            ensure(manifest.stores_alike(old, &both), || {
                format!(
                    "{:?} is {} in the dataset, which cannot hold the new samples' {}; convert them, \
                     or pack both into a new dataset",
                    new.name,
                    old.in_words(),
                    new.in_words()
                )
            })?;
            manifest.columns[at] = both;
        }
        Ok(())
    }

    fn groups(&self, columns: &[Column]) -> Result<Vec<ColumnGroup>> {
        ensure(!columns.is_empty(), || "the samples have no field".into())?;
        let mut rest: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        let mut groups = Vec::<ColumnGroup>::new();
        for (name, fields) in self.column_groups.iter().flatten() {
            let is_safe = name.starts_with(char::is_alphanumeric)
                && name.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter));
            let is_new = !groups.iter().any(|known| known.name.eq_ignore_ascii_case(name));
            ensure(is_safe && is_new, || {
                format!(
                    "column_groups: {name:?} must be a new name of letters, digits, _ and -, since \
                     it names a folder"
                )
            })?;
            ensure(!fields.is_empty(), || format!("column_groups: {name:?} has no field"))?;
            for field in fields {
                ensure(rest.extract_if(.., |own| own == field).count() == 1, || {
                    format!("column_groups: {field:?} is not a field, or is named twice")
                })?;
            }
            groups.push(ColumnGroup { name: name.clone(), fields: fields.clone() });
        }
        match groups.iter().position(|group| group.name == REST) {
            _ if rest.is_empty() => {}
            Some(at) => groups[at].fields.extend(rest),
            None => {
                let name = if groups.is_empty() { "" } else { REST };
                groups.push(ColumnGroup { name: name.into(), fields: rest })
            }
        }
        Ok(groups)
    }
}

fn differs(option: &str) -> Error {
    let advice = if option == "shards" { "feedline reshard" } else { "packing into a new folder" };
    Error::Argument(format!(
        "an append cannot change {option}; leave it out, or change it by {advice}"
    ))
}
