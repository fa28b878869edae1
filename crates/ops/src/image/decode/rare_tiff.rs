//! The TIFFs that the `image` crate refuses: palette, grey with alpha, and YCbCr.

use std::io::Cursor;

use feedline_core::Fault;
use image::{DynamicImage, Rgb, RgbImage};
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{PhotometricInterpretation, Tag};
use tiff::{ColorType, TiffError};

use super::DecodeImage;
use crate::image::geometry::Size;

const CHUNKY: u16 = 1;

/// `None` if it is of none of these kinds.
pub fn decode(bytes: &[u8], op: &DecodeImage) -> Result<Option<DynamicImage>, Fault> {
    let relabelled;
    let Ok(mut decoder) = Decoder::new(Cursor::new(bytes)) else { return Ok(None) };
    let (width, height) = decoder.dimensions().map_err(fault)?;
    op.admit(Size { height: height as usize, width: width as usize })?;
    let mut tag = |tag| decoder.get_tag_unsigned::<u16>(tag).ok();
    if tag(Tag::PlanarConfiguration).is_some_and(|planar| planar != CHUNKY) {
        return Ok(None);
    }
    let mut palette = None;
    if tag(Tag::PhotometricInterpretation) == Some(PhotometricInterpretation::RGBPalette.to_u16()) {
        palette = Some(decoder.get_tag_u16_vec(Tag::ColorMap).map_err(fault)?);
        let Some(grey) = relabel_as_grey(bytes, &mut decoder) else { return Ok(None) };
        relabelled = grey;
        decoder = Decoder::new(Cursor::new(&relabelled[..])).map_err(fault)?;
    }
    let (bits, samples) = match (decoder.colortype(), &palette) {
        (Ok(ColorType::Gray(bits @ (1 | 2 | 4 | 8))), Some(map)) if map.len() == 3 << bits => {
            (bits, 1)
        }
        (Ok(ColorType::Multiband { bit_depth: 8, num_samples: 2 }), None) => (8, 2),
        (Ok(ColorType::YCbCr(8)), None) => (8, 3),
        _ => return Ok(None),
    };
    // The pixel limit has bounded the memory already.
    let mut limits = Limits::default();
    limits.decoding_buffer_size = usize::MAX;
    let DecodingResult::U8(data) = decoder.with_limits(limits).read_image().map_err(fault)? else {
        return Ok(None);
    };
    let (bits, pixel_bits) = (usize::from(bits), usize::from(bits) * samples);
    let stride = (width as usize * pixel_bits).div_ceil(8);
    let image = RgbImage::from_fn(width, height, |x, y| {
        let bit = x as usize * pixel_bits;
        let pixel = &data[y as usize * stride + bit / 8..][..samples];
        Rgb(match (&palette, pixel) {
            (Some(map), _) => {
                let index = usize::from(pixel[0] << (bit % 8) >> (8 - bits));
                [0, 1, 2].map(|channel| (map[(channel << bits) + index] >> 8) as u8)
            }
            (None, &[y, cb, cr]) => ycbcr_to_rgb(y, cb, cr),
            (None, _) => [pixel[0]; 3],
        })
    });
    Ok(Some(image.into()))
}

/// A copy of a palette image that calls itself grey, so that the library gives its indices.
fn relabel_as_grey(bytes: &[u8], decoder: &mut Decoder<Cursor<&[u8]>>) -> Option<Vec<u8>> {
    let (little_endian, big_tiff) = (bytes[0] == b'I', bytes[2..4].contains(&b'+'));
    let encode = |n: u16| if little_endian { n.to_le_bytes() } else { n.to_be_bytes() };
    // A directory is a count, then entries of tag, type, count and value.
    let (count_len, entry_len, value_at) = if big_tiff { (8, 20, 12) } else { (2, 12, 8) };
    let directory = usize::try_from(decoder.ifd_pointer()?.0).ok()?;
    let mut copy = bytes.to_vec();
    let mut entries = copy.get_mut(directory + count_len..)?.chunks_exact_mut(entry_len);
    let entry =
        entries.find(|entry| entry[..2] == encode(Tag::PhotometricInterpretation.to_u16()))?;
    entry[value_at..][..2]
        .copy_from_slice(&encode(PhotometricInterpretation::BlackIsZero.to_u16()));
    Some(copy)
}

/// BT.601 at full range, as in JPEG.
fn ycbcr_to_rgb(y: u8, cb: u8, cr: u8) -> [u8; 3] {
    let (y, cb, cr) = (f32::from(y), f32::from(cb) - 128.0, f32::from(cr) - 128.0);
    [y + 1.402 * cr, y - 0.344_136 * cb - 0.714_136 * cr, y + 1.772 * cb]
        .map(|value| value.round() as u8)
}

fn fault(error: TiffError) -> Fault {
    Fault::bad_data(format!("the TIFF is truncated, damaged or not supported: {error}"))
}
