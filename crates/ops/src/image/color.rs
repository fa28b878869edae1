//! The ops that change colours and sharpness.

use feedline_core::seed::Rng;
use feedline_core::{Binding, Place, Result, Schema};
use smallvec::smallvec;

use super::field::bind_moves;
use super::geometry::Size;
use super::moves::{Effect, ImageOp, Move, Moves};
use super::tone::Tone;
use crate::OneOrMany;
use crate::define::{Behaviour, check_probability, check_range, define_op, ensure};

/// Far beyond any use, and far within a float32.
const LARGEST_FACTOR: f64 = 1e6;
const LARGEST_KERNEL: u32 = 1023;

define_op! {
    /// Changes brightness, contrast, saturation and hue by random amounts, in a random order.
    ///
    /// The first three give the bytes of Pillow's `ImageEnhance`. The hue is within 1 of 255 of
    /// torchvision's on tensors, which is finer than Pillow's.
    ColorJitter() {
        /// The factor is from `max(0, 1 - x)` to `1 + x`, or in (low, high).
        brightness: OneOrMany<f64> = 0.0.into(),
        /// As `brightness`.
        contrast: OneOrMany<f64> = 0.0.into(),
        /// As `brightness`.
        saturation: OneOrMany<f64> = 0.0.into(),
        /// The turn of the colour wheel is from `-x` to `x`, or in (low, high); at most 0.5.
        hue: OneOrMany<f64> = 0.0.into(),
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl ColorJitter {
    fn ranges(&self) -> [(f64, f64); 4] {
        let factor = |given: &OneOrMany<f64>| given.range(|x| ((1.0 - x).max(0.0), 1.0 + x));
        let hue = self.hue.range(|x| (-x, x));
        [factor(&self.brightness), factor(&self.contrast), factor(&self.saturation), hue]
    }
}

impl Behaviour for ColorJitter {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        let [factors @ .., hue] = self.ranges();
        for (name, range) in ["brightness", "contrast", "saturation"].into_iter().zip(factors) {
            check_range(name, range, 0.0, LARGEST_FACTOR)?;
        }
        check_range("hue", hue, -0.5, 0.5)
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        bind_moves(self, self.field.as_deref(), schema, place)
    }
}

impl ImageOp for ColorJitter {
    fn effect(&self) -> Effect {
        Effect::Tone
    }

    fn draw(&self, _: Size, rng: &mut Rng) -> Result<Moves, String> {
        let tones = [Tone::Brightness, Tone::Contrast, Tone::Saturation, Tone::Hue];
        let mut moves = Moves::new();
        for ((tone, (low, high)), neutral) in
            tones.into_iter().zip(self.ranges()).zip([1.0, 1.0, 1.0, 0.0])
        {
            if (low, high) != (neutral, neutral) {
                let step = Move::Tone(tone(rng.uniform(low, high) as f32));
                moves.insert(rng.below(moves.len() as u64 + 1) as usize, step);
            }
        }
        Ok(moves)
    }
}

define_op! {
    /// Makes an image grey, with the bytes of Pillow's `convert("L")`.
    Grayscale() {
        /// 1 gives height × width, and 3 gives three equal channels.
        num_output_channels: u32 = 1,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl Behaviour for Grayscale {
    fn check(&self) -> Result<()> {
        let channels = self.num_output_channels;
        ensure(matches!(channels, 1 | 3), || {
            format!("num_output_channels must be 1 or 3, not {channels}")
        })
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        bind_moves(self, self.field.as_deref(), schema, place)
    }
}

impl ImageOp for Grayscale {
    fn effect(&self) -> Effect {
        Effect::Tone
    }

    fn draw(&self, _: Size, _: &mut Rng) -> Result<Moves, String> {
        Ok(smallvec![Move::Tone(Tone::Gray(self.channels()))])
    }

    fn channels(&self) -> Option<usize> {
        Some(self.num_output_channels as usize)
    }
}

define_op! {
    /// Blurs with a Gaussian of random width, within 1 of 255 of torchvision's.
    GaussianBlur(
        /// The odd side of the kernel, or (width, height).
        kernel_size: OneOrMany<u32>,
    ) {
        /// The standard deviation in pixels, or its (low, high).
        sigma: OneOrMany<f64> = [0.1, 2.0].into(),
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

impl Behaviour for GaussianBlur {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        let sides = self.kernel_size.as_slice();
        let is_fine = |side: &u32| side % 2 == 1 && *side <= LARGEST_KERNEL;
        ensure(matches!(sides.len(), 1 | 2) && sides.iter().all(is_fine), || {
            format!(
                "kernel_size must be one or two odd numbers up to {LARGEST_KERNEL}, not {sides:?}"
            )
        })?;
        check_range("sigma", self.sigma.range(|x| (x, x)), 1e-6, LARGEST_FACTOR)
    }

    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
        bind_moves(self, self.field.as_deref(), schema, place)
    }
}

impl ImageOp for GaussianBlur {
    fn effect(&self) -> Effect {
        Effect::Tone
    }

    fn draw(&self, _: Size, rng: &mut Rng) -> Result<Moves, String> {
        let (low, high) = self.sigma.range(|x| (x, x));
        let reach = self.kernel_size.cycled().map(|side| side as usize / 2);
        Ok(smallvec![Move::Tone(Tone::Blur { sigma: rng.uniform(low, high), reach })])
    }
}

/// Declares ops that apply one tone with the probability `p`.
macro_rules! tones_by_chance {
    ($(
        $(#[doc = $doc:literal])*
        $op:ident($(#[doc = $param_doc:literal] $param:ident: $type:ty where $valid:expr, $rule:literal)?)
            p = $p:literal => $tone:expr;
    )*) => {$(
        define_op! {
            $(#[doc = $doc])*
            $op($(#[doc = $param_doc] $param: $type)?) {
                /// The probability that it does.
                p: f64 = $p,
                /// The field to change. By default the only image.
                field: Option<String> = None,
            }
        }

        impl Behaviour for $op {
            const RANDOM: bool = true;

            fn check(&self) -> Result<()> {
                $(
                    let $param = self.$param;
                    ensure($valid, || format!("{} must be {}, not {}", stringify!($param), $rule, $param))?;
                )?
                check_probability("p", self.p)
            }

            fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding> {
                bind_moves(self, self.field.as_deref(), schema, place)
            }
        }

        impl ImageOp for $op {
            fn effect(&self) -> Effect {
                Effect::Tone
            }

            fn draw(&self, _: Size, rng: &mut Rng) -> Result<Moves, String> {
                $(let $param = self.$param;)?
                Ok(rng.chance(self.p).then_some(Move::Tone($tone)).into_iter().collect())
            }
        }
    )*};
}

tones_by_chance! {
    /// Makes an image grey and keeps its channels, with Pillow's bytes.
    RandomGrayscale() p = 0.1 => Tone::Gray(None);

    /// Keeps only the highest bits of each value, with Pillow's bytes.
    RandomPosterize(
        /// How many bits stay, from 0 to 8.
        bits: u8 where bits <= 8, "from 0 to 8"
    ) p = 0.5 => Tone::Posterize(bits);

    /// Inverts the values from a threshold up, with Pillow's bytes.
    RandomSolarize(
        /// The least value that is inverted, on the scale from 0 to 255.
        threshold: f64 where threshold == 0.0 || (1.0..=256.0).contains(&threshold), "on the scale from 0 to 255"
    ) p = 0.5 => Tone::Solarize(threshold as f32);

    /// Stretches each channel from black to white, with Pillow's bytes.
    RandomAutocontrast() p = 0.5 => Tone::Autocontrast;

    /// Evens out each channel's histogram, with Pillow's bytes.
    RandomEqualize() p = 0.5 => Tone::Equalize;

    /// Takes each value from 255.
    RandomInvert() p = 0.5 => Tone::Solarize(0.0);

    /// Sharpens or smooths an image, with the bytes of Pillow's `ImageEnhance`.
    RandomAdjustSharpness(
        /// 0 smooths, 1 changes nothing and 2 sharpens.
        sharpness_factor: f64 where (0.0..=LARGEST_FACTOR).contains(&sharpness_factor), "at least 0"
    ) p = 0.5 => Tone::Sharpness(sharpness_factor as f32);
}
