//! Changes of a deep image's values, by torchvision's formulas for floats.

use bytemuck::cast_slice_mut;
use feedline_core::{Fault, Spares};

use super::{DeepImage, FLOAT, floats, from_floats, to_floats};
use crate::image::PaddingMode;
use crate::image::frame::Frame;
use crate::image::geometry::Size;
use crate::image::tone::{Tone, blur_weights, turned_hue};

/// BT.601's, as for 8 bits.
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];
/// A bicubic resize overshoots by less than this share of the range.
const MAX_OVERSHOOT: f32 = 0.5;
const HISTOGRAM_LEVELS: usize = 1 << 16;

type Plane = Vec<f32>;

pub fn apply(image: DeepImage, tone: Tone, spares: &mut Spares) -> Result<DeepImage, Fault> {
    let (dtype, size) = (image.dtype, image.size());
    if !matches!(image.channels(), 1 | 3) && !matches!(tone, Tone::Blur { .. }) {
        return Err(Fault::bad_data(format!("the image has {} channels", image.channels())));
    }
    let mut planes = Vec::new();
    for plane in image.planes {
        let plane = to_floats(plane, dtype, spares)?;
        planes.push(floats(&plane).to_vec());
        plane.release(spares);
    }
    let white = dtype.white() as f32;
    if !matches!(tone, Tone::Gray(_) | Tone::Blur { .. } | Tone::Autocontrast) {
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
    change(&mut planes, size, white, tone);
    let store = |values: Plane| {
        let mut buffer = spares.take(size_of_val(&values[..]))?;
        cast_slice_mut(&mut buffer).copy_from_slice(&values);
        from_floats(Frame::own(buffer, size, FLOAT), dtype, spares)
    };
    Ok(DeepImage { dtype, planes: planes.into_iter().map(store).collect::<Result<_, _>>()? })
}

fn change(planes: &mut Vec<Plane>, size: Size, white: f32, tone: Tone) {
    let blend = |from: f32, to: f32, factor: f32| (from + factor * (to - from)).clamp(0.0, white);
    let blend_with = |plane: &mut Plane, other: &Plane, factor: f32| {
        plane.iter_mut().zip(other).for_each(|(own, &other)| *own = blend(other, *own, factor));
    };
    match tone {
        Tone::Brightness(factor) => each_value(planes, |value| blend(0.0, value, factor)),
        Tone::Contrast(factor) => {
            let sum: f64 = gray(planes).into_iter().map(f64::from).sum();
            let mean = (sum / size.pixels() as f64) as f32;
            each_value(planes, |value| blend(mean, value, factor));
        }
        Tone::Saturation(factor) => {
            let gray = gray(planes);
            planes.iter_mut().for_each(|plane| blend_with(plane, &gray, factor));
        }
        Tone::Sharpness(factor) => {
            for plane in planes {
                let smooth = smoothed(plane, size);
                blend_with(plane, &smooth, factor);
            }
        }
        Tone::Hue(turn) => {
            if let [red, green, blue] = &mut planes[..] {
                for ((red, green), blue) in red.iter_mut().zip(green).zip(blue) {
                    [*red, *green, *blue] = turned_hue([*red, *green, *blue], turn, 1e-12);
                }
            }
        }
        Tone::Gray(channels) => *planes = vec![gray(planes); channels.unwrap_or(planes.len())],
        Tone::Posterize(bits) => {
            let levels = f32::from(1u16 << bits);
            // An integer type has one value more than its white.
            let step = if white > 1.0 { white + 1.0 } else { white } / levels;
            each_value(planes, |value| (value / step).floor().clamp(0.0, levels - 1.0) * step);
        }
        Tone::Solarize(threshold) => {
            let least = if threshold > 0.0 { threshold * (white / 255.0) } else { f32::MIN };
            each_value(planes, |value| if value >= least { white - value } else { value });
        }
        Tone::Autocontrast => planes.iter_mut().for_each(|plane| stretch(plane, white)),
        Tone::Equalize => planes.iter_mut().for_each(|plane| equalize(plane, white)),
        Tone::Blur { sigma, reach } => {
            let [across, down] = reach.map(|reach| blur_weights(sigma, reach));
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

/// Pillow's SMOOTH filter. The outermost pixels stay.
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

/// Each value becomes the share of the pixels that are darker, not counting the lightest.
fn equalize(plane: &mut Plane, white: f32) {
    let last = HISTOGRAM_LEVELS - 1;
    let level = |value: f32| ((value / white * last as f32).round() as usize).min(last);
    let mut darker = vec![0u32; HISTOGRAM_LEVELS];
    plane.iter().for_each(|&value| darker[level(value)] += 1);
    let lightest = darker.iter().rposition(|&count| count > 0).unwrap_or(0);
    let mut total = 0;
    for count in &mut darker {
        total += std::mem::replace(count, total);
    }
    if darker[lightest] > 0 {
        let scale = white / darker[lightest] as f32;
        plane.iter_mut().for_each(|value| *value = darker[level(*value)] as f32 * scale);
    }
}

/// A separable filter over a mirrored border. The weights go from the middle outwards.
fn blur(plane: &mut Plane, Size { height, width }: Size, across: &[f32], down: &[f32]) {
    let mirrored = |at: isize, len: usize| PaddingMode::Reflect.source(at, len).unwrap_or(0);
    let taps = |weights: &[f32]| 1 - weights.len() as isize..weights.len() as isize;
    let input = plane.clone();
    let margin = across.len() as isize - 1;
    let mut row = vec![0.0; width];
    for (y, output) in (0..).zip(plane.chunks_exact_mut(width)) {
        row.fill(0.0);
        for tap in taps(down) {
            let from = &input[mirrored(y + tap, height) * width..];
            add_weighted(&mut row, from, down[tap.unsigned_abs()]);
        }
        let padded: Plane =
            (-margin..width as isize + margin).map(|x| row[mirrored(x, width)]).collect();
        output.fill(0.0);
        for tap in taps(across) {
            add_weighted(output, &padded[(margin + tap) as usize..], across[tap.unsigned_abs()]);
        }
    }
}

fn add_weighted(sums: &mut [f32], values: &[f32], weight: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
}
