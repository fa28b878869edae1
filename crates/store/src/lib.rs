//! Where bytes come from: local files, object stores and web servers, behind one interface.
//!
//! [`Stores`] turns a path or a URL into an [`Address`], which leads to an [`Object`]: one version
//! of a file. Remote requests are wrapped by `retry.rs`, and reads also by `hedge.rs`. On top of
//! that are the listings, the index cache, and [`sharded`], which builds a source from shards and a
//! block cache.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "not every item of this internal crate is documented yet")]

mod byte_cache;
mod counters;
pub mod file;
mod find;
pub mod growth;
mod hedge;
pub mod index_cache;
mod lazy;
pub mod listing;
mod local;
pub mod network;
mod object;
mod options;

mod reader;
mod remote;
mod resolver;
mod retry;
mod secrets;
pub mod sharded;
mod stores;
mod table_formats;
mod urls;
mod version;
mod write;

use byte_cache::{ByteCacheSlot, try_lock};
pub use counters::Counters;
pub use find::{Found, Metadata, expand, find, fixed_part, is_pattern};
pub use growth::Watch;
pub use lazy::Lazy;
pub use local::{file_provenance, read_at, settled_stamp, stamp};
use object::Store;
pub use object::mirrors::{Mirror, Replicas, SpanChecksums};
pub use object::{Address, Object};
pub use options::StorageOptions;
pub use reader::Reader;
pub use remote::fuzz_parsers;
pub use resolver::confine::has_web_traversal;
pub use resolver::relative::table_folder;
pub use resolver::{Origin, Resolver, local_home};
pub use secrets::root_cause;
pub use stores::{Places, Stores};
pub use table_formats::{LoggedTable, TableFormat};
pub use urls::{is_url, refuse_malformed_url};
use version::{Stat, replaced};
pub use write::{Upload, write_error};
