//! What mixes the channels of padded RGB pixels.

use feedline_core::{Fault, Spares};

use super::blend;
use crate::image::frame::{Frame, PixelFormat};
use crate::image::write::luma;
use crate::simd::{round_to_byte, vectorised};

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
    vectorised(
        #[inline(always)]
        || {
            for pixel in bytes.as_chunks_mut().0 {
                *pixel = change(u32::from_le_bytes(*pixel)).to_le_bytes();
            }
        },
    );
}

/// Rounded to a whole level.
pub fn mean_gray(bytes: &[u8], is_rgb: bool) -> f32 {
    let (sum, count) = vectorised(
        #[inline(always)]
        || {
            let mut sum = 0;
            if !is_rgb {
                bytes.iter().for_each(|&level| sum += u64::from(level));
                return (sum, bytes.len());
            }
            for pixel in bytes.as_chunks().0 {
                sum += u64::from(luma(u32::from_le_bytes(*pixel)));
            }
            (sum, bytes.len() / 4)
        },
    );
    (sum as f64 / count as f64 + 0.5).floor() as f32
}

pub fn saturate(bytes: &mut [u8], factor: f32) {
    each_pixel(
        bytes,
        #[inline(always)]
        |pixel| {
            let (gray, [red, green, blue]) = (luma(pixel) as i32 as f32, split(pixel));
            join(blend(gray, red, factor), blend(gray, green, factor), blend(gray, blue, factor))
        },
    );
}

pub fn turn(bytes: &mut [u8], turn: f32) {
    each_pixel(
        bytes,
        #[inline(always)]
        |pixel| {
            let [red, green, blue] = turned(split(pixel), turn, 1.0);
            join(round_to_byte(red), round_to_byte(green), round_to_byte(blue))
        },
    );
}

/// Keeps the greatest and least channel, as a turn in HSV does. Channels that differ at all differ
/// by `min_chroma` or more.
#[inline(always)]
pub fn turned([red, green, blue]: [f32; 3], turn: f32, min_chroma: f32) -> [f32; 3] {
    let most = red.max(green).max(blue);
    let chroma = most - red.min(green).min(blue);
    let (sector, lean) = match () {
        () if most == red => (0.0, green - blue),
        () if most == green => (2.0, blue - red),
        () => (4.0, red - green),
    };
    let sixths = sector + lean / chroma.max(min_chroma) + 6.0 * turn;
    let channel = |offset: f32| {
        let place = sixths + offset;
        let place = place - 6.0 * (place * (1.0 / 6.0)).floor();
        most - chroma * place.min(4.0 - place).clamp(0.0, 1.0)
    };
    [channel(5.0), channel(3.0), channel(1.0)]
}

pub fn gray<'a>(
    mut frame: Frame<'a>,
    channels: Option<usize>,
    spares: &mut Spares,
) -> Result<Frame<'a>, Fault> {
    let (have, pixels) = (frame.format.channels, frame.size().pixels() as usize);
    let (buffer, format) = match (have, channels.unwrap_or(have)) {
        (1, 1) => return Ok(frame),
        (1, _) => {
            let mut buffer = spares.take(4 * pixels)?;
            buffer
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(frame.bytes())
                .for_each(|(to, &level)| *to = [level; 4]);
            (buffer, PixelFormat::PADDED_RGB)
        }
        (_, 1) => {
            let mut buffer = spares.take(pixels)?;
            let levels =
                frame.bytes().as_chunks().0.iter().map(|&pixel| luma(u32::from_le_bytes(pixel)));
            buffer.iter_mut().zip(levels).for_each(|(to, level)| *to = level as u8);
            (buffer, PixelFormat::packed(1))
        }
        _ => {
            each_pixel(frame.bytes_mut(), |pixel| luma(pixel) * 0x01_0101);
            return Ok(frame);
        }
    };
    Ok(frame.replaced(buffer, format, spares))
}
