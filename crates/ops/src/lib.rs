//! Native ops. Each is declared once with `define_op!` and listed once in the registry; its
//! Python class and its reference entry are generated from that.

mod cast;
mod define;
mod image;
mod params;
mod read_file;
pub mod recipes;
pub mod registry;
mod standardize;
mod volume;

pub use cast::{Cast, CastType, convert};
pub use image::{
    CenterCrop, ColorMode, DecodeImage, FloatType, Layout, Normalize, PaddingMode, RandomCrop,
    RandomHorizontalFlip, RandomResizedCrop, RandomVerticalFlip, Resize,
};
pub use params::OneOrMany;
pub use read_file::ReadFile;
pub use standardize::Standardize;
pub use volume::{
    ChannelsFirst, ClipIntensity, NormalizeIntensity, PadVolume, RandomBrightness,
    RandomGaussianNoise, RandomVolumeCrop, RandomVolumeFlip, ResampleVolume,
};
