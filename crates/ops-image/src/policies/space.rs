//! The augmentations that policies choose from, and what each magnitude means.

use Augmentation::*;
use feedline_core::seed::Rng;
use feedline_pixels::{AffineParams, ColorEdit, Edit, Interpolation, Property, Size, Warp};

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
    pub round_blends: bool,
    pub integer_autocontrast: bool,
}

/// The range of each augmentation at the maximum magnitude.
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

    /// The edit for the magnitude `bin`, with a random sign.
    pub fn edit(&self, augmentation: Augmentation, bin: u32, rng: &mut Rng) -> Option<Edit> {
        let scaled = |max: f64| max * f64::from(bin) / f64::from(self.bins - 1);
        let sign = if rng.chance(0.5) { -1.0 } else { 1.0 };
        let shear = libm::atan(sign * scaled(self.shear)).to_degrees();
        let [x, y] = self.shift.map(|max| sign * scaled(max).trunc());
        let factor = (1.0 + sign * scaled(self.enhancement)) as f32;
        let Canvas { size, filter, fill, mask_fill, round_blends: rounds, .. } = self.canvas;
        let enhanced = |property| Edit::Color(ColorEdit::Enhance { property, factor, rounds });
        let warp_with = |params, filter| {
            let mut warp = Warp::new(params, size, filter, fill);
            warp.mask_fill = mask_fill;
            Edit::Warp(warp)
        };
        let warp = |params| warp_with(params, filter);
        let sheared =
            |shear| warp(AffineParams { shear, center: Some([0.0; 2]), ..AffineParams::NONE });
        // A shift by whole pixels needs no interpolation.
        let shifted =
            |shift| warp_with(AffineParams { shift, ..AffineParams::NONE }, Interpolation::Nearest);
        Some(match augmentation {
            Identity => return None,
            ShearX => sheared([shear, 0.0]),
            ShearY => sheared([0.0, shear]),
            ShiftX => shifted([x, 0.0]),
            ShiftY => shifted([0.0, y]),
            Rotate => {
                warp(AffineParams { angle: sign * scaled(self.degrees), ..AffineParams::NONE })
            }
            Brightness => enhanced(Property::Brightness),
            Color => enhanced(Property::Saturation),
            Contrast => enhanced(Property::Contrast),
            Sharpness => enhanced(Property::Sharpness),
            Posterize => Edit::Color(ColorEdit::Posterize(
                (8.0 - scaled(self.lost_bits)).round_ties_even() as u8,
            )),
            Solarize => Edit::Color(ColorEdit::Solarize((255.0 - scaled(255.0)) as f32)),
            Autocontrast => Edit::Color(ColorEdit::Autocontrast {
                in_integers: self.canvas.integer_autocontrast,
            }),
            Equalize => Edit::Color(ColorEdit::Equalize),
            Invert => Edit::Color(ColorEdit::Solarize(0.0)),
        })
    }
}
