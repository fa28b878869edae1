//! The pixel kernels behind the image ops: padding, resizing, warps, colour edits, and the final
//! pass that writes into a batch. Nothing here knows about ops, fields or random numbers.

#![deny(unsafe_code)]

pub mod color;
mod deep;
mod edit;
mod exact_warp;
mod geometry;
pub mod lookup;
mod normalization;
pub mod pad;
mod pixmap;
pub mod resample;
pub mod warp;
pub mod write;

pub use color::{ColorEdit, Property};
pub use deep::{DeepImage, is_deep};
pub use edit::{Edit, defer};
pub use exact_warp::ExactWarp;
pub use geometry::{MAX_PIXELS, Rect, Size};
pub use normalization::{FloatType, Layout, Normalization, Scaling};
pub use pad::{Border, PadRegion, PaddingMode};
pub use pixmap::{PixelFormat, Pixmap, Viewport};
pub use resample::{Interpolation, Resampling};
pub use warp::{AffineParams, Warp};
