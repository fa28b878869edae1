//! `feedline pack`.

use std::fmt;
use std::path::PathBuf;

use feedline_core::units::{format_bytes, parse_bytes};

use super::ray::{Connect, Ray};
use super::{data, progress, write_resumed};
use crate::cli::{Outcome, write_each};
use crate::{Compression, PackOptions, PackReport, Partitioning, Result, ShardFormat, Step};

#[derive(clap::Args)]
#[command(mut_arg("format", |own| own.long("source-format")))]
pub struct Arguments {
    #[command(flatten)]
    pub data: data::Arguments,
    /// A new or empty folder, or the URL of one
    destination: PathBuf,
    #[command(flatten)]
    ray: Ray,
    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Packing")]
pub struct Output {
    /// tar, parquet, arrow or tfrecord. By default tar
    #[arg(long = "format", value_name = "FORMAT")]
    shard_format: Option<ShardFormat>,
    /// How many shards to write
    #[arg(long)]
    shards: Option<u64>,
    /// Or else the size of each before compression. By default 256MB
    #[arg(long, value_parser = parse_bytes)]
    shard_size: Option<u64>,
    /// size, hash, hash:FIELD, range:FIELD or directory:FIELD. By default size
    #[arg(long)]
    by: Option<Partitioning>,
    /// Fields that get files of their own, such as pixels=image,mask; once for each group
    #[arg(long = "column-group", value_name = "[NAME=]FIELDS")]
    column_groups: Option<Vec<String>>,
    /// gzip, zstd, lz4 or snappy, as far as the format has them
    #[arg(long)]
    compression: Option<Compression>,
    /// Add this many Reed-Solomon shards to each group of up to 16
    #[arg(long, value_name = "K")]
    parity: Option<usize>,
    /// Apply an op first, such as DecodeImage or 'Resize:{"size": 256}'; once for each
    #[arg(long, value_name = "NAME[:JSON]", value_parser = data::OpParser)]
    pub op: Vec<Step>,
    /// Take each sample's key from this field
    #[arg(long, value_name = "FIELD")]
    key: Option<String>,
    /// Put this before each key
    #[arg(long, default_value = "", hide_default_value = true)]
    key_prefix: String,
    /// Add to the samples that are there, as a new revision
    #[arg(long)]
    append: bool,
    /// An append rebalances if the largest shard is more than this many times the mean. By default 1.5
    #[arg(long)]
    max_skew: Option<f64>,
    /// Count bad samples and leave them out
    #[arg(long)]
    skip_bad: bool,
}

/// One that is given no name is named after its first field.
fn group(text: &str) -> (String, Vec<String>) {
    let (name, fields) =
        text.split_once('=').unwrap_or((text.split(',').next().unwrap_or(text), text));
    (name.into(), fields.split(',').map(Into::into).collect())
}

pub fn run(arguments: Arguments, connect: Connect<'_>) -> Result<PackReport> {
    let Arguments { data, destination, ray, output } = arguments;
    let mut options = options!(PackOptions, output =>
        by, compression, shards, shard_size, parity, key, key_prefix, append, max_skew, skip_bad
    );
    options.format = output.shard_format;
    options.column_groups =
        output.column_groups.map(|all| all.iter().map(|text| group(text)).collect());
    options.storage = data.storage.options()?;
    let dataset = data.open_and_warn()?.map(output.op)?;
    options.cluster = ray.cluster(connect, std::slice::from_ref(&dataset))?;
    progress::shown(&options.progress, || crate::pack(&dataset, destination, &options))
}

impl Outcome for PackReport {
    fn has_problems(&self) -> bool {
        self.skipped > 0
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let PackReport { path, revision, samples, added, skipped, shards, skew, .. } = self;
        write_each(f, "bad  ", &self.reasons)?;
        write_resumed(f, self.resumed_tasks)?;
        let rebalanced = if self.rebalanced { ", and shards were rebalanced" } else { "" };
        writeln!(f, "{added} samples were packed, {skipped} bad ones left out{rebalanced}")?;
        let bytes = format_bytes(self.bytes);
        let size = format!("{shards} shards, {bytes} in all, with skew {:.2}", skew.ratio);
        writeln!(f, "revision {revision} of {path} has {samples} samples in {size}")
    }
}
