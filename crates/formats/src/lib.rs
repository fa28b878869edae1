//! The formats that Feedline reads: a module for each, and the [`registry`] that lists them.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "not every item of this internal crate is documented yet")]

pub mod arrow;
mod coco;
pub mod csv;
mod folder_labels;
mod frame_folder;
pub mod idx;
pub mod image_folder;
pub mod jsonl;
mod mapped;
pub mod media_folder;
mod npy;
mod npz;
pub mod parquet;
mod record_batches;
pub mod registry;
mod text;
pub mod tfrecord;
pub mod tokens;
pub mod volumes;
pub mod webdataset;

pub use registry::Format;
