//! What every op is built from: the macros that declare and list built-in ops, the trait for ops
//! from other crates, shared parameter types, field lookup and numeric helpers.
//!
//! `ReadFile` is here too, since decoders in several crates may fuse with it.

#![forbid(unsafe_code)]

mod branch;
mod convert;
mod custom;
mod define;
mod entry;
mod fields;
pub mod noise;
mod params;
pub mod read_file;
mod recent;
mod reflect;
pub mod simd;

pub use branch::BranchSelector;
pub use convert::convert;
pub use custom::{FieldOp, make_custom};
pub use define::{Behaviour, Declared, check_probability, check_range};
pub use entry::Entry;
pub use fields::{FieldSink, expect_array, find_field, only_array, peek, take_loaded};
pub use params::OneOrMany;
pub use read_file::{RangeDecoder, RangeReading};
pub use recent::find_or_insert;
pub use reflect::reflect;
