//! The first page of a TIFF or BigTIFF.
//!
//! Libraries decompress it, but the layout is read here. The `tiff` crate panics on planar tiles,
//! drops extra channels, ignores the fill order, and rejects palettes and 12-bit samples.

mod colors;
mod compression;
mod layout;
mod samples;

use feedline_core::Fault;
use feedline_pixels::Size;

use self::compression::Compression;
use self::layout::Layout;
use crate::config::{ColorMode, DecodeConfig};
use crate::directory::Directory;
use crate::raster::Raster;
use crate::{convert, unsupported};

mod tag {
    pub const SUBFILE_TYPE: u16 = 254;
    pub const WIDTH: u16 = 256;
    pub const HEIGHT: u16 = 257;
    pub const BITS_PER_SAMPLE: u16 = 258;
    pub const COMPRESSION: u16 = 259;
    pub const PHOTOMETRIC: u16 = 262;
    pub const FILL_ORDER: u16 = 266;
    pub const DESCRIPTION: u16 = 270;
    pub const STRIP_OFFSETS: u16 = 273;
    pub const SAMPLES_PER_PIXEL: u16 = 277;
    pub const ROWS_PER_STRIP: u16 = 278;
    pub const STRIP_BYTE_COUNTS: u16 = 279;
    pub const PLANAR_CONFIGURATION: u16 = 284;
    pub const PREDICTOR: u16 = 317;
    pub const COLOR_MAP: u16 = 320;
    pub const TILE_WIDTH: u16 = 322;
    pub const TILE_HEIGHT: u16 = 323;
    pub const TILE_OFFSETS: u16 = 324;
    pub const TILE_BYTE_COUNTS: u16 = 325;
    pub const SUB_IFDS: u16 = 330;
    pub const INK_SET: u16 = 332;
    pub const EXTRA_SAMPLES: u16 = 338;
    pub const SAMPLE_FORMAT: u16 = 339;
    pub const JPEG_TABLES: u16 = 347;
    pub const YCBCR_COEFFICIENTS: u16 = 529;
    pub const YCBCR_SUBSAMPLING: u16 = 530;
    pub const REFERENCE_BLACK_WHITE: u16 = 532;
    pub const IMAGE_DEPTH: u16 = 32997;
    pub const GDAL_NODATA: u16 = 42113;
    pub const DNG_VERSION: u16 = 50706;
}

/// Bits of `SUBFILE_TYPE`.
const IS_PREVIEW: u64 = 1;
const IS_MASK: u64 = 4;

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    let tags = Directory::first(file).ok_or_else(|| damaged("it has no directory"))?;
    check_page(tags, config)?;
    let layout = Layout::of(tags)?;
    let compression = Compression::of(tags, &layout)?;
    let mut raster = Raster::new(layout.size, layout.channels, layout.dtype, config)?;
    raster.bits = layout.bits;
    (raster.colors, raster.alpha) = colors::of(tags, &layout)?;
    config.leave_to_pillow_if("this kind of TIFF", || {
        // Pillow does not open a big-endian BigTIFF.
        file.starts_with(b"MM\0+") || !colors::is_as_in_pillow(tags, &layout)
    })?;
    if config.mode == ColorMode::Index && matches!(compression, Compression::Jpeg { .. }) {
        return Err(convert::no_indices("has JPEG compression"));
    }
    let stride = layout.chunk_stride();
    config.check_bytes((stride as u64).saturating_mul(layout.chunk.height as u64))?;
    let is_bit_reversed = tags.integer(tag::FILL_ORDER) == Some(2);
    let mut decoded = Vec::new();
    for chunk in layout.chunks(tags, file)? {
        let chunk = chunk?;
        decoded.resize(stride * chunk.rect.size.height, 0);
        match chunk.data {
            Some(data) => compression.decompress(data, is_bit_reversed, &layout, &mut decoded)?,
            None => {
                samples::fill_sparse(tags, &layout, &chunk, &mut raster);
                continue;
            }
        }
        samples::copy_chunk(&mut decoded, &layout, &chunk, &mut raster);
    }
    if colors::is_ycbcr(tags, &layout) && !matches!(compression, Compression::Jpeg { .. }) {
        colors::ycbcr_to_rgb(&mut raster.samples);
    }
    if matches!(config.mode, ColorMode::Rgb | ColorMode::Gray) && config.background.is_some() {
        colors::check_alpha(&raster)?;
    }
    Ok(raster)
}

pub fn size(tags: Directory<'_>) -> Option<Size> {
    Some(Size { height: length(tags, tag::HEIGHT)?, width: length(tags, tag::WIDTH)? })
}

/// The value of `tag`, if it is a valid dimension or count.
fn length(tags: Directory<'_>, tag: u16) -> Option<usize> {
    let value = u32::try_from(tags.integer(tag)?).ok()?;
    (value > 0).then_some(value as usize)
}

/// Rejects a file whose first page is not the image that the user means.
fn check_page(tags: Directory<'_>, config: &DecodeConfig) -> Result<(), Fault> {
    let kind = |page: Directory<'_>| page.integer(tag::SUBFILE_TYPE).unwrap_or(0);
    let hides_image = kind(tags) & IS_PREVIEW != 0 && tags.bytes(tag::SUB_IFDS).is_some();
    let is_mosaic = matches!(tags.integer(tag::PHOTOMETRIC), Some(32803 | 34892));
    if hides_image || is_mosaic || tags.bytes(tag::DNG_VERSION).is_some() {
        return Err(unsupported::camera_raw());
    }
    if tags.integer(tag::IMAGE_DEPTH).is_some_and(|depth| depth > 1) {
        return Err(not_supported("it holds a volume"));
    }
    let is_alike = |next| size(next) == size(tags) && kind(next) & (IS_PREVIEW | IS_MASK) == 0;
    if config.mode == ColorMode::Pillow || !tags.next().is_some_and(is_alike) {
        return Ok(());
    }
    // Microscopes store the channels or slices of one image as pages.
    let description = tags.bytes(tag::DESCRIPTION).unwrap_or_default();
    if description.starts_with(b"ImageJ=") || memchr::memmem::find(description, b"<OME").is_some() {
        return Err(not_supported("it is an ImageJ or OME stack of channels or slices"));
    }
    // Other pages may be bands too, which this mode promises to keep.
    if config.mode == ColorMode::Unchanged {
        return Err(not_supported(
            "it is a stack of pages, of which mode=\"RGB\" and \"GRAY\" give the first",
        ));
    }
    Ok(())
}

fn damaged(reason: impl std::fmt::Display) -> Fault {
    super::damaged("TIFF", reason)
}

fn not_supported(reason: impl std::fmt::Display) -> Fault {
    unsupported::variant("TIFF", reason, "tifffile")
}
