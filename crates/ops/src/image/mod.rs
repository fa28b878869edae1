//! Image ops.
//!
//! Every op here binds to a one-link [`chain::Chain`], and neighbouring chains fuse. An op only
//! draws [`moves::Move`]s; the chain decides which pixels are ever touched.

mod affine;
mod align;
mod annotated;
mod boxes;
mod chain;
mod clip;
mod color;
mod companions;
mod crop;
mod decode;
mod deep;
mod detection;
mod erase;
mod field;
mod flip;
mod frame;
mod geometry;
mod mask_ops;
mod masks;
mod moves;
mod normalize;
mod pad;
mod planes;
mod points;
mod policies;
mod render;
mod resample;
mod resize;
mod role;
mod sanitize;
mod together;
mod tone;
mod unmoved;
mod warp;
mod write;

pub use affine::{RandomAffine, RandomRotation};
pub use align::align_annotations;
pub use annotated::fuse_branches;
pub use clip::{FrameSampling, SampleFrames};
pub use color::{
    ColorJitter, GaussianBlur, Grayscale, RandomAdjustSharpness, RandomAutocontrast,
    RandomEqualize, RandomGrayscale, RandomInvert, RandomPosterize, RandomSolarize,
};
pub use crop::{CenterCrop, RandomCrop, RandomResizedCrop};
pub use decode::{ColorMode, DecodeImage, PixelType};
pub use detection::{RandomIoUCrop, RandomShortestSize, ScaleJitter};
pub use erase::{ErasingValue, RandomErasing};
pub use field::default_picture;
pub use flip::{RandomHorizontalFlip, RandomVerticalFlip};
pub use geometry::{Rect, Size};
pub use normalize::{FloatType, Layout, Normalize};
pub use pad::PaddingMode;
pub use planes::Planes;
pub use policies::{AutoAugment, AutoAugmentPolicy, RandAugment, TrivialAugmentWide};
pub use resample::Interpolation;
pub use resize::Resize;
pub use role::{is_label_map, may_depend_on_geometry};
pub use sanitize::SanitizeBoundingBoxes;
pub use together::Together;
