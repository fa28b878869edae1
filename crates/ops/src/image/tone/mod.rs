//! Changes of an image's values. All but the hue and the blur use Pillow's arithmetic.
//!
//! Each gives the same pixels whichever way round the image is, so flips stay noted.

mod filters;
mod hues;
mod levels;

use feedline_core::{Fault, Spares};

pub use self::filters::weights as blur_weights;
pub use self::hues::turned as turned_hue;
use super::frame::Frame;
use super::write;
use crate::simd::{floor_to_byte, vectorised};

#[derive(Clone, Copy, Debug)]
pub enum Tone {
    /// For these four, 0 is black, flat grey, colourless or smoothed, and 1 changes nothing.
    Brightness(f32),
    Contrast(f32),
    Saturation(f32),
    Sharpness(f32),
    /// A fraction of the colour wheel.
    Hue(f32),
    /// With 1 or 3 channels. By default as many as before.
    Gray(Option<usize>),
    /// The bits to keep.
    Posterize(u8),
    /// The least value that is inverted.
    Solarize(f32),
    Autocontrast,
    Equalize,
    Blur {
        sigma: f64,
        reach: [usize; 2],
    },
}

/// What lies `factor` of the way from `from` to `to`.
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

pub fn apply<'a>(frame: Frame<'a>, tone: Tone, spares: &mut Spares) -> Result<Frame<'a>, Fault> {
    let is_rgb = match frame.format.channels {
        channels @ (1 | 3) => channels == 3,
        channels => return Err(Fault::bad_data(format!("the image has {channels} channels"))),
    };
    let mut frame = write::editable(frame, spares)?;
    let bytes = frame.bytes_mut();
    match tone {
        Tone::Brightness(factor) => each_byte(bytes, |x| blend(0.0, x.into(), factor) as u8),
        Tone::Contrast(factor) => {
            let mean = hues::mean_gray(bytes, is_rgb);
            each_byte(bytes, |x| blend(mean, x.into(), factor) as u8);
        }
        Tone::Posterize(bits) => each_byte(bytes, |x| x & (0xff00u16 >> bits) as u8),
        Tone::Solarize(threshold) if threshold > 255.0 => {}
        Tone::Solarize(threshold) => {
            let least = threshold.ceil() as u8;
            each_byte(bytes, |x| if x >= least { !x } else { x });
        }
        Tone::Autocontrast => levels::remap(bytes, is_rgb, levels::stretched),
        Tone::Equalize => levels::remap(bytes, is_rgb, levels::equalized),
        Tone::Saturation(factor) if is_rgb => hues::saturate(bytes, factor),
        Tone::Hue(turn) if is_rgb => hues::turn(bytes, turn),
        Tone::Saturation(_) | Tone::Hue(_) => {}
        Tone::Gray(channels) => return hues::gray(frame, channels, spares),
        Tone::Sharpness(factor) => return filters::sharpen(frame, factor, spares),
        Tone::Blur { sigma, reach } => return filters::blur(frame, sigma, reach, spares),
    }
    Ok(frame)
}
