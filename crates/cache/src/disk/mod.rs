//! A collection on disk: large segment files, which any number of processes write and read.
//!
//! Nothing is synced, and nothing is trusted: a record is used only if its checksums match.

mod catalog;
mod compression;
mod eviction;
mod folder;
mod index;
mod record;
mod store;
mod writer;

pub use compression::StorageCosts;
pub use eviction::{SEEK_INDEXES, SharedUsage, Usage};
pub use folder::{CollectionFiles, Description, FORMAT, Folder, Ledger, Segment};
pub use store::{DiskEntry, FolderConfig, Store};
pub use writer::Writer;
