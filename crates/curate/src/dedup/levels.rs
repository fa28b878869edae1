//! Images of any depth as 8-bit levels, for comparing and for showing them.

use std::borrow::Cow;

use feedline_core::{Array, DType};

/// A 16-bit image with no value above this is taken as a 12-bit scan, and not as a dark picture.
const MAX_12_BITS: f32 = 4095.0;

/// The levels of `image`. Those of a deeper copy of an 8-bit image are that image's own.
pub fn of(image: &Array) -> Cow<'_, [u8]> {
    let dtype = image.dtype();
    if dtype == DType::U8 {
        return image.bytes().into();
    }
    let values = || image.bytes().chunks_exact(dtype.size()).map(|bytes| dtype.read_f32(bytes));
    let finite = || values().filter(|value| value.is_finite());
    let black = finite().fold(0.0, f32::min);
    let highest = finite().fold(0.0, f32::max) - black;
    // The scale has steps, so that copies which differ a little get the same one.
    let white = if dtype == DType::U16 && highest > MAX_12_BITS {
        u16::MAX.into()
    } else if highest <= 1.0 {
        1.0
    } else {
        ((highest + 1.0).log2().ceil().exp2() - 1.0).max(if dtype.is_float() { 1.0 } else { 255.0 })
    };
    values().map(|value| ((value - black) * 255.0 / white).round() as u8).collect()
}
