//! The final pass over an image: crop, flips, normalisation and layout in one loop.
//!
//! The loops are plain Rust that the compiler vectorises, built once for the baseline CPU and once
//! for AVX2. Neither uses fused multiply-add, so both give the same bits.

use bytemuck::{Pod, cast_slice_mut};
use feedline_core::{Fault, Scratch};
use feedline_op_kit::vectorised;
use half::{bf16, f16};

use crate::lookup;
use crate::normalization::{FloatType, Layout, Normalization};
use crate::pixmap::{PixelFormat, Pixmap};

/// The SIMD instruction set that the final pass uses on this CPU.
pub fn instruction_set() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    return if is_x86_feature_detected!("avx2") { "AVX2" } else { "SSE2" };
    #[cfg(not(target_arch = "x86_64"))]
    return if cfg!(target_arch = "aarch64") { "NEON" } else { "portable" };
}

/// Writes the visible pixels as normalised floats.
pub fn normalized(pixmap: &Pixmap<'_>, normalization: &Normalization, output: &mut [u8]) {
    if output.is_empty() {
        return;
    }
    if let Some(tables) = &normalization.tables {
        return lookup::planes(pixmap, &tables[..pixmap.format.channels], cast_slice_mut(output));
    }
    vectorised!(|| normalized_portable(pixmap, normalization, output));
}

#[inline(always)]
fn normalized_portable(pixmap: &Pixmap<'_>, normalization: &Normalization, output: &mut [u8]) {
    match normalization.dtype {
        FloatType::Float32 => floats::<f32>(pixmap, normalization, cast_slice_mut(output)),
        FloatType::Float16 => floats::<f16>(pixmap, normalization, cast_slice_mut(output)),
        FloatType::BFloat16 => floats::<bf16>(pixmap, normalization, cast_slice_mut(output)),
    }
}

#[inline(always)]
fn floats<T: Float>(pixmap: &Pixmap<'_>, normalization: &Normalization, output: &mut [T]) {
    match pixmap.format {
        PixelFormat::PADDED_RGB => floats_of::<T, 4, 3>(pixmap, normalization, output),
        PixelFormat { channels: 1, .. } => floats_of::<T, 1, 1>(pixmap, normalization, output),
        PixelFormat { channels: 2, .. } => floats_of::<T, 2, 2>(pixmap, normalization, output),
        PixelFormat { channels: 3, .. } => floats_of::<T, 3, 3>(pixmap, normalization, output),
        _ => floats_of::<T, 4, 4>(pixmap, normalization, output),
    }
}

#[inline(always)]
fn floats_of<T: Float, const STEP: usize, const CHANNELS: usize>(
    pixmap: &Pixmap<'_>,
    normalization: &Normalization,
    output: &mut [T],
) {
    let scale = normalization.scale;
    let bias = normalization.bias;
    let value =
        |pixel: &[u8; STEP], c, scale: f32, bias: f32| T::round(channel(pixel, c) * scale + bias);
    let size = pixmap.size();
    let mirrored = pixmap.view.mirrored;
    // One long run is much faster than the many short rows of a tiny image.
    let (runs, rows) = if pixmap.is_contiguous() { (1, size.height) } else { (size.height, 1) };
    let len = rows * size.width;
    for run in 0..runs {
        let pixels = pixmap.rows_from(run, rows).as_chunks::<STEP>().0;
        if normalization.layout == Layout::Hwc {
            let output = &mut output.as_chunks_mut::<CHANNELS>().0[run * len..][..len];
            map(pixels, mirrored, output, move |pixel| {
                std::array::from_fn(|c| value(pixel, c, scale[c], bias[c]))
            });
        } else {
            for c in 0..CHANNELS {
                let output = &mut output[(c * runs + run) * len..][..len];
                // Copy these: behind references they could alias the output, and nothing would
                // vectorise.
                let scale = scale[c];
                let bias = bias[c];
                map(pixels, mirrored, output, move |pixel| value(pixel, c, scale, bias));
            }
        }
    }
}

#[inline(always)]
fn channel<const STEP: usize>(pixel: &[u8; STEP], c: usize) -> f32 {
    match pixel[..] {
        // A shift and a mask vectorise better than a strided load.
        [r, g, b, a] => ((u32::from_le_bytes([r, g, b, a]) >> (8 * c)) & 255) as i32 as f32,
        _ => pixel[c].into(),
    }
}

#[inline(always)]
fn map<I, O>(input: &[I], reversed: bool, output: &mut [O], convert: impl Fn(&I) -> O) {
    if reversed {
        for (to, from) in output.iter_mut().zip(input.iter().rev()) {
            *to = convert(from);
        }
    } else {
        for (to, from) in output.iter_mut().zip(input) {
            *to = convert(from);
        }
    }
}

/// Writes the visible pixels with `step` bytes each: the channel count, or 4, or 3 for grey.
pub fn pixels(pixmap: &Pixmap<'_>, step: usize, output: &mut [u8]) {
    if output.is_empty() {
        return;
    }
    match (pixmap.format.step, step) {
        (1, 4) => pixels_of::<1, 4>(pixmap, output),
        (1, 3) => pixels_of::<1, 3>(pixmap, output),
        (1, _) => pixels_of::<1, 1>(pixmap, output),
        (2, 4) => pixels_of::<2, 4>(pixmap, output),
        (2, _) => pixels_of::<2, 2>(pixmap, output),
        (3, 4) => pixels_of::<3, 4>(pixmap, output),
        (3, _) => pixels_of::<3, 3>(pixmap, output),
        (_, 1) => pixels_of::<4, 1>(pixmap, output),
        (_, 2) => pixels_of::<4, 2>(pixmap, output),
        (_, 3) => pixels_of::<4, 3>(pixmap, output),
        _ => pixels_of::<4, 4>(pixmap, output),
    }
}

/// Writes the visible pixels of padded RGB as packed BGR. There must be no horizontal flip.
pub fn bgr(pixmap: &Pixmap<'_>, output: &mut [u8]) {
    for (y, output) in output.chunks_exact_mut(3 * pixmap.size().width).enumerate() {
        let done = shuffle::<4, 3>(pixmap.row(y), [2, 1, 0], output);
        let pixels = &pixmap.row(y).as_chunks().0[done..];
        map(pixels, false, &mut output.as_chunks_mut().0[done..], |&[r, g, b, _]| [b, g, r]);
    }
}

fn pixels_of<const FROM: usize, const TO: usize>(pixmap: &Pixmap<'_>, output: &mut [u8]) {
    let rows = output.as_chunks_mut::<TO>().0.chunks_exact_mut(pixmap.size().width);
    for (y, output) in rows.enumerate() {
        let pixels = pixmap.row(y);
        let mirrored = pixmap.view.mirrored;
        let is_plain = FROM != TO && !mirrored;
        let done = if is_plain {
            shuffle::<FROM, TO>(
                pixels,
                std::array::from_fn(|c| c % FROM),
                output.as_flattened_mut(),
            )
        } else {
            0
        };
        let pixels = &pixels.as_chunks::<FROM>().0[done..];
        map(pixels, mirrored, &mut output[done..], |pixel| {
            std::array::from_fn(|c| pixel[c % FROM])
        });
    }
}

/// Picks `channels` from the first pixels of a row, and returns how many. The compiler's code is slow here.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "it calls a function that requires SSSE3")]
fn shuffle<const FROM: usize, const TO: usize>(
    input: &[u8],
    channels: [usize; TO],
    output: &mut [u8],
) -> usize {
    #[target_feature(enable = "ssse3")]
    fn run<const FROM: usize, const TO: usize>(
        mut input: &[u8],
        channels: [usize; TO],
        mut output: &mut [u8],
    ) -> usize {
        let order: [u8; 16] = std::array::from_fn(|at| (at / TO * FROM + channels[at % TO]) as u8);
        let len = input.len();
        // Each store's bytes beyond four pixels are overwritten by the next.
        while let (Some(&from), Some(to)) =
            (input.first_chunk::<16>(), output.first_chunk_mut::<16>())
        {
            let [from, order] = bytemuck::cast([from, order]);
            *to = bytemuck::cast(std::arch::x86_64::_mm_shuffle_epi8(from, order));
            input = &input[4 * FROM..];
            output = &mut output[4 * TO..];
        }
        (len - input.len()) / FROM
    }
    if is_x86_feature_detected!("ssse3") {
        // SAFETY: the CPU has SSSE3, which is all that the function requires.
        unsafe { run::<FROM, TO>(input, channels, output) }
    } else {
        0
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn shuffle<const FROM: usize, const TO: usize>(_: &[u8], _: [usize; TO], _: &mut [u8]) -> usize {
    0
}

/// Swaps the rows and columns of a block of four-byte pixels.
#[inline(always)]
pub fn transpose(block: [[[u8; 4]; 4]; 4]) -> [[[u8; 4]; 4]; 4] {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code, reason = "SSE2 intrinsics")]
    // SAFETY: these need only SSE2, which every x86-64 CPU has.
    return bytemuck::cast(unsafe {
        use std::arch::x86_64::*;
        let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(block);
        let left = [_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d)];
        let right = [_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)];
        [
            _mm_unpacklo_epi64(left[0], left[1]),
            _mm_unpackhi_epi64(left[0], left[1]),
            _mm_unpacklo_epi64(right[0], right[1]),
            _mm_unpackhi_epi64(right[0], right[1]),
        ]
    });
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|column| block.map(|row| row[column]))
}

/// Copies `plane`, whose elements have `size` bytes, into one channel of `output`.
pub fn interleave(plane: &[u8], size: usize, channel: usize, channels: usize, output: &mut [u8]) {
    fn copy<const N: usize>(plane: &[u8], channel: usize, channels: usize, output: &mut [u8]) {
        let pixels = output.as_chunks_mut::<N>().0.chunks_exact_mut(channels);
        pixels.zip(plane.as_chunks().0).for_each(|(pixel, &element)| pixel[channel] = element);
    }
    let copy = [copy::<1>, copy::<2>, copy::<4>, copy::<8>][size.ilog2() as usize];
    copy(plane, channel, channels, output);
}

/// Applies the deferred flips of `pixmap`, if it has any.
pub fn materialize_flips<'a>(
    pixmap: Pixmap<'a>,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    if !pixmap.view.mirrored && !pixmap.view.upside_down {
        return Ok(pixmap);
    }
    materialize(pixmap, scratch)
}

/// Applies the deferred crop and flips, so that the stored pixels are the visible ones.
pub fn materialize<'a>(pixmap: Pixmap<'a>, scratch: &mut Scratch) -> Result<Pixmap<'a>, Fault> {
    if pixmap.is_contiguous() && pixmap.size() == pixmap.stored {
        return Ok(pixmap);
    }
    let format = pixmap.format;
    repack(pixmap, format, scratch)
}

/// The visible pixels, in mutable memory. Flips may stay deferred.
pub fn editable<'a>(pixmap: Pixmap<'a>, scratch: &mut Scratch) -> Result<Pixmap<'a>, Fault> {
    if pixmap.is_editable() {
        return Ok(pixmap);
    }
    let format = if pixmap.format.step == 3 { PixelFormat::PADDED_RGB } else { pixmap.format };
    repack(pixmap, format, scratch)
}

/// A copy of the visible pixels, in a `format` with the same channels.
pub fn repack<'a>(
    pixmap: Pixmap<'_>,
    format: PixelFormat,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let mut buffer = scratch.take(pixmap.size().pixels() as usize * format.step)?;
    pixels(&pixmap, format.step, &mut buffer);
    let copy = Pixmap::own(buffer, pixmap.size(), format);
    pixmap.release(scratch);
    Ok(copy)
}

/// The luma of a little-endian RGB pixel, with the BT.601 weights in 16-bit fixed point.
#[inline(always)]
pub fn luma(pixel: u32) -> u32 {
    ((pixel & 255) * 19595 + (pixel >> 8 & 255) * 38470 + (pixel >> 16 & 255) * 7471 + (1 << 15))
        >> 16
}

/// Rounding to nearest, ties to even, in a form that vectorises. The input is never NaN.
trait Float: Pod {
    fn round(value: f32) -> Self;
}

impl Float for f32 {
    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn round(value: f32) -> Self {
        let bits = value.to_bits();
        bf16::from_bits((bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
    }
}

impl Float for f16 {
    #[inline(always)]
    fn round(value: f32) -> Self {
        const MIN_NORMAL: u32 = (127 - 14) << 23;
        const EXPONENT_GAP: u32 = (127 - 15) << 23;
        let bits = value.abs().to_bits();
        let half_way = 0xfff + ((bits >> 13) & 1);
        let normal = (bits.wrapping_add(half_way).wrapping_sub(EXPONENT_GAP) >> 13).min(0x7c00);
        // After adding 0.5, a float32's last bit is worth exactly one float16 subnormal step.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let magnitude = if bits < MIN_NORMAL { subnormal } else { normal };
        f16::from_bits((magnitude | ((value.to_bits() >> 16) & 0x8000)) as u16)
    }
}

#[cfg(test)]
mod tests {
    use feedline_core::seed::Rng;
    use feedline_core::{Buffer, DType};

    use super::*;
    use crate::geometry::{Rect, Size};

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        // Every float16 and bfloat16 boundary has its low 12 bits clear.
        let near_boundaries =
            (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| high << 12 | low));
        for value in near_boundaries.map(f32::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(<f16 as Float>::round(value).to_bits(), f16::from_f32(value).to_bits());
            assert_eq!(<bf16 as Float>::round(value).to_bits(), bf16::from_f32(value).to_bits());
        }
    }

    #[test]
    fn the_vector_pass_gives_the_baseline_pass_bit_for_bit() {
        let mut rng = Rng::new(0);
        for case in 0..600 {
            let formats = [1, 2, 3, 4].map(PixelFormat::packed);
            let format = formats.get(case % 5).copied().unwrap_or(PixelFormat::PADDED_RGB);
            let stored = Size { height: 5, width: 2 + rng.below(90) as usize };
            let mut buffer = Buffer::zeroed(stored.pixels() as usize * format.step).unwrap();
            buffer.fill_with(|| rng.bits() as u8);
            let mut pixmap = Pixmap::own(buffer, stored, format);
            let left = rng.below(2) as usize;
            pixmap.view.crop(Rect {
                top: 1,
                left,
                size: Size { height: 3, width: stored.width - left },
            });
            pixmap.view.mirrored = rng.chance(0.5);
            pixmap.view.upside_down = rng.chance(0.5);
            let dtype = [FloatType::Float32, FloatType::Float16, FloatType::BFloat16][case % 3];
            let layout = [Layout::Chw, Layout::Hwc][case % 2];
            let mean = [(); 4].map(|()| rng.uniform(0.0, 1.0));
            let std = [(); 4].map(|()| rng.uniform(0.05, 4.0));
            let normalization = Normalization::new(&mean, &std, None, dtype, layout);
            let len = pixmap.size().pixels() as usize
                * format.channels
                * DType::from(normalization.dtype).size();
            let [mut detected, mut baseline] = [(); 2].map(|()| Buffer::zeroed(len).unwrap());
            normalized(&pixmap, &normalization, &mut detected);
            normalized_portable(&pixmap, &normalization, &mut baseline);
            assert_eq!(*detected, *baseline, "case {case}");
        }
    }
}
