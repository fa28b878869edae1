//! Colour edits of a deep image, with torchvision's formulas for floats.

use bytemuck::cast_slice_mut;
use feedline_core::{Fault, Scratch};
use feedline_op_kit::reflect;

use super::{FLOAT, floats, from_floats, to_floats};
use crate::color::{ColorEdit, Property, blur_weights, shifted_hue};
use crate::deep::DeepImage;
use crate::geometry::Size;
use crate::pixmap::Pixmap;

/// The BT.601 weights, as for 8 bits.
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];
/// A bicubic resize overshoots by less than this fraction of the range.
const MAX_OVERSHOOT: f32 = 0.5;
const HISTOGRAM_LEVELS: usize = 1 << 16;

type Plane = Vec<f32>;

pub fn apply(
    image: DeepImage,
    color: ColorEdit,
    scratch: &mut Scratch,
) -> Result<DeepImage, Fault> {
    let dtype = image.dtype;
    let size = image.size();
    if !matches!(image.channels(), 1 | 3) && !matches!(color, ColorEdit::Blur { .. }) {
        return Err(Fault::bad_data(format!("the image has {} channels", image.channels())));
    }
    let mut planes = Vec::new();
    for plane in image.planes {
        let plane = to_floats(plane, dtype, scratch)?;
        planes.push(floats(&plane).to_vec());
        plane.release(scratch);
    }
    let white = dtype.white() as f32;
    if !matches!(
        color,
        ColorEdit::Gray(_) | ColorEdit::Blur { .. } | ColorEdit::Autocontrast { .. }
    ) {
        let margin = if dtype.is_float() { MAX_OVERSHOOT } else { 0.0 };
        let is_outside = |value: &&f32| !(-margin..=white + margin).contains(*value);
        if let Some(value) = planes.iter().flatten().find(is_outside) {
            return Err(Fault::bad_data(format!(
                "colour ops clip {dtype} pixels to the range from 0 to {white}, but this image \
                 has the value {value}; scale it first, as Normalize(0, 1, max_value=..., \
                 layout=\"HWC\") does"
            )));
        }
    }
    change(&mut planes, size, white, color);
    let store = |values: Plane| {
        let mut buffer = scratch.take(size_of_val(&values[..]))?;
        cast_slice_mut(&mut buffer).copy_from_slice(&values);
        from_floats(Pixmap::own(buffer, size, FLOAT), dtype, scratch)
    };
    Ok(DeepImage { dtype, planes: planes.into_iter().map(store).collect::<Result<_, _>>()? })
}

fn change(planes: &mut Vec<Plane>, size: Size, white: f32, color: ColorEdit) {
    let blend = |from: f32, to: f32, factor: f32| (from + factor * (to - from)).clamp(0.0, white);
    let blend_with = |plane: &mut Plane, other: &Plane, factor: f32| {
        for (value, &other) in plane.iter_mut().zip(other) {
            *value = blend(other, *value, factor);
        }
    };
    match color {
        ColorEdit::Enhance { property: Property::Brightness, factor, .. } => {
            each_value(planes, |value| blend(0.0, value, factor))
        }
        ColorEdit::Enhance { property: Property::Contrast, factor, .. } => {
            let sum: f64 = gray(planes).into_iter().map(f64::from).sum();
            let mean = (sum / size.pixels() as f64) as f32;
            each_value(planes, |value| blend(mean, value, factor));
        }
        ColorEdit::Enhance { property: Property::Saturation, factor, .. } => {
            let gray = gray(planes);
            planes.iter_mut().for_each(|plane| blend_with(plane, &gray, factor));
        }
        ColorEdit::Enhance { property: Property::Sharpness, factor, .. } => {
            for plane in planes {
                let smooth = smoothed(plane, size);
                blend_with(plane, &smooth, factor);
            }
        }
        ColorEdit::Hue(shift) => {
            if let [red, green, blue] = &mut planes[..] {
                for ((red, green), blue) in red.iter_mut().zip(green).zip(blue) {
                    [*red, *green, *blue] = shifted_hue([*red, *green, *blue], shift, 1e-12);
                }
            }
        }
        ColorEdit::Gray(channels) => *planes = vec![gray(planes); channels.unwrap_or(planes.len())],
        ColorEdit::Posterize(bits) => {
            let levels = f32::from(1u16 << bits);
            // An integer type has `white + 1` levels.
            let step = if white > 1.0 { white + 1.0 } else { white } / levels;
            each_value(planes, |value| (value / step).floor().clamp(0.0, levels - 1.0) * step);
        }
        ColorEdit::Solarize(threshold) => {
            let min = if threshold > 0.0 { threshold * (white / 255.0) } else { f32::MIN };
            each_value(planes, |value| if value >= min { white - value } else { value });
        }
        ColorEdit::Autocontrast { .. } => planes.iter_mut().for_each(|plane| stretch(plane, white)),
        ColorEdit::Equalize => planes.iter_mut().for_each(|plane| equalize(plane, white)),
        ColorEdit::Blur { sigma, radius } => {
            let [across, down] = radius.map(|radius| blur_weights(sigma, radius));
            planes.iter_mut().for_each(|plane| blur(plane, size, &across, &down));
        }
    }
}

fn each_value(planes: &mut [Plane], change: impl Fn(f32) -> f32) {
    for plane in planes {
        plane.iter_mut().for_each(|value| *value = change(*value));
    }
}

fn gray(planes: &[Plane]) -> Plane {
    let [red, green, blue] = planes else { return planes[0].clone() };
    let pixels = red.iter().zip(green).zip(blue);
    pixels.map(|((red, green), blue)| red * LUMA[0] + green * LUMA[1] + blue * LUMA[2]).collect()
}

/// Pillow's SMOOTH filter. The border pixels are unchanged.
fn smoothed(plane: &Plane, Size { height, width }: Size) -> Plane {
    let mut smooth = plane.clone();
    for y in 1..height.saturating_sub(1) {
        for x in 1..width.saturating_sub(1) {
            let row = |y: usize| plane[y * width + x - 1..][..3].iter().sum::<f32>();
            let around = row(y - 1) + row(y) + row(y + 1);
            smooth[y * width + x] = (around + 4.0 * plane[y * width + x]) / 13.0;
        }
    }
    smooth
}

fn stretch(plane: &mut Plane, white: f32) {
    let low = plane.iter().copied().fold(f32::INFINITY, f32::min);
    let high = plane.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    if low < high {
        plane.iter_mut().for_each(|value| *value = (*value - low) / (high - low) * white);
    }
}

/// Each value becomes the fraction of pixels that are darker, not counting the lightest level.
fn equalize(plane: &mut Plane, white: f32) {
    let last = HISTOGRAM_LEVELS - 1;
    let level = |value: f32| ((value / white * last as f32).round() as usize).min(last);
    let mut darker = vec![0u32; HISTOGRAM_LEVELS];
    plane.iter().for_each(|&value| darker[level(value)] += 1);
    let lightest = darker.iter().rposition(|&count| count > 0).unwrap_or(0);
    let mut total = 0;
    for count in &mut darker {
        let at_level = std::mem::replace(count, total);
        total += at_level;
    }
    if darker[lightest] > 0 {
        let scale = white / darker[lightest] as f32;
        plane.iter_mut().for_each(|value| *value = darker[level(*value)] as f32 * scale);
    }
}

/// A separable filter with reflection padding. The weights run from the center outwards.
fn blur(plane: &mut Plane, Size { height, width }: Size, across: &[f32], down: &[f32]) {
    let taps = |weights: &[f32]| 1 - weights.len() as isize..weights.len() as isize;
    let input = plane.clone();
    let margin = across.len() as isize - 1;
    let mut row = vec![0.0; width];
    for (y, output) in (0..).zip(plane.chunks_exact_mut(width)) {
        row.fill(0.0);
        for tap in taps(down) {
            let from = &input[reflect(y + tap, height) * width..];
            add_weighted(&mut row, from, down[tap.unsigned_abs()]);
        }
        let padded: Plane =
            (-margin..width as isize + margin).map(|x| row[reflect(x, width)]).collect();
        output.fill(0.0);
        for tap in taps(across) {
            add_weighted(output, &padded[(margin + tap) as usize..], across[tap.unsigned_abs()]);
        }
    }
}

fn add_weighted(sums: &mut [f32], values: &[f32], weight: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
}
