//! Decodes only the crop of a JPEG. For a baseline one, it keeps a seek index for the next time.

use std::cell::RefCell;

use feedline_core::seed::hash_contents;
use feedline_core::{Context, Fault, Scratch, SeekIndexStore};
use feedline_jpeg::{Decoder, INDEX_VERSION, Jpeg, Region};
use feedline_pixels::Rect;

use crate::config::DecodeConfig;
use crate::orientation::{BAND_ROWS, Pixel, Reorientation};

pub const NO_END_MARKER: &str = "a JPEG without an end marker";

/// In a smaller file, a seek index saves little.
const MIN_INDEXED_BYTES: usize = 4096;
/// Limits the reused decoder, so that one huge image does not keep its memory for the whole run.
const MAX_KEPT_BYTES: usize = 32 << 20;

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// Whether its scans run up to its end marker.
pub fn is_complete(jpeg: &Jpeg<'_>) -> bool {
    DECODER.with_borrow_mut(|decoder| decoder.is_complete(jpeg))
}

/// Writes `part` of the stored image as upright padded RGB. Returns the counter to increment.
pub fn decode(
    file: &[u8],
    jpeg: &Jpeg<'_>,
    part: Rect,
    orientation: Reorientation,
    config: &DecodeConfig,
    output: &mut [Pixel],
    cx: &mut Context,
) -> Result<&'static str, Fault> {
    let Rect { top, left, size } = part;
    let region = Region { rows: top..top + size.height, columns: left..left + size.width };
    let is_whole = (size.height, size.width) == (jpeg.height(), jpeg.width());
    let is_indexed = cx.stores_seek_indexes()
        && !jpeg.is_progressive()
        && (!is_whole || cx.may_crop_later)
        && file.len() >= MIN_INDEXED_BYTES;
    // A partial index does not vouch for its file, so it is kept apart.
    let kind = u128::from(INDEX_VERSION) | u128::from(config.stops_early) << 8;
    let hash = is_indexed.then(|| hash_contents(file) ^ kind);
    let index = hash.filter(|_| !is_whole).and_then(|hash| cx.seek_index_of(hash));
    DECODER.with_borrow_mut(|decoder| {
        decoder.stops_early = config.stops_early;
        let event = decoder.decode(jpeg, &region, index.as_deref()).map(|new_index| {
            match hash.zip(new_index) {
                // Keep it in memory only, since the disk cache needs its space for the pixels.
                Some((hash, new)) if is_whole => {
                    cx.seek_indexes.iter().for_each(|near| near.offer(hash, new))
                }
                Some((hash, new)) => cx.store_seek_index(hash, new),
                None => {}
            }
            match &index {
                Some(index) if index.len() == jpeg.index_len() => "images_decoded_by_index",
                _ if is_whole => "images_decoded_whole",
                _ => "images_decoded_in_part",
            }
        });
        let event = event.map_err(|damage| Fault::bad_data(damage.to_string())).and_then(|event| {
            config.leave_to_pillow_if(NO_END_MARKER, || !decoder.found_end_marker())?;
            if orientation.is_identity() {
                decoder.write(jpeg, &region, output);
            } else {
                write_upright(decoder, jpeg, part, orientation, output, &mut cx.scratch)?;
            }
            Ok(event)
        });
        if decoder.kept_bytes() > MAX_KEPT_BYTES {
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
    orientation: Reorientation,
    output: &mut [Pixel],
    scratch: &mut Scratch,
) -> Result<(), Fault> {
    let mut buffer = scratch.take(BAND_ROWS * size.width * size_of::<Pixel>())?;
    for first in (0..size.height).step_by(BAND_ROWS) {
        let rows = top + first..top + size.height.min(first + BAND_ROWS);
        let band = &mut buffer.as_chunks_mut().0[..rows.len() * size.width];
        decoder.write(jpeg, &Region { rows, columns: left..left + size.width }, band);
        let rows: Vec<_> = band.chunks_exact(size.width).collect();
        orientation.copy_band(&rows, first, output, orientation.size(size));
    }
    scratch.give(buffer);
    Ok(())
}
