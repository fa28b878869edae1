//! Baseline JPEGs, of which only the crop is decoded.

use std::cell::RefCell;

use feedline_core::seed::hash_contents;
use feedline_core::{Context, Fault, ShortcutStore};
use feedline_jpeg::{Decoder, INDEX_VERSION, Jpeg, Region};

use crate::image::geometry::Rect;

/// A smaller file has little to jump over.
const LEAST_INDEXED: usize = 4096;
/// A rare huge image must not pin its memory for the rest of the run.
const MOST_KEPT: usize = 32 << 20;

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// Writes `part` of `file` as padded RGB, and says which event that counts as.
pub fn decode(
    file: &[u8],
    jpeg: &Jpeg<'_>,
    part: Rect,
    output: &mut [[u8; 4]],
    cx: &Context,
) -> Result<&'static str, Fault> {
    let Rect { top, left, size } = part;
    let region = Region { rows: top..top + size.height, columns: left..left + size.width };
    let is_whole = (size.height, size.width) == (jpeg.height(), jpeg.width());
    let is_indexed =
        cx.keeps_shortcuts() && (!is_whole || cx.may_crop_later) && file.len() >= LEAST_INDEXED;
    let hash = is_indexed.then(|| hash_contents(file) ^ u128::from(INDEX_VERSION));
    let index = hash.filter(|_| !is_whole).and_then(|hash| cx.shortcuts_of(hash));
    DECODER.with_borrow_mut(|decoder| {
        let event = decoder.decode(jpeg, &region, index.as_deref(), output).map(|new_index| {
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
        if decoder.kept_bytes() > MOST_KEPT {
            *decoder = Decoder::default();
        }
        event.map_err(|damage| Fault::bad_data(damage.to_string()))
    })
}
