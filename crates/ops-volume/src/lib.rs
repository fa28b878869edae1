//! Volume ops. The last three axes of a volume are its grid, and any before them are channels.
//!
//! Every op binds to a `Chain` of one link, and consecutive chains fuse. Ops act on a lazy
//! `Volume`, which defers crops, flips and value changes until its voxels are needed.

#![forbid(unsafe_code)]

mod affine;
mod boxes;
mod chain;
mod crop;
mod fields;
mod flip;
mod intensity;
mod lazy;
mod plane;
mod pointwise;
mod resample;
mod shape;

pub use intensity::bind_cast;

feedline_op_kit::builtin_ops! {
    [
        shape::ChannelsFirst,
        resample::ResampleVolume,
        shape::PadVolume,
        crop::RandomVolumeCrop,
        flip::RandomVolumeFlip,
        intensity::ClipIntensity,
        intensity::NormalizeIntensity,
        intensity::RandomBrightness,
        intensity::RandomGaussianNoise,
    ]
}
