//! Sources: the formats that Feedline reads, and how it tells them apart.

mod file;
mod format;
mod open;

pub use format::arrays::{Column, from_columns};
pub use format::indices::from_indices;
pub use open::{Format, OpenOptions, open};
