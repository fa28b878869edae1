//! Volume ops. The last three axes of a volume are its grid, and any before them are channels.
//!
//! Every op here binds to a one-link [`chain::Chain`], and neighbouring chains fuse. An op changes
//! a [`lazy::Volume`], which notes crops, flips and changes of value until its voxels are needed.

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

pub use crop::RandomVolumeCrop;
pub use flip::RandomVolumeFlip;
pub use intensity::{
    ClipIntensity, NormalizeIntensity, RandomBrightness, RandomGaussianNoise, bind_cast,
};
pub use resample::ResampleVolume;
pub use shape::{ChannelsFirst, PadVolume};
