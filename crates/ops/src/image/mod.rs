//! Image ops.
//!
//! Every op here binds to a one-link [`chain::Chain`], and neighbouring chains fuse. A geometric
//! op only draws [`geometry::Move`]s; the chain decides which pixels are ever touched.

mod chain;
mod crop;
mod decode;
mod field;
mod flip;
mod frame;
mod geometry;
mod normalize;
mod pad;
mod resample;
mod resize;
mod write;

pub use crop::{CenterCrop, RandomCrop, RandomResizedCrop};
pub use decode::{ColorMode, DecodeImage};
pub use flip::{RandomHorizontalFlip, RandomVerticalFlip};
pub use normalize::{FloatType, Layout, Normalize};
pub use pad::PaddingMode;
pub use resize::Resize;
