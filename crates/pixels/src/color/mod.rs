//! Photometric edits. All but hue and blur use Pillow's arithmetic.
//!
//! They commute with flips, so flips stay deferred.

mod filters;
mod hues;
mod levels;

use feedline_core::{Fault, ScratchBuffers};
use feedline_op_kit::simd::{floor_to_byte, vectorised};

use crate::pixmap::Pixmap;
use crate::write;

pub use self::filters::weights as blur_weights;
pub use self::hues::shifted_hue;

/// A change of pixel values that moves no pixel.
#[derive(Clone, Copy, Debug)]
pub enum ColorEdit {
    /// A factor: 0 gives black, and 1 changes nothing.
    Brightness(f32),
    /// A factor: 0 gives flat grey.
    Contrast(f32),
    /// A factor: 0 gives grayscale.
    Saturation(f32),
    /// A factor: 0 gives a smoothed image.
    Sharpness(f32),
    /// A shift, as a fraction of the colour wheel.
    Hue(f32),
    /// Grayscale with 1 or 3 channels. `None` keeps the number.
    Gray(Option<usize>),
    /// The number of bits to keep.
    Posterize(u8),
    /// The lowest value to invert.
    Solarize(f32),
    /// Stretches each channel to the full range.
    Autocontrast,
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
fn blend(from: f32, to: f32, factor: f32) -> u32 {
    floor_to_byte(from + factor * (to - from))
}

#[inline(always)]
fn each_byte(bytes: &mut [u8], change: impl Fn(u8) -> u8) {
    vectorised(
        #[inline(always)]
        || {
            for byte in bytes {
                *byte = change(*byte);
            }
        },
    );
}

/// Applies `color`, in place where possible.
pub fn apply<'a>(
    pixmap: Pixmap<'a>,
    color: ColorEdit,
    scratch: &mut ScratchBuffers,
) -> Result<Pixmap<'a>, Fault> {
    let is_rgb = match pixmap.format.channels {
        channels @ (1 | 3) => channels == 3,
        channels => return Err(Fault::bad_data(format!("the image has {channels} channels"))),
    };
    let mut pixmap = write::editable(pixmap, scratch)?;
    let bytes = pixmap.bytes_mut();
    match color {
        ColorEdit::Brightness(factor) => each_byte(bytes, |x| blend(0.0, x.into(), factor) as u8),
        ColorEdit::Contrast(factor) => {
            let mean = hues::mean_gray(bytes, is_rgb);
            each_byte(bytes, |x| blend(mean, x.into(), factor) as u8);
        }
        ColorEdit::Posterize(bits) => each_byte(bytes, |x| x & (0xff00u16 >> bits) as u8),
        ColorEdit::Solarize(threshold) if threshold > 255.0 => {}
        ColorEdit::Solarize(threshold) => {
            let min = threshold.ceil() as u8;
            each_byte(bytes, |x| if x >= min { !x } else { x });
        }
        ColorEdit::Autocontrast => levels::remap(bytes, is_rgb, levels::stretched),
        ColorEdit::Equalize => levels::remap(bytes, is_rgb, levels::equalized),
        ColorEdit::Saturation(factor) if is_rgb => hues::saturate(bytes, factor),
        ColorEdit::Hue(shift) if is_rgb => hues::shift_hue(bytes, shift),
        ColorEdit::Saturation(_) | ColorEdit::Hue(_) => {}
        ColorEdit::Gray(channels) => return hues::gray(pixmap, channels, scratch),
        ColorEdit::Sharpness(factor) => return filters::sharpen(pixmap, factor, scratch),
        ColorEdit::Blur { sigma, radius } => return filters::blur(pixmap, sigma, radius, scratch),
    }
    Ok(pixmap)
}
