//! Blends rows of samples: the inner loop of both passes of a resize.

use bytemuck::cast;

use super::weights::Weights;

pub const VECTOR_BYTES: usize = 64;
const WORDS: usize = VECTOR_BYTES / 4;
/// The fractional bits of a weight. With a pixel's 8, they leave room for a sign and overshoot.
const WEIGHT_BITS: i32 = 22;
const HALF: i32 = 1 << (WEIGHT_BITS - 1);

pub type Vector = [u8; VECTOR_BYTES];

/// Rows of `len` bytes, which is at least a vector, that start `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    pub len: usize,
}

/// The arithmetic for one type of sample.
pub trait Kernel {
    type Weight: Copy;

    fn round(weight: f64) -> Self::Weight;

    /// Writes one packed row for each set of `weights`. With `is_padded`, every fourth byte may be
    /// left out.
    fn convolve(
        rows: Rows<'_>,
        weights: &Weights<Self::Weight>,
        is_padded: bool,
        output: &mut [u8],
    );
}

/// uint8 samples.
pub struct Bytes;

/// float32 samples.
pub struct Floats;

impl Kernel for Bytes {
    type Weight = i32;

    #[inline(always)]
    fn round(weight: f64) -> i32 {
        (weight * f64::from(1 << WEIGHT_BITS) + 0.5f64.copysign(weight)) as i32
    }

    fn convolve(rows: Rows<'_>, weights: &Weights<i32>, is_padded: bool, output: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(variants) = x86::supported().next() {
            #[allow(unsafe_code, reason = "it calls a function that requires AVX2 or AVX-512")]
            // SAFETY: the CPU has what the supported functions require.
            return unsafe { variants[usize::from(is_padded)](rows, weights, output) };
        }
        let _ = is_padded;
        portable(rows, weights, output);
    }
}

impl Kernel for Floats {
    type Weight = f64;

    #[inline(always)]
    fn round(weight: f64) -> f64 {
        weight
    }

    fn convolve(rows: Rows<'_>, weights: &Weights<f64>, _: bool, output: &mut [u8]) {
        let add = |sums: &mut [f64; WORDS], vector: &Vector, weight: f64| {
            let values: [f32; WORDS] = cast(*vector);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(value) * weight);
        };
        let finish = |sums: [f64; WORDS]| cast(sums.map(|sum| sum as f32));
        feedline_op_kit::vectorised!(|| blend(rows, weights, output, [0.0; WORDS], add, finish));
    }
}

fn portable(rows: Rows<'_>, weights: &Weights<i32>, output: &mut [u8]) {
    let add = |sums: &mut [i32; VECTOR_BYTES], vector: &Vector, weight: i32| {
        for (sum, &level) in sums.iter_mut().zip(vector) {
            *sum = sum.wrapping_add(weight.wrapping_mul(level.into()));
        }
    };
    let level = |sum: i32| (sum >> WEIGHT_BITS).clamp(0, 255) as u8;
    blend(rows, weights, output, [HALF; VECTOR_BYTES], add, |sums| sums.map(level));
}

/// For each output vector: `add`s the input vectors above it to `start`, and calls `finish`.
#[inline(always)]
fn blend<W: Copy, S: Copy>(
    Rows { bytes, stride, len }: Rows<'_>,
    weights: &Weights<W>,
    output: &mut [u8],
    start: S,
    add: impl Fn(&mut S, &Vector, W),
    finish: impl Fn(S) -> Vector,
) {
    let last = len - VECTOR_BYTES;
    for (output, (first, weights)) in output.chunks_exact_mut(len).zip(weights.iter()) {
        let mut x = 0;
        loop {
            let mut sums = start;
            let mut at = first.wrapping_mul(stride).wrapping_add(x);
            for &weight in weights {
                let vector = bytes[at..at.wrapping_add(VECTOR_BYTES)].first_chunk();
                add(&mut sums, vector.expect("it has that length"), weight);
                at = at.wrapping_add(stride);
            }
            output[x..][..VECTOR_BYTES].copy_from_slice(&finish(sums));
            if x == last {
                break;
            }
            // The last vector overlaps the one before it.
            x = last.min(x.wrapping_add(VECTOR_BYTES));
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::array::from_fn;

    use bytemuck::cast;

    use super::{HALF, Rows, Vector, WEIGHT_BITS, Weights, blend};

    type Convolve = unsafe fn(Rows<'_>, &Weights<i32>, &mut [u8]);

    /// The functions that this CPU can run, fastest first: for all bytes, and for three in four.
    pub fn supported() -> impl Iterator<Item = [Convolve; 2]> {
        // CPUs with AVX-512 but without VBMI lower their clock for it.
        let all: [(bool, [Convolve; 2]); 2] = [
            (is_x86_feature_detected!("avx512vbmi"), [avx512::<4>, avx512::<3>]),
            (is_x86_feature_detected!("avx2"), [avx2::<4>, avx2::<3>]),
        ];
        all.into_iter().filter_map(|(is_supported, variants)| is_supported.then_some(variants))
    }

    /// The shuffles that widen each word's first, second, third or fourth byte.
    const WIDEN: [[u32; 4]; 4] = {
        const fn of(byte: u32) -> [u32; 4] {
            [0x8080_8000 + byte, 0x8080_8004 + byte, 0x8080_8008 + byte, 0x8080_800c + byte]
        }
        [of(0), of(1), of(2), of(3)]
    };
    /// The shuffle that puts those bytes back in their words.
    const INTERLEAVE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

    macro_rules! convolve {
        ($name:ident, $feature:literal, $register:ty, $count:literal, $splat:ident, $repeat:ident,
         $shuffle:ident, $multiply:ident, $add:ident, $shift:ident, $to_16:ident, $to_8:ident) => {
            #[target_feature(enable = $feature)]
            fn $name<const USED: usize>(rows: Rows<'_>, weights: &Weights<i32>, output: &mut [u8]) {
                let add = |sums: &mut [[$register; 4]; $count], vector: &Vector, weight: i32| {
                    for (sums, words) in
                        sums.iter_mut().zip(cast::<_, [$register; $count]>(*vector))
                    {
                        for (sum, widen) in sums[..USED].iter_mut().zip(WIDEN) {
                            let levels = $shuffle(words, $repeat(cast(widen)));
                            *sum = $add(*sum, $multiply(levels, $splat(weight)));
                        }
                    }
                };
                let narrow = |sums: [$register; 4]| {
                    let level = |byte: usize| $shift::<{ WEIGHT_BITS as _ }>(sums[byte]);
                    let levels = $to_8($to_16(level(0), level(1)), $to_16(level(2), level(3)));
                    $shuffle(levels, $repeat(cast(INTERLEAVE)))
                };
                let finish = |sums: [[$register; 4]; $count]| {
                    cast::<[$register; $count], _>(from_fn(|at| narrow(sums[at])))
                };
                blend(rows, weights, output, [[$splat(HALF); 4]; $count], add, finish);
            }
        };
    }

    convolve! {
        avx2, "avx2", __m256i, 2, _mm256_set1_epi32, _mm256_broadcastsi128_si256,
        _mm256_shuffle_epi8, _mm256_mullo_epi32, _mm256_add_epi32, _mm256_srai_epi32,
        _mm256_packs_epi32, _mm256_packus_epi16
    }
    convolve! {
        avx512, "avx512vbmi", __m512i, 1, _mm512_set1_epi32, _mm512_broadcast_i32x4,
        _mm512_shuffle_epi8, _mm512_mullo_epi32, _mm512_add_epi32, _mm512_srai_epi32,
        _mm512_packs_epi32, _mm512_packus_epi16
    }

    #[test]
    #[allow(unsafe_code, reason = "it calls functions that require AVX2 or AVX-512")]
    fn every_instruction_set_gives_the_portable_bytes() {
        use super::{Bytes, Kernel, portable};
        use crate::resample::{Axis, Interpolation};

        let mut rng = feedline_core::seed::Rng::new(0);
        let bytes: Vec<u8> = (0..40 * 150).map(|_| rng.bits() as u8).collect();
        let rows = Rows { bytes: &bytes, stride: 150, len: 140 };
        for to in [1, 13, 39, 97] {
            let weights = Axis::new(40, to, Interpolation::Lanczos).weights(Bytes::round);
            let mut expected = vec![0; to * rows.len];
            portable(rows, &weights, &mut expected);
            for (convolve, used) in
                supported().flat_map(|variants| variants.into_iter().zip([4, 3]))
            {
                let mut found = vec![0; expected.len()];
                // SAFETY: the CPU has what the supported functions require.
                unsafe { convolve(rows, &weights, &mut found) };
                assert!(
                    found.chunks(4).zip(expected.chunks(4)).all(|(a, b)| a[..used] == b[..used])
                );
            }
        }
    }
}
