//! What mixes a pixel with its neighbours.

use feedline_core::{Fault, Spares};

use super::blend;
use crate::image::PaddingMode;
use crate::image::frame::Frame;
use crate::simd::{round_to_byte, vectorised};

/// A tap with less weight cannot change a byte.
const LEAST_WEIGHT: f32 = 1e-5;

/// Goes away from a smoothed copy, or towards it. The outermost pixels stay.
pub fn sharpen<'a>(frame: Frame<'a>, factor: f32, spares: &mut Spares) -> Result<Frame<'a>, Fault> {
    let (input, format, size) = (frame.bytes(), frame.format, frame.size());
    if size.height < 3 || size.width < 3 {
        return Ok(frame);
    }
    let (step, len) = (format.step, size.width * format.step);
    let mut buffer = spares.take(input.len())?;
    buffer.copy_from_slice(input);
    let mut columns = vec![0u16; len];
    vectorised(
        #[inline(always)]
        || {
            for (y, output) in
                buffer.chunks_exact_mut(len).enumerate().take(size.height - 1).skip(1)
            {
                let [above, own, below] = [y - 1, y, y + 1].map(|y| &input[y * len..][..len]);
                for (((sum, &a), &b), &c) in columns.iter_mut().zip(above).zip(own).zip(below) {
                    *sum = u16::from(a).wrapping_add(b.into()).wrapping_add(c.into());
                }
                let sums = columns.iter().zip(&columns[step..]).zip(&columns[2 * step..]);
                for (pixel, ((&left, &middle), &right)) in output[step..].iter_mut().zip(sums) {
                    let around = left.wrapping_add(middle).wrapping_add(right);
                    let smooth = around.wrapping_add(u16::from(*pixel) << 2).wrapping_add(6) / 13;
                    *pixel = blend(smooth.into(), (*pixel).into(), factor) as u8;
                }
            }
        },
    );
    Ok(frame.replaced(buffer, format, spares))
}

/// The weights from the middle outwards, as far as they matter.
pub fn weights(sigma: f64, reach: usize) -> Vec<f32> {
    let heights: Vec<f64> = (0..=reach)
        .map(|tap| libm::exp(-0.5 * (tap as f64 / sigma) * (tap as f64 / sigma)))
        .collect();
    let sum = 2.0 * heights.iter().sum::<f64>() - heights[0];
    heights
        .iter()
        .map(|height| (height / sum) as f32)
        .take_while(|&weight| weight >= LEAST_WEIGHT)
        .collect()
}

/// A Gaussian of `reach` pixels across and down to either side, over a mirrored border.
pub fn blur<'a>(
    frame: Frame<'a>,
    sigma: f64,
    reach: [usize; 2],
    spares: &mut Spares,
) -> Result<Frame<'a>, Fault> {
    let (input, format, size) = (frame.bytes(), frame.format, frame.size());
    let [across, down] = reach.map(|reach| weights(sigma, reach));
    let (step, len) = (format.step, size.width * format.step);
    let margin = (across.len() - 1) * step;
    let mirrored = |at: isize, len| PaddingMode::Reflect.source(at, len).unwrap_or(0);
    let mut buffer = spares.take(input.len())?;
    let (mut padded, mut sums) = (vec![0.0f32; len + 2 * margin], vec![0.0f32; len]);
    vectorised(
        #[inline(always)]
        || {
            for (y, output) in (0..).zip(buffer.chunks_exact_mut(len)) {
                let row = |y| &input[mirrored(y, size.height) * len..][..len];
                let middle = &mut padded[margin..][..len];
                middle.iter_mut().zip(row(y)).for_each(|(to, &own)| *to = down[0] * f32::from(own));
                for (tap, weight) in (1..).zip(&down[1..]) {
                    for ((to, &above), &below) in
                        middle.iter_mut().zip(row(y - tap)).zip(row(y + tap))
                    {
                        *to += weight * f32::from(u16::from(above).wrapping_add(below.into()));
                    }
                }
                let place = |x: isize| (margin as isize + x * step as isize) as usize;
                for x in
                    (1..across.len() as isize).flat_map(|tap| [-tap, size.width as isize - 1 + tap])
                {
                    let from = place(mirrored(x, size.width) as isize);
                    padded.copy_within(from..from + step, place(x));
                }
                sums.iter_mut().zip(&padded[margin..]).for_each(|(to, own)| *to = across[0] * own);
                for (tap, weight) in (1..).zip(&across[1..]) {
                    let pairs = padded[place(-tap)..].iter().zip(&padded[place(tap)..]);
                    for (to, (left, right)) in sums.iter_mut().zip(pairs) {
                        *to += weight * (left + right);
                    }
                }
                for (to, &sum) in output.iter_mut().zip(&sums) {
                    *to = round_to_byte(sum) as u8;
                }
            }
        },
    );
    Ok(frame.replaced(buffer, format, spares))
}
