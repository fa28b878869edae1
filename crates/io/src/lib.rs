//! Sources: the formats that Feedline reads, the stores that they lie in, and how it tells them apart.

mod cache;
mod detect;
mod file;
mod format;
mod growth;
mod layout;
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

use feedline_core::lock;

pub use format::Format;
pub use format::arrays::{Column, from_columns};
pub use format::image_list::from_image_files;
pub use format::indices::from_indices;
pub use format::records::{CsvHeader, CsvOptions};
pub use open::{Part, open};
pub use options::{OpenOptions, Watch};
pub use sql::{SqlOptions, from_sql};
#[doc(hidden)]
pub use store::{Address, Object, Places, Replicas, Stores, Upload, write_error};
pub use store::{Mirror, StorageOptions};
