//! Gaussian noise that vectorises, and is the same on every CPU.
//!
//! Each pair of values hashes its index into two uniform numbers, which the Box-Muller transform
//! makes normal. The logarithm and the sine are series in plain float32 arithmetic.

use std::f32::consts::PI;

use feedline_core::seed::scramble;

use crate::simd::logarithm;
use crate::vectorised;

/// Adds noise with the standard deviation `std` to `values`. It is a function of `seed`.
pub fn add(values: &mut [f32], std: f32, seed: u64) {
    vectorised!(|| add_portable(values, std, seed));
}

#[inline(always)]
fn add_portable(values: &mut [f32], std: f32, seed: u64) {
    let keys = [seed as u32, (seed >> 32) as u32, scramble(seed) as u32];
    let (first, second) = values.split_at_mut(values.len() / 2);
    for (index, (a, b)) in first.iter_mut().zip(second.iter_mut()).enumerate() {
        let (x, y) = normal_pair(index as u32, keys);
        *a += std * x;
        *b += std * y;
    }
    if let Some(odd_one) = second.get_mut(first.len()) {
        *odd_one += std * normal_pair(first.len() as u32, keys).0;
    }
}

/// MurmurHash3's finaliser.
#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

#[inline(always)]
fn normal_pair(index: u32, keys: [u32; 3]) -> (f32, f32) {
    let common = mix(index.wrapping_add(keys[0]));
    let for_radius = mix(common ^ keys[1]);
    let for_angle = mix(common.wrapping_add(keys[2]));
    // Never 0, so the largest radius is 6.6.
    let uniform = ((for_radius >> 1) | 1) as i32 as f32 / (1u64 << 31) as f32;
    let radius = (-2.0 * logarithm(uniform)).sqrt();
    // The angle covers half the circle, and the lowest bit chooses which half.
    let angle = for_angle as i32 as f32 * (PI / (1u64 << 32) as f32);
    let square = angle * angle;
    let series = |divisors: [f32; 5]| {
        divisors.iter().rev().fold(1.0, |rest, divisor| 1.0 - square * (1.0 / divisor) * rest)
    };
    let sine = angle * series([6.0, 20.0, 42.0, 72.0, 110.0]);
    let cosine = series([2.0, 12.0, 30.0, 56.0, 90.0]);
    (radius * sine, radius * f32::from_bits(cosine.to_bits() ^ (for_angle << 31)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        for len in [0, 1, 2, 31, 1001] {
            let mut chosen = vec![1.0; len];
            let mut portable = vec![1.0; len];
            add(&mut chosen, 0.5, 9);
            add_portable(&mut portable, 0.5, 9);
            assert_eq!(chosen, portable);
            assert!(chosen.iter().all(|&value| value != 1.0 && value.is_finite()));
        }
    }

    #[test]
    fn the_logarithm_is_near_libms() {
        for x in (0..=3100).map(|step| 0.5f32.powf(step as f32 / 100.0)) {
            assert!((logarithm(x) - libm::logf(x)).abs() <= 1e-6 * libm::logf(x).abs(), "{x}");
        }
    }
}
