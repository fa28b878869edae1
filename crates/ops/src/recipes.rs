//! Ready lists of ops.

use feedline_core::{DType, Step};

use crate::{
    Cast, CenterCrop, ChannelsFirst, ClipIntensity, DecodeImage, Normalize, NormalizeIntensity,
    PadVolume, RandomBrightness, RandomGaussianNoise, RandomHorizontalFlip, RandomResizedCrop,
    RandomVolumeCrop, RandomVolumeFlip, ResampleVolume, Resize,
};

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

/// MLPerf's once-only steps for KiTS19: resample, clip, normalise, and pad to at least `size`³.
pub fn unet3d_prepare(size: u32) -> Vec<Step> {
    vec![
        ChannelsFirst::new().into(),
        ResampleVolume::new([1.6, 1.2, 1.2]).into(),
        ClipIntensity::new(-79.0, 304.0).into(),
        NormalizeIntensity::new(101.0, 76.9).into(),
        PadVolume::new(size).into(),
    ]
}

/// MLPerf's 3D-UNet training steps: a crop of `size`³ that favours foreground, flips, casts,
/// brightness and noise.
pub fn unet3d_train(size: u32) -> Vec<Step> {
    vec![
        RandomVolumeCrop::new(size).foreground(0.4).into(),
        RandomVolumeFlip::new().p(1.0 / 3.0).into(),
        Cast::new(DType::F32).into(),
        Cast::new(DType::U8).field("label".to_owned()).into(),
        // The reference multiplies by 1 + U(0.7, 1.3).
        RandomBrightness::new((1.7, 2.3)).p(0.1).into(),
        RandomGaussianNoise::new((0.0, 0.1)).p(0.1).into(),
    ]
}
