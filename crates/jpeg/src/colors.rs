//! Converts rows of YCbCr to padded RGB, with libjpeg's integer arithmetic.

/// Converts one full-range BT.601 pixel to RGB with a fourth byte.
#[inline(always)]
pub fn to_rgb(luma: u8, blue: u8, red: u8) -> [u8; 4] {
    let blue = i32::from(blue) - 128;
    let red = i32::from(red) - 128;
    // The integer parts of the factors are separate, so that each product is of 16-bit numbers.
    let level = |whole: i32, part: i32| {
        (i32::from(luma) + whole + ((part + 32768) >> 16)).clamp(0, 255) as u32
    };
    let green = level(-red, 18734 * red - 22554 * blue);
    (level(red, 26345 * red) | green << 8 | level(2 * blue, -14942 * blue) << 16 | 255 << 24)
        .to_le_bytes()
}

#[inline(always)]
pub fn portable([luma, blue, red]: [&[u8]; 3], output: &mut [[u8; 4]]) {
    for (((to, &luma), &blue), &red) in output.iter_mut().zip(luma).zip(blue).zip(red) {
        *to = to_rgb(luma, blue, red);
    }
}

#[cfg(target_arch = "x86_64")]
pub mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    #[inline]
    #[target_feature(enable = "avx2")]
    fn sixteen([luma, blue, red]: [[u8; 16]; 3]) -> [[u8; 4]; 16] {
        let wide = |levels| _mm256_cvtepu8_epi16(cast(levels));
        let centered = |levels| _mm256_sub_epi16(wide(levels), _mm256_set1_epi16(128));
        let luma = wide(luma);
        let blue = centered(blue);
        let red = centered(red);
        // These halved factors round every level as the full factors do.
        let part = |levels, half| _mm256_mulhrs_epi16(levels, _mm256_set1_epi16(half));
        let mixed = |pairs| {
            let sums = _mm256_madd_epi16(pairs, cast([[-22554i16, 18734]; 8]));
            _mm256_srai_epi32::<16>(_mm256_add_epi32(sums, _mm256_set1_epi32(32768)))
        };
        let green = _mm256_packs_epi32(
            mixed(_mm256_unpacklo_epi16(blue, red)),
            mixed(_mm256_unpackhi_epi16(blue, red)),
        );
        let level = |whole, part| _mm256_add_epi16(_mm256_add_epi16(luma, whole), part);
        let red_blue = _mm256_packus_epi16(
            level(red, part(red, 13173)),
            level(_mm256_add_epi16(blue, blue), part(blue, -7471)),
        );
        let green = _mm256_sub_epi16(_mm256_add_epi16(luma, green), red);
        let green_full = _mm256_packus_epi16(green, _mm256_set1_epi16(255));
        let firsts = _mm256_unpacklo_epi8(red_blue, green_full);
        let lasts = _mm256_unpackhi_epi8(red_blue, green_full);
        let [a, c, b, d]: [__m128i; 4] =
            cast([_mm256_unpacklo_epi16(firsts, lasts), _mm256_unpackhi_epi16(firsts, lasts)]);
        cast([a, b, c, d])
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn convert(rows: [&[u8]; 3], output: &mut [[u8; 4]]) {
        let len = output.len();
        let luma = &rows[0][..len];
        let blue = &rows[1][..len];
        let red = &rows[2][..len];
        let (Some(&a), Some(&b), Some(&c), Some(last)) =
            (luma.last_chunk(), blue.last_chunk(), red.last_chunk(), output.last_chunk_mut())
        else {
            return super::portable(rows, output);
        };
        *last = sixteen([a, b, c]);
        let inputs = luma.as_chunks().0.iter().zip(blue.as_chunks().0).zip(red.as_chunks().0);
        for (to, ((&a, &b), &c)) in output.as_chunks_mut().0.iter_mut().zip(inputs) {
            *to = sixteen([a, b, c]);
        }
    }

    #[test]
    #[allow(unsafe_code, reason = "it calls a function that requires AVX2")]
    fn every_colour_is_the_portable_one() {
        let levels: [u8; 256] = std::array::from_fn(|level| level as u8);
        let mut found = [[0; 4]; 256];
        let mut expected = [[0; 4]; 256];
        for [blue, red] in (0..=u16::MAX).map(u16::to_le_bytes) {
            let rows = [&levels[..], &[blue; 256], &[red; 256]];
            super::portable(rows, &mut expected);
            if is_x86_feature_detected!("avx2") {
                // SAFETY: the CPU has AVX2, which is all that the function requires.
                unsafe { convert(rows, &mut found) };
                assert_eq!(found, expected);
            }
        }
    }
}
