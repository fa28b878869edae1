//! Image ops, and the handling of the boxes, points and masks that go with images.
//!
//! Nearly every op binds to a `Chain` of one link, and consecutive chains fuse. An op only chooses
//! [`feedline_pixels::Edit`]s; the chain decides which pixels are ever touched.

#![forbid(unsafe_code)]

mod affine;
mod align;
mod annotated;
mod annotations;
mod bind;
mod boxes;
mod chain;
mod clip;
mod color;
mod crop;
mod decode;
mod deferred;
mod detection;
mod erase;
mod field;
mod flip;
mod image_op;
mod inspect;
mod mask_ops;
mod masks;
mod mixing;
mod normalize;
mod planes;
mod points;
mod policies;
mod resize;
mod role;
mod sanitize;
mod together;

pub use align::align_annotations;
pub use annotated::fuse_branches;
pub use deferred::DeferredImage;
pub use role::{is_label_map, may_depend_on_geometry};

feedline_op_kit::builtin_ops! {
    [
        decode::DecodeImage.with_field_lists(),
        resize::Resize.with_field_lists(),
        crop::CenterCrop.with_field_lists(),
        crop::RandomCrop.with_field_lists(),
        crop::RandomResizedCrop.with_field_lists(),
        flip::RandomHorizontalFlip.with_field_lists(),
        flip::RandomVerticalFlip.with_field_lists(),
        affine::RandomRotation.with_field_lists(),
        affine::RandomAffine.with_field_lists(),
        color::ColorJitter.with_field_lists(),
        color::Grayscale.with_field_lists(),
        color::RandomGrayscale.with_field_lists(),
        color::GaussianBlur.with_field_lists(),
        color::RandomPosterize.with_field_lists(),
        color::RandomSolarize.with_field_lists(),
        color::RandomAutocontrast.with_field_lists(),
        color::RandomEqualize.with_field_lists(),
        color::RandomInvert.with_field_lists(),
        color::RandomAdjustSharpness.with_field_lists(),
        policies::RandAugment.with_field_lists(),
        policies::TrivialAugmentWide.with_field_lists(),
        policies::AutoAugment.with_field_lists(),
        detection::RandomShortestSize.with_field_lists(),
        detection::ScaleJitter.with_field_lists(),
        detection::RandomIoUCrop.with_field_lists(),
        normalize::Normalize.with_field_lists(),
        erase::RandomErasing.with_field_lists(),
        mixing::MixUp,
        mixing::CutMix,
        sanitize::SanitizeBoundingBoxes,
        clip::SampleFrames,
    ]
    pub use feedline_image_decode::ColorMode;
    pub use feedline_pixels::{FloatType, Interpolation, Layout, PaddingMode, Scaling};
    pub use crate::clip::FrameSampling;
    pub use crate::decode::PixelType;
    pub use crate::erase::ErasingValue;
    pub use crate::policies::AutoAugmentPolicy;
    pub use crate::together::Together;
}
