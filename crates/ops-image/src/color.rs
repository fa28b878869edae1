//! The ops that change colours and sharpness.

use feedline_op_kit::prelude::*;
use feedline_pixels::Property::{Brightness, Contrast, Saturation, Sharpness};
use feedline_pixels::{ColorEdit, Edit, Size};
use smallvec::smallvec;

use crate::bind::define_image_op;
use crate::image_op::{Corners, Edits, Effect, ImageOp, Properties};

/// Far above any useful factor, and far below float32's maximum.
const MAX_FACTOR: f64 = 1e6;
const MAX_KERNEL_SIZE: u32 = 1023;

define_image_op! {
    /// Randomly changes brightness, contrast, saturation and hue, in a random order.
    ///
    /// The first three match `ImageEnhance` exactly in older Pillows, and with `round_blends` in
    /// Pillow 13.1. Hue is within 1/255 of torchvision on tensors, which is more precise than Pillow.
    ///
    /// In Python: `ops.ColorJitter(0.4, 0.4, 0.4, 0.1)`
    ColorJitter() {
        /// The factor's range: `x` for (max(0, 1 - x), 1 + x), or (low, high).
        brightness: OneOrMany<f64> = 0.0.into(),
        /// As `brightness`.
        contrast: OneOrMany<f64> = 0.0.into(),
        /// As `brightness`.
        saturation: OneOrMany<f64> = 0.0.into(),
        /// The hue shift's range: `x` for (-x, x), or (low, high). At most 0.5.
        hue: OneOrMany<f64> = 0.0.into(),
    } after_field {
        /// Whether to round enhanced values half up, as Pillow 13.1 does. The default truncates
        /// them, as older versions do.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        round_blends: bool = false,
    }
    random = true
}

impl ColorJitter {
    fn ranges(&self) -> [(f64, f64); 4] {
        let factor = |given: &OneOrMany<f64>| given.range(|x| ((1.0 - x).max(0.0), 1.0 + x));
        let hue = self.hue.range(|x| (-x, x));
        [factor(&self.brightness), factor(&self.contrast), factor(&self.saturation), hue]
    }
}

impl ImageOp for ColorJitter {
    fn check(&self) -> Result<()> {
        let [factors @ .., hue] = self.ranges();
        for (name, range) in ["brightness", "contrast", "saturation"].into_iter().zip(factors) {
            check_range(name, range, 0.0, MAX_FACTOR)?;
        }
        check_range("hue", hue, -0.5, 0.5)
    }

    fn properties(&self) -> Properties {
        Properties::of(Effect::Color)
    }

    fn edits(&self, _: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let rounds = self.round_blends;
        let properties = [Some(Brightness), Some(Contrast), Some(Saturation), None];
        let mut edits = Edits::new();
        for (property, (low, high)) in properties.into_iter().zip(self.ranges()) {
            let neutral = if property.is_some() { 1.0 } else { 0.0 };
            if (low, high) == (neutral, neutral) {
                continue;
            }
            let factor = rng.uniform(low, high) as f32;
            let color = match property {
                Some(property) => ColorEdit::Enhance { property, factor, rounds },
                None => ColorEdit::Hue(factor),
            };
            edits.insert(rng.below(edits.len() as u64 + 1) as usize, Edit::Color(color));
        }
        Ok(edits)
    }
}

define_image_op! {
    /// Converts an image to grayscale, exactly as Pillow's `convert("L")` does.
    ///
    /// In Python: `ops.Grayscale(3)`
    Grayscale() {
        /// 1 gives height × width, and 3 gives three equal channels.
        num_output_channels: u32 = 1,
    }
    random = false
}

impl ImageOp for Grayscale {
    fn check(&self) -> Result<()> {
        let channels = self.num_output_channels;
        ensure(matches!(channels, 1 | 3), || {
            format!("num_output_channels must be 1 or 3, not {channels}")
        })
    }

    fn properties(&self) -> Properties {
        Properties {
            channels: Some(self.num_output_channels as usize),
            ..Properties::of(Effect::Color)
        }
    }

    fn edits(&self, _: Size, _: &[Corners], _: &mut Rng) -> Result<Edits, String> {
        Ok(smallvec![Edit::Color(ColorEdit::Gray(Some(self.num_output_channels as usize)))])
    }
}

define_image_op! {
    /// Blurs with a Gaussian of random sigma, within 1/255 of torchvision.
    ///
    /// In Python: `ops.GaussianBlur(23, sigma=(0.1, 2.0))`
    GaussianBlur(
        /// The kernel's odd size, or (width, height).
        kernel_size: OneOrMany<u32>,
    ) {
        /// The standard deviation in pixels, or its (low, high).
        sigma: OneOrMany<f64> = [0.1, 2.0].into(),
    }
    random = true
}

impl ImageOp for GaussianBlur {
    fn check(&self) -> Result<()> {
        let sides = self.kernel_size.as_slice();
        let is_valid = |side: &u32| side % 2 == 1 && *side <= MAX_KERNEL_SIZE;
        ensure(matches!(sides.len(), 1 | 2) && sides.iter().all(is_valid), || {
            format!(
                "kernel_size must be one or two odd numbers up to {MAX_KERNEL_SIZE}, not {sides:?}"
            )
        })?;
        check_range("sigma", self.sigma.range(|x| (x, x)), 1e-6, MAX_FACTOR)
    }

    fn properties(&self) -> Properties {
        Properties::of(Effect::Color)
    }

    fn edits(&self, _: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
        let (low, high) = self.sigma.range(|x| (x, x));
        let radius = self.kernel_size.cycled().map(|side| side as usize / 2);
        Ok(smallvec![Edit::Color(ColorEdit::Blur { sigma: rng.uniform(low, high), radius })])
    }
}

/// Declares ops that apply one colour edit with the probability `p`.
macro_rules! random_color_ops {
    ($(
        $(#[doc = $doc:literal])*
        $op:ident($(#[doc = $param_doc:literal] $param:ident: $type:ty where $valid:expr, $rule:literal)?)
            $(after_field $keyword:tt)? p = $p:literal, |$this:pat_param| $color:expr;
    )*) => {$(
        define_image_op! {
            $(#[doc = $doc])*
            $op($(#[doc = $param_doc] $param: $type)?) {
                /// The probability of applying it.
                p: f64 = $p,
            } $(after_field $keyword)?
            random = true
        }

        impl ImageOp for $op {
            fn check(&self) -> Result<()> {
                $(
                    let $param = self.$param;
                    ensure($valid, || format!("{} must be {}, not {}", stringify!($param), $rule, $param))?;
                )?
                check_probability("p", self.p)
            }

            fn properties(&self) -> Properties {
                Properties::of(Effect::Color)
            }

            fn edits(&self, _: Size, _: &[Corners], rng: &mut Rng) -> Result<Edits, String> {
                let $this = self;
                Ok(rng.chance(self.p).then_some(Edit::Color($color)).into_iter().collect())
            }
        }
    )*};
}

random_color_ops! {
    /// Converts an image to grayscale, keeping its channels. Matches Pillow exactly.
    ///
    /// In Python: `ops.RandomGrayscale(p=0.2)`
    RandomGrayscale() p = 0.1, |_| ColorEdit::Gray(None);

    /// Keeps only the highest bits of each value. Matches Pillow exactly.
    ///
    /// In Python: `ops.RandomPosterize(4)`
    RandomPosterize(
        /// The number of bits to keep, from 0 to 8.
        bits: u8 where bits <= 8, "from 0 to 8"
    ) p = 0.5, |op| ColorEdit::Posterize(op.bits);

    /// Inverts the values at or above a threshold. Matches Pillow exactly.
    ///
    /// In Python: `ops.RandomSolarize(128, p=0.2)`
    RandomSolarize(
        /// The lowest value to invert, from 0 to 255.
        threshold: f64 where threshold == 0.0 || (1.0..=256.0).contains(&threshold), "on the scale from 0 to 255"
    ) p = 0.5, |op| ColorEdit::Solarize(op.threshold as f32);

    /// Stretches each channel to the full range.
    ///
    /// It matches older Pillows exactly, and with `integer_autocontrast` Pillow 13.1.
    ///
    /// In Python: `ops.RandomAutocontrast()`
    RandomAutocontrast() after_field {
        /// Whether autocontrast computes in integers, as Pillow 13.1 does. The default uses
        /// floats, as older versions do, and may be one level darker.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        integer_autocontrast: bool = false,
    } p = 0.5, |op| ColorEdit::Autocontrast { in_integers: op.integer_autocontrast };

    /// Equalizes each channel's histogram. Matches Pillow exactly.
    ///
    /// In Python: `ops.RandomEqualize()`
    RandomEqualize() p = 0.5, |_| ColorEdit::Equalize;

    /// Subtracts each value from 255.
    ///
    /// In Python: `ops.RandomInvert(p=0.1)`
    RandomInvert() p = 0.5, |_| ColorEdit::Solarize(0.0);

    /// Sharpens or smooths an image.
    ///
    /// It matches `ImageEnhance` exactly in older Pillows, and with `round_blends` in Pillow 13.1.
    ///
    /// In Python: `ops.RandomAdjustSharpness(2)`
    RandomAdjustSharpness(
        /// 0 smooths, 1 changes nothing and 2 sharpens.
        sharpness_factor: f64 where (0.0..=MAX_FACTOR).contains(&sharpness_factor), "at least 0"
    ) after_field {
        /// Whether to round enhanced values half up, as Pillow 13.1 does. The default truncates
        /// them, as older versions do.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        round_blends: bool = false,
    } p = 0.5, |op| ColorEdit::Enhance {
        property: Sharpness,
        factor: op.sharpness_factor as f32,
        rounds: op.round_blends,
    };
}
