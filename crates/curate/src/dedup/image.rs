//! Images by their low frequencies: a 64-bit pHash to find candidates, and finer ones to verify.

use std::f32::consts::PI;

use feedline_core::Array;

use super::{Signature, levels};

/// The side of the picture that is transformed, of the frequencies kept, and of those in the pHash.
pub const SIDE: usize = 32;
const FINE: usize = 16;
const COARSE: usize = 8;
const FINE_BYTES: usize = FINE * FINE / 8;
/// Copies differ in at most this many of the 256 fine bits. Unrelated images differ in about 128.
const MAX_FINE_BITS: u32 = 48;
const MIN_CORRELATION: f64 = 0.95;
/// Objects of one outline on a plain ground correlate well, but differ by more levels than this.
const MAX_DIFFERENCE: f64 = 4.0;
/// Colour is compared in a grid with this side, and may differ by this many levels in any cell.
const COLOUR_GRID: usize = 4;
const MAX_COLOUR_DIFFERENCE: u8 = 8;
/// A picture whose greys are within this is flat.
const FLAT: u8 = 2;

pub struct Images {
    /// The most bits in which the pHashes of candidates differ.
    pub distance: u32,
    /// Hashes within that distance agree in two of `distance + 2` blocks. Each band is one such
    /// pair, as a mask.
    bands: Vec<u64>,
    cosines: [[f32; FINE]; SIDE],
}

/// The bits of `hash` under `mask`, and then the others. Distances stay as they are.
fn mask_first(hash: u64, mut mask: u64) -> u64 {
    let mut moved = 0u64;
    for _ in 0..2 {
        let mut left = mask;
        while left != 0 {
            let start = left.trailing_zeros();
            let len = (left >> start).trailing_ones();
            let ones = u64::MAX >> (64 - len);
            moved = moved.unbounded_shl(len) | hash >> start & ones;
            left &= !(ones << start);
        }
        mask = !mask;
    }
    moved
}

/// For each of `numbers`, whether it is above their median.
fn above_median(numbers: &[f32]) -> impl Iterator<Item = bool> {
    let median = *numbers.to_vec().select_nth_unstable_by(numbers.len() / 2 - 1, f32::total_cmp).1;
    numbers.iter().map(move |&number| number > median)
}

impl Images {
    pub fn new(distance: u32) -> Self {
        let count = distance + 2;
        let before = |block: u32| !u64::MAX.unbounded_shl(64 * block / count);
        let block = |at: u32| before(at + 1) & !before(at);
        let bands = (0..count).flat_map(|a| (0..a).map(move |b| block(a) | block(b))).collect();
        let cosine =
            |at: usize, wave: usize| (PI * (at as f32 + 0.5) * wave as f32 / SIDE as f32).cos();
        let cosines = std::array::from_fn(|at| std::array::from_fn(|wave| cosine(at, wave)));
        Self { distance, bands, cosines }
    }

    pub fn bands(&self) -> usize {
        self.bands.len()
    }

    /// The leading bits of a key that are the band's own.
    pub fn width(&self, band: usize) -> u32 {
        self.bands[band].count_ones()
    }

    fn frequencies(&self, grey: &[f32]) -> [[f32; FINE]; FINE] {
        let mut waves = [[0.0; FINE]; FINE];
        for (row, down) in grey.chunks(SIDE).zip(&self.cosines) {
            let across = row.iter().zip(&self.cosines).fold(
                [0.0; FINE],
                |sum: [f32; FINE], (pixel, cosines)| {
                    std::array::from_fn(|at| sum[at] + pixel * cosines[at])
                },
            );
            for (sum, cosine) in waves.iter_mut().zip(down) {
                *sum = std::array::from_fn(|at| sum[at] + cosine * across[at]);
            }
        }
        waves
    }

    /// `pixels` are 32 × 32, with 1 to 4 channels. The sketch has the fine hash, the greys at
    /// half that size, and the colours. `None` if it is flat, so that its frequencies are only noise.
    pub fn sign(&self, image: &Array) -> Option<Signature> {
        let pixels = levels::of(image);
        let channels = pixels.len() / (SIDE * SIDE);
        let colours =
            pixels.chunks(channels).map(|own| own.first_chunk().copied().unwrap_or([own[0]; 3]));
        let chroma = chroma(colours.clone());
        let grey = colours
            .map(|[r, g, b]| 0.299 * f32::from(r) + 0.587 * f32::from(g) + 0.114 * f32::from(b));
        let grey: Vec<f32> = grey.collect();
        let waves = self.frequencies(&grey);
        let halved = (0..FINE * FINE).map(|at| {
            let corner = 2 * (at / FINE * SIDE + at % FINE);
            ([0, 1, SIDE, SIDE + 1].iter().map(|step| grey[corner + step]).sum::<f32>() / 4.0)
                .round() as u8
        });
        let mut sketch = vec![0; FINE_BYTES];
        for (at, bit) in above_median(waves.as_flattened()).enumerate() {
            sketch[at / 8] |= u8::from(bit) << (at % 8);
        }
        sketch.extend(halved);
        let coarse: Vec<f32> =
            waves[..COARSE].iter().flat_map(|row| &row[..COARSE]).copied().collect();
        let hash = above_median(&coarse).fold(0, |hash, bit| hash << 1 | u64::from(bit));
        let has_detail = !is_flat(&sketch[FINE_BYTES..]);
        sketch.extend(chroma);
        has_detail.then(|| Signature { keys: self.keys(hash), sketch })
    }

    pub fn keys(&self, hash: u64) -> Vec<u64> {
        self.bands.iter().map(|&mask| mask_first(hash, mask)).collect()
    }
}

/// The mean blue and red differences of each cell of the grid, as in JPEG's YCbCr.
fn chroma(colours: impl Iterator<Item = [u8; 3]>) -> Vec<u8> {
    const CELL: usize = SIDE / COLOUR_GRID;
    let mut sums = [[0.0; 2]; COLOUR_GRID * COLOUR_GRID];
    for (at, colour) in colours.enumerate() {
        let [r, g, b] = colour.map(f32::from);
        let cell = &mut sums[at / SIDE / CELL * COLOUR_GRID + at % SIDE / CELL];
        cell[0] += 0.5 * b - 0.169 * r - 0.331 * g;
        cell[1] += 0.5 * r - 0.419 * g - 0.081 * b;
    }
    let level = |sum: &f32| (128.0 + sum / (CELL * CELL) as f32).round() as u8;
    sums.as_flattened().iter().map(level).collect()
}

fn is_flat(greys: &[u8]) -> bool {
    greys.iter().max().zip(greys.iter().min()).is_some_and(|(max, min)| max - min <= FLAT)
}

fn correlation(a: &[u8], b: &[u8]) -> f64 {
    let sum = |all: &[u8]| all.iter().map(|&own| i64::from(own)).sum::<i64>();
    let spread = |a: &[u8], b: &[u8]| {
        let products = a.iter().zip(b).map(|(&a, &b)| u32::from(a) * u32::from(b)).sum::<u32>();
        (a.len() as i64 * i64::from(products) - sum(a) * sum(b)) as f64
    };
    spread(a, b) / (spread(a, a) * spread(b, b)).sqrt()
}

/// The share of the fine bits that agree, if the sketches are of copies.
pub fn similarity(a: &[u8], b: &[u8]) -> Option<f64> {
    // That of a flat picture is the hash of its bytes.
    let Some(((a_bits, a), (b_bits, b))) =
        a.split_at_checked(FINE_BYTES).zip(b.split_at_checked(FINE_BYTES))
    else {
        return (a == b).then_some(1.0);
    };
    let (a, a_chroma) = a.split_at_checked(FINE * FINE)?;
    let (b, b_chroma) = b.split_at_checked(FINE * FINE)?;
    let differing: u32 = a_bits.iter().zip(b_bits).map(|(a, b)| (a ^ b).count_ones()).sum();
    let squares: u32 = a.iter().zip(b).map(|(a, b)| u32::from(a.abs_diff(*b)).pow(2)).sum();
    let is_copy = differing <= MAX_FINE_BITS
        && (f64::from(squares) / a.len() as f64).sqrt() <= MAX_DIFFERENCE
        && correlation(a, b) >= MIN_CORRELATION
        && a_chroma.iter().zip(b_chroma).all(|(a, b)| a.abs_diff(*b) <= MAX_COLOUR_DIFFERENCE);
    is_copy.then(|| 1.0 - f64::from(differing) / (FINE * FINE) as f64)
}

#[cfg(test)]
mod tests {
    use feedline_core::seed::Rng;

    use super::*;

    #[test]
    fn hashes_within_the_distance_always_share_a_bucket() {
        let mut rng = Rng::new(1);
        for distance in (0..=10).cycle().take(3000) {
            let images = Images::new(distance);
            let a = rng.bits();
            let b = (0..distance).fold(a, |hash, _| hash ^ 1 << rng.below(64));
            let differences =
                images.bands.iter().map(|&mask| (mask_first(a, mask) ^ mask_first(b, mask), mask));
            assert!(differences.clone().all(|(bits, _)| bits.count_ones() == (a ^ b).count_ones()));
            assert!(
                differences.clone().any(|(bits, mask)| bits.leading_zeros() >= mask.count_ones())
            );
        }
    }
}
