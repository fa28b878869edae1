//! Antialiased resampling. It is fixed-point, so every CPU gives the same bytes.

use std::cell::RefCell;

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x2, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use feedline_core::{Buffer, Fault, Scratch};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::geometry::{Rect, Size};
use crate::pixmap::Pixmap;
use crate::write;

/// The interpolation filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interpolation {
    /// Nearest neighbour.
    #[serde(alias = "nearest-exact")]
    Nearest,
    /// Bilinear.
    Bilinear,
    /// Bicubic, as in Pillow.
    Bicubic,
}

const MAX_KEPT_BYTES: usize = 32 << 20;

thread_local! {
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

/// Resizes the visible part of `pixmap` to `size`. Pixels outside it do not contribute.
pub fn resize<'a>(
    pixmap: Pixmap<'a>,
    size: Size,
    filter: Interpolation,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    // The library resizes vertically first, and Pillow horizontally. The order matters only where a
    // pass overshoots and is clipped.
    let across = Size { height: pixmap.size().height, ..size };
    if filter == Interpolation::Bicubic && across != size && across != pixmap.size() {
        return resize(resize(pixmap, across, filter, scratch)?, size, filter, scratch);
    }
    pixmap.prefetch();
    // Rounding is not symmetric, so a flip cannot be deferred past a resize.
    let pixmap = write::materialize_flips(pixmap, scratch)?;
    let mut buffer = scratch.take(size.pixels() as usize * pixmap.format.step)?;
    let step = pixmap.format.step - 1;
    let convolve = [convolve::<U8>, convolve::<U8x2>, convolve::<U8x3>, convolve::<U8x4>][step];
    match filter {
        Interpolation::Nearest => {
            [pick::<1>, pick::<2>, pick::<3>, pick::<4>][step](&pixmap, size, &mut buffer);
            Ok(())
        }
        Interpolation::Bilinear => convolve(&pixmap, size, FilterType::Bilinear, &mut buffer),
        Interpolation::Bicubic => convolve(&pixmap, size, FilterType::CatmullRom, &mut buffer),
    }
    .map_err(|error| Fault::fatal(error.to_string()))?;
    Ok(pixmap.redrawn(buffer, size, scratch))
}

/// Resizes a pixmap that has one float32 per pixel and no pending flips.
pub fn resize_floats(
    pixmap: &Pixmap<'_>,
    size: Size,
    filter: Interpolation,
    scratch: &mut Scratch,
) -> Result<Buffer, Fault> {
    let mut buffer = scratch.take(size.pixels() as usize * size_of::<f32>())?;
    let filter = match filter {
        Interpolation::Bicubic => FilterType::CatmullRom,
        _ => FilterType::Bilinear,
    };
    convolve::<F32>(pixmap, size, filter, &mut buffer)
        .map_err(|error| Fault::fatal(error.to_string()))?;
    Ok(buffer)
}

/// The nearest of `from` indices for each of `to`. The steps are summed, to round as Pillow does.
pub fn nearest_indices(from: usize, to: usize) -> impl Iterator<Item = usize> {
    let step = from as f64 / to as f64;
    let centers = std::iter::successors(Some(step / 2.0), move |center| Some(center + step));
    centers.take(to).map(move |center| (center as usize).min(from - 1))
}

fn pick<const STEP: usize>(pixmap: &Pixmap<'_>, size: Size, output: &mut [u8]) {
    let columns: Vec<usize> = nearest_indices(pixmap.size().width, size.width).collect();
    let rows = output.as_chunks_mut::<STEP>().0.chunks_exact_mut(size.width);
    for (output, y) in rows.zip(nearest_indices(pixmap.size().height, size.height)) {
        let row = pixmap.row(y).as_chunks().0;
        output.iter_mut().zip(&columns).for_each(|(to, &x)| *to = row[x]);
    }
}

fn convolve<P: PixelTrait>(
    pixmap: &Pixmap<'_>,
    size: Size,
    filter: FilterType,
    output: &mut [u8],
) -> Result<(), Box<dyn std::error::Error>> {
    let stored = pixmap.stored;
    let Rect { top, left, size: shown } = pixmap.view.rect;
    let [width, height] = [stored.width, stored.height].map(u32::try_from);
    let input = TypedImageRef::<P>::from_buffer(width?, height?, pixmap.bytes())?;
    let [left, top, width, height] = [left, top, shown.width, shown.height].map(|n| n as u32);
    let input = TypedCroppedImage::from_ref(&input, left, top, width, height)?;
    let mut output = TypedImage::<P>::from_buffer(size.width as u32, size.height as u32, output)?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
    RESIZER.with_borrow_mut(|resizer| {
        resizer.resize_typed(&input, &mut output, &options)?;
        if resizer.size_of_internal_buffers() > MAX_KEPT_BYTES {
            resizer.reset_internal_buffers();
        }
        Ok(())
    })
}
