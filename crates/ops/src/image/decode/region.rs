//! Baseline JPEGs, of which only the crop is decoded.

use std::cell::RefCell;

use feedline_core::seed::hash_contents;
use feedline_core::{Context, Fault, ShortcutStore, Spares};
use feedline_jpeg::{Decoder, INDEX_VERSION, Jpeg, Region};

use super::DecodeImage;
use super::orientation::{BAND_ROWS, Pixel, Transform};
use crate::image::geometry::Rect;

pub const UNMARKED: &str = "a JPEG without an end marker";

/// A smaller file has little to jump over.
const LEAST_INDEXED: usize = 4096;
/// A rare huge image must not pin its memory for the rest of the run.
const MOST_KEPT: usize = 32 << 20;

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// Writes `part` of the stored image as upright padded RGB, and says which event that counts as.
pub fn decode(
    file: &[u8],
    jpeg: &Jpeg<'_>,
    part: Rect,
    transform: Transform,
    op: &DecodeImage,
    output: &mut [Pixel],
    cx: &mut Context,
) -> Result<&'static str, Fault> {
    let Rect { top, left, size } = part;
    let region = Region { rows: top..top + size.height, columns: left..left + size.width };
    let is_whole = (size.height, size.width) == (jpeg.height(), jpeg.width());
    let is_indexed =
        cx.keeps_shortcuts() && (!is_whole || cx.may_crop_later) && file.len() >= LEAST_INDEXED;
    let hash = is_indexed.then(|| hash_contents(file) ^ u128::from(INDEX_VERSION));
    let index = hash.filter(|_| !is_whole).and_then(|hash| cx.shortcuts_of(hash));
    DECODER.with_borrow_mut(|decoder| {
        let event = decoder.decode(jpeg, &region, index.as_deref()).map(|new_index| {
            match hash.zip(new_index) {
                // The folder's room is for the pixels.
                Some((hash, new)) if is_whole => {
                    cx.shortcuts.iter().for_each(|near| near.offer(hash, new))
                }
                Some((hash, new)) => cx.keep_shortcuts(hash, new),
                None => {}
            }
            match new_index {
                None => "images_decoded_by_index",
                Some(_) if is_whole => "images_decoded_whole",
                Some(_) => "images_decoded_in_part",
            }
        });
        let event = event.map_err(|damage| Fault::bad_data(damage.to_string())).and_then(|event| {
            op.leave_to_pillow_if(UNMARKED, || !decoder.found_end_marker())?;
            if transform.is_identity() {
                decoder.write(jpeg, &region, output);
            } else {
                write_upright(decoder, jpeg, part, transform, output, &mut cx.spares)?;
            }
            Ok(event)
        });
        if decoder.kept_bytes() > MOST_KEPT {
            *decoder = Decoder::default();
        }
        event
    })
}

/// Converts colours one band at a time, so that the pixels reach main memory only once.
fn write_upright(
    decoder: &Decoder,
    jpeg: &Jpeg<'_>,
    Rect { top, left, size }: Rect,
    transform: Transform,
    output: &mut [Pixel],
    spares: &mut Spares,
) -> Result<(), Fault> {
    let mut scratch = spares.take(BAND_ROWS * size.width * size_of::<Pixel>())?;
    for first in (0..size.height).step_by(BAND_ROWS) {
        let rows = top + first..top + size.height.min(first + BAND_ROWS);
        let band = &mut scratch.as_chunks_mut().0[..rows.len() * size.width];
        decoder.write(jpeg, &Region { rows, columns: left..left + size.width }, band);
        let rows: Vec<_> = band.chunks_exact(size.width).collect();
        transform.place(&rows, first, output, transform.size(size));
    }
    spares.give(scratch);
    Ok(())
}
