//! The inverse DCT, with the integer arithmetic of libjpeg's accurate method.

/// Coefficients in zigzag order, or a quantization table in the order of `ZIGZAG_INDICES`.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Block(pub [i16; 64]);

impl Default for Block {
    fn default() -> Self {
        Self([0; 64])
    }
}

/// The frequencies, in pairs.
const FREQUENCIES: [usize; 8] = [0, 4, 2, 6, 1, 3, 5, 7];

/// The index of the coefficient with the `down`th and the `across`th of `FREQUENCIES`.
const fn index_of(down: usize, across: usize) -> usize {
    down / 2 * 16 + across * 2 + down % 2
}

/// The zigzag indices, rearranged so that coefficients that are multiplied together are adjacent.
pub const ZIGZAG_INDICES: [usize; 64] = {
    let mut numbers = [0; 64];
    let mut at = 0;
    while at < 64 {
        let row = FREQUENCIES[at / 8];
        let column = FREQUENCIES[at % 8];
        let diagonal = row + column;
        let along = if (row + column).is_multiple_of(2) { column } else { row };
        numbers[index_of(at / 8, at % 8)] = match diagonal {
            ..8 => diagonal * (diagonal + 1) / 2 + along,
            _ => 63 - (14 - diagonal) * (15 - diagonal) / 2 - (7 - along),
        };
        at += 1;
    }
    numbers
};

/// What each of `FREQUENCIES` adds to the first four pixels, in 8192ths. The last four mirror them,
/// with the odd frequencies negated.
const WEIGHTS: [[i16; 8]; 4] = [
    [8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260],
    [8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436],
    [8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633],
    [8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363],
];
/// The right shifts after the vertical and the horizontal pass.
const SHIFTS: [i32; 2] = [11, 18];

fn pass(values: [i16; 8], shift: i32) -> [i16; 8] {
    let mut output = [0; 8];
    for (pixel, weights) in WEIGHTS.iter().enumerate() {
        let term = |at: usize| i32::from(values[at]) * i32::from(weights[at]);
        let even = (0..4).map(term).fold(1 << (shift - 1), i32::wrapping_add);
        let odd = (4..8).map(term).fold(0, i32::wrapping_add);
        let narrowed = |sum: i32| (sum >> shift).clamp(i16::MIN.into(), i16::MAX.into()) as i16;
        output[pixel] = narrowed(even.wrapping_add(odd));
        output[7 - pixel] = narrowed(even.wrapping_sub(odd));
    }
    output
}

/// The value of every pixel in a block that has only a DC coefficient.
#[inline(always)]
pub fn flat(dc: i16, quantization: &Block) -> u8 {
    (((i32::from(dc.wrapping_mul(quantization.0[0])) + 4) >> 3).clamp(-128, 127) + 128) as u8
}

pub fn portable(block: &Block, quantization: &Block) -> [[u8; 8]; 8] {
    use std::array::from_fn;

    let scaled = |at: usize| block.0[ZIGZAG_INDICES[at]].wrapping_mul(quantization.0[at]);
    let columns: [_; 8] =
        from_fn(|across| pass(from_fn(|down| scaled(index_of(down, across))), SHIFTS[0]));
    let level = |value: i16| (value.clamp(-128, 127) + 128) as u8;
    from_fn(|row| pass(from_fn(|across| columns[across][row]), SHIFTS[1]).map(level))
}

#[cfg(target_arch = "x86_64")]
pub mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Block, SHIFTS, WEIGHTS, ZIGZAG_INDICES};

    /// For each sixteen of `ZIGZAG_INDICES`, the shuffles that pick them from each eight
    /// coefficients.
    const PICKS: [[[u16; 16]; 8]; 4] = {
        let mut picks = [[[0x8080; 16]; 8]; 4];
        let mut at = 0;
        while at < 64 {
            picks[at / 16][ZIGZAG_INDICES[at] / 8][at % 16] =
                0x0100 + 0x0202 * (ZIGZAG_INDICES[at] % 8) as u16;
            at += 1;
        }
        picks
    };

    /// Reordering here is faster than placing each coefficient as it is read.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn rearranged(block: &Block) -> [__m256i; 4] {
        let eights: [__m128i; 8] = cast(block.0);
        let mut sixteens = [_mm256_setzero_si256(); 4];
        for (to, picks) in sixteens.iter_mut().zip(PICKS) {
            for (eight, pick) in eights.into_iter().zip(picks) {
                let picked = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(eight), cast(pick));
                *to = _mm256_or_si256(*to, picked);
            }
        }
        sixteens
    }

    /// Each of `pairs` has two frequencies for eight lines. Returns the lines' pixels in pairs.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn pass<const SHIFT: i32>(pairs: [__m256i; 4]) -> [__m256i; 4] {
        let mut pixels = [_mm256_setzero_si256(); 8];
        for (pixel, weights) in WEIGHTS.into_iter().enumerate() {
            let weights: [i32; 4] = cast(weights);
            let term = |at: usize| _mm256_madd_epi16(pairs[at], _mm256_set1_epi32(weights[at]));
            let half = _mm256_set1_epi32(1 << (SHIFT - 1));
            let even = _mm256_add_epi32(_mm256_add_epi32(term(0), half), term(1));
            let odd = _mm256_add_epi32(term(2), term(3));
            pixels[pixel] = _mm256_srai_epi32::<SHIFT>(_mm256_add_epi32(even, odd));
            pixels[7 - pixel] = _mm256_srai_epi32::<SHIFT>(_mm256_sub_epi32(even, odd));
        }
        let two = |dc: usize| _mm256_packs_epi32(pixels[dc], pixels[dc + 1]);
        [two(0), two(2), two(4), two(6)]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn transform(block: &Block, quantization: &Block) -> [[u8; 8]; 8] {
        let block = rearranged(block);
        let quantization: [__m256i; 4] = cast(quantization.0);
        let scaled = |at: usize| _mm256_mullo_epi16(block[at], quantization[at]);
        let rows: [__m256; 4] =
            cast(pass::<{ SHIFTS[0] }>([scaled(0), scaled(1), scaled(2), scaled(3)]));
        let firsts = |at: usize| _mm256_shuffle_ps::<0x88>(rows[at], rows[at + 1]);
        let seconds = |at: usize| _mm256_shuffle_ps::<0xdd>(rows[at], rows[at + 1]);
        let columns = pass::<{ SHIFTS[1] }>(cast([
            _mm256_permute2f128_ps::<0x20>(firsts(0), firsts(2)),
            _mm256_permute2f128_ps::<0x20>(seconds(0), seconds(2)),
            _mm256_permute2f128_ps::<0x31>(firsts(0), firsts(2)),
            _mm256_permute2f128_ps::<0x31>(seconds(0), seconds(2)),
        ]));
        let turn = cast([[0u8, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]; 2]);
        let half = |at: usize| {
            let levels = _mm256_packs_epi16(columns[at], columns[at + 1]);
            _mm256_shuffle_epi8(_mm256_xor_si256(levels, _mm256_set1_epi8(-128)), turn)
        };
        let left = half(0);
        let right = half(2);
        let [a, b, e, f, c, d, g, h]: [[u8; 8]; 8] =
            cast([_mm256_unpacklo_epi32(left, right), _mm256_unpackhi_epi32(left, right)]);
        [a, b, c, d, e, f, g, h]
    }
}

#[cfg(target_arch = "x86_64")]
pub mod avx512 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Block, SHIFTS, WEIGHTS, ZIGZAG_INDICES};

    /// Where `pass` leaves `pixel` of `line`.
    const fn place_of(line: usize, pixel: usize) -> usize {
        let (pair, half, is_mirrored) = match pixel {
            ..4 => (pixel / 2, pixel % 2, 0),
            _ => ((7 - pixel) / 2, (7 - pixel) % 2, 1),
        };
        32 * pair + 16 * half + 8 * (line / 4) + 4 * is_mirrored + line % 4
    }

    /// For each pass, the permutations that gather its `pairs`.
    const GATHERS: [[[u16; 32]; 4]; 2] = {
        let mut gathers = [[[0; 32]; 4]; 2];
        let mut at = 0;
        while at < 128 {
            let pair = at / 32;
            gathers[0][pair][at % 32] = ZIGZAG_INDICES[16 * pair + at % 16] as u16;
            gathers[1][pair][at % 32] = place_of(2 * pair + at % 2, at % 16 / 2) as u16;
            at += 1;
        }
        gathers
    };

    /// The permutation from the second pass's result, packed to bytes, to rows.
    const TO_ROWS: [u8; 64] = {
        let mut order = [0; 64];
        let mut at = 0;
        while at < 64 {
            let place = place_of(at / 8, at % 8);
            order[at] = (place % 32 / 8 * 16 + place / 32 * 8 + place % 8) as u8;
            at += 1;
        }
        order
    };

    /// Each of `pairs` has two frequencies for eight lines, in both of its halves.
    #[inline]
    #[target_feature(enable = "avx512vbmi")]
    fn pass<const SHIFT: u32>(pairs: [__m512i; 4]) -> [__m512i; 2] {
        let two_pixels = |first: usize| {
            let weights: [[i32; 4]; 4] = cast(WEIGHTS);
            let term = |at: usize| {
                _mm512_madd_epi16(
                    pairs[at],
                    cast([[weights[first][at]; 8], [weights[first + 1][at]; 8]]),
                )
            };
            let half = _mm512_set1_epi32(1 << (SHIFT - 1));
            let even = _mm512_add_epi32(_mm512_add_epi32(term(0), half), term(1));
            let odd = _mm512_add_epi32(term(2), term(3));
            _mm512_packs_epi32(
                _mm512_srai_epi32::<SHIFT>(_mm512_add_epi32(even, odd)),
                _mm512_srai_epi32::<SHIFT>(_mm512_sub_epi32(even, odd)),
            )
        };
        [two_pixels(0), two_pixels(2)]
    }

    #[inline]
    #[target_feature(enable = "avx512vbmi")]
    pub fn transform(block: &Block, quantization: &Block) -> [[u8; 8]; 8] {
        let gather = |[low, high]: [__m512i; 2], order: [u16; 32]| {
            _mm512_permutex2var_epi16(low, cast(order), high)
        };
        let quantization: [__m256i; 4] = cast(quantization.0);
        let scaled = |at: usize| {
            _mm512_mullo_epi16(
                gather(cast(block.0), GATHERS[0][at]),
                _mm512_broadcast_i64x4(quantization[at]),
            )
        };
        let columns = pass::<{ SHIFTS[0] as u32 }>([scaled(0), scaled(1), scaled(2), scaled(3)]);
        let turned = |at: usize| gather(columns, GATHERS[1][at]);
        let [left, right] =
            pass::<{ SHIFTS[1] as u32 }>([turned(0), turned(1), turned(2), turned(3)]);
        let levels = _mm512_xor_si512(_mm512_packs_epi16(left, right), _mm512_set1_epi8(-128));
        cast(_mm512_permutexvar_epi8(cast(TO_ROWS), levels))
    }
}

#[test]
fn a_flat_block_is_what_the_transform_gives() {
    let mut block = Block::default();
    let quantization = Block([3; 64]);
    for dc in i16::MIN..=i16::MAX {
        block.0[0] = dc;
        assert_eq!(portable(&block, &quantization), [[flat(dc, &quantization); 8]; 8]);
    }
}
