//! Ready lists of ops.

use feedline_core::Step;

use crate::{CenterCrop, DecodeImage, Normalize, RandomHorizontalFlip, RandomResizedCrop, Resize};

fn imagenet_normalize() -> Step {
    Normalize::new([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).into()
}

/// Decode, a random resized crop of `size` × `size`, a random flip, and ImageNet's normalisation.
pub fn imagenet_train(size: u32) -> Vec<Step> {
    vec![
        DecodeImage::new().into(),
        RandomResizedCrop::new(size).into(),
        RandomHorizontalFlip::new().into(),
        imagenet_normalize(),
    ]
}

/// Decode, a resize to 256/224 of `size`, the central `size` × `size`, and ImageNet's normalisation.
pub fn imagenet_eval(size: u32) -> Vec<Step> {
    vec![
        DecodeImage::new().into(),
        Resize::new(size.saturating_add(size / 7)).into(),
        CenterCrop::new(size).into(),
        imagenet_normalize(),
    ]
}
