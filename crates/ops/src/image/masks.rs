//! Masks, which follow their image's moves by nearest neighbours.
//!
//! All moves but warps treat rows and columns apart, so any number of them is one gather.

use feedline_core::{Array, ArrayView, Context, Fault, Shape, Sink};

use super::chain::{Chain, Drawn};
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

/// Planes of height × width, or one plane of colours.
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
    pub fn of(size: Size, drawn: &Drawn<'_>) -> Self {
        Self { size, moves: drawn.iter().map(|(step, _)| *step).collect() }
    }

    /// What `chain` does to the current sample's image, if that has `size` and no boxes.
    pub fn draw(chain: &Chain, size: Size, cx: &Context) -> Result<Self, Fault> {
        let mut drawn = Drawn::new();
        chain.draw_all(size, &mut [], cx, &mut drawn)?;
        Ok(Self::of(size, &drawn))
    }

    /// Each move, with the image's size before it.
    pub fn steps(&self) -> impl Iterator<Item = (&Move, Size)> {
        self.moves.iter().scan(self.size, |size, step| {
            let after = step.size_after(*size);
            Some((step, std::mem::replace(size, after)))
        })
    }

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

/// Whether the last axis of `shape` is the colours of a mask, whose size is likely to be `expected`.
fn has_colors(shape: &[usize], expected: Size) -> bool {
    matches!(shape, [_, _, 1..=4]) && !shape.ends_with(&[expected.height, expected.width])
}

impl<'a> Masks<'a> {
    pub fn named(name: &str, array: &'a Array) -> Self {
        Self { array: array.view(), has_objects: name == "masks" }
    }

    /// The size of masks of `shape`. `expected` settles which axes those are.
    pub fn size_of(shape: &[usize], expected: Size) -> Option<Size> {
        let sides =
            if has_colors(shape, expected) { shape.first_chunk() } else { shape.last_chunk() };
        sides.map(|&[height, width]| Size { height, width })
    }

    /// Writes the masks as they are after `trail`.
    pub fn follow(&self, trail: &Trail, output: &mut dyn Sink) -> Result<(), Fault> {
        let ArrayView { dtype, shape, .. } = self.array;
        if Self::size_of(shape, trail.size) != Some(trail.size) {
            let Size { height, width } = trail.size;
            return Err(Fault::bad_data(format!(
                "its shape is {shape:?}, but it must end in the image's {height} × {width}; \
                 rename it if it is not to move with the image"
            )));
        }
        let passes = trail.passes();
        let size = passes[passes.len() - 1].0.size();
        let start = if has_colors(shape, trail.size) { 0 } else { shape.len() - 2 };
        let mut shape = Shape::from(shape);
        shape[start..start + 2].copy_from_slice(&[size.height, size.width]);
        let run = match dtype.size() * shape[start + 2..].iter().product::<usize>() {
            1 => Self::run::<1>,
            2 => Self::run::<2>,
            3 => Self::run::<3>,
            4 => Self::run::<4>,
            6 => Self::run::<6>,
            8 => Self::run::<8>,
            12 => Self::run::<12>,
            _ => return Err(Fault::fatal("its channels are last; put them first")),
        };
        run(self, trail.size, &passes, output.claim(dtype, &shape)?);
        Ok(())
    }

    fn run<const N: usize>(&self, size: Size, passes: &[Pass], output: &mut [u8]) {
        let fill = |value: u8| {
            let element =
                (value > 0 && !self.has_objects).then(|| self.array.dtype.element(value.into()));
            element
                .flatten()
                .map_or([0; N], |bytes| std::array::from_fn(|at| bytes[at % bytes.len()]))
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
