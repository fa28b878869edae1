//! Packed datasets: standard shards under a manifest that is committed a revision at a time.
//!
//! This is their stored form, and reading it. What goes into which shard is decided elsewhere.

mod choices;
mod codec;
mod condition;
pub mod directory;
mod folder;
mod group_writer;
mod index;
mod manifest;
mod opening;
mod scalar;
mod shard;
mod source;
mod types;
mod writer;

pub use self::choices::{Compression, Partitioning, ShardFormat, partition_of};
pub use self::codec::json::write as to_json_text;
pub(crate) use self::codec::tfrecord::write as write_tfrecord;
pub use self::condition::Condition;
pub use self::folder::{Folder, JOBS, Names, OWN, manifest_path, unfinished};
pub use self::index::Index;
pub use self::manifest::{
    Checksum, ColumnGroup, FileEntry, Manifest, ParityGroup, ShardEntry, stays_inside,
};
pub(crate) use self::opening::{find_manifest, open};
pub use self::scalar::Scalar;
pub use self::source::Packed;
pub use self::types::{Column, Type};
pub use self::writer::{ShardWriter, stored_len, weight};
