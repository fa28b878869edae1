//! Cutting out a window that reaches beyond the image.

use feedline_core::{Fault, Spares};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::frame::Frame;
use super::geometry::Window;
use super::write;

/// What lies beyond an image's edge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PaddingMode {
    /// One value.
    #[default]
    Constant,
    /// The edge pixel, repeated.
    Edge,
    /// The image mirrored, without its edge pixel.
    Reflect,
    /// The image mirrored, with its edge pixel.
    Symmetric,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Border {
    pub mode: PaddingMode,
    pub fill: [u8; 4],
    pub mask_fill: u8,
}

impl PaddingMode {
    /// The place in `0..len` whose pixel shows at `at`; `None` for the fill value.
    pub(crate) fn source(self, at: isize, len: usize) -> Option<usize> {
        let last = len as isize - 1;
        let folded = |period: isize, turn: isize| {
            let phase = at.rem_euclid(period.max(1));
            phase.min(turn - phase)
        };
        let source = match self {
            _ if (0..=last).contains(&at) => at,
            PaddingMode::Constant => return None,
            PaddingMode::Edge => at.clamp(0, last),
            PaddingMode::Reflect => folded(2 * last, 2 * last),
            PaddingMode::Symmetric => folded(2 * last + 2, 2 * last + 1),
        };
        Some(source as usize)
    }
}

/// Copies `window` of what `frame` shows. Only the window is ever padded, not the whole image.
pub fn apply<'a>(
    frame: Frame<'a>,
    window: &Window,
    spares: &mut Spares,
) -> Result<Frame<'a>, Fault> {
    let frame = write::settle_flips(frame, spares)?;
    let mut buffer = spares.take(window.size.pixels() as usize * frame.format.step)?;
    [copy::<1>, copy::<2>, copy::<3>, copy::<4>][frame.format.step - 1](
        &frame,
        window,
        &mut buffer,
    );
    let padded = Frame::own(buffer, window.size, frame.format);
    frame.release(spares);
    Ok(padded)
}

fn copy<const STEP: usize>(frame: &Frame<'_>, window: &Window, output: &mut [u8]) {
    let (image, Border { mode, fill, .. }) = (frame.size(), window.border);
    let fill: [u8; STEP] = std::array::from_fn(|channel| fill[channel]);
    let width = window.size.width;
    let column = |x: isize| (x - window.left).clamp(0, width as isize) as usize;
    let inside = column(0)..column(image.width as isize);
    for (y, output) in (window.top..).zip(output.as_chunks_mut::<STEP>().0.chunks_exact_mut(width))
    {
        let Some(y) = mode.source(y, image.height) else {
            output.fill(fill);
            continue;
        };
        let row = frame.row(y).as_chunks::<STEP>().0;
        if !inside.is_empty() {
            output[inside.clone()]
                .copy_from_slice(&row[window.left.max(0) as usize..][..inside.len()]);
        }
        for x in (0..inside.start).chain(inside.end..width) {
            output[x] = mode.source(window.left + x as isize, image.width).map_or(fill, |x| row[x]);
        }
    }
}
