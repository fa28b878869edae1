//! Native ops. Each is declared once with `define_op!` and listed once in the registry; its
//! Python class and its reference entry are generated from that.

mod audio;
mod cast;
mod choice;
mod define;
mod fields;
mod image;
mod mixing;
mod nested;
mod noise;
mod params;
mod read_file;
pub mod recipes;
pub mod registry;
mod simd;
mod standardize;
mod text;
mod volume;

pub use audio::{
    DecodeAudio, LogMelSpectrogram, LogScale, MelScale, PadOrTrim, Resample, Seconds, SpecAugment,
    SpeedPerturbation, ToMono, TrimPosition, WhisperLogMel,
};
pub use cast::{Cast, CastType, convert};
pub use choice::{RandomApply, RandomChoice};
pub use image::{
    AutoAugment, AutoAugmentPolicy, CenterCrop, ColorJitter, ColorMode, DecodeImage, ErasingValue,
    FloatType, FrameSampling, GaussianBlur, Grayscale, Interpolation, Layout, Normalize,
    PaddingMode, PixelType, RandAugment, RandomAdjustSharpness, RandomAffine, RandomAutocontrast,
    RandomCrop, RandomEqualize, RandomErasing, RandomGrayscale, RandomHorizontalFlip, RandomInvert,
    RandomIoUCrop, RandomPosterize, RandomResizedCrop, RandomRotation, RandomShortestSize,
    RandomSolarize, RandomVerticalFlip, Resize, SampleFrames, SanitizeBoundingBoxes, ScaleJitter,
    Together, TrivialAugmentWide,
};
#[doc(hidden)]
pub use image::{align_annotations, is_label_map, may_depend_on_geometry};
pub use mixing::{CutMix, MixUp};
pub use nested::OpList;
pub use params::OneOrMany;
pub use read_file::{PathOrUrl, ReadFile};
pub use standardize::Standardize;
pub use text::Tokenize;
pub use volume::{
    ChannelsFirst, ClipIntensity, NormalizeIntensity, PadVolume, RandomBrightness,
    RandomGaussianNoise, RandomVolumeCrop, RandomVolumeFlip, ResampleVolume,
};
