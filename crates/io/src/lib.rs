//! Opening a dataset: from paths and options to sources.
//!
//! This finds the files, detects their format, applies the folder's layout (splits, Hive partitions,
//! metadata tables) and watches for new files. The bytes come from `feedline_store`, and the readers
//! from `feedline_formats`, `feedline_packed` and `feedline_sql`.

#![forbid(unsafe_code)]

mod detect;
mod file_set;
mod image_list;
mod indices;
mod layout;
mod open;
mod options;
mod paired;
mod sample_files;
pub mod synthetic;
mod watch;

pub use feedline_format_core::arrays::{Column, from_columns};
pub use feedline_format_core::options::{CsvHeader, CsvOptions};
pub use feedline_formats::Format;
pub use feedline_packed as packed;
pub use feedline_sql::{SqlOptions, from_sql};
pub use feedline_store::{
    Address, Mirror, Object, Places, Replicas, StorageOptions, Stores, Upload, Watch, write_error,
};
pub use image_list::from_image_files;
pub use indices::from_indices;
pub use open::{Part, open};
pub use options::OpenOptions;
