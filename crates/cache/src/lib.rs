//! Where finished work is kept: in memory, on local disk and in a shared folder.
//!
//! A [`Cache`] has the tiers, and a [`Collection`] in it has the entries of one source after some
//! steps. It knows keys and bytes; the engine says what they stand for.

mod arena;
mod audit;
mod backlog;
mod board;
mod cache;
mod choice;
mod collection;
mod derived;
mod disk;
mod entry;
mod hit;
mod locks;
mod mapping;
mod nameless;
mod options;
mod outlook;
mod pace;
mod pieces;
mod sample;
mod shortcuts;
mod stats;
mod tier;
mod validation;

use feedline_core::lock;
use std::time::{SystemTime, UNIX_EPOCH};

pub use audit::{MIN_PROBES, Probe, spread_row};
pub use cache::{Cache, Machine, begin_pass, page_cache_share};
pub use choice::Question;
pub use collection::{Claim, Collection, DISK_READ, Label, Lookup};
pub use derived::{DerivedKind, JOB_LOCK, JOB_MAGIC, is_job_folder};
pub use disk::manage::{Cached, DerivedFiles, Removed, clear, list, list_derived, prune};
pub use entry::Key;
pub use hit::Hit;
pub use nameless::Ticket;
pub use options::CacheOptions;
pub use outlook::Outlook;
pub use pace::READ_MARGIN;
pub use sample::{Objects, Packed, Unpacked};
pub use stats::{CacheStats, TierStats};
pub use validation::REPEATS;

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// Milliseconds since 1970, which other processes can compare with their own.
fn now() -> u64 {
    milliseconds(SystemTime::now())
}
