//! Ready lists of ops.

use feedline_core::{DType, Error, Result, Step};

use crate::{
    Cast, CenterCrop, ChannelsFirst, ClipIntensity, DecodeImage, Normalize, NormalizeIntensity,
    PadVolume, RandomBrightness, RandomGaussianNoise, RandomHorizontalFlip, RandomResizedCrop,
    RandomVolumeCrop, RandomVolumeFlip, ResampleVolume, Resize,
};

type Recipe = (&'static str, fn(u32) -> Vec<Step>, u32);

/// Each with its usual size.
const RECIPES: [Recipe; 4] = [
    ("imagenet_train", imagenet_train, 224),
    ("imagenet_eval", imagenet_eval, 224),
    ("unet3d_prepare", unet3d_prepare, 128),
    ("unet3d_train", unet3d_train, 128),
];

#[doc(hidden)]
pub fn named(name: &str, size: Option<u32>) -> Result<Vec<Step>> {
    let (_, recipe, usual) = RECIPES.iter().find(|recipe| recipe.0 == name).ok_or_else(|| {
        let names = RECIPES.map(|recipe| recipe.0).join(", ");
        Error::Argument(format!("there is no recipe {name:?}; there are {names}"))
    })?;
    Ok(recipe(size.unwrap_or(*usual)))
}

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
