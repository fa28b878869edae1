//! Antialiased resizing with Pillow's arithmetic, so that every CPU gives Pillow's bytes.
//!
//! Resizing libraries round their weights to 16 bits, which changes many pixels by one level.

mod kernels;
mod passes;
mod weights;

use feedline_core::{Fault, Scratch};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::kernels::{Bytes, Floats, Kernel};
use self::weights::Axis;
pub use self::weights::nearest_indices;
use crate::geometry::{Rect, Size};
use crate::pixmap::Pixmap;
use crate::write;

/// The interpolation filter. Rotations and other warps take only the first three.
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
    /// Lanczos with three lobes, as in Pillow.
    Lanczos,
    /// The mean of the pixels whose centers an output pixel covers, as in Pillow.
    Box,
    /// The mean of the area that an output pixel covers, as OpenCV's `INTER_AREA`.
    Area,
}

/// A resize, of whose result only a part may be needed.
pub struct Resampling {
    down: Axis,
    across: Axis,
}

impl Resampling {
    /// Resizes a whole image.
    pub fn new(from: Size, to: Size, filter: Interpolation) -> Self {
        Self {
            down: Axis::new(from.height, to.height, filter),
            across: Axis::new(from.width, to.width, filter),
        }
    }

    /// Computes only `part` of the result.
    pub fn keeping(mut self, Rect { top, left, size }: Rect) -> Self {
        self.down.kept = top..top + size.height;
        self.across.kept = left..left + size.width;
        self
    }

    /// The largest of 8, 4, 2 and 1 by which the input can be reduced and still cover the output.
    pub fn max_reduction(&self) -> usize {
        1 << self.down.ratio().min(self.across.ratio()).clamp(1, 8).ilog2()
    }

    /// Takes an input that was reduced by `factor`, starting `margins` pixels above and left of it.
    pub fn reduce(&mut self, factor: usize, margins: [usize; 2]) {
        self.down.reduce(factor, margins[0]);
        self.across.reduce(factor, margins[1]);
    }

    /// The part of the input that contributes to the result.
    pub fn source(&self) -> Rect {
        let rows = self.down.source();
        let columns = self.across.source();
        let size = Size { height: rows.len(), width: columns.len() };
        Rect { top: rows.start, left: columns.start, size }
    }

    /// Resizes `pixmap`, whose visible part is [`Self::source`].
    pub fn apply<'a>(
        &self,
        pixmap: Pixmap<'a>,
        scratch: &mut Scratch,
    ) -> Result<Pixmap<'a>, Fault> {
        pixmap.prefetch();
        if self.down.filter == Interpolation::Nearest {
            self.pick(pixmap, scratch)
        } else {
            self.convolve::<Bytes>(pixmap, scratch)
        }
    }

    /// The same for a pixmap that has one float32 per pixel. The filter must not be nearest.
    pub fn apply_to_floats<'a>(
        &self,
        pixmap: Pixmap<'a>,
        scratch: &mut Scratch,
    ) -> Result<Pixmap<'a>, Fault> {
        self.convolve::<Floats>(pixmap, scratch)
    }

    fn convolve<'a, K: Kernel>(
        &self,
        pixmap: Pixmap<'a>,
        scratch: &mut Scratch,
    ) -> Result<Pixmap<'a>, Fault> {
        // Rounding is not symmetric, so a flip cannot be deferred past a resize.
        let pixmap = write::materialize_flips(pixmap, scratch)?;
        // Each pass rounds, so their order matters. This is Pillow's choice.
        if self.down.removed() > (2 * self.across.removed()).max(0) {
            let pixmap = passes::vertical::<K>(pixmap, &self.down, scratch)?;
            passes::horizontal::<K>(pixmap, &self.across, scratch)
        } else {
            let pixmap = passes::horizontal::<K>(pixmap, &self.across, scratch)?;
            passes::vertical::<K>(pixmap, &self.down, scratch)
        }
    }

    fn pick<'a>(&self, pixmap: Pixmap<'a>, scratch: &mut Scratch) -> Result<Pixmap<'a>, Fault> {
        fn copy<const STEP: usize>(row: &[u8], columns: &[usize], output: &mut [u8]) {
            let row = row.as_chunks::<STEP>().0;
            output.as_chunks_mut().0.iter_mut().zip(columns).for_each(|(to, &x)| *to = row[x]);
        }
        let pixmap = write::materialize_flips(pixmap, scratch)?;
        let step = pixmap.format.step;
        let copy = [copy::<1>, copy::<2>, copy::<3>, copy::<4>][step - 1];
        let rows = self.down.nearest();
        let columns = self.across.nearest();
        let size = Size { height: rows.len(), width: columns.len() };
        let offsets: Vec<usize> = columns.iter().map(|x| x - columns[0]).collect();
        let mut buffer = scratch.take(size.pixels() as usize * step)?;
        for (output, y) in buffer.chunks_exact_mut(size.width * step).zip(&rows) {
            copy(pixmap.row(y - rows[0]), &offsets, output);
        }
        Ok(pixmap.redrawn(buffer, size, scratch))
    }
}
