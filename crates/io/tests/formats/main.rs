//! Tests of the format parsers, through `open` and the `Source` trait.
//!
//! Comparisons with other libraries, and tests that need a loader, are in the Python suite.

mod compression;
mod csv;
mod detect;
mod idx;
mod image_folder;
mod jsonl;
mod support;
mod text;
mod tfrecord;
mod tokens;
mod webdataset;
