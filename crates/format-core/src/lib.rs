//! What all formats build on.
//!
//! A format declares a [`spec::FormatSpec`], and opens its files with an [`opening::Opening`]. One
//! whose records lie one after another only implements [`records::RecordFormat`].

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "not every item of this internal crate is documented yet")]

pub mod array_header;
pub mod arrays;
pub mod classes;
pub mod compression;
pub mod condition;
pub mod extensions;
pub mod json;
pub mod magic;
pub mod npy;
pub mod numbers;
pub mod opening;
pub mod options;
pub mod pair_detection;
pub mod patterns;
pub mod projection;
pub mod records;
pub mod scalar;
pub mod schema_scan;
pub mod spec;
pub mod tfrecord_framing;
pub mod unsupported;
