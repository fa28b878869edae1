//! Masks, which follow their image's moves by nearest neighbours.
//!
//! All moves but warps treat rows and columns apart, so any number of them is one gather.

use feedline_core::{ArrayView, Fault, Shape, Sink};

use super::geometry::{Size, Window};
use super::moves::Move;
use super::resample::nearest_places;
use super::warp;

/// What happened to an image.
pub struct Trail {
    /// Its size before.
    pub size: Size,
    pub moves: Vec<Move>,
}

/// Planes of height × width.
pub struct Masks<'a> {
    pub array: ArrayView<'a>,
    /// Whether each plane is one object's, which has nothing beyond the image.
    pub has_objects: bool,
}

/// Where a row or a column comes from: a place, or else the value that is filled in.
type Origin = Result<usize, u8>;

/// The origin of each row and column of a result.
struct Gather {
    rows: Vec<Origin>,
    columns: Vec<Origin>,
}

/// A gather, and then perhaps a warp.
type Pass = (Gather, Option<warp::Warp>);

impl Gather {
    fn whole(size: Size) -> Self {
        Self {
            rows: (0..size.height).map(Ok).collect(),
            columns: (0..size.width).map(Ok).collect(),
        }
    }

    fn size(&self) -> Size {
        Size { height: self.rows.len(), width: self.columns.len() }
    }

    fn pad(&mut self, &Window { top, left, size, border }: &Window) {
        let cut = |origins: &[Origin], start: isize, len: usize| {
            let origin = |at| {
                border
                    .mode
                    .source(at, origins.len())
                    .map_or(Err(border.mask_fill), |at| origins[at])
            };
            (start..start + len as isize).map(origin).collect()
        };
        (self.rows, self.columns) =
            (cut(&self.rows, top, size.height), cut(&self.columns, left, size.width));
    }

    fn resize(&mut self, size: Size) {
        let pick = |origins: &[Origin], len| {
            nearest_places(origins.len(), len).map(|at| origins[at]).collect()
        };
        (self.rows, self.columns) =
            (pick(&self.rows, size.height), pick(&self.columns, size.width));
    }

    fn run<const N: usize>(
        &self,
        input: &[[u8; N]],
        width: usize,
        fill: &dyn Fn(u8) -> [u8; N],
        output: &mut [[u8; N]],
    ) {
        let len = self.columns.len();
        let is_inside = self.columns.iter().all(Result::is_ok);
        for (y, origin) in self.rows.iter().enumerate() {
            if y > 0 && self.rows[y - 1] == *origin {
                output.copy_within((y - 1) * len..y * len, y * len);
                continue;
            }
            let output = &mut output[y * len..][..len];
            match origin.map(|y| &input[y * width..][..width]) {
                Err(value) => output.fill(fill(value)),
                // Most rows of an object's mask are empty.
                Ok(row)
                    if is_inside
                        && row.as_flattened().iter().fold(0, |any, byte| any | byte) == 0 =>
                {
                    output.fill([0; N]);
                }
                Ok(row) => {
                    for (to, origin) in output.iter_mut().zip(&self.columns) {
                        *to = origin.map_or_else(fill, |x| row[x]);
                    }
                }
            }
        }
    }
}

impl Trail {
    fn passes(&self) -> Vec<Pass> {
        let (mut passes, mut gather) = (Vec::new(), Gather::whole(self.size));
        for step in &self.moves {
            match step {
                Move::Crop(part) => {
                    gather.rows = gather.rows[part.top..][..part.size.height].into();
                    gather.columns = gather.columns[part.left..][..part.size.width].into();
                }
                Move::Pad(window) => gather.pad(window),
                Move::Resize(size, _) => gather.resize(*size),
                Move::Mirror => gather.columns.reverse(),
                Move::UpsideDown => gather.rows.reverse(),
                Move::Warp(warp) => {
                    passes.push((
                        std::mem::replace(&mut gather, Gather::whole(warp.size)),
                        Some(*warp),
                    ));
                }
                Move::Tone(_) | Move::Focus(_) => {}
            }
        }
        passes.push((gather, None));
        passes
    }
}

impl Masks<'_> {
    /// Writes the masks as they are after `trail`.
    pub fn follow(&self, trail: &Trail, output: &mut dyn Sink) -> Result<(), Fault> {
        let (ArrayView { dtype, shape, .. }, Size { height, width }) = (self.array, trail.size);
        if !shape.ends_with(&[height, width]) {
            return Err(Fault::bad_data(format!(
                "its shape is {shape:?}, but it must end in the image's {height} × {width}; \
                 rename it if it is not to move with the image"
            )));
        }
        let passes = trail.passes();
        let size = passes[passes.len() - 1].0.size();
        let leading = shape[..shape.len() - 2].iter().copied();
        let shape: Shape = leading.chain([size.height, size.width]).collect();
        let run = match dtype.size() {
            1 => Self::run::<1>,
            2 => Self::run::<2>,
            4 => Self::run::<4>,
            _ => Self::run::<8>,
        };
        run(self, trail.size, &passes, output.claim(dtype, &shape)?);
        Ok(())
    }

    fn run<const N: usize>(&self, size: Size, passes: &[Pass], output: &mut [u8]) {
        let fill = |value: u8| {
            let element =
                (value > 0 && !self.has_objects).then(|| self.array.dtype.element(value.into()));
            element.flatten().and_then(|bytes| bytes.try_into().ok()).unwrap_or([0; N])
        };
        let ((last, _), earlier) = passes.split_last().expect("a trail ends in a gather");
        let planes = self.array.bytes.as_chunks::<N>().0.chunks_exact(size.pixels() as usize);
        let outputs = output.as_chunks_mut::<N>().0.chunks_exact_mut(last.size().pixels() as usize);
        let (mut gathered, mut warped) = (Vec::new(), Vec::new());
        for (plane, output) in planes.zip(outputs) {
            let mut width = size.width;
            for (number, (gather, warp)) in earlier.iter().enumerate() {
                let warp = warp.as_ref().expect("only the last pass has no warp");
                gathered.resize(gather.size().pixels() as usize, [0; N]);
                gather.run(if number == 0 { plane } else { &warped }, width, &fill, &mut gathered);
                warped.resize(warp.size.pixels() as usize, [0; N]);
                warp::nearest(&gathered, gather.size(), warp, fill(warp.mask_fill), &mut warped);
                width = warp.size.width;
            }
            last.run(if earlier.is_empty() { plane } else { &warped }, width, &fill, output);
        }
    }
}
