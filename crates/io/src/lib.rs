//! Sources: the formats that Feedline reads, and how it tells them apart.

mod detect;
mod file;
mod format;
mod listing;
mod mapped;
mod open;
mod parallel;

pub use format::arrays::{Column, from_columns};
pub use format::image_list::from_image_files;
pub use format::indices::from_indices;
pub use open::{Format, OpenOptions, open};
