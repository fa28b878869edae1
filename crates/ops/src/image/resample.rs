//! Antialiased resampling. It is fixed-point, so every CPU gives the same bytes.

use std::cell::RefCell;

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x2, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use feedline_core::{Buffer, Fault, Spares};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::frame::Frame;
use super::geometry::{Rect, Size};
use super::write;

/// How a pixel is made from those around its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interpolation {
    /// The one whose centre is nearest.
    #[serde(alias = "nearest-exact")]
    Nearest,
    /// A triangle.
    Bilinear,
    /// A cubic, as Pillow's.
    Bicubic,
}

const LARGEST_KEPT_SCRATCH: usize = 32 << 20;

thread_local! {
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

/// Resamples what `frame` shows, and nothing around it, to `size`.
pub fn resize<'a>(
    frame: Frame<'a>,
    size: Size,
    filter: Interpolation,
    spares: &mut Spares,
) -> Result<Frame<'a>, Fault> {
    // The library goes down first. Pillow's order matters only where a pass overshoots and is cut.
    let across = Size { height: frame.size().height, ..size };
    if filter == Interpolation::Bicubic && across != size && across != frame.size() {
        return resize(resize(frame, across, filter, spares)?, size, filter, spares);
    }
    frame.prefetch();
    // Rounding is not symmetric, so a flip cannot be put off until after a resize.
    let frame = write::settle_flips(frame, spares)?;
    let mut buffer = spares.take(size.pixels() as usize * frame.format.step)?;
    let step = frame.format.step - 1;
    let convolve = [convolve::<U8>, convolve::<U8x2>, convolve::<U8x3>, convolve::<U8x4>][step];
    match filter {
        Interpolation::Nearest => {
            [pick::<1>, pick::<2>, pick::<3>, pick::<4>][step](&frame, size, &mut buffer);
            Ok(())
        }
        Interpolation::Bilinear => convolve(&frame, size, FilterType::Bilinear, &mut buffer),
        Interpolation::Bicubic => convolve(&frame, size, FilterType::CatmullRom, &mut buffer),
    }
    .map_err(|error| Fault::fatal(error.to_string()))?;
    let resized = Frame::own(buffer, size, frame.format);
    frame.release(spares);
    Ok(resized)
}

/// Interpolates a frame whose pixels are each one float32, and which has no flips.
pub fn resize_floats(
    frame: &Frame<'_>,
    size: Size,
    filter: Interpolation,
    spares: &mut Spares,
) -> Result<Buffer, Fault> {
    let mut buffer = spares.take(size.pixels() as usize * size_of::<f32>())?;
    let filter = match filter {
        Interpolation::Bicubic => FilterType::CatmullRom,
        _ => FilterType::Bilinear,
    };
    convolve::<F32>(frame, size, filter, &mut buffer)
        .map_err(|error| Fault::fatal(error.to_string()))?;
    Ok(buffer)
}

/// The nearest of `from` places for each of `to`. The steps are summed, as Pillow rounds them.
pub fn nearest_places(from: usize, to: usize) -> impl Iterator<Item = usize> {
    let step = from as f64 / to as f64;
    let centres = std::iter::successors(Some(step / 2.0), move |centre| Some(centre + step));
    centres.take(to).map(move |centre| (centre as usize).min(from - 1))
}

fn pick<const STEP: usize>(frame: &Frame<'_>, size: Size, output: &mut [u8]) {
    let columns: Vec<usize> = nearest_places(frame.size().width, size.width).collect();
    let rows = output.as_chunks_mut::<STEP>().0.chunks_exact_mut(size.width);
    for (output, y) in rows.zip(nearest_places(frame.size().height, size.height)) {
        let row = frame.row(y).as_chunks().0;
        output.iter_mut().zip(&columns).for_each(|(to, &x)| *to = row[x]);
    }
}

fn convolve<P: PixelTrait>(
    frame: &Frame<'_>,
    size: Size,
    filter: FilterType,
    output: &mut [u8],
) -> Result<(), Box<dyn std::error::Error>> {
    let (stored, Rect { top, left, size: shown }) = (frame.stored, frame.view.rect);
    let [width, height] = [stored.width, stored.height].map(u32::try_from);
    let input = TypedImageRef::<P>::from_buffer(width?, height?, frame.bytes())?;
    let [left, top, width, height] = [left, top, shown.width, shown.height].map(|n| n as u32);
    let input = TypedCroppedImage::from_ref(&input, left, top, width, height)?;
    let mut output = TypedImage::<P>::from_buffer(size.width as u32, size.height as u32, output)?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
    RESIZER.with_borrow_mut(|resizer| {
        resizer.resize_typed(&input, &mut output, &options)?;
        if resizer.size_of_internal_buffers() > LARGEST_KEPT_SCRATCH {
            resizer.reset_internal_buffers();
        }
        Ok(())
    })
}
