//! Saturation, hue and grayscale: the edits that mix the channels of padded RGB pixels.

use feedline_core::{Fault, Scratch};
use feedline_op_kit::simd::round_to_byte;
use feedline_op_kit::vectorised;

use super::blend;
use crate::pixmap::{PixelFormat, Pixmap};
use crate::write::luma;

#[inline(always)]
fn split(pixel: u32) -> [f32; 3] {
    [
        (pixel & 255) as i32 as f32,
        (pixel >> 8 & 255) as i32 as f32,
        (pixel >> 16 & 255) as i32 as f32,
    ]
}

#[inline(always)]
fn join(red: u32, green: u32, blue: u32) -> u32 {
    red | green << 8 | blue << 16
}

#[inline(always)]
fn each_pixel(bytes: &mut [u8], change: impl Fn(u32) -> u32) {
    vectorised!(|| {
        for pixel in bytes.as_chunks_mut().0 {
            *pixel = change(u32::from_le_bytes(*pixel)).to_le_bytes();
        }
    });
}

/// The mean luma, rounded to an integer.
pub fn mean_gray(bytes: &[u8], is_rgb: bool) -> f32 {
    let (sum, count) = vectorised!(|| {
        let mut sum = 0;
        if !is_rgb {
            bytes.iter().for_each(|&level| sum += u64::from(level));
            return (sum, bytes.len());
        }
        for pixel in bytes.as_chunks().0 {
            sum += u64::from(luma(u32::from_le_bytes(*pixel)));
        }
        (sum, bytes.len() / 4)
    });
    (sum as f64 / count as f64 + 0.5).floor() as f32
}

pub fn saturate<const ROUNDS: bool>(bytes: &mut [u8], factor: f32) {
    each_pixel(
        bytes,
        #[inline(always)]
        |pixel| {
            let gray = luma(pixel) as i32 as f32;
            let [red, green, blue] = split(pixel);
            join(
                blend::<ROUNDS>(gray, red, factor),
                blend::<ROUNDS>(gray, green, factor),
                blend::<ROUNDS>(gray, blue, factor),
            )
        },
    );
}

pub fn shift_hue(bytes: &mut [u8], shift: f32) {
    each_pixel(
        bytes,
        #[inline(always)]
        |pixel| {
            let [red, green, blue] = shifted_hue(split(pixel), shift, 1.0);
            join(round_to_byte(red), round_to_byte(green), round_to_byte(blue))
        },
    );
}

/// Rotates the hue in HSV space, which preserves the maximum and minimum channel. Channels that
/// differ at all must differ by at least `min_chroma`.
#[inline(always)]
pub fn shifted_hue([red, green, blue]: [f32; 3], shift: f32, min_chroma: f32) -> [f32; 3] {
    let max = red.max(green).max(blue);
    let chroma = max - red.min(green).min(blue);
    let (sector, offset_in_sector) = if max == red {
        (0.0, green - blue)
    } else if max == green {
        (2.0, blue - red)
    } else {
        (4.0, red - green)
    };
    let sixths = sector + offset_in_sector / chroma.max(min_chroma) + 6.0 * shift;
    let channel = |offset: f32| {
        let position = sixths + offset;
        let position = position - 6.0 * (position * (1.0 / 6.0)).floor();
        max - chroma * position.min(4.0 - position).clamp(0.0, 1.0)
    };
    [channel(5.0), channel(3.0), channel(1.0)]
}

pub fn gray<'a>(
    mut pixmap: Pixmap<'a>,
    channels: Option<usize>,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let have = pixmap.format.channels;
    let pixels = pixmap.size().pixels() as usize;
    let (buffer, format) = match (have, channels.unwrap_or(have)) {
        (1, 1) => return Ok(pixmap),
        (1, _) => {
            let mut buffer = scratch.take(4 * pixels)?;
            for (to, &level) in buffer.as_chunks_mut().0.iter_mut().zip(pixmap.bytes()) {
                *to = [level; 4];
            }
            (buffer, PixelFormat::PADDED_RGB)
        }
        (_, 1) => {
            let mut buffer = scratch.take(pixels)?;
            let levels =
                pixmap.bytes().as_chunks().0.iter().map(|&pixel| luma(u32::from_le_bytes(pixel)));
            buffer.iter_mut().zip(levels).for_each(|(to, level)| *to = level as u8);
            (buffer, PixelFormat::packed(1))
        }
        _ => {
            each_pixel(pixmap.bytes_mut(), |pixel| luma(pixel) * 0x01_0101);
            return Ok(pixmap);
        }
    };
    Ok(pixmap.replaced(buffer, format, scratch))
}
