//! Applies edits to 8-bit pixels, and computes only those that the result needs.
//!
//! Crops and flips only change the view. A resize takes in those that follow it, and the decoder
//! takes in all of that.

use feedline_core::{Context, Fault, Scratch};
use feedline_image_decode::{Decoded, Opened};
use feedline_pixels::{Edit, Pixmap, Rect, Resampling, Size, Viewport, color, defer, pad, warp};

/// A resize, with the crops and flips that follow it.
pub struct FusedResize {
    resampling: Resampling,
    after: Viewport,
    /// The number of edits that it stands for.
    len: usize,
}

/// Records in `view` the leading edits that need no pixels, and returns how many there are.
#[inline]
pub fn defer_leading<T>(view: &mut Viewport, edits: &[(Edit, T)]) -> usize {
    edits.iter().take_while(|(edit, _)| defer(view, edit)).count()
}

impl FusedResize {
    /// The one that `edits` start with, for an image of the size `from`.
    pub fn leading<T>(from: Size, edits: &[(Edit, T)]) -> Option<Self> {
        let [(Edit::Resize(size, filter), _), rest @ ..] = edits else { return None };
        let mut after = Viewport::whole(*size);
        let len = 1 + defer_leading(&mut after, rest);
        let resampling = Resampling::new(from, *size, *filter).keeping(after.rect);
        Some(Self { resampling, after, len })
    }

    /// Resizes `pixmap`, of which only the part that contributes is visible. Also returns the
    /// number of edits that are done.
    pub fn apply<'a>(
        &self,
        pixmap: Pixmap<'a>,
        scratch: &mut Scratch,
    ) -> Result<(Pixmap<'a>, usize), Fault> {
        let mut pixmap = self.resampling.apply(pixmap, scratch)?;
        pixmap.view = Viewport { rect: pixmap.view.rect, ..self.after };
        Ok((pixmap, self.len))
    }
}

/// Decodes what `edits` need. For narrow pixels, it also returns the number of edits that are done,
/// and any resize that must come next.
#[inline]
pub fn decode<T>(
    mut opened: Opened<'_>,
    edits: &[(Edit, T)],
    cx: &mut Context,
) -> Result<(Decoded, usize, Option<FusedResize>), Fault> {
    let mut view = Viewport::whole(opened.size());
    let done = defer_leading(&mut view, edits);
    let mut resize = FusedResize::leading(view.rect.size, &edits[done..]);
    if let Some(FusedResize { resampling, .. }) = &mut resize {
        let factor = resampling.max_reduction();
        if let Some(margins) = opened.reduce(factor) {
            resampling.reduce(factor, reduce_view(&mut view, factor, margins));
        }
        view.crop(resampling.source());
    }
    Ok((opened.decode(view, cx)?, done, resize))
}

/// Moves `view` to an image that was reduced by `factor` after `margins` were added above and left
/// of it. Returns how many of the original pixels it gains before its first row and column.
fn reduce_view(view: &mut Viewport, factor: usize, margins: [usize; 2]) -> [usize; 2] {
    let Rect { top, left, size } = &mut view.rect;
    let along = |start: &mut usize, len: &mut usize, margin: usize, is_flipped: bool| {
        let first = *start + margin;
        let end = first + *len;
        *start = first / factor;
        *len = end.div_ceil(factor) - *start;
        if is_flipped { end.next_multiple_of(factor) - end } else { first % factor }
    };
    [
        along(top, &mut size.height, margins[0], view.upside_down),
        along(left, &mut size.width, margins[1], view.mirrored),
    ]
}

/// Applies the first of `edits`, which needs pixels. Also returns the number of edits that are done.
#[inline]
pub fn apply_first<'a, T>(
    mut pixmap: Pixmap<'a>,
    edits: &[(Edit, T)],
    scratch: &mut Scratch,
) -> Result<(Pixmap<'a>, usize), Fault> {
    if let Some(resize) = FusedResize::leading(pixmap.size(), edits) {
        pixmap.view.crop(resize.resampling.source());
        return resize.apply(pixmap, scratch);
    }
    let edited = match &edits[0].0 {
        Edit::Pad(region) => pad::apply(pixmap, region, scratch),
        Edit::Warp(warp) => warp::apply(pixmap, warp, scratch),
        Edit::Color(color) => color::apply(pixmap, *color, scratch),
        other => unreachable!("{other:?} needs no pixels"),
    };
    Ok((edited?, 1))
}
