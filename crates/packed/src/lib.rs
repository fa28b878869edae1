//! Packed datasets: standard shards under a manifest that is committed a revision at a time.
//!
//! This crate has their stored form, and reads and writes it. `feedline_curate` assigns samples to
//! shards.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "not every item of this internal crate is documented yet")]

mod choices;
mod codec;
pub mod directory;
mod folder;
mod group_writer;
mod index;
mod index_layout;
mod manifest;
mod shard;
mod source;
mod types;
mod writer;

pub use feedline_format_core::condition::Condition;
pub use feedline_format_core::scalar::Scalar;

pub use self::choices::{Compression, Partitioning, ShardFormat, partition_of};
pub use self::codec::json::write as to_json_text;
pub use self::codec::tfrecord::write as write_tfrecord;
pub use self::folder::{Folder, JOBS, Names, OWN, manifest_path, unfinished};
pub use self::index::Index;
pub use self::manifest::{
    Checksum, ColumnGroup, FileEntry, Manifest, ParityGroup, ShardEntry, stays_inside,
};
pub use self::source::Packed;
pub use self::types::{Column, Type};
pub use self::writer::{ShardWriter, stored_len, weight};
