//! All native ops in one place: the registry, the recipes, and the ops that work on any data.
//!
//! The ops for images, audio, text and volumes have a crate each. To add one, declare it there with
//! `define_op!`, implement `Behaviour`, and add a line to `builtin_ops!` in that crate's `lib.rs`.
//! Its Python class and its reference entry are generated from the declaration.

#![forbid(unsafe_code)]

mod cast;
mod choice;
mod op_list;
pub mod recipes;
pub mod registry;
mod standardize;

use feedline_op_kit::read_file;
pub use feedline_op_kit::{FieldOp, convert};
pub use feedline_ops_image::{align_annotations, is_label_map, may_depend_on_geometry};
pub use public::*;

feedline_op_kit::builtin_ops! {
    [
        read_file::ReadFile,
        cast::Cast,
        standardize::Standardize,
        choice::RandomApply,
        choice::RandomChoice,
    ]
    pub use feedline_op_kit::OneOrMany;
    pub use feedline_op_kit::read_file::PathOrUrl;
    pub use feedline_ops_audio::public::*;
    pub use feedline_ops_image::public::*;
    pub use feedline_ops_text::public::*;
    pub use feedline_ops_volume::public::*;
    pub use crate::cast::CastType;
    pub use crate::op_list::OpList;
}
