//! Autocontrast and equalisation: lookup tables computed from each channel's histogram.

type Histogram = [u32; 256];
type Table = [u8; 256];

const UNCHANGED: Table = {
    let mut table = [0; 256];
    let mut level = 0;
    while level < 256 {
        table[level] = level as u8;
        level += 1;
    }
    table
};

/// Maps each channel of grey or padded RGB pixels through the table for its histogram.
pub fn remap(bytes: &mut [u8], is_rgb: bool, table_for: fn(&Histogram) -> Table) {
    if is_rgb {
        remap_pixels::<4, 3>(bytes.as_chunks_mut().0, table_for);
    } else {
        remap_pixels::<1, 1>(bytes.as_chunks_mut().0, table_for);
    }
}

fn remap_pixels<const STEP: usize, const CHANNELS: usize>(
    pixels: &mut [[u8; STEP]],
    table_for: fn(&Histogram) -> Table,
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

/// The darkest level becomes black, and the lightest white.
pub fn stretched(counts: &Histogram) -> Table {
    let is_used = |&count: &u32| count > 0;
    match (counts.iter().position(is_used), counts.iter().rposition(is_used)) {
        (Some(low), Some(high)) if low < high => {
            let scale = 255.0 / (high - low) as f64;
            UNCHANGED.map(|level| (f64::from(level) * scale - low as f64 * scale) as u8)
        }
        _ => UNCHANGED,
    }
}

/// The levels become about equally common.
pub fn equalized(counts: &Histogram) -> Table {
    let lightest = counts.iter().rfind(|&&count| count > 0).unwrap_or(&0);
    let step = (counts.iter().sum::<u32>() - lightest) / 255;
    if step == 0 {
        return UNCHANGED;
    }
    let mut below = step / 2;
    counts.map(|count| {
        let level = (below / step).min(255) as u8;
        below += count;
        level
    })
}
