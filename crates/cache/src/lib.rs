//! Caches the results of loading in three tiers: memory, a local disk and a shared folder.
//!
//! A [`Cache`] owns the tiers. A [`Collection`] in it holds the entries of one source after some
//! transforms. This crate knows only keys and bytes; its caller decides what they stand for.

#![forbid(unsafe_code)]

mod audit;
mod cache;
mod choice;
mod clock;
mod collection;
mod cost_estimate;
mod counters;
mod derived;
mod disk;
mod entry;
mod files;
mod hit;
mod lookup;
mod manage;
mod options;
mod read_queue;
mod remote_files;
mod residency;
mod sample;
mod seek_indexes;
mod stats;
mod tier;
mod validation;
mod validation_state;

pub use audit::{MIN_PROBES, Probe, spread_row};
pub use cache::{Cache, Machine, SharedHandle, begin_pass, page_cache_share};
pub use choice::Question;
pub use collection::{Collection, Label};
pub use cost_estimate::{DISK_READ, READ_MARGIN};
pub use derived::{DerivedKind, JOB_LOCK, JOB_MAGIC, is_job_folder};
pub use entry::Key;
pub use hit::Hit;
pub use lookup::{Claim, Lookup};
pub use manage::{Cached, DerivedFiles, Removed, clear, list, list_derived, prune};
pub use options::{CacheOptions, Objects};
pub use residency::Residency;
pub use sample::{Packed, Unpacked};
pub use stats::{CacheStats, TierStats};
pub use validation::REPEATS;
