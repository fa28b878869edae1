//! Arithmetic in forms that vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

pub use feedline_sys::vectorised;

/// Runs a closure with AVX2 if the CPU has it. Whatever it calls must be `#[inline(always)]`.
#[macro_export]
macro_rules! vectorised {
    (|| $work:expr) => {
        $crate::simd::vectorised(
            #[inline(always)]
            || $work,
        )
    };
}

/// `value` clamped to a byte and rounded down. An `as` cast would not vectorise.
#[inline(always)]
pub fn floor_to_byte(value: f32) -> u32 {
    round_to_byte(value.floor())
}

/// `value` clamped to a byte and rounded to nearest, ties to even.
#[inline(always)]
pub fn round_to_byte(value: f32) -> u32 {
    // Beside this, a float32's last bit is worth exactly 1.
    const UNIT_STEPS: f32 = (1 << 23) as f32;
    (value.clamp(0.0, 255.0) + UNIT_STEPS).to_bits() & 255
}

/// The natural logarithm of a positive, normal number.
#[inline(always)]
pub fn logarithm(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32).wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let near_one = f32::from_bits((x.to_bits() as i32).wrapping_sub(exponent << 23) as u32);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    let square = ratio * ratio;
    let series = 2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0)));
    exponent as f32 * LN_2 + ratio * series
}
