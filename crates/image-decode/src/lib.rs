//! Decodes image files to upright pixels. [`Opened`] is the entry point.
//!
//! Most JPEGs go to `feedline_jpeg`, which decodes only the crop. To add a format, write a
//! module in `formats` and match its magic bytes there.

#![deny(unsafe_code)]

mod config;
mod convert;
mod directory;
mod formats;
mod jpeg;
mod markers;
mod metadata;
mod opened;
mod orientation;
mod raster;
mod region;
mod unsupported;

pub use config::{ColorMode, DecodeConfig};
pub use opened::{Decoded, Opened, read_header};
pub use orientation::Reorientation;
