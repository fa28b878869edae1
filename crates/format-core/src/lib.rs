//! Building blocks that all formats share.
//!
//! A format declares a [`spec::FormatSpec`], and opens its files with an [`opening::Opening`]. A
//! format of consecutive records only needs to implement [`records::RecordFormat`].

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
