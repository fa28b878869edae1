//! Bilinear, antialiased resampling. It is fixed-point, so every CPU gives the same bytes.

use std::cell::RefCell;

use fast_image_resize::images::{TypedCroppedImage, TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x2, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use feedline_core::{Fault, Spares};

use super::frame::Frame;
use super::geometry::{Rect, Size};
use super::write;

const LARGEST_KEPT_SCRATCH: usize = 32 << 20;

thread_local! {
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

/// Resamples what `frame` shows, and nothing around it, to `size`.
pub fn resize<'a>(frame: Frame<'a>, size: Size, spares: &mut Spares) -> Result<Frame<'a>, Fault> {
    frame.prefetch();
    // Rounding is not symmetric, so a flip cannot be put off until after a resize.
    let frame = write::settle_flips(frame, spares)?;
    let mut buffer = spares.take(size.pixels() as usize * frame.format.step)?;
    let run = [run::<U8>, run::<U8x2>, run::<U8x3>, run::<U8x4>][frame.format.step - 1];
    run(&frame, size, &mut buffer).map_err(|error| Fault::fatal(error.to_string()))?;
    let resized = Frame::own(buffer, size, frame.format);
    frame.release(spares);
    Ok(resized)
}

fn run<P: PixelTrait>(
    frame: &Frame<'_>,
    size: Size,
    output: &mut [u8],
) -> Result<(), Box<dyn std::error::Error>> {
    let (stored, Rect { top, left, size: shown }) = (frame.stored, frame.view.rect);
    let [width, height] = [stored.width, stored.height].map(u32::try_from);
    let input = TypedImageRef::<P>::from_buffer(width?, height?, frame.bytes())?;
    let [left, top, width, height] = [left, top, shown.width, shown.height].map(|n| n as u32);
    let input = TypedCroppedImage::from_ref(&input, left, top, width, height)?;
    let mut output = TypedImage::<P>::from_buffer(size.width as u32, size.height as u32, output)?;
    let bilinear = ResizeAlg::Convolution(FilterType::Bilinear);
    let options = ResizeOptions::new().resize_alg(bilinear).use_alpha(false);
    RESIZER.with_borrow_mut(|resizer| {
        resizer.resize_typed(&input, &mut output, &options)?;
        if resizer.size_of_internal_buffers() > LARGEST_KEPT_SCRATCH {
            resizer.reset_internal_buffers();
        }
        Ok(())
    })
}
