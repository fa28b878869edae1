//! The augmentations that policies choose from, and what each strength means.

use feedline_core::seed::Rng;

use crate::image::geometry::Size;
use crate::image::moves::Move;
use crate::image::resample::Interpolation;
use crate::image::tone::Tone;
use crate::image::warp::{Motion, Warp};

#[derive(Clone, Copy)]
pub enum Augmentation {
    Identity,
    ShearX,
    ShearY,
    ShiftX,
    ShiftY,
    Rotate,
    Brightness,
    Color,
    Contrast,
    Sharpness,
    Posterize,
    Solarize,
    Autocontrast,
    Equalize,
    Invert,
}

use Augmentation::*;

impl Augmentation {
    /// Any but `Invert`.
    pub fn any(rng: &mut Rng) -> Self {
        #[rustfmt::skip]
        const ALL: [Augmentation; 14] = [
            Identity, ShearX, ShearY, ShiftX, ShiftY, Rotate, Brightness, Color, Contrast,
            Sharpness, Posterize, Solarize, Autocontrast, Equalize,
        ];
        ALL[rng.below(ALL.len() as u64) as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Canvas {
    pub size: Size,
    pub filter: Interpolation,
    pub fill: [u8; 4],
    pub mask_fill: u8,
}

/// How far each augmentation goes at the greatest strength.
pub struct Space {
    canvas: Canvas,
    bins: u32,
    shear: f64,
    shift: [f64; 2],
    degrees: f64,
    enhancement: f64,
    lost_bits: f64,
}

impl Space {
    pub fn usual(canvas: Canvas, bins: u32) -> Self {
        let shift = [canvas.size.width, canvas.size.height].map(|side| 150.0 / 331.0 * side as f64);
        Self { canvas, bins, shear: 0.3, shift, degrees: 30.0, enhancement: 0.9, lost_bits: 4.0 }
    }

    pub fn wide(canvas: Canvas, bins: u32) -> Self {
        let shift = [32.0; 2];
        Self { canvas, bins, shear: 0.99, shift, degrees: 135.0, enhancement: 0.99, lost_bits: 6.0 }
    }

    /// The move at the strength `bin`, in a random direction.
    pub fn step(&self, augmentation: Augmentation, bin: u32, rng: &mut Rng) -> Option<Move> {
        let scaled = |most: f64| most * f64::from(bin) / f64::from(self.bins - 1);
        let sign = if rng.chance(0.5) { -1.0 } else { 1.0 };
        let shear = libm::atan(sign * scaled(self.shear)).to_degrees();
        let [x, y] = self.shift.map(|most| sign * scaled(most).trunc());
        let factor = (1.0 + sign * scaled(self.enhancement)) as f32;
        let Canvas { size, filter, fill, mask_fill } = self.canvas;
        let warp_with = |motion, filter| {
            let mut warp = Warp::new(motion, size, filter, fill);
            warp.mask_fill = mask_fill;
            Move::Warp(warp)
        };
        let warp = |motion| warp_with(motion, filter);
        let sheared = |shear| warp(Motion { shear, centre: Some([0.0; 2]), ..Motion::NONE });
        // Whole pixels need no filter.
        let shifted = |shift| warp_with(Motion { shift, ..Motion::NONE }, Interpolation::Nearest);
        Some(match augmentation {
            Identity => return None,
            ShearX => sheared([shear, 0.0]),
            ShearY => sheared([0.0, shear]),
            ShiftX => shifted([x, 0.0]),
            ShiftY => shifted([0.0, y]),
            Rotate => warp(Motion { angle: sign * scaled(self.degrees), ..Motion::NONE }),
            Brightness => Move::Tone(Tone::Brightness(factor)),
            Color => Move::Tone(Tone::Saturation(factor)),
            Contrast => Move::Tone(Tone::Contrast(factor)),
            Sharpness => Move::Tone(Tone::Sharpness(factor)),
            Posterize => {
                Move::Tone(Tone::Posterize((8.0 - scaled(self.lost_bits)).round_ties_even() as u8))
            }
            Solarize => Move::Tone(Tone::Solarize((255.0 - scaled(255.0)) as f32)),
            Autocontrast => Move::Tone(Tone::Autocontrast),
            Equalize => Move::Tone(Tone::Equalize),
            Invert => Move::Tone(Tone::Solarize(0.0)),
        })
    }
}
