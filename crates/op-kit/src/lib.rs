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
pub use define::{Behaviour, Declared, check_between, check_probability, check_range};
pub use entry::Entry;
pub use fields::{FieldSink, expect_array, find_field, only_array, peek, take_loaded};
pub use params::OneOrMany;
pub use read_file::{RangeDecoder, RangeReading};
pub use recent::find_or_insert;
pub use reflect::reflect;

/// Everything that a typical op's module needs.
pub mod prelude {
    pub use bytemuck::{cast_slice, cast_slice_mut};
    pub use feedline_core::seed::Rng;
    pub use feedline_core::{
        Array, ArrayView, Binding, Buffer, Context, DType, Depth, Error, Fault, Field, Fields,
        JointKernel, Kernel, Kind, Name, Op, OpPosition, Result, Schema, Shape, Sink, Value, View,
        byte_len, ensure,
    };
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};

    pub use crate::define::*;
    pub use crate::fields::*;
    pub use crate::{OneOrMany, convert, define_op, find_or_insert, impl_json_schema, vectorised};
}
