//! Photometric edits. All but hue and blur use Pillow's arithmetic, old or new where it changed.
//!
//! They commute with flips, so flips stay deferred.

mod filters;
mod hues;
mod levels;

use feedline_core::{Fault, Scratch};
use feedline_op_kit::simd::floor_to_byte;
use feedline_op_kit::vectorised;

pub use self::filters::weights as blur_weights;
pub use self::hues::shifted_hue;
use crate::pixmap::Pixmap;
use crate::write;

/// What an enhancement scales. It blends the image with a copy that lacks the property.
#[derive(Clone, Copy, Debug)]
pub enum Property {
    /// The copy is black.
    Brightness,
    /// The copy is flat grey.
    Contrast,
    /// The copy is grayscale.
    Saturation,
    /// The copy is smoothed.
    Sharpness,
}

/// A change of pixel values that moves no pixel.
#[derive(Clone, Copy, Debug)]
pub enum ColorEdit {
    /// One of Pillow's `ImageEnhance` classes.
    Enhance {
        /// What it scales.
        property: Property,
        /// 0 removes the property, and 1 changes nothing.
        factor: f32,
        /// Whether 8-bit results are rounded half up instead of truncated.
        rounds: bool,
    },
    /// A shift, as a fraction of the colour wheel.
    Hue(f32),
    /// Grayscale with 1 or 3 channels. `None` keeps the number.
    Gray(Option<usize>),
    /// The number of bits to keep.
    Posterize(u8),
    /// The lowest value to invert.
    Solarize(f32),
    /// Stretches each channel to the full range.
    Autocontrast {
        /// Whether 8-bit levels are computed in integers instead of float64.
        in_integers: bool,
    },
    /// Equalises each channel's histogram.
    Equalize,
    /// A Gaussian blur.
    Blur {
        /// The standard deviation in pixels.
        sigma: f64,
        /// Half of the kernel's width and height.
        radius: [usize; 2],
    },
}

/// Linear interpolation from `from` to `to`, clamped to a byte.
#[inline(always)]
fn blend<const ROUNDS: bool>(from: f32, to: f32, factor: f32) -> u32 {
    let value = from + factor * (to - from);
    floor_to_byte(if ROUNDS { value + 0.5 } else { value })
}

#[inline(always)]
fn each_byte(bytes: &mut [u8], change: impl Fn(u8) -> u8) {
    vectorised!(|| {
        for byte in bytes {
            *byte = change(*byte);
        }
    });
}

/// Applies `color`, in place where possible.
pub fn apply<'a>(
    pixmap: Pixmap<'a>,
    color: ColorEdit,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let is_rgb = match pixmap.format.channels {
        channels @ (1 | 3) => channels == 3,
        channels => return Err(Fault::bad_data(format!("the image has {channels} channels"))),
    };
    let mut pixmap = write::editable(pixmap, scratch)?;
    let bytes = pixmap.bytes_mut();
    match color {
        ColorEdit::Enhance { property, factor, rounds } => {
            let enhance = if rounds { enhance::<true> } else { enhance::<false> };
            return enhance(pixmap, property, factor, scratch);
        }
        ColorEdit::Posterize(bits) => each_byte(bytes, |x| x & (0xff00u16 >> bits) as u8),
        ColorEdit::Solarize(threshold) if threshold > 255.0 => {}
        ColorEdit::Solarize(threshold) => {
            let min = threshold.ceil() as u8;
            each_byte(bytes, |x| if x >= min { !x } else { x });
        }
        ColorEdit::Autocontrast { in_integers } => {
            levels::remap(bytes, is_rgb, |counts| levels::stretched(counts, in_integers))
        }
        ColorEdit::Equalize => levels::remap(bytes, is_rgb, levels::equalized),
        ColorEdit::Hue(shift) if is_rgb => hues::shift_hue(bytes, shift),
        ColorEdit::Hue(_) => {}
        ColorEdit::Gray(channels) => return hues::gray(pixmap, channels, scratch),
        ColorEdit::Blur { sigma, radius } => return filters::blur(pixmap, sigma, radius, scratch),
    }
    Ok(pixmap)
}

/// `ROUNDS` is a constant so that the truncating loops pay nothing for the choice.
fn enhance<'a, const ROUNDS: bool>(
    mut pixmap: Pixmap<'a>,
    property: Property,
    factor: f32,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let is_rgb = pixmap.format.channels == 3;
    let bytes = pixmap.bytes_mut();
    match property {
        Property::Brightness => each_byte(bytes, |x| blend::<ROUNDS>(0.0, x.into(), factor) as u8),
        Property::Contrast => {
            let mean = hues::mean_gray(bytes, is_rgb);
            each_byte(bytes, |x| blend::<ROUNDS>(mean, x.into(), factor) as u8);
        }
        Property::Saturation if is_rgb => hues::saturate::<ROUNDS>(bytes, factor),
        Property::Saturation => {}
        Property::Sharpness => return filters::sharpen::<ROUNDS>(pixmap, factor, scratch),
    }
    Ok(pixmap)
}
