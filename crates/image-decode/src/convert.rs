//! Converts a file's own samples to the format that a [`ColorMode`] asks for.

use feedline_core::{DType, Fault};
use feedline_op_kit::vectorised;

use crate::config::{ColorMode, DecodeConfig};
use crate::orientation::Pixel;
use crate::raster::{Alpha, Colors, Raster};

/// Converts `raster` as `config` requires.
///
/// An 8-bit `RGB` or `GRAY` result is left as grey or RGB with at most one unused channel, since
/// only the rows of the crop need the last conversion. Any other result is final.
pub fn apply(raster: &mut Raster, config: &DecodeConfig) -> Result<(), Fault> {
    if config.mode == ColorMode::Index {
        return to_indices(raster, config);
    }
    expand_palette(raster)?;
    if config.mode == ColorMode::Pillow && raster.channels == 1 && raster.bits > 8 {
        raster.map(1, DType::U8, |from, to| to[0] = from[0])?;
    }
    if raster.bits < 8 || (config.is_always_uint8 && raster.dtype != DType::U8) {
        to_8_bits(raster)?;
    }
    let is_unchanged = config.mode == ColorMode::Unchanged;
    if raster.colors == Colors::InvertedGray && (!is_unchanged || raster.dtype == DType::U8) {
        invert(raster)?;
    }
    if is_unchanged {
        return Ok(());
    }
    match &raster.colors {
        Colors::Other(name) => return Err(needs_unchanged(name)),
        Colors::Cmyk => cmyk_to_rgb(raster)?,
        _ => {}
    }
    remove_alpha(raster, config.background)?;
    let is_gray = raster.colors == Colors::Gray;
    match (is_gray, config.mode == ColorMode::Gray) {
        _ if raster.dtype == DType::U8 && raster.channels <= raster.colors.channels() + 1 => Ok(()),
        (true, true) => raster.select([0]),
        (true, false) => raster.select([0; 3]),
        (false, false) => raster.select([0, 1, 2]),
        (false, true) => raster.map(1, raster.dtype, |from, to| {
            to[0] = (from[0] * 19595.0 + from[1] * 38470.0 + from[2] * 7471.0) / 65536.0;
        }),
    }
}

fn needs_unchanged(what: &str) -> Fault {
    Fault::bad_data(format!(
        "the image has {what}, which cannot be converted to RGB or grey; pass mode=\"UNCHANGED\""
    ))
}

/// The error for `INDEX` mode on a file without class numbers. `what` describes the file.
pub fn no_indices(what: &str) -> Fault {
    Fault::bad_data(format!(
        "mode=\"INDEX\" needs a PNG with a palette, or another lossless file of indices or grey \
         levels, but the image {what}; pass mode=\"RGB\", \"GRAY\" or \"UNCHANGED\""
    ))
}

fn to_indices(raster: &mut Raster, config: &DecodeConfig) -> Result<(), Fault> {
    if !matches!(raster.colors, Colors::Gray | Colors::InvertedGray | Colors::Palette(_)) {
        return Err(no_indices(&format!("has {} channels of colour", raster.channels)));
    }
    raster.select([0])?;
    if config.is_always_uint8 && raster.dtype != DType::U8 {
        let fits = std::cell::Cell::new(true);
        raster.map(1, DType::U8, |from, to| {
            fits.set(fits.get() && f64::from(from[0] as u8) == from[0]);
            to[0] = from[0];
        })?;
        if !fits.get() {
            return Err(Fault::bad_data("its class numbers do not fit uint8; leave dtype out"));
        }
    }
    Ok(())
}

/// An index beyond the palette is black, as in Pillow.
fn expand_palette(raster: &mut Raster) -> Result<(), Fault> {
    let Colors::Palette(palette) = &mut raster.colors else { return Ok(()) };
    let palette = std::mem::take(palette);
    let alpha = raster.alpha;
    let has_alpha = alpha.is_some() || palette.iter().any(|color| color[3] < 255);
    let alpha_scale = 255.0 / raster.white();
    raster.map(3 + usize::from(has_alpha), DType::U8, |from, to| {
        let color = palette.get(from[0] as usize).unwrap_or(&[0, 0, 0, 255]);
        to.iter_mut().zip(color).for_each(|(to, &level)| *to = level.into());
        if let Some(alpha) = alpha {
            to[3] = from[alpha.channel] * alpha_scale;
        }
    })?;
    raster.bits = 8;
    raster.colors = Colors::Rgb;
    raster.alpha = has_alpha.then(|| Alpha::straight(3));
    Ok(())
}

/// Integers of over 8 bits keep their highest 8. Narrower integers and floats are scaled.
fn to_8_bits(raster: &mut Raster) -> Result<(), Fault> {
    let white = raster.white();
    if raster.dtype == DType::U8 {
        let levels: [u8; 256] = std::array::from_fn(|n| (n as f64 * 255.0 / white).round() as u8);
        raster.samples.iter_mut().for_each(|sample| *sample = levels[usize::from(*sample)]);
        raster.bits = 8;
        return Ok(());
    }
    let is_scaled = white < 255.0;
    let scale = if is_scaled { 255.0 / white } else { 256.0 / (white + 1.0) };
    raster.map(raster.channels, DType::U8, |from, to| {
        for (to, from) in to.iter_mut().zip(from) {
            *to = if is_scaled { from * scale } else { f64::from((from * scale) as u8) };
        }
    })
}

fn invert(raster: &mut Raster) -> Result<(), Fault> {
    if !raster.is_unsigned() {
        return Err(needs_unchanged(&format!("{} samples in which 0 is white", raster.dtype)));
    }
    raster.colors = Colors::Gray;
    if raster.dtype == DType::U8 {
        raster.samples.iter_mut().step_by(raster.channels).for_each(|level| *level = !*level);
        return Ok(());
    }
    let white = raster.white();
    raster.map(raster.channels, raster.dtype, |from, to| {
        to.copy_from_slice(from);
        to[0] = white - from[0];
    })
}

fn cmyk_to_rgb(raster: &mut Raster) -> Result<(), Fault> {
    let white = raster.white();
    let alpha = raster.alpha;
    if alpha.is_some_and(|alpha| alpha.is_premultiplied) {
        return Err(needs_unchanged("CMYK with premultiplied alpha"));
    }
    raster.map(3 + usize::from(alpha.is_some()), raster.dtype, |from, to| {
        for (to, ink) in to.iter_mut().zip(&from[..3]) {
            *to = (white - ink) * (white - from[3]) / white;
        }
        if let Some(alpha) = alpha {
            to[3] = from[alpha.channel];
        }
    })?;
    raster.colors = Colors::Rgb;
    raster.alpha = alpha.map(|_| Alpha::straight(3));
    Ok(())
}

/// Composites on `background`. Without one, it leaves the colours as if they were opaque.
fn remove_alpha(raster: &mut Raster, background: Option<[u8; 3]>) -> Result<(), Fault> {
    let Some(Alpha { channel, is_premultiplied }) = raster.alpha.take() else { return Ok(()) };
    if background.is_none() && !is_premultiplied {
        return Ok(());
    }
    let is_gray = raster.colors == Colors::Gray;
    raster.select(if is_gray { [0, 0, 0, channel] } else { [0, 1, 2, channel] })?;
    raster.colors = Colors::Rgb;
    if raster.dtype == DType::U8 {
        let pixels = raster.samples.as_chunks_mut().0;
        if is_premultiplied {
            pixels.iter_mut().for_each(unpremultiply);
        }
        if let Some(background) = background {
            vectorised!(|| pixels.iter_mut().for_each(|pixel| composite(pixel, background)));
        }
        return Ok(());
    }
    let white = raster.white();
    let background = background.map(|color| color.map(|level| f64::from(level) * white / 255.0));
    raster.map(3, raster.dtype, |from, to| {
        let opacity = (from[3] / white).clamp(0.0, 1.0);
        for (channel, to) in to.iter_mut().enumerate() {
            let covered = from[channel] * if is_premultiplied { 1.0 } else { opacity };
            *to = match background {
                Some(color) => covered + color[channel] * (1.0 - opacity),
                None if opacity > 0.0 => covered / opacity,
                None => 0.0,
            };
        }
    })
}

/// Rounds down, as Pillow does.
fn unpremultiply([color @ .., alpha]: &mut Pixel) {
    for level in color {
        let straight = (u32::from(*level) * 255).checked_div(u32::from(*alpha));
        *level = straight.unwrap_or(0).min(255) as u8;
    }
}

/// Matches Pillow's `alpha_composite` exactly, which rounds to nearest.
#[inline(always)]
fn composite(pixel: &mut Pixel, background: [u8; 3]) {
    let word = u32::from_le_bytes(*pixel);
    let alpha = word >> 24;
    let level = |channel: usize| {
        let level = word >> (8 * channel) & 255;
        let sum = level * alpha + u32::from(background[channel]) * (255 - alpha) + 128;
        ((sum + (sum >> 8)) >> 8) << (8 * channel)
    };
    *pixel = (level(0) | level(1) | level(2) | 255 << 24).to_le_bytes();
}
