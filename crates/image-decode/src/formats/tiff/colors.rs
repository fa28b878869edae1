//! What the channels of a TIFF mean.

use feedline_core::{DType, Fault};

use super::layout::{JPEG, Layout};
use super::{damaged, not_supported, tag};
use crate::directory::Directory;
use crate::raster::{Alpha, Colors, Raster};

const WHITE_IS_ZERO: u64 = 0;
const BLACK_IS_ZERO: u64 = 1;
const RGB: u64 = 2;
const PALETTE: u64 = 3;
const MASK: u64 = 4;
const INKS: u64 = 5;
const YCBCR: u64 = 6;

/// Values of `EXTRA_SAMPLES`.
const UNSPECIFIED: u64 = 0;
const PREMULTIPLIED_ALPHA: u64 = 1;
const STRAIGHT_ALPHA: u64 = 2;

fn extra_samples(tags: Directory<'_>) -> Vec<u64> {
    tags.integers(tag::EXTRA_SAMPLES).into_iter().flatten().collect()
}

pub fn is_ycbcr(tags: Directory<'_>, layout: &Layout) -> bool {
    tags.integer(tag::PHOTOMETRIC) == Some(YCBCR) && layout.channels > 1
}

pub fn of(tags: Directory<'_>, layout: &Layout) -> Result<(Colors, Option<Alpha>), Fault> {
    let channels = layout.channels;
    // Without the tag, these are libtiff's guesses.
    let photometric = tags.integer(tag::PHOTOMETRIC).unwrap_or(match channels {
        1 if layout.bits == 1 => WHITE_IS_ZERO,
        3 => RGB,
        _ => BLACK_IS_ZERO,
    });
    let mut extras = extra_samples(tags);
    let has_alpha = extras.first().is_some_and(|&kind| kind != UNSPECIFIED);
    let is_gray = channels == 1 || channels == 2 && has_alpha;
    let colors = match photometric {
        WHITE_IS_ZERO if is_gray => Colors::InvertedGray,
        BLACK_IS_ZERO | MASK if is_gray => Colors::Gray,
        RGB | YCBCR if channels == 1 => Colors::Gray,
        RGB if channels >= 3 => Colors::Rgb,
        YCBCR => check_ycbcr(tags, layout).map(|()| Colors::Rgb)?,
        PALETTE => palette(tags, layout)?,
        INKS if channels >= 4 && tags.integer(tag::INK_SET) != Some(2) => Colors::Cmyk,
        WHITE_IS_ZERO | BLACK_IS_ZERO | RGB | MASK | INKS => {
            Colors::Other(format!("{channels} bands"))
        }
        8..=10 => Colors::Other("Lab colours".into()),
        other => return Err(not_supported(format!("it has photometric interpretation {other}"))),
    };
    // OpenCV, among others, writes RGBA without this tag.
    if extras.is_empty() && colors == Colors::Rgb && channels == 4 {
        extras.push(STRAIGHT_ALPHA);
    }
    let alpha = (colors.channels()..channels).zip(extras).find_map(|(channel, kind)| {
        let is_premultiplied = kind == PREMULTIPLIED_ALPHA;
        (kind != UNSPECIFIED).then_some(Alpha { channel, is_premultiplied })
    });
    Ok((colors, alpha))
}

/// Rejects a high-bit-depth "alpha" that is nowhere opaque: writers tag any fourth band as alpha.
pub fn check_alpha(raster: &Raster) -> Result<(), Fault> {
    let is_doubtful = |alpha: &Alpha| !alpha.is_premultiplied && raster.bits > 8;
    let Some(Alpha { channel, .. }) = raster.alpha.filter(is_doubtful) else { return Ok(()) };
    let white = raster.white();
    if raster.any(|pixel| pixel[channel] == white) || !raster.any(|pixel| pixel[channel] != 0.0) {
        return Ok(());
    }
    Err(Fault::bad_data(
        "its last channel is tagged as alpha but is nowhere opaque, so it may be a band such as \
         infrared; pass mode=\"UNCHANGED\" to keep it, or background=None to drop it",
    ))
}

fn palette(tags: Directory<'_>, layout: &Layout) -> Result<Colors, Fault> {
    let map: Vec<u64> = tags.integers(tag::COLOR_MAP).into_iter().flatten().collect();
    let count = map.len() / 3;
    if count == 0 || !matches!(layout.dtype, DType::U8 | DType::U16) {
        return Err(damaged("it has no valid palette"));
    }
    // The levels should have 16 bits. Like libtiff, accept the 8 bits that some writers use.
    let shift = if map.iter().all(|&level| level < 256) { 0 } else { 8 };
    let level = |channel: usize, index: usize| (map[channel * count + index] >> shift) as u8;
    Ok(Colors::Palette((0..count).map(|n| [level(0, n), level(1, n), level(2, n), 255]).collect()))
}

fn check_ycbcr(tags: Directory<'_>, layout: &Layout) -> Result<(), Fault> {
    if layout.channels != 3 || layout.bits != 8 || layout.dtype != DType::U8 {
        return Err(not_supported("it has YCbCr that is not three 8-bit channels"));
    }
    if tags.integer(tag::COMPRESSION) == Some(JPEG) {
        return match layout.is_planar {
            true => Err(not_supported("it has planar YCbCr with JPEG compression")),
            false => Ok(()),
        };
    }
    let is_full_size =
        tags.integers(tag::YCBCR_SUBSAMPLING).is_some_and(|factors| factors.eq([1, 1]));
    if !is_full_size {
        return Err(not_supported("it has subsampled YCbCr without JPEG compression"));
    }
    let has_default = |tag, defaults: &[f64]| {
        tags.rationals(tag).zip(defaults).all(|(value, default)| (value - default).abs() < 1e-3)
    };
    if !has_default(tag::YCBCR_COEFFICIENTS, &[0.299, 0.587, 0.114])
        || !has_default(tag::REFERENCE_BLACK_WHITE, &[0.0, 255.0, 128.0, 255.0, 128.0, 255.0])
    {
        return Err(not_supported("it has YCbCr that is not BT.601 at full range"));
    }
    Ok(())
}

pub fn ycbcr_to_rgb(samples: &mut [u8]) {
    for pixel in samples.as_chunks_mut().0 {
        let [luma, blue, red] = *pixel;
        let [rgb @ .., _] = feedline_jpeg::to_rgb(luma, blue, red);
        *pixel = rgb;
    }
}

/// Whether this is a common variant, which Pillow decodes to the same pixels.
pub fn is_as_in_pillow(tags: Directory<'_>, layout: &Layout) -> bool {
    let is_jpeg = tags.integer(tag::COMPRESSION) == Some(JPEG);
    let Some(photometric) = tags.integer(tag::PHOTOMETRIC) else { return false };
    let is_common = match (photometric, layout.bits, layout.channels, &extra_samples(tags)[..]) {
        (YCBCR, 8, 3, []) => is_jpeg,
        (BLACK_IS_ZERO, 8, 1, []) => true,
        _ if is_jpeg => false,
        (WHITE_IS_ZERO | BLACK_IS_ZERO, 1 | 2 | 4 | 8, 1, []) => true,
        (PALETTE, 1 | 2 | 4 | 8, 1, []) => {
            tags.integers(tag::COLOR_MAP).is_some_and(|mut map| map.any(|level| level > 255))
        }
        (BLACK_IS_ZERO, 16, 1, []) | (BLACK_IS_ZERO, 8, 2, [STRAIGHT_ALPHA]) => true,
        (RGB, 8 | 16, 3, []) | (RGB, 8 | 16, 4, [] | [UNSPECIFIED | STRAIGHT_ALPHA]) => true,
        (INKS, 8, 4, []) => true,
        _ => false,
    };
    is_common
        && tags.integer(tag::SAMPLE_FORMAT).is_none_or(|format| format == 1)
        && tags.integer(tag::PLANAR_CONFIGURATION) != Some(2)
        && (layout.bits == 1 || tags.integer(tag::FILL_ORDER) != Some(2))
}
