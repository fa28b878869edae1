//! Sources: the formats that Feedline reads, the stores that they lie in, and how it tells them apart.

mod cache;
mod detect;
mod file;
mod format;
mod growth;
mod listing;
mod mapped;
mod network;
mod open;
mod options;
#[doc(hidden)]
pub mod packed;
#[doc(hidden)]
pub mod parallel;
#[doc(hidden)]
pub mod parsers;
mod sharded;
mod sql;
#[doc(hidden)]
mod store;
#[doc(hidden)]
pub mod synthetic;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use format::Format;
pub use format::arrays::{Column, from_columns};
pub use format::image_list::from_image_files;
pub use format::indices::from_indices;
pub use format::records::{CsvHeader, CsvOptions};
pub use open::{Part, open};
pub use options::{OpenOptions, Watch};
pub use sql::{SqlOptions, from_sql};
pub use store::{Mirror, StorageOptions};
#[doc(hidden)]
pub use {
    cache::folder as cache_folder,
    store::{Address, Object, Places, Replicas, Stores, Upload, write_error},
};

/// A panic is reported as its sample's error, so a poisoned lock is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
