//! Sharpening and blurring.

use feedline_core::{Fault, Scratch};
use feedline_op_kit::simd::round_to_byte;
use feedline_op_kit::{reflect, vectorised};

use super::blend;
use crate::pixmap::Pixmap;

/// A tap with less weight cannot change a byte.
const MIN_WEIGHT: f32 = 1e-5;

/// Blends the image with a smoothed copy. The border pixels are unchanged.
pub fn sharpen<'a, const ROUNDS: bool>(
    pixmap: Pixmap<'a>,
    factor: f32,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let input = pixmap.bytes();
    let format = pixmap.format;
    let size = pixmap.size();
    if size.height < 3 || size.width < 3 {
        return Ok(pixmap);
    }
    let step = format.step;
    let len = size.width * format.step;
    let mut buffer = scratch.take(input.len())?;
    buffer.copy_from_slice(input);
    let mut columns = vec![0u16; len];
    vectorised!(|| {
        for (y, output) in buffer.chunks_exact_mut(len).enumerate().take(size.height - 1).skip(1) {
            let [above, center, below] = [y - 1, y, y + 1].map(|y| &input[y * len..][..len]);
            for (((sum, &a), &b), &c) in columns.iter_mut().zip(above).zip(center).zip(below) {
                *sum = u16::from(a).wrapping_add(b.into()).wrapping_add(c.into());
            }
            let sums = columns.iter().zip(&columns[step..]).zip(&columns[2 * step..]);
            for (pixel, ((&left, &middle), &right)) in output[step..].iter_mut().zip(sums) {
                let around = left.wrapping_add(middle).wrapping_add(right);
                let smooth = around.wrapping_add(u16::from(*pixel) << 2).wrapping_add(6) / 13;
                *pixel = blend::<ROUNDS>(smooth.into(), (*pixel).into(), factor) as u8;
            }
        }
    });
    Ok(pixmap.replaced(buffer, format, scratch))
}

/// Gaussian weights from the center outwards, without the negligible ones.
pub fn weights(sigma: f64, radius: usize) -> Vec<f32> {
    let heights: Vec<f64> = (0..=radius)
        .map(|tap| libm::exp(-0.5 * (tap as f64 / sigma) * (tap as f64 / sigma)))
        .collect();
    let sum = 2.0 * heights.iter().sum::<f64>() - heights[0];
    let weights = heights.iter().map(|height| (height / sum) as f32);
    weights.take_while(|&weight| weight >= MIN_WEIGHT).collect()
}

/// A Gaussian blur with a horizontal and a vertical `radius`, and reflection padding.
pub fn blur<'a>(
    pixmap: Pixmap<'a>,
    sigma: f64,
    radius: [usize; 2],
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let input = pixmap.bytes();
    let format = pixmap.format;
    let size = pixmap.size();
    let [across, down] = radius.map(|radius| weights(sigma, radius));
    let step = format.step;
    let len = size.width * format.step;
    let margin = (across.len() - 1) * step;
    let mut buffer = scratch.take(input.len())?;
    let mut padded = vec![0.0f32; len + 2 * margin];
    let mut sums = vec![0.0f32; len];
    vectorised!(|| {
        for (y, output) in (0..).zip(buffer.chunks_exact_mut(len)) {
            let row = |y| &input[reflect(y, size.height) * len..][..len];
            let middle = &mut padded[margin..][..len];
            for (to, &center) in middle.iter_mut().zip(row(y)) {
                *to = down[0] * f32::from(center);
            }
            for (tap, weight) in (1..).zip(&down[1..]) {
                for ((to, &above), &below) in middle.iter_mut().zip(row(y - tap)).zip(row(y + tap))
                {
                    *to += weight * f32::from(u16::from(above).wrapping_add(below.into()));
                }
            }
            let position = |x: isize| (margin as isize + x * step as isize) as usize;
            for x in
                (1..across.len() as isize).flat_map(|tap| [-tap, size.width as isize - 1 + tap])
            {
                let from = position(reflect(x, size.width) as isize);
                padded.copy_within(from..from + step, position(x));
            }
            sums.iter_mut()
                .zip(&padded[margin..])
                .for_each(|(to, center)| *to = across[0] * center);
            for (tap, weight) in (1..).zip(&across[1..]) {
                let pairs = padded[position(-tap)..].iter().zip(&padded[position(tap)..]);
                for (to, (left, right)) in sums.iter_mut().zip(pairs) {
                    *to += weight * (left + right);
                }
            }
            for (to, &sum) in output.iter_mut().zip(&sums) {
                *to = round_to_byte(sum) as u8;
            }
        }
    });
    Ok(pixmap.replaced(buffer, format, scratch))
}
