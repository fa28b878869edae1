//! Autocontrast and equalisation: lookup tables computed from each channel's histogram.

use std::array::from_fn;

type Histogram = [u32; 256];
type Table = [u8; 256];

/// Maps each channel of grey or padded RGB pixels through the table for its histogram.
pub fn remap(bytes: &mut [u8], is_rgb: bool, table_for: impl Fn(&Histogram) -> Table) {
    if is_rgb {
        remap_pixels::<4, 3>(bytes.as_chunks_mut().0, table_for);
    } else {
        remap_pixels::<1, 1>(bytes.as_chunks_mut().0, table_for);
    }
}

fn remap_pixels<const STEP: usize, const CHANNELS: usize>(
    pixels: &mut [[u8; STEP]],
    table_for: impl Fn(&Histogram) -> Table,
) {
    let mut histograms = [[0; 256]; CHANNELS];
    for pixel in pixels.iter() {
        histograms.iter_mut().zip(pixel).for_each(|(counts, &level)| counts[level as usize] += 1);
    }
    let tables = histograms.each_ref().map(table_for);
    for pixel in pixels {
        tables.iter().zip(pixel).for_each(|(table, level)| *level = table[*level as usize]);
    }
}

/// The darkest level becomes black, and the lightest white. In float64, a result that should be a
/// whole number may fall just short of it, and so lose a level.
pub fn stretched(counts: &Histogram, in_integers: bool) -> Table {
    let is_used = |&count: &u32| count > 0;
    match (counts.iter().position(is_used), counts.iter().rposition(is_used)) {
        (Some(low), Some(high)) if low < high && in_integers => {
            from_fn(|level| ((level.clamp(low, high) - low) * 255 / (high - low)) as u8)
        }
        (Some(low), Some(high)) if low < high => {
            let scale = 255.0 / (high - low) as f64;
            from_fn(|level| (level as f64 * scale - low as f64 * scale) as u8)
        }
        _ => from_fn(|level| level as u8),
    }
}

/// The levels become about equally common.
pub fn equalized(counts: &Histogram) -> Table {
    let lightest = counts.iter().rfind(|&&count| count > 0).unwrap_or(&0);
    let step = (counts.iter().sum::<u32>() - lightest) / 255;
    if step == 0 {
        return from_fn(|level| level as u8);
    }
    let mut below = step / 2;
    counts.map(|count| {
        let level = (below / step).min(255) as u8;
        below += count;
        level
    })
}
