//! Recipes: ready-made lists of ops.

use feedline_core::{DType, Error, Result, Step};

use crate::public::*;

/// A name, a function of the size and the number of classes, and the default size.
type Recipe = (&'static str, fn(u32, Option<u32>) -> Vec<Step>, u32);

const RECIPES: [Recipe; 8] = [
    ("imagenet_train", |size, _| imagenet_train(size), 224),
    ("imagenet_eval", |size, _| imagenet_eval(size), 224),
    ("torchvision_v2", torchvision_v2, 176),
    ("deit3", deit3, 224),
    ("detection_train", |size, _| detection_train(size), 800),
    ("whisper", |mels, _| whisper(mels), 80),
    ("unet3d_prepare", |size, _| unet3d_prepare(size), 128),
    ("unet3d_train", |size, _| unet3d_train(size), 128),
];

/// The recipe called `name`, for Python and the command line.
#[doc(hidden)]
pub fn named(name: &str, size: Option<u32>, num_classes: Option<u32>) -> Result<Vec<Step>> {
    let (_, recipe, usual) = RECIPES.iter().find(|recipe| recipe.0 == name).ok_or_else(|| {
        let names = RECIPES.map(|recipe| recipe.0).join(", ");
        Error::Argument(format!("there is no recipe {name:?}; there are {names}"))
    })?;
    Ok(recipe(size.unwrap_or(*usual), num_classes))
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

fn mixup_or_cutmix(mixup_alpha: f64, num_classes: Option<u32>) -> Step {
    let mixup = MixUp::new().alpha(mixup_alpha).num_classes(num_classes);
    RandomChoice::new([mixup.into(), CutMix::new().num_classes(num_classes).into()]).into()
}

/// torchvision's v2 reference: `imagenet_train` with TrivialAugmentWide, erasing, and MixUp or CutMix.
///
/// By default there are as many classes as the dataset names.
pub fn torchvision_v2(size: u32, num_classes: Option<u32>) -> Vec<Step> {
    vec![
        DecodeImage::new().into(),
        RandomResizedCrop::new(size).into(),
        RandomHorizontalFlip::new().into(),
        TrivialAugmentWide::new().interpolation(Interpolation::Bilinear).into(),
        imagenet_normalize(),
        RandomErasing::new().p(0.1).into(),
        mixup_or_cutmix(0.2, num_classes),
    ]
}

/// DeiT III on ImageNet-1k: a bicubic crop, a flip, 3-Augment, colour jitter, and MixUp or CutMix.
///
/// By default there are as many classes as the dataset names.
pub fn deit3(size: u32, num_classes: Option<u32>) -> Vec<Step> {
    let three_augment = [
        RandomGrayscale::new().p(1.0).into(),
        RandomSolarize::new(128.0).p(1.0).into(),
        GaussianBlur::new(13).into(),
    ];
    vec![
        DecodeImage::new().into(),
        RandomResizedCrop::new(size).interpolation(Interpolation::Bicubic).into(),
        RandomHorizontalFlip::new().into(),
        RandomChoice::new(three_augment).into(),
        ColorJitter::new().brightness(0.3).contrast(0.3).saturation(0.3).into(),
        imagenet_normalize(),
        mixup_or_cutmix(0.8, num_classes),
    ]
}

/// torchvision's multi-scale detection: a shorter side from 0.6 to 1 times `size`, a flip,
/// ImageNet's normalisation, and no crowds or empty boxes.
pub fn detection_train(size: u32) -> Vec<Step> {
    let fraction = |part: u64, whole: u64| (u64::from(size) * part / whole) as u32;
    let sides = OneOrMany::Many((15..=25).map(|part| fraction(part, 25)).collect());
    vec![
        DecodeImage::new().into(),
        RandomShortestSize::new(sides).max_size(fraction(1333, 800)).into(),
        RandomHorizontalFlip::new().into(),
        imagenet_normalize(),
        SanitizeBoundingBoxes::new().drop_crowds(true).into(),
    ]
}

/// Decode to mono at 16 kHz, and Whisper's features for 30 seconds.
pub fn whisper(n_mels: u32) -> Vec<Step> {
    vec![DecodeAudio::new().sample_rate(16_000).into(), WhisperLogMel::new().n_mels(n_mels).into()]
}

/// MLPerf's preprocessing for KiTS19: resample, clip, normalise, and pad to at least `size`³.
pub fn unet3d_prepare(size: u32) -> Vec<Step> {
    vec![
        ChannelsFirst::new().into(),
        ResampleVolume::new([1.6, 1.2, 1.2]).into(),
        ClipIntensity::new(-79.0, 304.0).into(),
        NormalizeIntensity::new(101.0, 76.9).into(),
        PadVolume::new(size).into(),
    ]
}

/// MLPerf's 3D-UNet training transforms: a crop of `size`³ that favours foreground, flips, casts,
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
