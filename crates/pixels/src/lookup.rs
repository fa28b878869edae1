//! A final pass that looks every level up in a table, and so can follow any arithmetic exactly.

use crate::pixmap::Pixmap;

/// Like [`planes`], but writes height × width × channels. The pixels must be grey or padded RGB.
pub fn interleaved(pixmap: &Pixmap<'_>, tables: &[[f32; 256]], output: &mut [f32]) {
    let [red, green, blue] = tables else { return planes(pixmap, tables, output) };
    let look_up =
        |[r, g, b]: [u8; 3]| [red[usize::from(r)], green[usize::from(g)], blue[usize::from(b)]];
    for (y, output) in output.as_chunks_mut().0.chunks_exact_mut(pixmap.size().width).enumerate() {
        let row = pixmap.row(y);
        if pixmap.format.step == 1 {
            output.iter_mut().zip(row).for_each(|(to, &level)| *to = look_up([level; 3]));
        } else {
            let pixels = output.iter_mut().zip(row.as_chunks().0);
            pixels.for_each(|(to, &[r, g, b, _])| *to = look_up([r, g, b]));
        }
        if pixmap.view.mirrored {
            output.reverse();
        }
    }
}

/// Writes a plane for each of `tables`, from the channel of the same number, or from the only one.
pub fn planes(pixmap: &Pixmap<'_>, tables: &[[f32; 256]], output: &mut [f32]) {
    if output.is_empty() {
        return;
    }
    let size = pixmap.size();
    let run = [row::<1>, row::<2>, row::<3>, row::<4>][pixmap.format.step - 1];
    for y in 0..size.height {
        for (channel, table) in tables.iter().enumerate() {
            let output = &mut output[(channel * size.height + y) * size.width..][..size.width];
            run(pixmap.row(y), channel, table, output);
            if pixmap.view.mirrored {
                output.reverse();
            }
        }
    }
}

fn row<const STEP: usize>(pixels: &[u8], channel: usize, table: &[f32; 256], output: &mut [f32]) {
    let look_up = |pixel: &[u8; STEP]| table[usize::from(pixel[channel % STEP])];
    let (pixels, last_pixels) = pixels.as_chunks::<STEP>().0.as_chunks::<4>();
    let (output, last_output) = output.as_chunks_mut::<4>();
    for (to, [a, b, c, d]) in output.iter_mut().zip(pixels) {
        *to = [look_up(a), look_up(b), look_up(c), look_up(d)];
    }
    last_output.iter_mut().zip(last_pixels).for_each(|(to, pixel)| *to = look_up(pixel));
}
