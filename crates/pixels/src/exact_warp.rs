//! Affine warps in float64 and in Pillow's order of operations, which gives its very bytes.
//!
//! [`crate::warp`] is faster, and may differ from this by one level.

use feedline_core::{Fault, Scratch};

use crate::geometry::Size;
use crate::pixmap::{PixelFormat, Pixmap};
use crate::write;

type Pixel = [u8; 4];

/// The arguments of Pillow's `Image.transform` for an affine map.
pub struct ExactWarp {
    /// Maps output coordinates to input coordinates, row by row.
    pub matrix: [f64; 6],
    /// The output size.
    pub size: Size,
    /// Otherwise it is bilinear.
    pub is_bicubic: bool,
    /// The value outside the image.
    pub fill: Pixel,
}

impl ExactWarp {
    /// Warps the visible pixels of a grey or RGB image to RGB. It fails on a CPU without AVX2.
    pub fn apply(
        &self,
        pixmap: Pixmap<'_>,
        scratch: &mut Scratch,
    ) -> Result<Pixmap<'static>, Fault> {
        let source = write::repack(pixmap, PixelFormat::PADDED_RGB, scratch)?;
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            let mut buffer = scratch.take(self.size.pixels() as usize * size_of::<Pixel>())?;
            let run = if self.is_bicubic { avx2::run::<4> } else { avx2::run::<2> };
            #[allow(unsafe_code, reason = "it calls a function that requires AVX2")]
            // SAFETY: the CPU has AVX2, which is all that the function requires.
            unsafe {
                run(self, source.bytes().as_chunks().0, source.size(), buffer.as_chunks_mut().0);
            }
            return Ok(source.redrawn(buffer, self.size, scratch));
        }
        source.release(scratch);
        Err(Fault::fatal("the exact warp requires AVX2"))
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256d, _mm_cvtepu8_epi32, _mm_cvtsi32_si128, _mm_cvtsi128_si32, _mm_packs_epi32,
        _mm_packus_epi16, _mm256_add_pd as add, _mm256_cvtepi32_pd, _mm256_cvttpd_epi32,
        _mm256_mul_pd as multiply, _mm256_set1_pd, _mm256_sub_pd as subtract,
    };

    use super::{ExactWarp, Pixel, Size};

    #[target_feature(enable = "avx2")]
    pub fn run<const TAPS: usize>(
        warp: &ExactWarp,
        input: &[Pixel],
        Size { height, width }: Size,
        output: &mut [Pixel],
    ) {
        let [a, b, c, d, e, f] = warp.matrix;
        for (row, output) in (0..).zip(output.chunks_exact_mut(warp.size.width)) {
            for (column, to) in (0..).zip(output) {
                let x = a * (f64::from(column) + 0.5) + b * (f64::from(row) + 0.5) + c;
                let y = d * (f64::from(column) + 0.5) + e * (f64::from(row) + 0.5) + f;
                if !((0.0..width as f64).contains(&x) && (0.0..height as f64).contains(&y)) {
                    *to = warp.fill;
                    continue;
                }
                let across = Position::of(x, width);
                let levels = Position::of(y, height).interpolate::<TAPS>(|row| {
                    let row = &input[row * width..][..width];
                    across.interpolate::<TAPS>(|column| {
                        _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(
                            i32::from_le_bytes(row[column]),
                        )))
                    })
                });
                let words = _mm256_cvttpd_epi32(levels);
                let halves = _mm_packs_epi32(words, words);
                *to = _mm_cvtsi128_si32(_mm_packus_epi16(halves, halves)).to_le_bytes();
            }
        }
    }

    /// A coordinate between the centers of the pixel `lower` and the next.
    #[derive(Clone, Copy)]
    struct Position {
        lower: i32,
        offset: f64,
        last: i32,
    }

    impl Position {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn of(coordinate: f64, len: usize) -> Self {
            let lower = (coordinate - 0.5).floor();
            Self { lower: lower as i32, offset: coordinate - 0.5 - lower, last: len as i32 - 1 }
        }

        #[inline]
        #[target_feature(enable = "avx2")]
        fn interpolate<const TAPS: usize>(self, levels: impl Fn(usize) -> __m256d) -> __m256d {
            let at =
                |step: i32| levels(self.lower.wrapping_add(step).min(self.last).max(0) as usize);
            let b = at(0);
            // A shear or a shift moves along one axis, and the other needs no interpolation.
            if self.offset == 0.0 {
                return b;
            }
            let offset = _mm256_set1_pd(self.offset);
            let c = at(1);
            if TAPS == 2 {
                return add(b, multiply(subtract(c, b), offset));
            }
            let a = at(-1);
            let d = at(2);
            let fall = subtract(a, b);
            let square = subtract(add(add(fall, fall), c), d);
            let cube = add(subtract(subtract(b, a), c), d);
            let slope = add(subtract(c, a), multiply(offset, add(square, multiply(offset, cube))));
            add(b, multiply(offset, slope))
        }
    }
}
